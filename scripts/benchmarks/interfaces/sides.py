"""The processes that are timed, and the pools that ours call."""

import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import forkserver
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock
from urllib.parse import urlsplit

import numpy as np

import tensorbroker as tb
from benchmarks.interfaces.ours import Calls, Setting
from benchmarks.measure import CLIENTS, PROCESSES
from tensorbroker_protocol.host import keys

# Dozens of processes need these modules, which take longer to import than all else takes to prepare.
_PRELOADED = [
    "torch._dynamo",
    "torch.onnx",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "convnext", "vit", "whisper")),
]
_TURN_SECONDS, _LONG_SECONDS = 0.04, 0.2
_calls: dict[tuple[Any, int], Callable[[], np.ndarray]] = {}  # of this process, by side and batch


class Pool(NamedTuple):
    connection: dict[str, Any]
    port: int


def start_pool(stack: ExitStack, folder: Path, engine: str, transport: str) -> Pool:
    folder.mkdir()
    flags, given = ["--address", f"ipc://{folder}/pool"], {}
    if transport == "TCP":
        keys.write_pair(folder / "pool")
        (folder / "allowed").write_text(f"client user {keys.write_pair(folder / 'user')[1].read_text()}")
        flags = ["--address", "tcp://127.0.0.1:*", "--key", "pool.key", "--allow", "allowed"]
        given = {"key": folder / "user.key", "server_key": folder / "pool.pub"}
    command = [sys.executable, "-m", "tensorbroker", "serve", *flags, "--engine", engine, "--store", "store"]
    pool = subprocess.Popen([*command, "--api", "0"], stdout=subprocess.PIPE, text=True, cwd=folder)
    stack.enter_context(pool)
    stack.callback(pool.terminate)
    said = {}
    for line in pool.stdout:
        said |= {kind: line.split()[-1] for kind in ("serving at", "API at") if kind in line}
        if len(said) == 2:
            return Pool({"address": said["serving at"], **given}, urlsplit(said["API at"]).port)
    raise RuntimeError(f"the pool on {engine} did not start")


def start_importing() -> None:
    CLIENTS.set_forkserver_preload(_PRELOADED)
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        forkserver.ensure_running()


def new_process(uses_cuda: bool = False) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, PROCESSES if uses_cuda else CLIENTS, _quieten)


def _quieten() -> None:
    import torch
    import transformers

    # As the docs advise for clients. A peer asks for its own number of threads.
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", tb.FallbackWarning)


def connect(pool: Pool, backend: str) -> None:
    tb.connect(**pool.connection, backend=backend, timeout=300)


def prepare(
    side: Any, way: Callable[[Setting], Calls], setting: Setting, batches: tuple[int, ...], count: int
) -> list[np.ndarray]:
    """For each batch, the first answers, up to where graphs replay. Those of a training step are its losses."""
    calls = way(setting)
    _calls.update({(side, batch): calls(batch) for batch in batches})
    return [np.array([_calls[side, batch]() for _ in range(count)]) for batch in batches]


def warm(side: Any, batch: int, count: int) -> None:
    for _ in range(count):
        _calls[side, batch]()


def seconds(side: Any, batch: int) -> float:
    """The median of one turn's calls. The first wakes threads and fills caches, and counts only if it is long."""
    call, times, end = _calls[side, batch], [], time.perf_counter() + _TURN_SECONDS
    while (started := time.perf_counter()) < end or (len(times) < 2 and sum(times) < _LONG_SECONDS):
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:] or times)
