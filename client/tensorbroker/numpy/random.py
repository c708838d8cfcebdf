"""NumPy's `random`.

A generator with a seed gives NumPy's numbers, so NumPy draws them, here. Without a seed nobody can tell the
difference, and the worker makes large draws of the common distributions.
"""

import copy
import math
import os
import sys
from abc import abstractmethod
from collections.abc import Callable
from functools import cache, partial, wraps
from inspect import getmodule
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakSet, ref

import numpy as np

from tensorbroker import random as _on_worker
from tensorbroker._graph import tracing
from tensorbroker._graph.nodes import Drawn
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments
from tensorbroker.numpy._costs import COSTLY
from tensorbroker.numpy._dispatch import from_host, mapped, owner_of, xp
from tensorbroker.numpy._draws import FORMULAS, Source, at_each_call
from tensorbroker.numpy._located import on_host
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.symbolic.symbols import VARYING

_LARGE = 2**12  # NumPy draws fewer elements in less time than it takes to record the worker's ops
_NO_DRAWS = frozenset({"get_state", "seed", "set_state", "spawn"})


@cache
def _is_written_for_numpy(module: str | None) -> bool:
    """Is it an installed library that imports nothing of ours? It may give what it draws to compiled code."""
    names = vars(sys.modules[module]) if module in sys.modules else {}
    imported = [
        getmodule(x) for x in list(names.values()) if type(x) in (ModuleType, FunctionType, MethodType, type)
    ]
    is_installed = any(part.endswith("-packages") for part in Path(names.get("__file__") or "").parts)
    return is_installed and not any(x and x.__name__.startswith("tensorbroker") for x in imported)


def _method(real: Callable[..., Any], own: Callable[..., Any] | None) -> Callable[..., Any]:
    @wraps(real)
    def method(self: Any, *positional: Any, **named: Any) -> Any:
        if _is_written_for_numpy(sys._getframe(1).f_globals.get("__name__")):
            return real(self._real, *positional, **named)
        return own(self, *positional, **named) if own else self._draw(real.__name__, positional, named)

    return method


