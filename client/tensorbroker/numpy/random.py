"""NumPy's `random`.

Large draws of the common distributions are made on the worker, and all others by NumPy here.
"""

import math
import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import WeakSet

import numpy as np

from tensorbroker import random as _on_worker
from tensorbroker._graph import tracing
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments
from tensorbroker.numpy._dispatch import from_host, on_host, owner_of, taking, xp
from tensorbroker_protocol.errors import Unsupported

# Which numbers a seed gives depends on this, so it is no setting.
_LARGE = 2**12
# These give what they draw to compiled code, and write to it there, so they get NumPy's arrays.
_HOST_LIBRARIES = frozenset({"pandas", "scipy", "sklearn"})


class _Source:
    """Gives the draws of one shape that a formula is made of."""

    def __init__(self, shape: Any, key: Callable[[], int | None]) -> None:
        self._shape, self._key = shape, key

    def uniform(self, dtype: Any = float) -> Any:
        return taking(_on_worker.uniform(size=self._shape, dtype=np.dtype(dtype), seed=self._key()))

    def normal(self, dtype: Any = float) -> Any:
        return taking(_on_worker.normal(size=self._shape, dtype=np.dtype(dtype), seed=self._key()))

    def exponential(self, dtype: Any = float) -> Any:
        return -xp.log1p(-self.uniform(dtype))

    def integers(self, low: Any, high: Any = None, dtype: Any = int, endpoint: bool = False) -> Any:
        low, high = (0, low) if high is None else (low, high)
        return taking(
            _on_worker.integers(low, int(high) + endpoint, self._shape, dtype=np.dtype(dtype), seed=self._key())
        )


# The place of `size` among each one's arguments, and its formula of the others.
_FORMULAS: dict[str, tuple[int, Callable[..., Any]]] = {
    **dict.fromkeys(["random", "random_sample"], (0, _Source.uniform)),
    **dict.fromkeys(["integers", "randint"], (2, _Source.integers)),
    "standard_normal": (0, _Source.normal),
    "standard_exponential": (0, lambda draw, dtype=float, method="": draw.exponential(dtype)),
    "standard_cauchy": (0, lambda draw: xp.tan(math.pi * (draw.uniform() - 0.5))),
    "uniform": (2, lambda draw, low=0.0, high=1.0: draw.uniform() * (high - low) + low),
    "normal": (2, lambda draw, loc=0.0, scale=1.0: draw.normal() * scale + loc),
    "lognormal": (2, lambda draw, mean=0.0, sigma=1.0: xp.exp(draw.normal() * sigma + mean)),
    "exponential": (1, lambda draw, scale=1.0: draw.exponential() * scale),
    "laplace": (2, lambda draw, loc=0.0, scale=1.0: (draw.exponential() - draw.exponential()) * scale + loc),
    "gumbel": (2, lambda draw, loc=0.0, scale=1.0: loc - xp.log(draw.exponential()) * scale),
    "logistic": (2, lambda draw, loc=0.0, scale=1.0: xp.log(draw.exponential() / draw.exponential()) * scale + loc),
    "rayleigh": (1, lambda draw, scale=1.0: xp.sqrt(2 * draw.exponential()) * scale),
    "weibull": (1, lambda draw, a: draw.exponential() ** (1 / a) if a else draw.uniform() * 0),
    "pareto": (1, lambda draw, a: xp.expm1(draw.exponential() / a)),
}


def _method(real: Callable[..., Any], own: Callable[..., Any] | None) -> Callable[..., Any]:
    @wraps(real)
    def method(self: Any, *positional: Any, **named: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] in _HOST_LIBRARIES:
            return real(self._real, *positional, **named)
        return own(self, *positional, **named) if own else self._draw(real.__name__, positional, named)

    return method


