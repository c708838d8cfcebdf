"""Whether a trace with symbols, at given sizes, computes what a trace with plain numbers does.

A function can tell a symbol from a number if it tries, or depend on state that has changed. Then it keeps its
plain traces.
"""

from collections.abc import Hashable, Sequence
from itertools import count
from typing import Any

import numpy as np

from tensorbroker._graph.nodes import Argument, Captured, Drawn
from tensorbroker._programs.recording import Computed, Output, Recording
from tensorbroker_protocol.ops.dtypes import Array
from tensorbroker_protocol.ops.graph import parse_template
from tensorbroker_protocol.ops.views import View


def agree(general: Recording, sizes: Sequence[int], plain: Recording) -> bool:
    numbers: dict[Hashable, int] = {}
    try:
        ours, theirs = _results(general, sizes, numbers), _results(plain, (), numbers)
        return general.nesting == plain.nesting and all(map(_same, ours, theirs))
    except (ArithmeticError, ValueError, TypeError, IndexError):
        return False


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return _content(first) == _content(second)
    return type(first) is type(second) and bool(first == second or (first != first and second != second))


def _results(recording: Recording, sizes: Sequence[int], numbers: dict[Hashable, int]) -> list[Any]:
    """With a number for each tensor, which is the same for those that are computed alike."""
    values, _ = recording.at(sizes)
    graph = parse_template(recording.structure).at([sizes[symbol] for symbol in recording.needed])
    keys: dict[int, Hashable] = {index: ("weight", n) for index, n in zip(graph.inputs, recording.weights)}
    keys.update((graph.inputs[place], ("numbered", number)) for place, number in recording.numbered)
    draws = count()
    for place, origin in recording.sources:
        key: Hashable
        match origin:
            case Argument(position):
                key = ("argument", position)
            case Captured(tensor):
                key = ("captured", id(tensor))
            case Drawn():
                key = ("drawn", next(draws))
            case _:
                key = _content(origin.at(values) if isinstance(origin, Computed) else origin.array)
        keys[graph.inputs[place]] = key
    for index, offset in graph.scalar_offsets.items():
        keys[index] = _content(np.ndarray((), graph.nodes[index].spec.dtype, recording.scalars, offset))
    own: list[int] = []
    for index, (op, attrs, operands, spec) in enumerate(graph.nodes):
        if op == "view" and graph.nodes[operands[0]].spec == spec and attrs.covers(spec.size):
            own.append(own[operands[0]])
            continue
        key = keys.get(index) or (op, _spelled(attrs), *[own[operand] for operand in operands])
        own.append(numbers.setdefault((spec, key), len(numbers)))
    return [
        Output(own[graph.outputs[x.position]]) if type(x) is Output else x.at(values) if type(x) is Computed else x
        for x in recording.results
    ]


def _content(array: Array) -> Hashable:
    return array.dtype, array.shape, array.tobytes()


def _spelled(attrs: Any) -> Any:
    """One spelling for each view."""
    if type(attrs) is not View:
        return attrs
    return (attrs.shape, *attrs.runs(), attrs.offset) if attrs.size else attrs.shape
