"""Rewrites a program so that it runs on all of its callers' tokens, laid end to end with no padding."""
