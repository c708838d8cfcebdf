"""Each step as calls of PyTorch, with NumPy's results. None waits for the device, but for decompositions."""
