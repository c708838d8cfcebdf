"""Optimisers. They change nothing in place, so a whole training step can be compiled:

    state = optimiser.init(parameters)
    parameters, state = optimiser.update(parameters, gradients, state)

Parameters are nested dicts, lists and tuples of tensors, and gradients have the same nesting. A state is such a
nesting too, so `tb.save` takes it. The formulas are PyTorch's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from tensorbroker._graph import trees
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api.creation import zeros, zeros_like
from tensorbroker.array_api.elementwise import sqrt

__all__ = ["SGD", "Adam"]


@dataclass(frozen=True)
class SGD:
    learning_rate: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        _check(self, ("learning_rate", "weight_decay"), ("momentum",))

    def init(self, parameters: Any) -> dict[str, Any]:
        return {"velocity": _each(zeros_like, parameters)} if self.momentum else {}

    def update(
        self, parameters: Any, gradients: Any, state: dict[str, Any], *, learning_rate: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        """For a schedule inside `tb.compile`, give `learning_rate` as a tensor or an array."""
        rate = self.learning_rate if learning_rate is None else learning_rate
        if self.weight_decay:
            gradients = _each(lambda p, g: g + self.weight_decay * p, parameters, gradients)
        if self.momentum:
            state = {"velocity": _each(lambda v, g: self.momentum * v + g, state["velocity"], gradients)}
            ahead = (
                _each(lambda v, g: g + self.momentum * v, state["velocity"], gradients) if self.nesterov else None
            )
            gradients = state["velocity"] if ahead is None else ahead
        return _each(lambda p, g: p - g * _like(rate, p), parameters, gradients), state


@dataclass(frozen=True)
class Adam:
    """`weight_decay` is decoupled from the gradient, as in AdamW."""

    learning_rate: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        _check(self, ("learning_rate", "eps", "weight_decay"), ("beta1", "beta2"))

    def init(self, parameters: Any) -> dict[str, Any]:
        leaves: list[Any] = []
        trees.flatten(parameters, leaves)
        steps = zeros((), dtype="int32", device=arguments.tensor(leaves[0]).device if leaves else None)
        return {"steps": steps, "mean": _each(_wide_zeros, parameters), "square": _each(_wide_zeros, parameters)}

    def update(
        self, parameters: Any, gradients: Any, state: dict[str, Any], *, learning_rate: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        """For a schedule inside `tb.compile`, give `learning_rate` as a tensor or an array."""
        rate = self.learning_rate if learning_rate is None else learning_rate
        steps = state["steps"] + 1
        mean = _each(lambda m, g: self.beta1 * m + (1 - self.beta1) * _like(g, m), state["mean"], gradients)
        square = _each(
            lambda s, g: self.beta2 * s + (1 - self.beta2) * abs(_like(g, s)) ** 2, state["square"], gradients
        )

        @cache
        def corrections(dtype: Any) -> tuple[Tensor, Tensor]:
            count = steps.astype(dtype)
            return 1 - self.beta1**count, 1 - self.beta2**count

        def moved(p: Tensor, m: Tensor, s: Tensor) -> Tensor:
            of_mean, of_square = corrections(m.real.dtype)
            change = m / of_mean / (sqrt(s / of_square) + self.eps)
            if self.weight_decay:
                change = change + self.weight_decay * p
            result: Tensor = p - change * _like(rate, m)
            return result.astype(p.dtype, copy=False)

        return _each(moved, parameters, mean, square), {"steps": steps, "mean": mean, "square": square}


def _check(optimiser: object, sizes: tuple[str, ...], fractions: tuple[str, ...]) -> None:
    for name in (*sizes, *fractions):
        value = getattr(optimiser, name)
        if not 0 <= value < (1 if name in fractions else float("inf")):
            raise ValueError(f"{name} must be 0 or more{', and below 1' if name in fractions else ''}, not {value}")


def _wide_zeros(parameter: Tensor) -> Tensor:
    """The square of a small gradient is zero in float16."""
    return zeros_like(parameter, dtype="float32" if parameter.dtype == "float16" else None)


def _like(value: Any, model: Tensor) -> Any:
    return value.astype(model.dtype, copy=False) if hasattr(value, "astype") else value


def _each(function: Callable[..., Tensor], first: Any, *others: Any) -> Any:
    """Apply a function to the tensors in the same place of each nesting."""
    if isinstance(first, dict | list | tuple):
        keys: Any = first.keys() if isinstance(first, dict) else range(len(first))
        for other in others:
            theirs = (
                other.keys()
                if isinstance(other, dict)
                else range(len(other))
                if isinstance(other, list | tuple)
                else None
            )
            if theirs != keys:
                raise ValueError(
                    f"parameters, gradients and state must nest alike: "
                    f"one has {list(keys)}, and one {theirs and list(theirs)}"
                )
        items = [_each(function, first[key], *(other[key] for other in others)) for key in keys]
        return trees.rebuild((type(first), tuple(keys), (None,) * len(items)), iter(items))
    tensors = arguments.tensors([first, *others])
    if len(shapes := {x.shape for x in tensors}) > 1:
        raise ValueError(f"a parameter, its gradient and its state must have one shape, not {sorted(shapes)}")
    return function(*tensors)