class _Drawing:
    """A generator of NumPy's class, so that other libraries take it.

    `_real` draws, from the same bits, since NumPy's methods call one another and need its own arrays. It also gives
    the keys for the worker's draws.
    """

    _real: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (type(self), self._real)

    def shuffle(self, x: Any, *others: Any, **named: Any) -> None:
        if isinstance(x, Tensor):
            x[...] = self.permutation(x, *others, **named)
        else:
            self._real.shuffle(x, *others, **named)

    def permutation(self, x: Any, axis: int = 0) -> Any:
        if not (isinstance(x, Tensor) and x.ndim):
            return self._draw("permutation", (x, axis) if axis else (x,), {})
        return xp.take(x, self._real.permutation(x.shape[axis]), axis)

    def choice(self, a: Any, *others: Any, axis: int = 0, **named: Any) -> Any:
        if not (isinstance(a, Tensor) and a.ndim):
            return self._draw("choice", (a, *others), named | ({"axis": axis} if axis else {}))
        return xp.take(a, self._draw("choice", (a.shape[axis], *others), named), axis)

    def _draw(self, name: str, positional: Any, named: Any) -> Any:
        real, is_traced = getattr(self._real, name), tracing.current() is not None
        if name in _FORMULAS:
            place, formula = _FORMULAS[name]
            size = positional[place] if len(positional) > place else named.get("size")
            shape, rest = (
                () if size is None else _arguments.shape(size),
                {k: x for k, x in named.items() if k != "size"},
            )
            given = [x for n, x in enumerate(positional) if n != place]
            if (
                "out" not in named
                and (is_traced or math.prod(shape) >= _LARGE)
                and not any(map(xp.ndim, (*given, *rest.values())))
            ):
                getattr(type(self._real)(np.random.PCG64(0)), name)(
                    *given[:place], size=1, **rest
                )  # its own errors
                key = (lambda: None) if is_traced else lambda: int.from_bytes(self._real.bytes(8), "little")
                return formula(_Source(shape, key), *given, **rest)
        if is_traced:
            raise Unsupported(
                f"random.{name} is drawn in this process, so a compiled function would always give the same"
            )
        out = named.get("out")
        result = real(*map(on_host, positional), **{key: on_host(x) for key, x in named.items()})
        if out is not None:
            out[...] = result
            return out
        return from_host(result, owner_of(())) if type(result) is np.ndarray else result


def _restored(kind: Any, real: Any) -> Any:
    (made := kind(real._bit_generator))._real = real
    return made


class Generator(_Drawing, np.random.Generator):
    def __init__(self, bit_generator: Any) -> None:
        super().__init__(bit_generator)
        self._real = np.random.Generator(bit_generator)

    def spawn(self, n_children: int) -> list[Any]:
        return list(map(Generator, self._real.bit_generator.spawn(n_children)))


class RandomState(_Drawing, np.random.RandomState):
    def __init__(self, seed: Any = None) -> None:
        self._real = np.random.RandomState(on_host(seed))
        super().__init__(self._real._bit_generator)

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


def default_rng(seed: Any = None) -> Generator:
    """A generator. One that has no seed goes its own way in a forked child."""
    if isinstance(seed, Generator):
        return seed
    made = Generator(np.random.default_rng(np.asarray(seed) if isinstance(seed, Tensor) else seed).bit_generator)
    if seed is None:
        _unseeded.add(made)
    return made


def seed(seed: Any = None) -> None:
    """Restart the stream of this module's own functions, and NumPy's, from which other libraries draw."""
    np.random.seed(on_host(seed))
    _shared._real = np.random.RandomState() if seed is None else np.random.mtrand._rand
    (_unseeded.add if seed is None else _unseeded.discard)(_shared)


def _part_from_parent() -> None:
    for generator in _unseeded:
        if isinstance(generator, RandomState):
            generator._real.seed()
        else:
            Generator.__init__(generator, np.random.PCG64())


_shared = RandomState()
_unseeded: WeakSet[Generator | RandomState] = WeakSet([_shared])
os.register_at_fork(after_in_child=_part_from_parent)
__all__ = list(np.random.__all__)
for _name in set(__all__) - {"Generator", "RandomState", "default_rng", "seed"}:
    globals()[_name] = getattr(_shared if hasattr(_shared, _name) else np.random, _name)
