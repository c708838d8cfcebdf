"""Five kinds of work through each interface, engine and transport, beside what a user would run instead.

Each has one caller, with a small and a large batch. A figure is our speed over the fastest peer's.
"""

import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tensorbroker as tb
from benchmarks import measure
from benchmarks.interfaces import ours, peers, sides, workloads
from benchmarks.interfaces.workloads import CNN, RERANKER, TRAINING, VIT, WHISPER, Workload
from benchmarks.measure import Row
from tensorbroker_protocol.host.linux import usable_cores

_WAYS = {
    "tb.compile": ours.compiled,
    "ONNX session": ours.session,
    "torch.compile": ours.pytorch,
    "tb.text": ours.text,
    "HTTP": ours.http,
    "tensorbroker.numpy": ours.numpy,
    "PyTorch": peers.eager,
    "CUDA graph": peers.graphed,
    "PyTorch on the CPU": peers.on_cpu,
    "onnxruntime": peers.onnxruntime,
}
_TOLERANCES = {"highest": 1e-3, "float16": 2e-2, "bfloat16": 2e-2}
_CHECKED_CALLS = 12  # after which any program has its graph
_WARMING_CALLS = 24  # more, after which a size has a plan of its own
_SPINNING_SECONDS = 0.05  # for which the threads of a CPU's library keep their cores after a call


class Side(NamedTuple):
    """One of ours, or with no engine, a peer."""

    workload: Workload
    way: str
    backend: str
    engine: str | None = None
    precision: str = "highest"
    transport: str = "ipc"

    @property
    def batches(self) -> tuple[int, int]:
        return self.workload.on_cpu if self.backend == "cpu" else self.workload.on_card

    @property
    def label(self) -> str:
        parts = [self.way, self.engine and f"{self.engine}{' on the CPU' * (self.backend == 'cpu')}"]
        parts += [self.precision != "highest" and self.precision, self.transport != "ipc" and self.transport]
        return ", ".join(filter(None, parts))

    def peers(self) -> list["Side"]:
        if self.backend == "gpu":
            return [Side(self.workload, way, "gpu", None, self.precision) for way in ("PyTorch", "CUDA graph")]
        return [Side(self.workload, "PyTorch on the CPU" if self.workload.trains else "onnxruntime", self.backend)]

    def reference(self) -> "Side":
        return self._replace(precision="highest").peers()[0]


CELLS = [
    Side(VIT, "tb.compile", "gpu", "wgpu"),
    Side(VIT, "tb.compile", "gpu", "torch", "float16"),
    Side(VIT, "ONNX session", "gpu", "torch"),
    Side(VIT, "ONNX session", "gpu", "torch", "float16", "TCP"),
    Side(VIT, "torch.compile", "gpu", "torch", "float16"),
    Side(VIT, "tensorbroker.numpy", "gpu", "torch"),
    Side(VIT, "tensorbroker.numpy", "gpu", "wgpu"),
    Side(VIT, "tb.compile", "cpu", "numpy"),
    Side(VIT, "ONNX session", "cpu", "torch"),
    Side(CNN, "ONNX session", "gpu", "wgpu"),
    Side(CNN, "ONNX session", "gpu", "torch", "float16"),
    Side(CNN, "torch.compile", "gpu", "torch"),
    Side(CNN, "ONNX session", "cpu", "numpy"),
    Side(CNN, "ONNX session", "cpu", "torch"),
    Side(RERANKER, "tb.text", "gpu", "wgpu"),
    Side(RERANKER, "tb.text", "gpu", "torch", "float16"),
    Side(RERANKER, "tb.text", "gpu", "torch", "float16", "TCP"),
    Side(RERANKER, "HTTP", "gpu", "torch", "float16"),
    Side(RERANKER, "ONNX session", "gpu", "torch"),
    Side(RERANKER, "tb.text", "cpu", "torch"),
    Side(WHISPER, "ONNX session", "gpu", "wgpu"),
    Side(WHISPER, "ONNX session", "gpu", "torch"),
    Side(WHISPER, "torch.compile", "gpu", "torch", "float16"),
    Side(WHISPER, "ONNX session", "cpu", "torch"),
    Side(TRAINING, "tb.compile", "gpu", "wgpu"),
    Side(TRAINING, "tb.compile", "gpu", "torch"),
    Side(TRAINING, "tb.compile", "gpu", "torch", "bfloat16", "TCP"),
    Side(TRAINING, "tb.compile", "cpu", "torch"),
]


