"""Coroutines on one thread, with threads and processes beside it for slow work."""
