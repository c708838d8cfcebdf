"""Random tensors, made on the worker. Element i is a hash of a key and i, so a seed gives the same bits everywhere.

Each call takes a new key from one stream, which `seed` restarts. A call with `seed=` leaves the stream alone.
"""

import hashlib
import math
import operator
import os
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np

from tensorbroker._client import Device
from tensorbroker._graph import dtypes, ops
from tensorbroker._graph.nodes import SOURCE, Drawn, Node
from tensorbroker._graph.tracing import Trace
from tensorbroker._tensor import operands
from tensorbroker._tensor.storage import cast
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api import elementwise
from tensorbroker.array_api.indexing import take
from tensorbroker.array_api.sorting import argsort
from tensorbroker_protocol.ops.dtypes import INTEGERS, REAL_FLOATS, Array, Shape, Spec
from tensorbroker_protocol.ops.views import broadcast_shapes

__all__ = ["integers", "normal", "permutation", "seed", "uniform"]
Seed = int | Drawn | None  # tensorbroker.numpy gives a trace the source of each call's key


class _Stream:
    def __init__(self, seed: int | None) -> None:
        self.seeded = seed is not None
        self._root = os.urandom(16).hex() if seed is None else str(operator.index(seed))
        self._numbers: Iterator[int] = count()

    def key(self) -> int:
        return int.from_bytes(hashlib.sha256(f"{self._root} {next(self._numbers)}".encode()).digest()[:8], "little")


_stream = _Stream(None)


def seed(seed: int | None = None) -> None:
    """Restart this process's stream. Without a number, from the system's entropy."""
    global _stream
    _stream = _Stream(seed)


def next_key() -> Array:
    return np.array(_stream.key(), "uint64")


def uniform(
    low: Any = 0.0,
    high: Any = 1.0,
    size: Any = None,
    *,
    dtype: Any = None,
    seed: Seed = None,
    device: Device | None = None,
) -> Tensor:
    """Evenly between `low` and `high`. With the defaults, 1 never occurs."""
    name = _float_name(dtype)
    bits = _bits(size, (low, high), seed, device)
    precision = np.finfo(name).nmant + 1
    fraction = (bits >> (64 - precision)).astype(name) * 2.0**-precision
    result: Tensor = fraction * (high - low) + low
    return result.astype(name, copy=False)


def normal(
    loc: Any = 0.0,
    scale: Any = 1.0,
    size: Any = None,
    *,
    dtype: Any = None,
    seed: Seed = None,
    device: Device | None = None,
) -> Tensor:
    """By the Box-Muller transform. Backends agree to the rounding of their logarithms and cosines."""
    name = _float_name(dtype)
    if not isinstance(scale, Tensor) and np.any(np.less(scale, 0)):
        raise ValueError(f"scale cannot be negative, and is {scale}")
    bits = _bits(size, (loc, scale), seed, device)
    working = "float64" if name == "float64" else "float32"
    first, second = (half.astype("uint32").astype(working) for half in (bits >> 32, bits))
    radius = elementwise.sqrt(-2.0 * elementwise.log((first + 0.5) * 2.0**-32))
    result: Tensor = radius * elementwise.cos(second * (2 * math.pi / 2**32)) * scale + loc
    return result.astype(name, copy=False)


def integers(
    low: int,
    high: int | None = None,
    size: Any = None,
    *,
    dtype: Any = None,
    seed: Seed = None,
    device: Device | None = None,
) -> Tensor:
    """From `low` up to but not including `high`; with one bound, from 0. The bias is below (high - low) / 2**64."""
    name = dtypes.name_of(int if dtype is None else dtype)
    low, high = map(operator.index, (0, low) if high is None else (low, high))
    if name not in INTEGERS | {"bool"}:
        raise TypeError(f"random integers cannot be {name}")
    if low >= high:
        raise ValueError(f"there is no integer from {low} up to {high}")
    if not (0 <= low < high <= 2 if name == "bool" else dtypes.fits(low, name) and dtypes.fits(high - 1, name)):
        raise ValueError(f"integers from {low} up to {high} do not fit {name}")
    bits = _bits(size, (), seed, device)
    return ((bits if high - low == 2**64 else bits % (high - low)) + low % 2**64).astype(name, copy=False)


def permutation(x: Any, *, axis: int = 0, seed: int | None = None, device: Device | None = None) -> Tensor:
    """A tensor shuffled along an axis, or for a number n, the numbers below n."""
    if isinstance(x, int | np.integer):
        return argsort(_bits(x, (), seed, device))
    x = x if isinstance(x, Tensor) else Tensor(operands.upload(x, None, operands.owner_for(device)))
    return take(x, permutation(x.shape[arguments.axis(axis, x.ndim)], seed=seed, device=x.device), axis=axis)


def _float_name(dtype: Any) -> str:
    name = dtypes.name_of(float if dtype is None else dtype)
    if name not in REAL_FLOATS:
        raise TypeError(f"this distribution gives real floats, not {name}")
    return name


def _bits(size: Any, parameters: tuple[Any, ...], seed: Seed, device: Device | None) -> Tensor:
    """64 random bits for each element. Without a size, the shape is that of the parameters."""
    shapes = [np.shape(parameter) for parameter in parameters]
    shape: Shape = broadcast_shapes(*shapes) if size is None else arguments.shape(size)
    if broadcast_shapes(shape, *shapes) != shape:
        raise ValueError(f"parameters of shapes {shapes} do not fit size {shape}")
    owner = operands.owner_for(device or next((p.device for p in parameters if isinstance(p, Tensor)), None))
    if isinstance(seed, Drawn) or (seed is None and isinstance(owner, Trace)):
        key = Node(SOURCE, Spec("uint64", ()), owner, seed or Drawn(next_key))
    else:
        key = ops.scalar((_stream if seed is None else _Stream(seed)).key(), "uint64")
    counters = cast(ops.apply("iota", Spec("int64", shape), owner=owner), "uint64")
    return Tensor(ops.apply("scramble", (), key, counters))


def _part_from_parent() -> None:
    """Forked workers that never chose a seed must not all draw the same numbers."""
    if not _stream.seeded:
        seed()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_part_from_parent)
