"""Processes: starting and ending them, and noticing that they have gone."""
