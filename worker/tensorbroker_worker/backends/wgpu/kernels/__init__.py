"""The WGSL of each structural op."""
