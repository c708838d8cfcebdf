"""New tensors. Each goes to the default client, unless `device` names another."""

import operator
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from tensorbroker._client import Device
from tensorbroker._graph import dtypes, ops, tracing
from tensorbroker._graph.dtypes import Number
from tensorbroker._tensor.operands import owner_for, upload
from tensorbroker._tensor.storage import base_node, cast, dtype_of, node_of, view_of, viewed
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import VARYING, index, present


def asarray(obj: Any, /, *, dtype: Any = None, device: Device | None = None, copy: bool | None = None) -> Tensor:
    """A tensor with a copy of a host value. Python floats become float32; an array keeps its dtype."""
    if isinstance(obj, Tensor) and (device is None or device == obj.device or tracing.current()):
        base_node(obj)  # which raises if it was disposed
        name = dtype_of(obj) if dtype is None else dtypes.name_of(dtype)
        if name == dtype_of(obj) and not copy:
            return obj
        if copy is False:
            raise ValueError(f"a {obj.dtype} tensor cannot become {name} without a copy")
        return Tensor(cast(node_of(obj), name))
    if copy is False:
        raise ValueError("a value cannot move to a worker without a copy")
    return Tensor(upload(obj, dtype, owner_for(device)))


def full(shape: Any, fill_value: Any, *, dtype: Any = None, device: Device | None = None) -> Tensor:
    value, name = dtypes.host_array(present(fill_value), dtype)
    if value.ndim:
        raise ValueError(f"fill_value must be one number, not an array of shape {value.shape}")
    view = View.of(()).broadcast(arguments.shape(shape))
    number = ops.scalar(fill_value if type(fill_value) in VARYING else value.item(), name)
    return Tensor(ops.apply("view", view, number, owner=owner_for(device)))


def zeros(shape: Any, *, dtype: Any = None, device: Device | None = None) -> Tensor:
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: Any, *, dtype: Any = None, device: Device | None = None) -> Tensor:
    return full(shape, 1.0, dtype=dtype, device=device)


def empty(shape: Any, *, dtype: Any = None, device: Device | None = None) -> Tensor:
    """Zeros, in fact: a client is never shown memory that another has used."""
    return zeros(shape, dtype=dtype, device=device)


def full_like(x: Tensor, /, fill_value: Any, *, dtype: Any = None, device: Device | None = None) -> Tensor:
    x = arguments.tensor(x)
    return full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype, device=device or x.device)


def zeros_like(x: Tensor, /, *, dtype: Any = None, device: Device | None = None) -> Tensor:
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Tensor, /, *, dtype: Any = None, device: Device | None = None) -> Tensor:
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(x: Tensor, /, *, dtype: Any = None, device: Device | None = None) -> Tensor:
    return zeros_like(x, dtype=dtype, device=device)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    device: Device | None = None,
) -> Tensor:
    start, stop = (0, start) if stop is None else (start, stop)
    if step == 0:
        raise ValueError("arange needs a step other than 0")
    try:
        first, end, gap = map(index, (start, stop, step))
    except TypeError:
        # In float64 on the host, so that each element is rounded once.
        return asarray(
            np.arange(start, stop, step, dtype=np.float64), dtype=float if dtype is None else dtype, device=device
        )
    name = dtypes.name_of(int if dtype is None else dtype)
    count = max(-((first - end) // gap), 0)
    ends = [first, first + (count - 1) * gap] if count else []
    if not all(dtypes.fits(number, name) for number in ends):
        raise OverflowError(f"arange from {ends[0]} to {ends[1]} does not fit {name}")
    if not all(dtypes.fits(number, "int64") for number in (*ends, first, gap)):
        return asarray(range(first, end, gap), dtype=name, device=device)
    values = _iota(count, device)
    if (first, gap) != (0, 1):
        values = values * gap + first
    return values.astype(name, copy=False)


def linspace(
    start: Number,
    stop: Number,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: Device | None = None,
    endpoint: bool = True,
) -> Tensor:
    values = np.linspace(start, stop, num, endpoint, dtype=None if dtype is None else dtypes.name_of(dtype))
    default = complex if values.dtype.kind == "c" else float
    return asarray(values, dtype=default if dtype is None else dtype, device=device)


def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: Device | None = None
) -> Tensor:
    rows, columns = arguments.shape((n_rows, n_rows if n_cols is None else n_cols))
    return (_diagonals(rows, columns, device) == k).astype(float if dtype is None else dtype)


def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> Tensor:
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    if copy is False:
        raise BufferError("a value cannot move to a worker without a copy")
    on_host = x.__dlpack_device__()[0] == 1
    return asarray(np.from_dlpack(x) if on_host else np.from_dlpack(x, device="cpu"), device=device)


def meshgrid(*arrays: Tensor, indexing: Literal["xy", "ij"] = "xy") -> list[Tensor]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f'indexing must be "xy" or "ij", not {indexing!r}')
    vectors = [x.ravel() for x in arguments.tensors(arrays)] if arrays else []
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = tuple([vectors[axis].size for axis in axes])
    lines = (
        x.reshape([x.size if other == axis else 1 for other in range(len(axes))]) for x, axis in zip(vectors, axes)
    )
    return [viewed(line, view_of(line).broadcast(shape)).copy() for line in lines]


def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    return _triangle(x, operator.le, k)


def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    return _triangle(x, operator.ge, k)


def _triangle(x: Tensor, kept: Callable[[Tensor, int], Tensor], k: int) -> Tensor:
    x = arguments.tensor(x)
    if x.ndim < 2:
        raise ValueError(f"a triangle needs two axes, and the shape is {x.shape}")
    mask = kept(_diagonals(x.shape[-2], x.shape[-1], x.device), k)
    return Tensor(ops.apply("where", (), node_of(mask), node_of(x), ops.scalar(0, dtype_of(x))))


def _diagonals(rows: int, columns: int, device: Device | None) -> Tensor:
    """Each element's column minus its row."""
    return _iota(columns, device) - _iota(rows, device)[:, None]


def _iota(count: int, device: Device | None) -> Tensor:
    return Tensor(ops.apply("iota", Spec("int64", (count,)), owner=owner_for(device)))
