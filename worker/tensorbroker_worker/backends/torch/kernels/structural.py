"""The function of each step."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from math import prod

import torch
from torch import Tensor

from tensorbroker_protocol.ops.dtypes import SIGNED, Spec
from tensorbroker_protocol.ops.graph import Node
from tensorbroker_protocol.ops.routines import ROUTINES, TRANSFORMS
from tensorbroker_worker.backends.torch.compiler.steps import Step, whole
from tensorbroker_worker.backends.torch.kernels import layers, products, routines, segments, sequences
from tensorbroker_worker.backends.torch.kernels.elementwise import cast, elementwise
from tensorbroker_worker.backends.torch.kernels.tensors import (
    HELD,
    WORDS,
    Function,
    copy,
    forwards,
    signed_order,
    sort_keys,
    viewer,
)


def function_of(step: Step, device: torch.device) -> Function:
    """Its result has the step's elements, in any shape and layout."""
    dtype, held = step.operands[-1].dtype if step.operands else "", HELD[step.spec.dtype]
    if not step.spec.size:
        return lambda *operands: torch.empty(0, dtype=held, device=device)
    match step.op:
        case "iota":
            return partial(torch.arange, step.spec.size, dtype=held, device=device)
        case "copy":
            return copy
        case "cast":
            return partial(cast, dtype, step.spec.dtype)
        case "check":
            return partial(_check, held, *step.attrs)
        case "assign":
            return partial(_assign, *forwards(step.attrs))
        case "concat":
            return lambda *pieces: torch.cat(pieces, step.attrs.axis)
        case "gather":
            return partial(_gather, step.spec.shape)
        case "scatter":
            return partial(_scatter, step.attrs.kind)
        case "scan":
            return partial(_scan, step.attrs.axis, step.attrs.kind == "sum")
        case "sort" if dtype in SIGNED:
            return lambda x: x.sort().values
        case "sort":
            return lambda x: x.gather(-1, sort_keys(x, dtype).argsort(stable=True))
        case "argsort":
            return lambda x: sort_keys(x, dtype).argsort(stable=True)
        case "searchsorted":
            search = partial(torch.searchsorted, right=step.attrs.right)
            return lambda *operands: search(*[sort_keys(x, dtype).contiguous() for x in operands])
        case "reduce":
            return partial(_reduce, step.attrs.kind, step.attrs.axes, dtype)
        case "reduce_segments":
            return partial(segments.reduce, step, partial(_reduce, step.attrs.kind, (0,), step.spec.dtype))
        case "packed_attention" | "paged_attention":
            return partial(_at_once, blocks_of(step, device))
        case "sample":
            return sequences.sample
        case "matmul":
            return partial(products.matmul, step)
        case "panels":
            return partial(_at_once, blocks_of(step, device))
        case op if op in layers.FUNCTIONS:
            return partial(layers.FUNCTIONS[op], step)
        case op if op in ROUTINES:
            return partial(routines.transform if op in TRANSFORMS else routines.decompose, step)
    return elementwise(step.op, dtype, device.type == "cpu")


def blocks_of(step: Step, device: torch.device) -> Callable[..., Generator[Tensor | None]]:
    """A long product's function, which yields None after each block, and at last the result."""

    def decoder(node: Node, given: Sequence[Spec]) -> Function:
        if node.op == "view":
            show = viewer(node.attrs)
            return lambda x: show(x.contiguous())
        return function_of(Step(0, node.op, node.attrs, tuple([whole(0, x) for x in given]), node.spec), device)

    if step.op == "panels":
        return partial(products.by_panels, step, step.attrs.factors(decoder))
    if step.op == "packed_attention":
        return partial(segments.attention, step, segments.pairs_at_once(step))
    if step.op == "paged_attention":
        return partial(sequences.attention, step, segments.pairs_at_once(step))
    return partial(products.in_blocks if step.op == "matmul" else layers.in_parts, step)


def _at_once(blocks: Callable[..., Generator[Tensor | None]], *operands: Tensor) -> Tensor:
    return next(result for result in blocks(*operands) if result is not None)


def _check(dtype: torch.dtype, least: int, most: int, x: Tensor, flag: Tensor) -> Tensor:
    if x.is_cpu and x.numel():
        # The host can look at once, and spare the usual indices three of four passes.
        low, high = x.aminmax()
        if low.item() >= 0 and high.item() <= most:
            return x.to(dtype, copy=True)
    inside = x.to(dtype).clamp(least, most)
    flag.copy_((inside != x).any())
    return inside.remainder_(most + 1) if least else inside


def _assign(show: Function, reversed_axes: list[int], base: Tensor, value: Tensor) -> Tensor:
    show(base).copy_(value.flip(reversed_axes) if reversed_axes else value)
    return base


def _gather(shape: tuple[int, ...], x: Tensor, rows: Tensor) -> Tensor:
    if prod(x.shape[:-2]) == 1:
        return x.reshape(x.shape[-2:]).index_select(0, rows.reshape(-1))
    return x.expand(*shape[:-2], -1, -1).gather(-2, rows[..., None].expand(shape))


def _scatter(kind: str, base: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    if kind in ("sum", "max"):
        return base.scatter_reduce_(-2, rows[..., None].expand(updates.shape), updates, kind.replace("max", "amax"))
    # PyTorch writes in any order, so each repeat of an index is given the last one's update.
    if kind == "last" and rows.shape[-1] > 1:
        ordered, order = rows.sort(stable=True)
        last = order.gather(-1, torch.searchsorted(ordered, rows, right=True) - 1)
        updates = updates.gather(-2, last[..., None].expand(updates.shape))
    return base.scatter_(-2, rows[..., None].expand(updates.shape), updates)


def _scan(axis: int, adds: bool, x: Tensor) -> Tensor:
    wide = torch.int64 if x.dtype == torch.bool else torch.float32 if x.dtype == torch.float16 else x.dtype
    return (torch.cumsum if adds else torch.cumprod)(x, axis, dtype=wide).to(x.dtype)


def _reduce(kind: str, axes: tuple[int, ...], dtype: str, x: Tensor) -> Tensor:
    if not axes:
        x, axes = x[None], (0,)  # to PyTorch, no axes are all axes
    if dtype == "bool" and not kind.startswith("arg"):
        return x.any(axes) if kind in ("sum", "max") else x.all(axes)
    if kind == "sum":
        return x.sum(axes, dtype=x.dtype)
    is_ordered_wrongly = dtype in WORDS and kind != "prod"
    x = signed_order(x) if is_ordered_wrongly else x.view(torch.uint8) if dtype == "bool" else x
    if kind in ("max", "min"):
        result = x.amax(axes) if kind == "max" else x.amin(axes)
        return signed_order(result) if is_ordered_wrongly else result
    rows = x.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))
    if kind == "prod":
        # On the CPU, PyTorch would round to float16 after each factor.
        return rows.prod(-1, dtype=torch.float32 if dtype == "float16" else x.dtype).to(x.dtype)
    return rows.argmax(-1) if kind == "argmax" else rows.argmin(-1)
