"""PyTorch's modules as models. `torch.export` gives a graph of ATen's ops, which any client can trace."""

from tensorbroker.torch._loading import load

__all__ = ["load"]
