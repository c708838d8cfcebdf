"""Sizes that are symbols, and the formulas and guards that a trace makes of them."""
