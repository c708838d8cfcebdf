"""A function's traces: which sizes are symbols in them, and which one serves a call.

An axis becomes a symbol when a second size comes for it, or from the start if a model names it. Axes that have
always been equal share one. An axis of size 0 or 1 never does.
"""

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

from msgspec import Struct

from tensorbroker._graph.nodes import are_small
from tensorbroker._graph.origins import HostData
from tensorbroker._programs.comparison import agree
from tensorbroker._programs.recording import Recording
from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.graph import MAX_SYMBOLS
from tensorbroker_protocol.symbolic.formulas import Guards
from tensorbroker_protocol.symbolic.symbols import LEAST, Fixed, Symbols

_SIGNATURES = 256
# Sizes that a general trace serves are only a few numbers each, and texts come in many lengths.
_SIZES_PER_TRACE = 4
_GENERAL_TRACES = 64

Key = tuple[Any, ...]  # the nesting, and then a Spec for each array and a value for each other leaf
Trace = Callable[[Key, Symbols | None], Recording]
Names = Sequence[Sequence[Any] | None]  # for each array's axes: a number if it is fixed, else a name or None


class Bound(Struct, frozen=True):
    """A trace at one call's sizes."""

    recording: Recording
    values: list[int]  # of its formulas
    sizes: tuple[int, ...]  # for the worker
    specs: list[Spec]
    small: bool
    obstacle: str | None  # why some size that varies is not a symbol
    derived: dict[int, tuple[Spec, HostData]]  # the small inputs that earlier calls have worked out from the sizes


class _General(NamedTuple):
    recording: Recording
    symbols: list[int | None]  # of each axis
    axes: list[int]  # the sizes that it was traced at
    guards: Guards
    obstacle: str | None

    def sizes(self, axes: Sequence[int]) -> list[int] | None:
        """The symbols' values, if it serves these axes."""
        found: dict[int, int] = {}
        for symbol, size, traced in zip(self.symbols, axes, self.axes):
            if size != (traced if symbol is None else found.setdefault(symbol, size)):
                return None
        sizes = list(found.values())
        return sizes if self.guards.hold(sizes) else None


class _Kind:
    """Signatures that differ only in sizes from 2 up. Each list has an item for each such axis."""

    def __init__(self, axes: list[int], names: list[Any]) -> None:
        self.first = axes
        self.varies = [type(name) is not int for name in names]
        self.labels: list[Hashable] = [object() if name is None else name for name in names]
        self.fixed: list[list[Fixed]] = [[] for _ in axes]
        self.general: list[_General] = []
        self.plain: tuple[list[int], Recording] | None = None  # the latest
        self.refusal: str | None = None

    def symbols(self, axes: list[int]) -> tuple[list[int | None], str | None]:
        """Each axis's, now that these sizes have been seen too, and why some that vary have none."""
        self.varies = [old or size != first for old, size, first in zip(self.varies, axes, self.first)]
        labels: dict[Hashable, int] = {}
        self.labels = [labels.setdefault(pair, len(labels)) for pair in zip(self.labels, axes)]
        numbers: dict[Hashable, int] = {}
        symbols: list[int | None] = []
        obstacle = self.refusal
        for size, label, varies, ranges in zip(axes, self.labels, self.varies, self.fixed):
            for fixed in [fixed for fixed in ranges if fixed.low <= size <= fixed.high]:
                varies, obstacle = False, obstacle or _needs_number(fixed)
            symbols.append(numbers.setdefault(label, len(numbers)) if varies and not self.refusal else None)
        if len(numbers) > MAX_SYMBOLS:
            return [None] * len(axes), f"more than {MAX_SYMBOLS} of the function's sizes vary"
        return symbols, obstacle


