"""Random numbers from the worker, and from NumPy at each call of a compiled function."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbroker import random as on_worker
from tensorbroker._graph.nodes import SOURCE, Drawn, Node
from tensorbroker._graph.tracing import Trace
from tensorbroker.numpy._array import ndarray
from tensorbroker.numpy._dispatch import taking, xp
from tensorbroker_protocol.ops.dtypes import NAMES, Array, Spec


class Source:
    """Gives the draws of one shape that a formula is made of."""

    def __init__(self, shape: Any, key: Callable[[], int | Drawn]) -> None:
        self._shape, self._key = shape, key

    def uniform(self, dtype: Any = float) -> Any:
        return taking(on_worker.uniform(size=self._shape, dtype=np.dtype(dtype), seed=self._key()))

    def normal(self, dtype: Any = float) -> Any:
        return taking(on_worker.normal(size=self._shape, dtype=np.dtype(dtype), seed=self._key()))

    def exponential(self, dtype: Any = float) -> Any:
        return -xp.log1p(-self.uniform(dtype))

    def integers(self, low: Any, high: Any = None, dtype: Any = int, endpoint: bool = False) -> Any:
        low, high = (0, low) if high is None else (low, high)
        return taking(
            on_worker.integers(low, int(high) + endpoint, self._shape, dtype=np.dtype(dtype), seed=self._key())
        )


# The place of `size` among each one's arguments, and its formula of the others.
FORMULAS: dict[str, tuple[int, Callable[..., Any]]] = {
    **dict.fromkeys(["random", "random_sample"], (0, Source.uniform)),
    **dict.fromkeys(["integers", "randint"], (2, Source.integers)),
    "standard_normal": (0, Source.normal),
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


class HostDraws(threading.local):
    """The draws that NumPy makes for each call of a trace. All are made, in the program's order, used or not."""

    def __init__(self, draws: list[Callable[[], Any]]) -> None:
        self.draws = draws
        self.results: dict[int, Any] = {}

    def result(self, number: int) -> Array:
        if number not in self.results:
            self.results = dict(enumerate([draw() for draw in self.draws]))
        return np.asarray(self.results.pop(number))


def at_each_call(trace: Trace, draw: Callable[[], Any], example: Any) -> Any:
    """An array in a trace, which has the example's shape and dtype."""
    host: Any = trace.made.setdefault(HostDraws, HostDraws([]))  # type: ignore[arg-type]
    number, example = len(host.draws), np.asarray(example)
    host.draws.append(draw)
    spec = Spec(NAMES[example.dtype], example.shape)
    return ndarray._holding(Node(SOURCE, spec, trace, Drawn(lambda: host.result(number))))
