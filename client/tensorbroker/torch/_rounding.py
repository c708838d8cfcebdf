"""Decides where floats of 16 bits, which are held in float32, lose the digits that their dtype lacks.

That is only where a result would show that they had not: before an op whose result jumps, such as a comparison,
at an output, and where what a cast gave is used in another dtype. So the squares in a norm do not overflow, and
the casts around each of a model's norms cost nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorbroker._models.aten.table import HALVES, Kind
from tensorbroker._models.graph import Named, names_in


class _Unrounded(NamedTuple):
    dtype: str
    by_cast: bool


class Rounding:
    """`add_rounding` adds a node that rounds a value to a dtype."""

    def __init__(self, add_rounding: Callable[[Named, str], Named]) -> None:
        self._add_rounding = add_rounding
        self._unrounded: dict[str, _Unrounded] = {}
        self._rounded: dict[str, Named] = {}

    def operands(self, argument: Any, kind: Kind, dtype: str | None) -> Any:
        """As they must be for an op of this kind, whose result has this dtype."""
        if type(argument) is tuple:
            return tuple([self.operands(item, kind, dtype) for item in argument])
        if type(argument) is not Named or (state := self._unrounded.get(argument.name)) is None:
            return argument
        if dtype == state.dtype or dtype is None:
            is_needed = kind == "jumping"
        else:
            is_needed = kind == "jumping" or state.by_cast or dtype not in ("float32", "float64")
        if is_needed and argument.name not in self._rounded:
            self._rounded[argument.name] = self._add_rounding(argument, state.dtype)
        return self._rounded[argument.name] if is_needed else argument

    def note(self, result: Named, dtype: str | None, kind: Kind, arguments: Any, sources: Sequence[Any]) -> None:
        """`sources` are the dtypes of the op's tensors, and the types of its other operands."""
        if dtype not in HALVES:
            return
        states = [self._unrounded[name] for name in names_in(arguments) if name in self._unrounded]
        if kind == "casting" and not {dtype, "bool"}.issuperset(sources):
            self._unrounded[result.name] = _Unrounded(dtype, True)
        elif kind in ("smooth", "jumping"):
            self._unrounded[result.name] = _Unrounded(dtype, False)
        elif states or not {dtype, "bool", "int64", int, bool, type(None)}.issuperset(sources):
            self._unrounded[result.name] = _Unrounded(dtype, any(state.by_cast for state in states))
