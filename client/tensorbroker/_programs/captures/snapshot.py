"""The values that a function's reads lead to, and a quick check that they are still the same.

A walk from the function, its constants and its globals gives each value a path. It notes facts by their paths, and
adds a line to the check for each. The check follows the paths afresh, so it keeps no tensor alive.
"""

import pickle
import random
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence, Set
from contextlib import suppress
from functools import lru_cache
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tensorbroker._graph.tracing import Trace
from tensorbroker._programs.captures import kinds
from tensorbroker._programs.captures.check import Check
from tensorbroker._programs.captures.kinds import ATOMS, BUFFERS, DICTS, SEQUENCES
from tensorbroker._programs.captures.reads import ADDERS, ANY, ITEMS, Name, Reads, Use
from tensorbroker._programs.weights import Weights
from tensorbroker._tensor.storage import Storage, Widened, base_of
from tensorbroker._tensor.tensor import Tensor

_ALL = frozenset({ANY})
_WRITING = frozenset((".", name) for name in ADDERS)
_MEASURING = frozenset((".", name) for name in ("__len__", "dtype", "ndim", "shape", "size"))


class Snapshot:
    """Two with equal `facts` lead to the same traces, but for the `tensors` that those read."""

    def __init__(self) -> None:
        self.facts: dict[str, Any] = {}
        self.own: set[str] = set()  # the paths of the facts that the function itself may change
        self.passing: dict[str, Hashable] = {}  # what must not change during a trace, though it may later
        self.tensors: list[weakref.ref[Storage]] = []
        self.identified: list[weakref.ref[Any]] = []  # the objects whose ids are among the facts
        self.check = Check()  # it may fail though the facts are the same

    def is_like(self, later: "Snapshot") -> bool:
        return self.facts == later.facts and all(ref() is not None for ref in self.identified)


def snapshot(reads: Reads, roots: Sequence[Any], ignored: Collection[str], earlier: Mapping[str, Any]) -> Snapshot:
    """Without the paths that are `ignored`. `earlier` are facts whose copies of arrays may serve again."""
    return _Walk(reads, ignored, earlier).run(roots)


class _Place(NamedTuple):
    path: str
    variable: str  # that has its value in the check
    value: Any
    uses: frozenset[Use] = _ALL
    is_own: bool = False  # may the function itself have changed it?


