"""PyTorch's modules for tests, and comparison with what they give."""

import numpy as np
import torch
from torch.utils import _pytree as pytree

import tensorbroker as tb


class Function(torch.nn.Module):
    """A function of tensors, and of any modules that are named before them."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleDict(parts)

    def forward(self, *inputs):
        return self.function(*self.parts.values(), *inputs)


def as_array(value):
    tensor = torch.as_tensor(value)
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def agrees(model, module, *inputs, tolerance=2e-5, **named):
    """In dtypes, shapes and values, for each of the outputs."""
    with torch.no_grad():
        expected = [as_array(x) for x in pytree.tree_leaves(module.eval()(*inputs, **named)) if x is not None]
    results = model(*map(as_array, inputs), **{name: as_array(x) for name, x in named.items()})
    results = results if type(results) is tuple else [results]
    for port, ours, right in zip(model.outputs, results, expected, strict=True):
        own = tolerance if right.dtype.kind in "fc" else 0
        np.testing.assert_allclose(ours.numpy(), right, own, own, err_msg=port.name, strict=True)


def loaded(function, *inputs, free=()):
    """A model and its module. `free` are the axes of each input that may vary."""
    module = function if isinstance(function, torch.nn.Module) else Function(function)
    shapes = tuple([{axis: f"n{axis}" for axis in free} for _ in inputs])
    return tb.torch.load(module, inputs, (shapes,) if isinstance(module, Function) else shapes), module
