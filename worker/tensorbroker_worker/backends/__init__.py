"""What computes a segment of a graph: NumPy on the host, or generated WGSL on a device."""
