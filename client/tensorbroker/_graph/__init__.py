"""Nodes, and the traces and tapes that record them. Nothing here does I/O."""