class _Drawing:
    """A generator of NumPy's class, so that other libraries take it.

    `_real` draws, from the same bits, since NumPy's methods call one another and need its own arrays. It also gives
    the keys for the worker's draws.
    """

    _real: Any
    _seeded_in: Callable[[], tracing.Trace | None] | None = None  # each call of that trace starts from this seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (type(self), self._real, self._has_seed())

    @abstractmethod
    def _has_seed(self) -> bool: ...

    def _restart(self, real: Any, has_seed: bool) -> None:
        """Draw from NumPy's generator `real`, or without one, from fresh entropy."""
        self._real = real
        self._seeded_in = ref(trace) if has_seed and (trace := tracing.current()) else None
        _generators.add(self)

    def shuffle(self, x: Any, *others: Any, **named: Any) -> None:
        if isinstance(x, Tensor):
            x[...] = self.permutation(x, *others, **named)
        elif self._varies_by_call():
            raise Unsupported("a compiled function would shuffle a list or a host array only once: use permutation")
        else:
            self._real.shuffle(x, *others, **named)

    def permutation(self, x: Any, axis: int = 0) -> Any:
        if not (isinstance(x, Tensor) and x.ndim):
            return self._draw("permutation", (x, axis) if axis else (x,), {})
        return xp.take(x, self._draw("permutation", (x.shape[axis],), {}), axis)

    def choice(self, a: Any, *others: Any, axis: int = 0, **named: Any) -> Any:
        if not (isinstance(a, Tensor) and a.ndim):
            return self._draw("choice", (a, *others), named | ({"axis": axis} if axis else {}))
        return xp.take(a, self._draw("choice", (a.shape[axis], *others), named), axis)

    def _varies_by_call(self) -> bool:
        trace = tracing.current()
        return trace is not None and not (self._seeded_in and self._seeded_in() is trace)

    def _draw(self, name: str, positional: Any, named: Any) -> Any:
        if name in FORMULAS and (drawn := self._on_worker(name, positional, named)) is not None:
            return drawn
        if (trace := tracing.current()) is not None:
            return self._in_trace(trace, name, *mapped((positional, named), partial(_constant, name)))
        out = named.get("out")
        result = getattr(self._real, name)(*map(on_host, positional), **{k: on_host(x) for k, x in named.items()})
        if out is not None:
            out[...] = result
            return out
        return from_host(result, owner_of(())) if type(result) is np.ndarray else result

    def _in_trace(self, trace: tracing.Trace, name: str, positional: Any, named: Any) -> Any:
        if not self._varies_by_call():
            return from_host(getattr(self._real, name)(*positional, **named), trace)
        example = None if name in _NO_DRAWS else getattr(copy.deepcopy(self._real), name)(*positional, **named)
        if "out" in named or np.asarray(example).dtype.kind not in "biufc":
            raise Unsupported(f"a compiled function cannot repeat this use of random.{name} at each call")
        return at_each_call(trace, lambda: getattr(self._real, name)(*positional, **named), example)

    def _on_worker(self, name: str, positional: Any, named: Any) -> Any:
        """None unless the worker makes this draw."""
        (place, formula), is_traced = FORMULAS[name], tracing.current() is not None
        size = positional[place] if len(positional) > place else named.get("size")
        shape = () if size is None else _arguments.shape(size)
        given, rest = (
            [x for n, x in enumerate(positional) if n != place],
            {k: named[k] for k in named if k != "size"},
        )
        is_large = is_traced or math.prod(shape) >= max(_LARGE, owner_of(()).local.limit // COSTLY)
        if "out" in named or not is_large or self._has_seed():
            return None
        if any(map(xp.ndim, (*given, *rest.values()))):
            return None
        getattr(type(self._real)(np.random.PCG64(0)), name)(*given[:place], size=1, **rest)  # for its errors
        key = partial(Drawn, self._key_of_call) if is_traced else self._key
        return formula(Source(shape, key), *given, **rest)

    def _key(self) -> int:
        return int.from_bytes(self._real.bytes(8), "little")

    def _key_of_call(self) -> Any:
        if self._has_seed():
            raise ValueError("the generator has been given a seed, so its draws must be traced again")
        return _on_worker.next_key()


def _constant(name: str, argument: Any) -> Any:
    if isinstance(argument, Tensor):
        raise Unsupported(f"NumPy draws random.{name}, so in a compiled function its arguments cannot be arrays")
    return argument.__class__(argument) if type(argument) in VARYING else argument


def _restored(kind: Any, real: Any, has_seed: bool = True) -> Any:
    (made := kind(real._bit_generator))._restart(real, has_seed)
    return made


class Generator(_Drawing, np.random.Generator):
    def __init__(self, bit_generator: Any) -> None:
        self._restart(np.random.Generator(bit_generator), has_seed=True)

    def _restart(self, real: Any, has_seed: bool) -> None:
        super()._restart(real or np.random.default_rng(), has_seed)
        np.random.Generator.__init__(self, self._real.bit_generator)
        self._fresh_stream = None if has_seed else self._stream()

    def _stream(self) -> Any:
        """Drawing leaves this part of PCG64's state alone, and restoring a saved state does not."""
        return self._real.bit_generator.state["state"]["inc"]

    def _has_seed(self) -> bool:
        return self._fresh_stream is None or self._fresh_stream != self._stream()

    def spawn(self, n_children: int) -> list[Any]:
        return [_restored(Generator, child, self._has_seed()) for child in self._real.spawn(n_children)]


class RandomState(_Drawing, np.random.RandomState):
    def __init__(self, seed: Any = None) -> None:
        self._restart(np.random.RandomState(on_host(seed)), has_seed=seed is not None)

    def _restart(self, real: Any, has_seed: bool) -> None:
        if real is None:
            (real := self._real).__init__()  # in place, since it may be NumPy's global one
        super()._restart(real, has_seed)
        np.random.RandomState.__init__(self, real._bit_generator)
        self._fresh_bits = None if has_seed else real._bit_generator

    def _has_seed(self) -> bool:
        """NumPy's own `seed`, which another library may call, clears the seed sequence."""
        bits = self._real._bit_generator
        return bits.seed_seq is None or bits is not self._fresh_bits

    def seed(self, seed: Any = None) -> None:
        if seed is not None:
            self._real.seed(on_host(seed))
        self._restart(None if seed is None else self._real, has_seed=seed is not None)

    def set_state(self, state: Any) -> None:
        self._real.set_state(mapped(state, on_host))
        self._restart(self._real, has_seed=True)

    def rand(self, *shape: int) -> Any:
        return self.random_sample(shape or None)

    def randn(self, *shape: int) -> Any:
        return self.standard_normal(shape or None)

    def ranf(self, size: Any = None) -> Any:
        return self.random_sample(size)

    sample = ranf


def _add_methods() -> None:
    for ours, theirs in ((Generator, np.random.Generator), (RandomState, np.random.RandomState)):
        for name, real in vars(theirs).items():
            if name[0] != "_" and callable(real):
                setattr(ours, name, _method(real, None if (own := getattr(ours, name)) is real else own))


_add_methods()


def default_rng(seed: Any = None) -> Any:
    """A generator. One that has no seed goes its own way in a forked child."""
    if isinstance(seed, Generator):
        return seed
    return _restored(Generator, np.random.default_rng(on_host(seed)), has_seed=seed is not None)


def _part_from_parent() -> None:
    for generator in list(_generators):
        if not generator._has_seed():
            generator._restart(None, has_seed=False)


_generators: WeakSet[_Drawing] = WeakSet()
# This module's own functions draw from NumPy's global generator, as other libraries do.
_global = _restored(RandomState, np.random.mtrand._rand, has_seed=False)
os.register_at_fork(after_in_child=_part_from_parent)
__all__ = list(np.random.__all__)
for _name in set(__all__) - {"Generator", "RandomState", "default_rng"}:
    globals()[_name] = getattr(_global if hasattr(_global, _name) else np.random, _name)
