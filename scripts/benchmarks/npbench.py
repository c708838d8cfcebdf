"""NPBench's programs, with only their import of NumPy changed. NPBENCH names a checkout of spcl/npbench."""

import json
import os
import signal
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from itertools import count
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

import tensorbroker as tb
from benchmarks.measure import Rounds, Row, Skipped, in_turns

_LIMIT_SECONDS, _ROUNDS = 20, 5
_ATTEMPTS, _COMPILING_SECONDS, _CUT_AGAIN_SECONDS = 3, 1.5, 0.001
_SOURCE = "<NPBench>"
Wait = Callable[[list[Any]], object]


class _Cut(BaseException):
    pass


def _cut(number: int, frame: Any) -> None:
    """Only in the program's own lines, since a library may be halfway through an import."""
    if frame.f_code.co_filename == _SOURCE:
        raise _Cut


class Program:
    def __init__(self, description: Path, preset: str) -> None:
        self.name, self._info = description.stem, json.loads(description.read_text())["benchmark"]
        self._stem = (
            description.parents[1] / "npbench/benchmarks" / self._info["relative_path"] / self._info["module_name"]
        )
        self._data = dict(self._info["parameters"][preset])
        self._written = set(self._info["array_args"])  # until a peer's run has told
        self._unwritten: dict[tuple[str, Any], Any] = {}
        if start := self._info.get("init"):
            made = self._function(".py", "numpy", start["func_name"])(*map(self._data.get, start["input_args"]))
            self._data |= zip(start["output_args"], made if len(start["output_args"]) > 1 else [made])

    def _function(self, suffix: str, module: str, name: str) -> Callable[..., Any]:
        text = Path(f"{self._stem}{suffix}").read_text().replace("import numpy as np", f"import {module} as np")
        exec(compile(text, _SOURCE, "exec"), names := {})
        return names[name]

    def _placed(self, name: str, xp: Any, wait: Wait) -> Any:
        if (array := self._unwritten.get((name, xp))) is None:
            wait([array := xp.array(self._data[name]), array.sum()])  # it reaches the card at its first use
        if name not in self._written:
            self._unwritten[name, xp] = array
        return array

    def run(self, xp: Any, wait: Wait, limit: float = 0) -> tuple[float, list[Any]]:
        """Its seconds, and what it returns or writes. Its arrays are in place, and fresh if it writes to them.

        A run that is cut short at `limit` seconds counts as endless.
        """
        function = self._function("_numpy.py", xp.__name__, self._info["func_name"])
        arrays = {name: self._placed(name, xp, wait) for name in self._info["array_args"]}
        signal.signal(signal.SIGALRM, _cut)
        signal.setitimer(signal.ITIMER_REAL, limit, _CUT_AGAIN_SECONDS)
        given, started = self._data | arrays, time.perf_counter()
        try:
            found = function(*map(given.get, self._info["input_args"]))
            results = [*(found if type(found) is tuple else [] if found is None else [found])]
            wait([*results, *given.values()])
            seconds = time.perf_counter() - started
        except _Cut:
            return inf, []
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        if xp is not tb.numpy:
            self._written = {x for x in self._written if not xp.array_equal(arrays[x], xp.asarray(self._data[x]))}
        return seconds, [*results, *[arrays[name] for name in arrays if name in self._written]]

    def first_on_pool(self, expected: list[Any]) -> float:
        """Checked by NPBench's own rule, with the strictest of its tolerances."""
        seconds, results = self.run(tb.numpy, _evaluate)
        for ours, theirs in zip(map(np.asarray, results), map(np.asarray, expected), strict=True):
            if not (np.allclose(ours, theirs) or np.linalg.norm(ours - theirs) < 1e-5 * np.linalg.norm(theirs)):
                raise AssertionError("a wrong result")
        return seconds

    def beside(self, xp: Any, wait: Wait) -> list[float]:
        """Our median seconds, and the peer's, in turns."""
        return in_turns(lambda: self.run(tb.numpy, _evaluate)[0], lambda: self.run(xp, wait)[0], rounds=_ROUNDS)


def _evaluate(values: list[Any]) -> None:
    tb.eval([x for x in values if isinstance(x, tb.Tensor)])


def programs(preset: str) -> Iterator[Program]:
    """NPBENCH_ONLY may name some of them."""
    if "NPBENCH" not in os.environ:
        raise Skipped("NPBENCH does not name a checkout of NPBench")
    for path in sorted(Path(os.environ["NPBENCH"], "bench_info").glob("*.json")):
        if path.stem in os.environ.get("NPBENCH_ONLY", path.stem).split():
            yield Program(path, preset)


def _small(address: str, backend: str) -> Iterator[Row]:
    ratios, right = [], 0
    with tb.connect(address, backend=backend), warnings.catch_warnings(action="ignore"):
        for program in programs("S"):
            try:
                first = program.first_on_pool(program.run(np, len)[1])
                ours, peer = program.beside(np, len)
            except Exception as error:
                print(f"{program.name}: {type(error).__name__}: {error}")
                continue
            ratios.append(ours / peer)
            right += first < _LIMIT_SECONDS
            yield Row(f"{backend}, {program.name}", "ms", ours * 1e3, "NumPy", peer * 1e3, ours / peer)
    yield Row(f"{backend}, right within {_LIMIT_SECONDS} s", "programs", right, None, None, right, 54)
    median = Rounds(statistics.median(ratios), np.median([ratio.each for ratio in ratios], 0))
    yield Row(
        f"{backend}, median time beside NumPy",
        "times",
        median,
        None,
        None,
        median,
        None,
        3 if backend == "cpu" else None,
    )


def run_on_cpu(address: str) -> Iterator[Row]:
    return _small(address, "cpu")


def run_on_gpu(address: str) -> Iterator[Row]:
    return _small(address, "gpu")


def _beats_numpy(program: Program, xp: Any, wait: Wait) -> bool:
    """The slower of the two may take minutes, so runs are cut short. CuPy keeps the kernels that they made."""
    for limit in (0.25 * 4**number for number in count()):
        bound = min(limit, host := program.run(np, len, limit)[0])
        if any(program.run(xp, wait, bound + _COMPILING_SECONDS)[0] < bound for _ in range(_ATTEMPTS)):
            return True
        if host < inf:
            return False


def run_large(address: str) -> Iterator[Row]:
    try:
        import cupy
    except ImportError:
        raise Skipped("CuPy is not installed") from None
    speeds, on_card = [], (cupy, lambda _: cupy.cuda.runtime.deviceSynchronize())
    with tb.connect(address, backend="gpu"):
        for program in programs("L"):
            if _beats_numpy(program, *on_card):
                try:
                    program.first_on_pool(list(map(cupy.asnumpy, program.run(*on_card)[1])))
                except AssertionError:  # NumPy decides, but it takes minutes for some programs
                    program.first_on_pool(program.run(np, len)[1])
                ours, peer = program.beside(*on_card)
                speeds.append(peer / ours)
                yield Row(f"{program.name}, speed", "ms", ours * 1e3, "CuPy", peer * 1e3, peer / ours, 0.3)
            del program
            cupy.get_default_memory_pool().free_all_blocks()
    mean = statistics.geometric_mean(speeds)
    yield Row(f"geometric mean of {len(speeds)} beside CuPy", "times", mean, None, None, mean, 1)
