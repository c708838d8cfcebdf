"""Published objects, on disk."""
