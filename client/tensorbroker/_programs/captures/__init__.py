"""Keeps a compiled function from using an old value of anything that its trace read."""
