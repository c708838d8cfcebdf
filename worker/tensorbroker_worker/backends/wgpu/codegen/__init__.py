"""From a subgraph to fused kernels, and the pieces of their WGSL."""
