"""On a CPU worker and in NumPy: functions that NumPy has a loop of its own for, and work that keeps coming back."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import tensorbroker as tb
import tensorbroker.numpy as tnp
from benchmarks.measure import Row, Skipped, check, interleaved

_LENGTH = 1_000_000
_STATES = (4_500, 10_000, 70_000, 520_000)
_JUST_TOO_LARGE = 2_100_000  # to stay in the client. The cheapest loops lose most there
_STEPS = 200


def _sliding(name: str, mode: str, xp: Any, signal: Any, taps: Any) -> Any:
    return getattr(xp, name)(signal, taps, mode)


def _added(xp: Any, totals: Any, places: Any, values: Any) -> Any:
    xp.add.at(totals, places, values)
    return totals


def _cases() -> Iterator[tuple[str, Callable[..., Any], list[np.ndarray]]]:
    rng = np.random.default_rng(0)
    for name, mode, length, taps in [
        ("convolve", "full", _LENGTH, 501),
        ("convolve", "same", _LENGTH, 31),
        ("convolve", "same", _LENGTH, 5),
        ("correlate", "valid", _LENGTH, 501),
        ("correlate", "full", 20_000, 20_000),
    ]:
        arrays = [rng.normal(size=length), rng.normal(size=taps)]
        yield f"{name} of {length:,} by {taps:,}, {mode}", partial(_sliding, name, mode), arrays
    for size in (1000, _LENGTH):
        arrays = [np.zeros(size), rng.integers(size, size=_LENGTH), rng.normal(size=_LENGTH)]
        yield f"add.at of {_LENGTH:,} into {size:,}", _added, arrays


def _decay(xp: Any, size: int) -> Any:
    x, total = xp.linspace(0, 1, size), 0.0
    for step in range(_STEPS):
        x = x * 0.99 + 0.01
        total += x[step]
    return total


def _in_place(xp: Any, size: int) -> Any:
    x = xp.linspace(1, 2, size)
    for step in range(_STEPS):
        x += 0.001 * x[step]
    return x[-1]


def _probed_rod(xp: Any, size: int) -> Any:
    u, seen = xp.sin(xp.arange(size) / 9), []
    for _ in range(_STEPS):
        u[1:-1] += 0.2 * (u[2:] - 2 * u[1:-1] + u[:-2])
        seen.append(float(u[size // 2]))
    return seen


def _until_settled(xp: Any, size: int) -> Any:
    target, x = xp.linspace(1, 2, size), xp.zeros(size)
    while xp.abs(target - x).max() > 1e-4:
        x = x + 0.05 * (target - x)
    return x[-1]


def _elimination(xp: Any, size: int) -> Any:
    side = round(size**0.5)
    a = xp.eye(side) * side + xp.cos(xp.arange(side * side)).reshape(side, side)
    for step in range(min(side, _STEPS)):
        a -= xp.outer(a[:, step] / (2 * a[step, step]), a[step])
    return a[-1, -1]


def _relaxing(xp: Any, size: int) -> Callable[..., Any]:
    rates = xp.linspace(1, 20, size)
    return lambda t, y: -rates * y


def _ring(xp: Any, size: int) -> Callable[..., Any]:
    return lambda t, y: 5 * (xp.roll(y, 1) - 2 * y + xp.roll(y, -1))


def _pendulums(xp: Any, size: int) -> Callable[..., Any]:
    return lambda t, y: xp.concatenate([y[size // 2 :], -9.8 * xp.sin(y[: size // 2])])


def _filled(xp: Any, size: int) -> Callable[..., Any]:
    def slopes(t: float, y: Any) -> Any:
        y, found = xp.asarray(y), xp.zeros_like(y)
        found[1:-1] = 5 * xp.diff(y, 2) + y[1:-1] * (1 - y[1:-1])
        return found

    return slopes


def _solved(system: Callable[..., Any], xp: Any, size: int) -> Any:
    try:
        from scipy.integrate import solve_ivp
    except ImportError:
        raise Skipped("SciPy is not installed") from None
    return solve_ivp(system(xp, size), (0, 3), xp.cos(xp.arange(size)) ** 2, t_eval=[3]).y


LOOPS: dict[str, Callable[..., Any]] = {
    "a loop that reads an element of each new array": _decay,
    "a loop that adds one of its elements in place": _in_place,
    "a stencil that is probed at each step": _probed_rod,
    "a loop that tests its greatest error": _until_settled,
    "an elimination that reads each pivot": _elimination,
    "solve_ivp of decays": partial(_solved, _relaxing),
    "solve_ivp of a ring, by roll": partial(_solved, _ring),
    "solve_ivp of pendulums, by concatenate": partial(_solved, _pendulums),
    "solve_ivp of a front, written into zeros": partial(_solved, _filled),
}


def _loop_rows(address: str) -> Iterator[Row]:
    """Each row has a client of its own, so that it gains nothing from the loops before it."""
    for work, function in LOOPS.items():
        for size in (*_STATES, _JUST_TOO_LARGE) if function in (_decay, _in_place) else _STATES:
            with tb.connect(address, backend="cpu"):
                ours, peer = partial(function, tnp, size), partial(function, np, size)
                check(ours(), peer())
                seconds = interleaved(ours, peer, rounds=3)
            ratio = seconds[0] / seconds[1]
            yield Row(f"{work}, {size:,}", "ms", seconds[0] * 1e3, "NumPy", seconds[1] * 1e3, ratio, at_most=10)


def run(address: str) -> Iterator[Row]:
    with tb.connect(address, backend="cpu"):
        for work, function, arrays in _cases():
            ours, peer = partial(function, tnp, *map(tnp.array, arrays)), partial(function, np, *arrays)
            check(ours().numpy(), peer())
            seconds = interleaved(lambda ours=ours: tb.eval(ours()), peer)
            yield Row(work, "ms", seconds[0] * 1e3, "NumPy", seconds[1] * 1e3, seconds[0] / seconds[1], at_most=3)
    yield from _loop_rows(address)
