"""PyTorch's ATen ops, and the interpreter that runs a graph of them. Nothing here needs PyTorch."""
