"""A model's values, between the host and the worker, and the errors that its nodes raise."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorbroker._client import Device
from tensorbroker._graph import tracing
from tensorbroker._graph.nodes import Node
from tensorbroker._models.shared import functions as tb
from tensorbroker._tensor.storage import node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.errors import Error
from tensorbroker_protocol.ops.dtypes import Array
from tensorbroker_protocol.symbolic.symbols import terms_of

Value = Any  # a tensor, or in a row that runs on the host, a NumPy array

_HOST_FLOATS = 8  # enough for scales and bounds; a longer constant is a weight
HOST_INTEGERS = 256


def is_for_host(array: Array) -> bool:
    return array.size <= (HOST_INTEGERS if array.dtype == "int64" and array.ndim < 2 else _HOST_FLOATS)


def on_host(value: Value) -> Array:
    if isinstance(value, Tensor) and tracing.current() is not None:
        raise tracing.NeedsValue(node_of(value))
    return value if isinstance(value, np.ndarray) else np.asarray(value)


def uploaded(value: Value, device: Device) -> Value:
    if not isinstance(value, np.ndarray):
        return value
    if value.size and value.tobytes() == value.flat[0].tobytes() * value.size:
        return tb.full(value.shape, value.flat[0], device=device)  # it travels as a number, and fuses as one
    return tb.asarray(value, device=device)


def number_of(node: Node) -> float | None:
    """Of a node that has one constant in all of its elements."""
    while node.op == "view":
        node = node.operands[0]
    return float(np.ndarray((), node.spec.dtype, node.payload)) if type(node.payload) is bytes else None


def identity(node: Node) -> tuple[object, ...]:
    """A key that equal views of one node share, as each of a model's layers may make its own."""
    if node.op != "view":
        return (node,)
    view = node.attrs
    return (identity(node.operands[0]), *map(terms_of, (*view.shape, *view.strides, view.offset)))


def note_place(place: str | None) -> None:
    """For the reason that `stats()` gives when a size cannot be a symbol."""
    if (trace := tracing.current()) is not None and trace.scope is not None:
        trace.scope.place = place


@contextmanager
def blamed(place: str, operands: Iterable[Any]) -> Iterator[None]:
    """Adds to an error which of the model's nodes raised it."""
    try:
        with np.errstate(all="ignore"):
            yield
    except (ValueError, TypeError, IndexError) as error:
        if isinstance(error, Error):
            raise
        raised = next(kind for kind in (ValueError, TypeError, IndexError) if isinstance(error, kind))
        shapes = ", ".join(str(value.shape) for value in operands if hasattr(value, "shape"))
        raise raised(f"in {place}, of shapes {shapes}: {error}") from error
