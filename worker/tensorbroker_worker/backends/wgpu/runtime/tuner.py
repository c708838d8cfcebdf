"""Chooses a matmul's tiling by timing a few on the device, once for each class of shapes."""

import contextlib
import hashlib
import json
import threading
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from tensorbroker_protocol.errors import OutOfMemory, Timeout
from tensorbroker_protocol.host import places
from tensorbroker_worker.backends.interface import JobControl, Wanted
from tensorbroker_worker.backends.rows import Inputs
from tensorbroker_worker.backends.subgraph import NodeError
from tensorbroker_worker.backends.wgpu.kernels.matmul import Tiling
from tensorbroker_worker.backends.wgpu.kernels.matmul_tiles import Block, Strip
from tensorbroker_worker.backends.wgpu.runtime.program import DeviceProgram
from tensorbroker_worker.loop.tasks import Signal, Tasks
from tensorbroker_worker.loop.tracing import Trace

_FORMAT = 3
_ROUNDS = 4
# After this many rounds, only the tilings whose time is close to the best are timed again.
_ROUNDS_FOR_ALL, _CLOSE = 2, 1.15
_STEADY_SECONDS = 0.05  # one timing of a product this long has little noise
_DISPATCH_SECONDS = 6e-6  # what a second pass costs beyond its kernel's time, mostly in encoding
_TILES = {"Block": Block, "Strip": Strip}

Measure = Callable[[Sequence[Tiling]], Awaitable[list[float]]]


async def trials(job: JobControl, programs: Sequence[DeviceProgram], scalars: bytes) -> list[float]:
    """Each program's best time by the device's clock, which other clients' work in between does not disturb."""
    best = [float("inf")] * len(programs)
    contenders = list(range(len(programs)))
    for done in range(1, 1 + (_ROUNDS if programs[0].pace.seconds < _STEADY_SECONDS else 1)):
        traces = {number: Trace() for number in contenders}
        for number, trace in traces.items():
            results = await programs[number].run(job.trial(trace), Inputs.of(), scalars, Wanted(keep=()))
            if results.release:
                results.release()
        for number, trace in traces.items():
            kernels = [span for span in await trace.take() if span.stage == "kernel"]
            best[number] = min(best[number], sum(span.end - span.start + _DISPATCH_SECONDS for span in kernels))
        if done >= _ROUNDS_FOR_ALL:
            contenders = [number for number in contenders if best[number] <= _CLOSE * min(best)]
    return best


class Tuner:
    def __init__(self, tasks: Tasks, setting: str, folder: Path) -> None:
        self._tasks = tasks
        self._path = folder / f"tuning-{_FORMAT}-{hashlib.sha256(setting.encode()).hexdigest()[:16]}.json"
        self.known = self._load()
        self._saving = threading.Lock()
        self._under_way: dict[str, Signal[None]] = {}

    async def choose(self, shape_class: str, candidates: Sequence[Tiling], measure: Measure) -> Tiling:
        while shape_class in self._under_way:
            await self._under_way[shape_class]
        if shape_class in self.known:
            return self.known[shape_class]
        if len(candidates) == 1:
            return candidates[0]
        self._under_way[shape_class] = Signal()
        try:
            seconds = await measure(candidates)
            self.known[shape_class] = candidates[seconds.index(min(seconds))]
        except (OutOfMemory, Timeout, NodeError):  # an epilogue may object to the trial's arbitrary data
            return candidates[0]
        finally:
            self._under_way.pop(shape_class).set()
        await self._tasks.in_thread(self._save, dict(self.known))
        return self.known[shape_class]

    def _load(self) -> dict[str, Tiling]:
        """What is remembered. A file that is missing or damaged only means tuning again."""
        try:
            entries = json.loads(self._path.read_text()).items()
            known = {key: Tiling(_TILES[kind](*sizes), splits) for key, (kind, sizes, splits) in entries}
            return {key: tiling for key, tiling in known.items() if tiling.is_valid()}
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            return {}

    def _save(self, known: dict[str, Tiling]) -> None:
        entries = {
            key: (type(tile).__name__, tile, splits) for key, (tile, splits) in (self._load() | known).items()
        }
        with self._saving, contextlib.suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            places.write_atomically(self._path, json.dumps(entries).encode())
