"""Fuzz targets. Hypothesis feeds them in the tests, and atheris in scripts/fuzz."""
