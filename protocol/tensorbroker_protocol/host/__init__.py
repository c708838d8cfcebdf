"""The host's plumbing: sockets, keys, files, shared memory and settings."""
