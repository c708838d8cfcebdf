"""Branches, loops and sequences. A loop is unrolled, and a sequence is a Python list."""

from itertools import accumulate, count, pairwise
from typing import Any

import numpy as np

from tensorbroker._models.narrow import held_as
from tensorbroker._models.onnx.ops.table import Ints, Value, integers, op
from tensorbroker._models.shared.values import on_host
from tensorbroker.array_api._arguments import along


@op("If", static="condition")
def branch(xp: Any, condition: Value, /, *, then_branch: Any, else_branch: Any) -> Value:
    return tuple((then_branch if condition.item() else else_branch)())


def _stacked(xp: Any, body: Any, rows: list[list[Value]], first: int, device: Any) -> list[Value]:
    """The body's outputs from `first` on, over all rounds."""
    if rows:
        return [xp.stack([body.tensor(value) for value in column]) for column in zip(*rows)]
    shapes = [
        (0, *(size if type(size) is int else 0 for size in port.shape or ())) for port in body.outputs[first:]
    ]
    return [
        xp.zeros(shape, dtype=held_as(port.dtype or "float32"), device=device)
        for shape, port in zip(shapes, body.outputs[first:])
    ]


@op("Loop", static="rounds condition", kept="carried")
def loop(
    xp: Any, rounds: Ints = None, condition: Value = None, /, *carried: Value, body: Any, device: Any
) -> Value:
    going = np.array(True) if condition is None else condition
    state, rows = list(carried), []
    for number in count() if rounds is None else range(int(rounds.item())):
        if not on_host(going).item():
            break
        verdict, *results = body(np.array(number, "int64"), going, *state)
        going = going if condition is None else verdict
        state = results[: len(carried)]
        rows.append(results[len(carried) :])
    return (*state, *_stacked(xp, body, rows, 1 + len(carried), device))


@op("Scan")
def scan(
    xp: Any,
    *inputs: Value,
    body: Any,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    device: Any,
) -> Value:
    def setting(values: Ints, position: int) -> int:
        return int(values[position]) if values else 0

    state, rows = list(inputs[:-num_scan_inputs]), []
    scanned = (
        xp.moveaxis(x, setting(scan_input_axes, n), 0)[:: 1 - 2 * setting(scan_input_directions, n)]
        for n, x in enumerate(inputs[-num_scan_inputs:])
    )
    for items in zip(*scanned, strict=True):
        results = body(*state, *items)
        rows.append(results[len(state) :])
        state = results[: len(state)]
    outputs = (
        xp.moveaxis(x[:: 1 - 2 * setting(scan_output_directions, n)], 0, setting(scan_output_axes, n))
        for n, x in enumerate(_stacked(xp, body, rows, len(state), device))
    )
    return (*state, *outputs)


@op("SequenceConstruct", "SequenceEmpty")
def sequence(xp: Any, *items: Value, dtype: int = 1) -> Value:
    return list(items)


@op("SequenceAt", static="position")
def item_at(xp: Any, items: list[Value], position: Ints, /) -> Value:
    return items[position.item()]


@op("SequenceLength")
def length_of(xp: Any, items: list[Value], /) -> Value:
    return np.array(len(items), "int64")


@op("SequenceInsert", static="position")
def inserted(xp: Any, items: list[Value], item: Value, position: Ints = None, /) -> Value:
    at = len(items) if position is None else position.item()
    return [*items[:at], item, *items[at:]]


@op("SplitToSequence", static="split")
def split_to_sequence(xp: Any, x: Value, split: Ints = None, /, *, axis: int = 0, keepdims: int = 1) -> Value:
    if split is None and not keepdims:
        return list(xp.unstack(x, axis=axis))
    each = 1 if split is None else None if split.ndim else int(split)
    edges = accumulate(integers(split) if each is None else [each] * -(-x.shape[axis] // each), initial=0)
    return [x[along(axis, x.ndim, slice(start, end))] for start, end in pairwise(edges)]


@op("ConcatFromSequence")
def concat_from_sequence(xp: Any, items: list[Value], /, *, axis: int, new_axis: int = 0) -> Value:
    return (xp.stack if new_axis else xp.concat)(items, axis=axis)
