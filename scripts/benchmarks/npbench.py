"""NPBench's programs, with only their import of NumPy changed. NPBENCH names a checkout of spcl/npbench."""

import json
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from math import gcd, prod
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import tensorbroker as tb
from benchmarks.measure import PROCESSES, Rounds, Row, Skipped, in_turns, median_of

_LIMIT_SECONDS, _ROUNDS = 20, 5
# At preset L, those in which CuPy beats NumPy. Each line is one process's. The first has all that take gigabytes.
_FASTER_ON_A_CARD = (
    "atax bicg compute gemver gesummv go_fast mlp mvt softmax",
    "arc_distance cholesky2 contour_integral covariance2 doitgen gemm k2mm k3mm stockham_fft",
    "azimint_hist azimint_naive hdiff mandelbrot1 mandelbrot2",
    "correlation covariance",
    "cavity_flow fdtd_2d heat_3d jacobi_2d vadv",
    "conv2d_bias floyd_warshall resnet",
)
_MADE_ON_CARD = 2**24  # elements
# A long program has as many rounds as fit in this time, but two at least.
_ROUNDS_SECONDS, _LEAST_ROUNDS = 0.6, 2
Wait = Callable[[list[Any]], object]


class Program:
    def __init__(self, name: str, preset: str) -> None:
        self.name, self._info = name, json.loads((_checkout() / f"bench_info/{name}.json").read_text())["benchmark"]
        self._stem = _checkout() / "npbench/benchmarks" / self._info["relative_path"] / self._info["module_name"]
        self._data = dict(self._info["parameters"][preset])
        self._written = set(self._info["array_args"])  # until a peer's run has told
        self.placed: dict[tuple[str, Any], Any] = {}
        if start := self._info.get("init"):
            made = self._function(".py", "numpy", start["func_name"])(*map(self._data.get, start["input_args"]))
            self._data |= zip(start["output_args"], made if len(start["output_args"]) > 1 else [made])

    def _function(self, suffix: str, module: str, name: str) -> Callable[..., Any]:
        text = Path(f"{self._stem}{suffix}").read_text().replace("import numpy as np", f"import {module} as np")
        exec(compile(text, self.name, "exec"), names := {})
        return names[name]

    def _original(self, name: str, xp: Any, wait: Wait) -> Any:
        if (name, xp) not in self.placed:
            self.placed[name, xp] = self._new(name, xp, wait)
        return self.placed[name, xp]

    def _new(self, name: str, xp: Any, wait: Wait) -> Any:
        data = self._data[name]
        array = data.make(xp) if isinstance(data, _Recipe) else xp.array(data)
        wait([array, array.sum()])  # it reaches the card at its first use
        return array

    def _fresh(self, name: str, xp: Any, wait: Wait) -> Any:
        return self._new(name, xp, wait)

    def run(self, xp: Any, wait: Wait) -> tuple[float, list[Any]]:
        """Its seconds, and what it returns or writes. Its arrays are in place, and fresh if it writes to them."""
        function = self._function("_numpy.py", xp.__name__, self._info["func_name"])
        arrays = {
            name: (self._fresh if name in self._written else self._original)(name, xp, wait)
            for name in self._info["array_args"]
        }
        given, started = self._data | arrays, time.perf_counter()
        found = function(*map(given.get, self._info["input_args"]))
        results = [*(found if type(found) is tuple else [] if found is None else [found])]
        wait([*results, *given.values()])
        seconds = time.perf_counter() - started
        if xp is not tb.numpy:
            self._written = {x for x in self._written if not xp.array_equal(arrays[x], self._original(x, xp, wait))}
        return seconds, [*results, *[arrays[name] for name in arrays if name in self._written]]

    def first_on_pool(self, xp: Any, wait: Wait) -> float:
        """Checked against the peer by NPBench's own rule, with the strictest of its tolerances."""
        expected = self.run(xp, wait)[1]
        seconds, results = self.run(tb.numpy, _evaluate)
        for result, theirs in zip(results, map(xp.asarray, expected), strict=True):
            ours = xp.asarray(result.numpy(writeable=False) if isinstance(result, tb.Tensor) else result)
            if not (xp.allclose(ours, theirs) or xp.linalg.norm(ours - theirs) < 1e-5 * xp.linalg.norm(theirs)):
                raise AssertionError(f"{self.name} gave a wrong result")
        return seconds

    def seconds(self, xp: Any, wait: Wait) -> float:
        return self.run(xp, wait)[0]


