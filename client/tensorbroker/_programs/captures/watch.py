"""A function's traces last for as long as the values that they read stay the same.

If tensors have only been replaced by others of the same layout, the traces take those. After any other change,
the function is traced again.
"""

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

from tensorbroker._programs.captures.kinds import ATOMS
from tensorbroker._programs.captures.reads import Reads
from tensorbroker._programs.captures.snapshot import Snapshot, snapshot
from tensorbroker._programs.compiled import Compiled, Find, Found, Tensors
from tensorbroker._programs.recording import Computed, Output, Recording
from tensorbroker._programs.traces import Key, Trace, Traces
from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.symbolic.symbols import Symbols

_WATCHES = 256
_VALUES = ATOMS | {Output, Computed}

Roots = tuple[Any, ...]  # the function, and the objects among its arguments


class Watching(Compiled):
    """For a function that may read anything. Each choice of objects among its arguments has a watch of its own."""

    def __init__(self, batch: bool, precision: str) -> None:
        super().__init__(Traces(), batch, precision)
        self._usual = _Watch()
        self._watches: Cache[Key, _Watch] = Cache(_WATCHES)

    def __reduce__(self) -> tuple[Any, ...]:
        return Watching, (self._batch, self._precision)

    def _known(self, function: Callable[..., Any], key: Key) -> Found | None:
        watch, roots = (self._usual, (function,)) if key[0] is None else self._watch(function, key)
        traces = watch.state.traces
        bound = traces.bound.get(key) or traces.general(key)
        state = watch.state  # read after the trace, so that it is as new
        if bound and state.traces is traces and state.snapshot and state.snapshot.check.holds(roots):
            return bound, state.tensors
        return None

    def _found(self, function: Callable[..., Any], key: Key, find: Find, trace: Trace) -> Found:
        watch, roots = self._watch(function, key)
        return watch.find(roots, key, find, trace)

    def _watch(self, function: Callable[..., Any], key: Key) -> tuple["_Watch", Roots]:
        objects = tuple([x for x in key[1:] if type(x) is not Spec and type(x[1]) not in ATOMS])
        if not objects:
            return self._usual, (function,)
        watch = self._watches.get(objects) or self._watches.put(objects, _Watch())
        return watch, (function, *[value for _, value in objects])


class _State(NamedTuple):
    """It is replaced whole, so that no thread calls with half of the new weights."""

    traces: Traces
    reads: Reads
    snapshot: Snapshot | None = None  # without one, the traces serve no further call
    tensors: Tensors = ()  # that the traces read, by their numbers
    places: Sequence[int] = ()  # of each of those, among the snapshot's
    returns_objects: bool = False  # which a call would go on returning after others had taken their places


class _Watch:
    _left_last: ClassVar[dict[str, Any]] = {}  # by the last trace of any function

    def __init__(self) -> None:
        self.state = _State(Traces(), Reads())
        self._locks: dict[int, threading.RLock] = {}
        self._left: dict[str, Any] = {}  # the facts of the function's own state, as its last trace left them
        self._counters: set[str] = set()  # the paths that are not watched

    def find(self, roots: Roots, key: Key, find: Find, trace: Trace) -> Found:
        # A forked child must not wait for a thread that it does not have.
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            self.state = self._renewed(roots)
            return find(self.state.traces, key, partial(self._traced, roots, trace)), self.state.tensors

    def _renewed(self, roots: Roots) -> _State:
        state = self.state
        if (old := state.snapshot) is not None:
            if old.check.holds(roots) and all(ref() is not None for ref in state.tensors):
                return state
            new = snapshot(state.reads, roots, self._counters, old.facts)
            if old.is_like(new) and not state.returns_objects:
                return state._replace(snapshot=new, tensors=[new.tensors[place] for place in state.places])
        return _State(Traces(), Reads(), Snapshot())

    def _traced(self, roots: Roots, trace: Trace, key: Key, scope: Symbols | None) -> Recording:
        """Each value is looked at before the code that may read it runs, since another thread may change it."""
        state, reads = self.state, self.state.reads
        facts = dict(state.snapshot.facts) if state.snapshot else {}
        passing: dict[str, Any] = {}

        def look() -> Snapshot:
            nonlocal facts, passing
            now = snapshot(reads, roots, self._counters, facts)
            facts, passing = now.facts | facts, now.passing | passing
            return now

        look()
        recording = reads.note(partial(trace, key, scope), look)
        after = look()
        changed = {path for path, fact in after.facts.items() if facts[path] != fact}
        changed.update(path for path, fact in after.passing.items() if passing[path] != fact)
        self._note_counters(changed & after.own, facts, after)
        tensors, places = _numbered(recording, state.tensors, after)
        lasts = state.snapshot and reads.is_whole and changed <= after.own and -1 not in places
        returns_objects = state.returns_objects or not _VALUES.issuperset(map(type, recording.results))
        self.state = _State(state.traces, reads, after if lasts else None, tensors, places, returns_objects)
        return recording

    def _note_counters(self, changed: set[str], before: dict[str, Any], after: Snapshot) -> None:
        """Functions whose traces all move one counter would set one another off for ever, so it is left alone."""
        self._counters.update(
            path
            for path in changed & self._left.keys()
            if before[path] != self._left[path] and before[path] in _Watch._left_last.values()
        )
        _Watch._left_last = self._left = {path: after.facts[path] for path in changed}


def _numbered(recording: Recording, known: Tensors, now: Snapshot) -> tuple[Tensors, list[int]]:
    """The known tensors and then the recording's, with the place of each in the snapshot, or -1 if it has left."""
    places = {id(tensor): place for place, ref in enumerate(now.tensors) if (tensor := ref()) is not None}
    numbers = {id(ref()): number for number, ref in enumerate(known)}
    tensors = list(known)

    def number_of(tensor: object) -> int | None:
        if id(tensor) in places and id(tensor) not in numbers:
            numbers[id(tensor)] = len(tensors)
            tensors.append(now.tensors[places[id(tensor)]])
        return numbers.get(id(tensor))

    recording.let_go(number_of)
    return tensors, [places.get(id(ref()), -1) for ref in tensors]
