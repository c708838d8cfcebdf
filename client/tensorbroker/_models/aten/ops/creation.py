"""Ops that make tensors."""

import math
from typing import Any

from tensorbroker._models.aten.ops.casts import cast, number
from tensorbroker._models.aten.table import Ints, Value, op
from tensorbroker._models.shared import functions as tb


@op("full", takes_complex=True)
def full(shape: Ints, filling: Any, *, dtype: str, device: Any) -> Value:
    if isinstance(filling, tb.Tensor):
        return tb.broadcast_to(cast(filling, dtype), shape)
    return tb.full(shape, number(filling, dtype), dtype=dtype, device=device)


def _add_filled(name: str, filling: int, overload: str = "") -> None:
    def made(shape: Ints, *, dtype: str, device: Any) -> Value:
        return full(shape, filling, dtype=dtype, device=device)

    row: Any = {"takes_complex": True}
    op(name + overload, "moving", **row)(made)
    op(f"new_{name}", "moving", **row)(lambda x, shape, *, dtype, device: made(shape, dtype=dtype, device=device))
    op(f"{name}_like", "moving", **row)(lambda x, *, dtype, device: made(x.shape, dtype=dtype, device=device))


_add_filled("zeros", 0)
_add_filled("ones", 1)
_add_filled("empty", 0, ".memory_format")


@op("empty_strided empty_permuted", takes_complex=True)
def empty_in_order(shape: Ints, order: Ints, *, dtype: str, device: Any) -> Value:
    return full(shape, 0, dtype=dtype, device=device)


@op("full_like fill.Scalar fill.Tensor zero", takes_complex=True)
def full_like(x: Value, filling: Any = 0, *, dtype: str, device: Any) -> Value:
    return full(x.shape, filling, dtype=dtype, device=device)


@op("new_full", takes_complex=True)
def new_full(x: Value, shape: Ints, filling: Any, *, dtype: str, device: Any) -> Value:
    return full(shape, filling, dtype=dtype, device=device)


@op("scalar_tensor", takes_complex=True)
def scalar_tensor(filling: Any, *, dtype: str, device: Any) -> Value:
    return full((), filling, dtype=dtype, device=device)


@op("arange arange.start arange.start_step")
def arange(start: Any, end: Any = None, step: Any = 1, *, dtype: str, device: Any) -> Value:
    start, end = (0, start) if end is None else (start, end)
    if all(isinstance(bound, int) for bound in (start, end, step)):
        return tb.arange(start, end, step, device=device)
    count = math.ceil((end - start) / step)
    if "int" in dtype:
        start, step = int(start), int(step)
        count = -((start - int(end)) // step) if dtype == "int64" else count
    return tb.asarray([start + n * step for n in range(count)], dtype=dtype, device=device)


@op("iota", prefix="prims.")
def iota(count: int, *, start: int, step: int, requires_grad: bool, device: Any) -> Value:
    return tb.arange(start, start + count * step, step, device=device)


@op("eye eye.m")
def eye(rows: int, columns: int | None = None, *, dtype: str, device: Any) -> Value:
    return tb.eye(rows, columns, dtype=dtype, device=device)


def _add_draw(name: str, function: str) -> None:
    def drawn(shape: Ints, *, dtype: str, device: Any) -> Value:
        return getattr(tb.random, function)(0.0, 1.0, shape, dtype=dtype, device=device)

    op(name)(drawn)
    op(f"{name}_like")(lambda x, *, dtype, device: drawn(x.shape, dtype=dtype, device=device))


_add_draw("rand", "uniform")
_add_draw("randn", "normal")
