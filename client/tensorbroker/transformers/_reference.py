"""transformers' own answers, in float32, from a module that holds no weights: each op reads those that it needs."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tensorbroker.transformers._checkpoint import Weight
from tensorbroker_protocol.ops.dtypes import Array

_BLOCK_ELEMENTS = 2**22
_DESCRIBING_METHODS = ("size", "dim", "numel", "is_floating_point", "__len__")
_PROPERTIES_WITH_VALUES = ("T", "mT", "data")


def answers(
    module: Any, placeholders: Mapping[int, Weight], inputs: Mapping[str, Array], stop: threading.Event
) -> dict[str, Array]:
    """`placeholders` has the weight for each parameter's id. Setting `stop` ends it at its next op."""
    with torch.no_grad(), _Streaming(placeholders, stop):
        results = module(**{name: torch.from_numpy(value.copy()) for name, value in inputs.items()})
    return {name: value.numpy() for name, value in results.items()}


class _Streaming(TorchFunctionMode):  # type: ignore[misc]
    """A table of embeddings alone may pass 2 GiB in float32, so lookups and products read theirs by rows."""

    def __init__(self, weights: Mapping[int, Weight], stop: threading.Event) -> None:
        super().__init__()
        self._weights, self._stop = weights, stop

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, positional: Sequence[Any] = (), named: Any = None
    ) -> Any:
        if self._stop.is_set():
            raise CancelledError
        named = named or {}
        if not _reads_values(function):
            return function(*positional, **named)
        weight = self._weights.get(id(positional[1])) if len(positional) > 1 else None
        if weight is not None and function is functional.embedding:
            rows, places = np.unique(positional[0].numpy(), return_inverse=True)
            return weight.tensor(rows).float()[torch.from_numpy(places).reshape(positional[0].shape)]
        if weight is not None and function is functional.linear and weight.array.ndim == 2:
            product = _product(self._real(positional[0]), weight)
            bias = self._real(positional[2] if len(positional) > 2 else named.get("bias"))
            return product if bias is None else product + bias
        return function(*map(self._real, positional), **{name: self._real(x) for name, x in named.items()})

    def _real(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._real, value))
        return self._weights[id(value)].tensor().float() if id(value) in self._weights else value


def _product(x: Any, weight: Weight) -> Any:
    """Nothing is kept from one block to the next, or the allocator could reuse none of the memory between them."""
    count, depth = weight.array.shape
    step = max(1, _BLOCK_ELEMENTS // depth)
    product, wide = x.new_empty(*x.shape[:-1], count), x.new_empty(min(step, count), depth)
    for rows in (slice(start, min(start + step, count)) for start in range(0, count, step)):
        product[..., rows] = functional.linear(x, wide[: rows.stop - rows.start].copy_(weight.tensor(rows)))
    return product


def _reads_values(function: Any) -> bool:
    if function.__name__ == "__get__":  # a property comes as its getter
        return getattr(function.__self__, "__name__", "") in _PROPERTIES_WITH_VALUES
    return function.__name__ not in _DESCRIBING_METHODS
