"""Sockets to a broker and to a worker, and starting a pool."""
