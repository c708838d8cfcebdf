"""What is particular to a CUDA card."""
