"""NPBench's programs, with only their import of NumPy changed. NPBENCH names a checkout of spcl/npbench."""

import json
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tensorbroker as tb
from benchmarks.measure import Row, Skipped

_LIMIT_SECONDS, _ENOUGH_SECONDS, _ROUNDS = 20, 0.5, 3


class Program:
    def __init__(self, description: Path, preset: str) -> None:
        self.name, self._info = description.stem, json.loads(description.read_text())["benchmark"]
        self._stem = (
            description.parents[1] / "npbench/benchmarks" / self._info["relative_path"] / self._info["module_name"]
        )
        self._data = dict(self._info["parameters"][preset])
        if start := self._info.get("init"):
            made = self._function(".py", "numpy", start["func_name"])(*map(self._data.get, start["input_args"]))
            self._data |= zip(start["output_args"], made if len(start["output_args"]) > 1 else [made])

    def _function(self, suffix: str, module: str, name: str) -> Callable[..., Any]:
        text = Path(f"{self._stem}{suffix}").read_text().replace("import numpy as np", f"import {module} as np")
        exec(compile(text, self.name, "exec"), names := {})
        return names[name]

    def run(self, xp: Any, wait: Callable[[list[Any]], object]) -> tuple[float, list[Any]]:
        """The best seconds of a few runs, each on fresh copies that are in place already, and the results."""
        function, times = self._function("_numpy.py", xp.__name__, self._info["func_name"]), list[float]()
        while len(times) < 2 or (len(times) <= _ROUNDS and sum(times) < _ENOUGH_SECONDS):
            given = self._data | {name: xp.array(self._data[name]) for name in self._info["array_args"]}
            wait([given[name] for name in self._info["array_args"]])
            started = time.perf_counter()
            found = function(*map(given.get, self._info["input_args"]))
            results = [
                *(found if type(found) is tuple else [] if found is None else [found]),
                *map(given.get, self._info["output_args"]),
            ]
            wait([*results, *given.values()])
            times.append(time.perf_counter() - started)
        self.slowest = max(times)
        return min(times), results

    def on_pool(self, expected: list[Any]) -> float:
        """Checked by NPBench's own rule."""
        seconds, results = self.run(
            tb.numpy, lambda values: tb.eval([x for x in values if isinstance(x, tb.Tensor)])
        )
        for ours, theirs in zip(map(np.asarray, results), map(np.asarray, expected), strict=True):
            if not (np.allclose(ours, theirs) or np.linalg.norm(ours - theirs) < 1e-5 * np.linalg.norm(theirs)):
                raise AssertionError("a wrong result")
        return seconds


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
            peer, expected = program.run(np, len)
            try:
                ours = program.on_pool(expected)
            except Exception as error:
                print(f"{program.name}: {type(error).__name__}: {error}")
                continue
            ratios.append(ours / peer)
            right += program.slowest < _LIMIT_SECONDS
            yield Row(f"{backend}, {program.name}", "ms", ours * 1e3, "NumPy", peer * 1e3, ours / peer)
    yield Row(f"{backend}, right within {_LIMIT_SECONDS} s", "programs", right, None, None, right, 54)
    median = statistics.median(ratios)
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


def run_large(address: str) -> Iterator[Row]:
    try:
        import cupy
    except ImportError:
        raise Skipped("CuPy is not installed") from None
    speeds = []
    with tb.connect(address, backend="gpu"):
        for program in programs("L"):
            host, expected = program.run(np, len)
            peer, _ = program.run(cupy, lambda _: cupy.cuda.runtime.deviceSynchronize())
            if peer < host:
                speeds.append(peer / (ours := program.on_pool(expected)))
                yield Row(f"{program.name}, speed", "ms", ours * 1e3, "CuPy", peer * 1e3, peer / ours, 0.3)
            cupy.get_default_memory_pool().free_all_blocks()
    mean = statistics.geometric_mean(speeds)
    yield Row(f"geometric mean of {len(speeds)} beside CuPy", "times", mean, None, None, mean, 1)