class Rig(ExitStack):
    """Prepares the cells and their peers, several at a time, and checks their answers."""

    def __init__(self, cells: Sequence[Side]) -> None:
        super().__init__()
        sides.start_importing()
        self.cells, self.processes = cells, {}
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._busy, self._once = threading.Semaphore(max(2, usable_cores() // 3)), threading.RLock()
        self._made: dict[Any, Future] = {}
        self._threads = ThreadPoolExecutor(256)

    def _shared(self, name: Any, make: Callable[..., Any], *arguments: Any) -> Future:
        with self._once:
            return self._made.get(name) or self._made.setdefault(name, self._threads.submit(make, *arguments))

    def _file(self, make: Callable[[Workload, Path], None], workload: Workload) -> Path:
        def write() -> None:
            # All else waits for these files, so they wait for nothing.
            with sides.new_process() as process:
                process.submit(make, workload, folder).result()

        folder = self._folder / workload.name
        self._shared((make, workload.name), write).result()
        return folder

    def _prepare(self, side: Side) -> list[np.ndarray]:
        port = 0
        if side.engine:
            # A pool on wgpu has NumPy for its CPU worker.
            engine = "torch" if side.engine == "torch" else "wgpu"
            name = f"{engine}-{side.transport}"
            pool = self._shared(name, sides.start_pool, self, self._folder / name, engine, side.transport)
        # The peers on the card share one process, since each such must import PyTorch itself.
        uses_cuda = side.backend == "gpu" and not side.engine
        owner = ("process", "CUDA" if uses_cuda else _key(side))
        process = self._shared(owner, lambda: self.enter_context(sides.new_process(uses_cuda))).result()
        if side.engine:
            port = pool.result().port
            process.submit(sides.connect, pool.result(), side.backend).result()
        else:
            process.submit(int).result()  # which starts it
        folder = self._file(workloads.save, side.workload)
        if side.way in ("ONNX session", "onnxruntime"):
            self._file(workloads.export, side.workload)
        setting = ours.Setting(side.workload, folder, side.precision, port)
        count = _CHECKED_CALLS if side.backend == "gpu" else 2
        with nullcontext() if uses_cuda else self._busy:
            answers = process.submit(
                sides.prepare, _key(side), _WAYS[side.way], setting, side.batches, count
            ).result()
        for batch in side.batches if side.engine and side.backend == "gpu" else ():
            process.submit(sides.warm, _key(side), batch, _WARMING_CALLS).result()
        self.processes[_key(side)] = process
        return answers

    def prepare(self) -> list[str]:
        """The sides that failed, which are left out."""
        every = [side for cell in self.cells for side in (cell, cell.reference(), *cell.peers())]
        answers = {_key(side): (side, self._shared(_key(side), self._prepare, side)) for side in every}
        failed = []
        for key, (side, future) in answers.items():
            try:
                for answer, expected in zip(future.result(), answers[_key(side.reference())][1].result()):
                    measure.check(answer, expected, _TOLERANCES[side.precision])
            except Exception:
                failed.append(f"{side.workload.name}, {side.label}")
                print(f"{failed[-1]}:\n{traceback.format_exc()}", flush=True)
                self.processes.pop(key, None)
        return failed

    def _seconds(self, side: Side, batch: int) -> float:
        seconds = self.processes[_key(side)].submit(sides.seconds, _key(side), batch).result()
        time.sleep(_SPINNING_SECONDS * (side.backend == "cpu"))
        return seconds

    def rows(self, rounds: int = 3) -> Iterator[Row]:
        groups: dict[tuple[str, str], list[Side]] = {}
        for cell in self.cells:
            groups.setdefault((cell.backend, cell.workload.name), []).append(cell)
        for (backend, _), cells in sorted(groups.items(), reverse=True):
            every = {_key(side): side for cell in cells for side in (cell, *cell.peers())}
            timed = {key: side for key, side in every.items() if key in self.processes}
            for batch in cells[0].batches:
                turns = [partial(self._seconds, side, batch) for side in timed.values()]
                # A card that has been idle has let go of its graphs.
                for key, side in timed.items():
                    if side.engine == "torch" and backend == "gpu":
                        self.processes[key].submit(sides.warm, key, batch, _CHECKED_CALLS).result()
                times = dict(zip(timed, measure.in_turns(*turns, rounds=rounds, uncounted=int(backend == "gpu"))))
                for cell in cells:
                    theirs = {peer.way: times[_key(peer)] for peer in cell.peers() if _key(peer) in times}
                    if _key(cell) in times and theirs:
                        yield _row(cell, batch, times[_key(cell)], theirs)


def _key(side: Side) -> tuple[Any, ...]:
    return side.workload.name, *side[1:]


def _row(cell: Side, batch: int, seconds: float, theirs: dict[str, float]) -> Row:
    best, *others = sorted(theirs, key=theirs.get)
    name = "".join([*(f"{other} {theirs[other] * 1e3:.3g}, " for other in others), best])
    work = f"{cell.workload.name}, batch {batch}: {cell.label}"
    return Row(work, "ms", seconds * 1e3, name, theirs[best] * 1e3, theirs[best] / seconds)


def run() -> Iterator[Row]:
    """With no card, it runs the cells of the CPU workers."""
    measure.need("transformers", "onnxscript", "onnxruntime", "uvicorn")
    with tb.LocalPool(engine="wgpu") as pool:
        has_card = tb.backends(pool.address)[0].available
    with Rig([cell for cell in CELLS if has_card or cell.backend == "cpu"]) as rig:
        failed = rig.prepare()
        yield from rig.rows()
    if failed:
        raise AssertionError(f"refused or wrong: {'; '.join(failed)}")
