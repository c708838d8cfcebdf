"""What the tables of ONNX's ops and of PyTorch's have in common."""
