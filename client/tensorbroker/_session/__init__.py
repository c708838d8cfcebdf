"""One client's life on a worker."""