class Traces:
    def __init__(self, names: Names | None = None) -> None:
        """A model gives `names`. It cannot tell a symbol from a number, so its traces are not compared."""
        self.bound: Cache[Key, Bound] = Cache(_SIGNATURES * _SIZES_PER_TRACE)
        self.by_value: frozenset[int] = frozenset()  # arguments that are constants where they are small host arrays
        self._names = names
        self._kinds: Cache[Key, _Kind] = Cache(_SIGNATURES)
        self._locks: dict[int, threading.RLock] = {}

    def general(self, key: Key) -> Bound | None:
        """A trace that is there already, for sizes that it has not served lately."""
        axes, kind = _axes(key), self._kinds.get(_with_sizes(key, lambda _: None))
        for known in kind.general if kind else ():
            if (sizes := known.sizes(axes)) is not None:
                return self.bound.put(key, _bound(known.recording, sizes, known.obstacle))
        return None

    def find(self, key: Key, trace: Trace) -> Bound:
        # A forked child must not wait for a thread that it does not have.
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            return self.bound.get(key) or self.general(key) or self._keep(key, self._find(key, trace))

    def plainly(self, key: Key, trace: Trace) -> Bound:
        """For a call whose sizes, used as values, raise an error."""
        return self._keep(key, _bound(trace(key, None), (), "a value that is worked out from a size fails"))

    def _keep(self, key: Key, traced: Bound) -> Bound:
        return self.bound.put(key, traced, _SIZES_PER_TRACE)

    def _find(self, key: Key, trace: Trace) -> Bound:
        axes, outline = _axes(key), _with_sizes(key, lambda _: None)
        kind = self._kinds.get(outline) or self._kinds.put(outline, _Kind(axes, self._names_of(key)))
        symbols, obstacle = kind.symbols(axes)
        plain = None
        if given := list({symbol: size for symbol, size in zip(symbols, axes) if symbol is not None}.values()):
            scope = Symbols(given)
            try:
                recording = trace(
                    _with_sizes(key, lambda n: axes[n] if (s := symbols[n]) is None else scope.given[s]), scope
                )
            except Exception as error:
                scope.open = False
                plain = trace(key, None)  # which raises the error that the caller should see
                kind.refusal = obstacle = f"the function cannot be traced with a symbol for a size: {error}"[:200]
            else:
                general = _General(recording, symbols, axes, Guards(scope), obstacle)
                try:
                    plain = None if self._names is not None else self._dissent(kind, general, key, trace)
                finally:
                    scope.open = False
                if plain is None:
                    return _bound(recording, given, self._adopt(kind, general, scope, outline).obstacle)
                kind.refusal = obstacle = "the function traces differently with a symbol for a size"
        kind.plain = (axes, plain or trace(key, None))
        return _bound(kind.plain[1], (), obstacle)

    def _dissent(self, kind: _Kind, general: _General, key: Key, trace: Trace) -> Recording | None:
        """The plain trace for this call, if the general one is not to be trusted."""
        if (
            kind.plain is not None
            and (sizes := general.sizes(kind.plain[0]))
            and agree(general.recording, sizes, kind.plain[1])
        ):
            return None
        plain = trace(key, None)
        return None if agree(general.recording, general.sizes(general.axes) or (), plain) else plain

    def _adopt(self, kind: _Kind, general: _General, scope: Symbols, outline: Key) -> _General:
        obstacle = general.obstacle
        for ranges, symbol in zip(kind.fixed, general.symbols):
            if symbol is not None and (fixed := scope.fixed.get(symbol)) is not None:
                ranges.append(fixed)
                obstacle = obstacle or _needs_number(fixed)
        kind.general.append(general := general._replace(guards=Guards(scope), obstacle=obstacle))
        if len(kind.general) >= _GENERAL_TRACES:
            kind.refusal = "the function takes too many different decisions on its sizes"
        # Earlier sizes take the new trace too, so that they can share batches.
        for key in [key for key in self.bound if _with_sizes(key, lambda _: None) == outline]:
            if general.sizes(_axes(key)) is not None:
                self.bound.discard(key)
        return general

    def _names_of(self, key: Key) -> list[Any]:
        return [
            0 if names is None or type(names[axis]) is int else names[axis]
            for spec, names in zip(key[1:], chain(self._names or (), repeat(None)))
            if type(spec) is Spec
            for axis, size in enumerate(spec.shape)
            if size >= LEAST
        ]


def _bound(recording: Recording, sizes: Sequence[int], obstacle: str | None) -> Bound:
    values, specs = recording.at(sizes)
    needed = tuple([sizes[n] for n in recording.needed])
    return Bound(recording, values, needed, specs, are_small(specs), obstacle, {})


def _axes(key: Key) -> list[int]:
    return [size for leaf in key if type(leaf) is Spec for size in leaf.shape if size >= LEAST]


def _with_sizes(key: Key, size_of: Callable[[int], Any]) -> Key:
    """With another value for each of `_axes`, by its number."""
    leaves, number = list(key), 0
    for position, leaf in enumerate(key):
        if type(leaf) is Spec:
            shape = list(leaf.shape)
            for axis, size in enumerate(shape):
                if size >= LEAST:
                    shape[axis], number = size_of(number), number + 1
            leaves[position] = Spec(leaf.dtype, tuple(shape))
    return tuple(leaves)


def _needs_number(fixed: Fixed) -> str:
    return f"a size is needed as a plain number in {fixed.place}"
