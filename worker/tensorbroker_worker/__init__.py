"""The process that holds tensors and computes. Not a public interface."""