class _Recipe:
    """An input that each library computes for itself, to the same bits, since the host would take minutes."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self.make = make

    def astype(self, dtype: Any) -> "_Recipe":
        return _Recipe(lambda xp: self.make(xp).astype(dtype))


def _from_function(function: Callable[..., Any], shape: tuple[int, ...], dtype: Any) -> Any:
    def make(xp: Any) -> Any:
        return function(*map(xp.array, np.indices(shape, dtype, sparse=True)))

    return make(np) if prod(shape) < _MADE_ON_CARD else _Recipe(make)


class _Generator(np.random.Generator):
    """A large array has the sum, modulo 1, of a draw for its row and one for its column, which is uniform."""

    def random(self, size: tuple[int, ...], dtype: Any = float) -> Any:
        if prod(size) < _MADE_ON_CARD:
            return super().random(size, dtype)
        width = gcd(prod(size), 80_000)
        rows, columns = super().random((prod(size) // width, 1), dtype), super().random(width, dtype)
        return _Recipe(lambda xp: ((xp.array(rows) + xp.array(columns)) % 1).reshape(size))

    def uniform(self, low: float, high: float, size: tuple[int, ...]) -> Any:
        draws = self.random(size)
        return _Recipe(lambda xp: low + (high - low) * draws.make(xp))


class LargeProgram(Program):
    def __init__(self, name: str) -> None:
        with (
            mock.patch("numpy.fromfunction", _from_function),
            mock.patch("numpy.random.default_rng", lambda seed: _Generator(np.random.PCG64(seed))),
        ):
            super().__init__(name, "L")

    def _fresh(self, name: str, xp: Any, wait: Wait) -> Any:
        wait([array := self._original(name, xp, wait) * 1])  # a copy of ours would be made only at its first write
        return array


def _evaluate(values: list[Any]) -> None:
    tb.eval([x for x in values if isinstance(x, tb.Tensor)])


def _checkout() -> Path:
    if "NPBENCH" not in os.environ:
        raise Skipped("NPBENCH does not name a checkout of NPBench")
    return Path(os.environ["NPBENCH"])


def _chosen(names: list[str]) -> list[str]:
    """NPBENCH_ONLY may name some of the programs."""
    return [name for name in names if name in os.environ.get("NPBENCH_ONLY", name).split()]


def run_on_cpu(address: str) -> Iterator[Row]:
    ratios, right = [], 0
    with tb.connect(address, backend="cpu"), warnings.catch_warnings(action="ignore"):
        for name in _chosen(sorted(path.stem for path in _checkout().glob("bench_info/*.json"))):
            program = Program(name, "S")
            try:
                first = program.first_on_pool(np, len)
                sides = partial(program.seconds, tb.numpy, _evaluate), partial(program.seconds, np, len)
                ours, peer = in_turns(*sides, rounds=_ROUNDS)
            except Exception as error:
                print(f"{program.name}: {type(error).__name__}: {error}")
                continue
            ratios.append(ours / peer)
            right += first < _LIMIT_SECONDS
            yield Row(program.name, "ms", ours * 1e3, "NumPy", peer * 1e3, ours / peer)
    yield Row(f"right within {_LIMIT_SECONDS} s", "programs", right, None, None, right, 54)
    median = Rounds(statistics.median(ratios), np.median([ratio.each for ratio in ratios], 0))
    yield Row("median time beside NumPy", "times", median, None, None, median, at_most=3)


_large_program = cache(LargeProgram)


def _on_card() -> tuple[Any, Wait]:
    try:
        import cupy
    except ImportError:
        raise Skipped("CuPy is not installed") from None
    return cupy, lambda _: cupy.cuda.runtime.deviceSynchronize()


def _connect(address: str) -> None:
    warnings.simplefilter("ignore")
    tb.connect(address, backend="gpu")


def _prepare(name: str) -> None:
    """Check a program, which has both sides compile their kernels."""
    program = _large_program(name)
    try:
        program.first_on_pool(*_on_card())
    except AssertionError:  # NumPy decides, but it takes minutes for some programs
        program.first_on_pool(np, len)
    program.seconds(tb.numpy, _evaluate)  # slices are known to move by now, so this run has other plans
    _release(program)


def _timed(name: str) -> list[float]:
    """Our median seconds, and CuPy's, in turns. A short program's first round does not count."""
    program = _large_program(name)
    sides = partial(program.seconds, tb.numpy, _evaluate), partial(program.seconds, *_on_card())
    rounds = [[side() for side in sides]]
    count = max(_LEAST_ROUNDS, min(_ROUNDS + 1, int(_ROUNDS_SECONDS / sum(rounds[0]))))
    rounds += [[side() for side in sides] for _ in range(count - 1)]
    _release(program)
    return [median_of(list(column)) for column in zip(*rounds[-_ROUNDS:])]


def _release(program: Program) -> None:
    program.placed.clear()
    _on_card()[0].get_default_memory_pool().free_all_blocks()


def _large_row(name: str, process: ProcessPoolExecutor) -> Row:
    ours, peer = process.submit(_timed, name).result()
    return Row(f"{name}, speed", "ms", ours * 1e3, "CuPy", peer * 1e3, peer / ours, 0.4)


def run_large(address: str) -> Iterator[Row]:
    """Several processes compile and check at once. Then one program is timed at a time."""
    _checkout()
    speeds, places = [], {}
    with ExitStack() as stack:
        for line in _FASTER_ON_A_CARD:
            process = stack.enter_context(ProcessPoolExecutor(1, PROCESSES, _connect, (address,)))
            places |= dict.fromkeys(_chosen(line.split()), process)
        for checked in [process.submit(_prepare, name) for name, process in places.items()]:
            checked.result()
        for name, process in places.items():
            yield (row := _large_row(name, process))
            speeds.append(row.figure)
    mean = statistics.geometric_mean(speeds)
    yield Row(f"geometric mean of {len(speeds)} beside CuPy", "times", mean, None, None, mean, 1)