class _Walk:
    def __init__(self, reads: Reads, ignored: Collection[str], earlier: Mapping[str, Any]) -> None:
        self._reads, self._ignored, self._earlier = reads, ignored, earlier
        self._made = Snapshot()
        self._constant, self._require = self._made.check.constant, self._made.check.require
        self._queue: deque[_Place] = deque()
        self._roots: set[str] = set()
        self._first: dict[int, _Place] = {}  # where each object was met
        self._visited: set[tuple[int, frozenset[Use]]] = set()
        self._bases: dict[int, int] = {}  # the number of each tensor
        self._last_edit = Weights.last_edit

    def run(self, roots: Sequence[Any]) -> Snapshot:
        for number, root in enumerate(roots):
            self._follow(_Place("roots", "roots", roots), f"{{}}[{number}]", root)
        self._roots = {place.path for place in self._queue}
        for name in sorted(self._reads.imports & sys.modules.keys()):
            self._queue.append(_Place(name, self._constant(sys.modules[name]), sys.modules[name]))
        for number, (namespace, names) in self._reads.variables.items():
            self._named(_Place(f"globals{number}", self._constant(namespace), namespace), names, "globals" in names)
        while self._queue:
            try:
                self._visit(self._queue.popleft())
            except Exception:
                # Another thread has just changed it, or it refuses to be looked into. The next call looks again.
                self._require("False")
        return self._made

    def _fact(self, path: str, fact: Any, is_own: bool) -> None:
        self._made.facts[path] = fact
        if is_own:
            self._made.own.add(path)

    def _step(
        self, place: _Place, step: str, value: Any, uses: frozenset[Use] = _ALL, is_own: bool = False
    ) -> _Place:
        variable = self._made.check.assign(step.replace("{}", place.variable, 1))
        return _Place(f"{place.path} {step}", variable, value, uses, is_own or place.is_own)

    def _follow(self, place: _Place, step: str, value: Any, name: Name | None = None, is_own: bool = False) -> None:
        """With a `name`, the value was read only in the ways that the code uses that name."""
        if f"{place.path} {step}" not in self._ignored:
            uses = _ALL if name is None else self._reads.uses.get(name, _ALL)
            self._queue.append(self._step(place, step, value, uses, is_own))

    def _visit(self, place: _Place) -> None:
        path, variable, value, uses, is_own = place
        kind = type(value)  # a symbol, a proxy or a mock has another `__class__`
        if issubclass(kind, Tensor):
            return self._tensor(place)
        if kinds.is_value(kind):
            return self._value(place)
        is_container = issubclass(kind, DICTS + SEQUENCES)
        if (first := self._first.setdefault(id(value), place)) is not place:
            self._require(f"{variable} is {first.variable}")
            self._fact(f"{path} is", first.path, True)  # which path comes first changes as more code runs
        else:
            self._fact(path, kind, is_own)
            if (is_transparent := is_container or kinds.is_transparent(kind)) or path in self._roots:
                self._require(f"type({variable}) is {self._constant(kind)}")
            if not (is_container or path in self._roots):  # an argument that is equal is the same constant
                self._identity(place, is_fact=not is_transparent)
        visit = id(value), uses if is_container or issubclass(kind, (ModuleType, *BUFFERS)) else _ALL
        if visit not in self._visited:
            self._visited.add(visit)
            self._inside(place, kind)

    def _inside(self, place: _Place, kind: type) -> None:
        if issubclass(kind, ModuleType):
            return self._module(place)
        if issubclass(kind, type):
            return self._class(place)
        if kind is FunctionType:
            return self._function(place)
        if issubclass(kind, DICTS + SEQUENCES):
            self._items(place)
        elif issubclass(kind, BUFFERS):
            self._contents(place)
        elif kinds.is_generator(kind) and not issubclass(kind, random.SystemRandom):
            self._made.passing[f"{place.path} state"] = pickle.dumps(place.value)
        elif step := kinds.step_to_cached(place.value):
            self._follow(place, step, _taking(step)(place.value), is_own=True)
        elif step := kinds.step_to_numpy(kind):
            return self._contents(self._step(place, step, _taking(step)(place.value), place.uses))
        for step in kinds.parts(kind):
            if not isinstance(part := _taking(step)(place.value), ModuleType):
                self._follow(place, step, part)
        return self._attributes(place, kind)

    def _value(self, place: _Place) -> None:
        path, variable, value, _, is_own = place
        constant = self._constant(value)
        if type(value) in ATOMS:
            self._require(f"{variable} is {constant}")
        else:
            self._require(f"type({variable}) is type({constant}) and {variable} == {constant}")
        is_inexact = isinstance(value, float | complex | np.inexact)  # 0.0 is not -0.0, and NaN is NaN
        self._fact(path, (type(value), repr(value) if is_inexact else value), is_own)

    def _identity(self, place: _Place, is_fact: bool) -> None:
        """Unless it `is_fact`, another object only makes the next call look again."""
        if type(place.value).__weakrefoffset__:
            self._require(f"{place.variable} is {self._constant(ref := weakref.ref(place.value))}() is not None")
            self._made.identified += [ref] * is_fact
        elif is_fact:
            self._require(f"{place.variable} is {self._constant(place.value)}")
        else:
            self._require(f"id({place.variable}) == {self._constant(id(place.value))}")
        if is_fact:
            self._fact(f"{place.path} id", id(place.value), place.is_own)

    # Tensors. A call reads their present values, and others of the same layout can take their places.

    def _tensor(self, place: _Place) -> None:
        x, base = place.value, base_of(place.value)
        is_traced = type(getattr(base, "owner", None) or base._node.owner) is Trace
        self._identity(place, is_fact=is_traced)
        if is_traced:
            return
        if not x._frozen and type(x) is not Tensor:
            self._require(f"{place.variable}.shape == {self._constant(x.shape)}")
        if not x._frozen and type(base) is Widened:
            self._require(f"({place.variable}._base.bits is None) is {base.bits is None}")
        self._layout(place.path, x, place.is_own)

    def _layout(self, path: str, x: Tensor, is_own: bool) -> None:
        base = base_of(x)
        if type(base) is Widened and base.bits is not None:
            base = base_of(base.bits)
        if (number := self._bases.setdefault(id(base), len(self._bases))) == len(self._made.tensors):
            self._made.tensors.append(weakref.ref(base))
        spec, view = getattr(base, "spec", None) or base._node.spec, None if x._base is None else x._view
        self._fact(path, (type(x), type(x._base) is Widened, x._disposed, spec, view), is_own)
        self._fact(f"{path} base", number, True)
        if not is_own:
            self._made.passing[path] = id(base)

    def _published(self, place: _Place, is_own: bool) -> bool:
        """Two lines check all of it, unless something else has been put in it."""
        branches, tensors, seen = [(place.path, place.value)], [], set()
        for path, branch in branches:
            seen.add(id(branch))
            branch.watched = True
            for key, item in [*branch.items()]:
                if type(item) is Weights and id(item) not in seen:
                    branches.append((f"{path} {key!r}", item))
                elif isinstance(item, Tensor) and item._frozen:
                    tensors.append((f"{path} {key!r}", item))
                else:
                    return False
        self._identity(place, is_fact=False)
        self._require(f"{self._constant(Weights)}.last_edit is {self._constant(self._last_edit)}")
        for path, branch in branches:
            self._fact(f"{path} keys", [*branch], is_own)
        for path, x in tensors:
            self._layout(path, x, is_own)
        return True

    # Containers and arrays.

    def _items(self, place: _Place) -> None:
        path, variable, value, uses, _ = place
        kind, is_own = type(value), place.is_own or ITEMS in self._reads.stored
        if kind is Weights and self._published(place, is_own):
            return
        if f"{path} size" in self._ignored:
            uses = frozenset(use for use in uses if use[0] == "[" and kind in DICTS)
        if not uses or (kind in DICTS + SEQUENCES and uses <= _WRITING):
            return
        if kind in DICTS and all(sign == "[" for sign, _ in uses - _WRITING):
            return self._named(place._replace(is_own=is_own), {key for _, key in uses - _WRITING}, False)
        if value is sys.modules:  # which leads to everything
            return self._named(place, self._reads.program_modules, False)
        self._fact(f"{path} size", len(value), True)
        for step in ("{}", "{}.values()") if issubclass(kind, DICTS) else ("{}",):
            items, source = [*_taking(step)(value)], step.format(variable)
            where = f"{path} {step} of {len(items)}"
            if step == "{}" and {str}.issuperset(map(type, items)):
                self._require(f"[*{source}] == {self._constant(items)}")
                self._fact(where, items, is_own)
            elif ATOMS.issuperset(map(type, items)):
                dump = pickle.dumps(items)  # unlike equality, this tells 1 from 1.0, and -0.0 from 0.0
                self._require(f"{self._constant(pickle.dumps)}([*{source}]) == {self._constant(dump)}")
                self._fact(where, dump, is_own)
            else:
                for number, (name, item) in enumerate(zip(self._made.check.unpack(source, len(items)), items)):
                    if f"{where} {number}" not in self._ignored:
                        self._queue.append(_Place(f"{where} {number}", name, item, _ALL, is_own))

    def _contents(self, place: _Place) -> None:
        path, variable, value, uses, _ = place
        is_own = place.is_own or ITEMS in self._reads.stored
        if isinstance(value, np.ndarray):
            layout = value.shape, value.strides, value.dtype
            self._require(f"({variable}.shape, {variable}.strides, {variable}.dtype) == {self._constant(layout)}")
            self._fact(f"{path} layout", layout, is_own)
            if uses <= _WRITING | _MEASURING:
                return
            if hasattr(value, "_mask"):
                self._follow(place, "{}._mask", value._mask, is_own=is_own)
            if value.dtype.kind in "OT":  # its memory holds only pointers
                return self._follow(place, "{}.ravel().tolist()", value.ravel().tolist(), is_own=is_own)
        if f"{path} bytes" not in self._ignored:
            copy = self._earlier.get(f"{path} bytes")
            if copy is None or not _has_bytes(value, copy):
                copy = np.asarray(value).ravel("K").tobytes()
            self._require(f"{self._constant(_has_bytes)}({variable}, {self._constant(copy)})")
            self._fact(f"{path} bytes", copy, is_own)

    # Whatever has names.

    def _named(self, place: _Place, names: Set[Name], is_open: bool) -> None:
        """Some items of a dict or a namespace, and the absence of the other names. If it is open, all of them."""
        space, stored = place.value, self._reads.stored
        if is_open:
            self._require(f"len({place.variable}) == {len(space)}")
            names = names | {name for name in [*space] if type(name) is str and not name.startswith("__")}
        present = {name: item for name in names if (item := space.get(name, space)) is not space}
        if absent := frozenset(names).difference(present):
            self._require(f"{place.variable}.keys().isdisjoint({self._constant(absent)})")
        for name in sorted(present, key=repr):
            is_own = name in stored or "setattr" in stored
            self._follow(place, f"{{}}[{name!r}]", present[name], None if is_open else name, is_own)

    def _namespace(self, place: _Place, is_open: bool, names: Set[Name] | None = None) -> None:
        self._named(
            self._step(place, "{}.__dict__", place.value.__dict__), names or self._reads.attributes, is_open
        )

    def _module(self, place: _Place) -> None:
        if all(sign == "." and name != "__dict__" for sign, name in place.uses):
            self._namespace(place, False, {name for _, name in place.uses})
        else:
            self._namespace(place, self._reads.opens_module(vars(place.value)))

    def _class(self, place: _Place) -> None:
        if kinds.has_followed_code(kind := place.value):
            self._namespace(place, self._reads.opens(kind.__module__))
            if kinds.has_followed_code(type(kind)):
                self._follow(place, "type({})", type(kind))
            for number, base in enumerate(kind.__bases__):
                if kinds.has_followed_code(base):
                    self._follow(place, f"{{}}.__bases__[{number}]", base)

    def _function(self, place: _Place) -> None:
        function, reads = place.value, self._reads
        if id(code := function.__code__) in reads.codes:
            self._require(f"{place.variable}.__code__ is {self._constant(code)}")
            self._fact(f"{place.path} code", code, place.is_own)
            self._follow(place, "{}.__defaults__", function.__defaults__)
            if code.co_kwonlyargcount:
                self._follow(place, "{}.__kwdefaults__", function.__kwdefaults__)
            for number, name in enumerate(code.co_freevars):
                if name in reads.uses:
                    step = f"{{}}.__closure__[{number}].cell_contents"
                    with suppress(ValueError):  # it is not bound yet, so it was not read
                        self._follow(
                            place, step, function.__closure__[number].cell_contents, name, name in reads.stored
                        )
        if vars(function):
            self._namespace(place, False)

    def _attributes(self, place: _Place, kind: type) -> None:
        value, reads, module = place.value, self._reads, kind.__module__
        if module == "tensorbroker._models.model":
            for name, x in value._weights.items():  # they never change, but must not outlive the model
                self._layout(f"{place.path} {name!r}", x, place.is_own)
            return
        is_open = module.startswith("numpy")  # such as a polynomial, whose code is not followed
        if kinds.has_followed_code(kind):
            self._follow(place, "type({})", kind)
            is_open = reads.opens(module)
            for name in sorted(name for name in _slots(kind) if is_open or name in reads.attributes):
                step, is_own = f"getattr({{}}, {name!r}, ...)", name in reads.stored or "setattr" in reads.stored
                self._follow(place, step, getattr(value, name, ...), None if is_open else name, is_own)
        if (kind.__dictoffset__ or issubclass(kind, threading.local)) and kind is not Weights:
            self._namespace(place, is_open or (kind is SimpleNamespace and reads.opens(module)))


def _slots(kind: type) -> set[str]:
    followed = filter(kinds.has_followed_code, kind.__mro__)
    return {name for base in followed for name, x in [*vars(base).items()] if type(x) is MemberDescriptorType}


def _has_bytes(buffer: Any, copy: bytes) -> bool:
    """`startswith` compares memory in place, where equality would need another copy."""
    flat: Any = np.asarray(buffer).ravel("K")
    return flat.nbytes == len(copy) and copy.startswith(flat)


@lru_cache(64)
def _taking(step: str) -> Callable[[Any], Any]:
    take: Callable[[Any], Any] = eval(f"lambda value: {step.format('value')}")
    return take
