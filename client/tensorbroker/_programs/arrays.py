"""A function that is called with arrays of `tensorbroker.numpy` gets such arrays, and so does its caller."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbroker._graph import trees
from tensorbroker._tensor.tensor import Tensor

_PLAIN = frozenset({Tensor, np.ndarray})


def has_arrays(*positional: Any, **named: Any) -> bool:
    if Tensor._array_class is None or (not named and _PLAIN.issuperset(map(type, positional))):
        return False
    trees.flatten((positional, named), leaves := list[Any]())
    return Tensor._array_class in map(type, leaves)


def as_arrays(tree: Any) -> Any:
    return _mapped(tree, lambda leaf: Tensor._array_class._of(leaf) if isinstance(leaf, Tensor) else leaf)


def as_new_arrays(tree: Any) -> Any:
    """Of tensors that nothing else has. Such an array can share its memory with the host, which a tensor cannot."""
    return _mapped(tree, lambda leaf: Tensor._array_class._taking(leaf) if isinstance(leaf, Tensor) else leaf)


def scalars_as_data(tree: Any) -> Any:
    """A sum of an array is a NumPy scalar, which as a constant would need a trace for each of its values."""
    return _mapped(tree, lambda leaf: np.asarray(leaf) if isinstance(leaf, np.inexact) else leaf)


def _mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
    nesting = trees.flatten(tree, leaves := list[Any]())
    return trees.rebuild(nesting, map(function, leaves))
