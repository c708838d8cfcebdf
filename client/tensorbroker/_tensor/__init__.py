"""Tensor: NumPy's views and writes, on nodes that never change."""
