"""Exports a module, for all the sizes that its caller has freed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from tensorbroker._tensor.tensor import Tensor
from tensorbroker.torch._convert import Converted, convert
from tensorbroker_protocol.errors import Unsupported


def exported(module: torch.nn.Module, example_inputs: Any, dynamic_shapes: Any) -> Converted:
    if isinstance(example_inputs, Mapping):
        example: Any = (), dict(example_inputs)
    else:
        example = tuple(example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]), {}
    shapes = pytree.tree_map_only(str, lambda _: Dim.DYNAMIC, dynamic_shapes)
    with _evaluating(module):
        try:
            program = torch.export.export(
                module, *pytree.tree_map(_copied, example), dynamic_shapes=shapes, strict=False
            )
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            remedy = "Check that it runs on example_inputs, and that torch.export.export takes it."
            raise Unsupported(f"PyTorch cannot export this {type(module).__name__}: {cause}. {remedy}") from error
        return convert(program)


def _copied(value: Any) -> Any:
    """The exporter would take a tensor that is given twice for one input."""
    if isinstance(value, np.ndarray | Tensor):
        return torch.from_numpy(np.array(value))
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        with torch.no_grad():
            module.eval()
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode
