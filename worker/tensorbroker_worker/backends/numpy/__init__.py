"""The NumPy backend: all of a CPU worker, and the host side of a GPU worker."""
