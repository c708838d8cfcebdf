"""Runs a stored graph of ONNX's ops. It needs no onnx package."""
