"""PyTorch as an engine, on a CUDA card or on the CPU."""
