"""The table of ops, and what its rows share.

A row is a function of a namespace, the op's inputs by position, and its attributes by name. Its signature says
what it supports. It may also name `version`, `outputs` (their count), `device` and `is_whole`.
"""

import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensorbroker._models.narrow import NARROW
from tensorbroker._models.shared.values import Value as Value
from tensorbroker_protocol.symbolic.symbols import Size

F = TypeVar("F", bound=Callable[..., Any])
Ints = Any  # a tuple of integers as an attribute, or a host array of them as an input
Objects = Callable[[Sequence[str], Sequence[str]], str | None]

OLDEST_OPSET = 9
NEWEST_OPSET = 29
DTYPES = {
    **{1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool"},
    **{10: "float16", 11: "float64", 12: "uint32", 13: "uint64"},
    **{number: kind.held_as for number, kind in NARROW.items()},
}
CHANNEL_AFFINE = "folded BatchNormalization"  # made at load, where its statistics are constant
_EXTRAS = frozenset({"version", "outputs", "device", "is_whole"})


class Op(NamedTuple):
    function: Callable[..., Any]
    on_host: bool
    static: frozenset[int]
    kept: Container[int]
    shape_only: frozenset[int]
    attributes: frozenset[str]
    extras: frozenset[str]
    inputs: float
    choices: Mapping[str, tuple[Any, ...]]
    size: Callable[..., int] | None
    without: Mapping[int, str]
    objects: Objects | None

    def objection(self, attributes: Mapping[str, Any], inputs: Sequence[str], outputs: Sequence[str]) -> str | None:
        if self.objects and (ports := self.objects(inputs, outputs)):
            return ports
        for name, allowed in self.choices.items():
            values = attributes.get(name, ())
            if wrong := [v for v in (values if isinstance(values, tuple) else [values]) if v not in allowed]:
                return f"{name}={wrong[0]!r}"
        given = [position for position, name in enumerate(inputs) if name]
        if unwanted := [self.without[position] for position in given if position in self.without]:
            return f"the input {unwanted[0]}"
        return f"{given[-1] + 1} inputs" if given and given[-1] >= self.inputs else None


TABLE: dict[str, Op] = {}


def op(
    *names: str,
    host: bool = False,
    static: str = "",
    kept: str = "",
    shape_only: str = "",
    without: str = "",
    forwards: Callable[..., Any] | None = None,
    size: Callable[..., int] | None = None,
    objects: Objects | None = None,
    **choices: Any,
) -> Callable[[F], F]:
    """`host`: it works with NumPy as its namespace too, if `size` of its inputs is not too large a result.

    Inputs come as tensors, except those that are named: `static` ones as host arrays, `kept` ones wherever they
    are, and `shape_only` ones too, which do not keep the op off the host. It runs only `without` others.
    `objects` says what it cannot do with a node's inputs and outputs, given their names.
    `choices` are the values that attributes may have, and `forwards` is a function whose attributes it takes as
    well. Where an attribute has become an input in a later opset, the one parameter serves for both.
    """

    def register(function: F) -> F:
        parameters = list(inspect.signature(function).parameters.values())[1:]
        inputs = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        named = frozenset(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
        if forwards is not None:
            named |= {p.name for p in inspect.signature(forwards).parameters.values() if p.kind is p.KEYWORD_ONLY}
        most = float("inf") if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(inputs)
        statics, shapes = (frozenset(map(inputs.index, text.split())) for text in (static, shape_only))
        # A name that is not among the single inputs is that of all the rest.
        as_given = range(len(inputs), 2**31) if kept and kept not in inputs else [*map(inputs.index, kept.split())]
        unwanted = {inputs.index(name): name for name in without.split()}
        for name in names:
            TABLE[name] = Op(
                function,
                host,
                statics,
                as_given,
                shapes,
                named - _EXTRAS,
                named & _EXTRAS,
                most,
                choices,
                size,
                unwanted,
                objects,
            )
        return function

    return register


def integers(value: Ints) -> list[Any]:
    return [] if value is None else [x if type(x) is Size else int(x) for x in _items(value)]


def _items(value: Ints) -> Any:
    """NumPy would turn a tuple's symbols into numbers."""
    return value if type(value) is tuple else np.ravel(value)


def widened(xp: Any, x: Value, least: int = 1) -> Value:
    """float16 as float32, or any float as float64 if `least` is that dtype's number."""
    return xp.astype(x, np.promote_types(x.dtype, DTYPES[least or 1])) if x.dtype.kind == "f" else x
