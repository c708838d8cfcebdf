"""Processes of unchanged sentence-transformers with one line more, beside the same processes on CUDA."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import tensorbroker as tb
from benchmarks import seeded_minilm, sentences
from benchmarks.measure import CLIENTS, Row, cuda_torch, gpu_mebibytes, in_turns, need, settle, start_measuring
from benchmarks.seeded_minilm import TOLERANCE, strict_torch, text
from benchmarks.senders import Script, Senders

_PROCESSES, _ROUND_SECONDS, _WARM_UP_SECONDS = 12, 0.4, 4
_MOST_READINGS = 20
_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or an import that looks for a card would spoil CUDA for the forks
}

Embed = Callable[[str], np.ndarray]


def _embedder(folder: str, device: str) -> Any:
    strict_torch()
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(f"{folder}/sentences", device=device)


def _cases(folder: str) -> dict[int, tuple[str, np.ndarray]]:
    seeded_minilm.save(folder)
    texts = list(map(text, lengths := range(sentences.SHORTEST, sentences.LONGEST + 1)))
    return dict(zip(lengths, zip(texts, _embedder(folder, "cpu").encode(texts, batch_size=8))))


def _on_cuda(folder: str) -> Embed:
    (model := _embedder(folder, "cuda")).encode(text(9))
    return model.encode


def _on_pool(folder: str, address: str) -> Embed:
    tb.connect(address, backend="gpu", op_fallback=False)
    model = _embedder(folder, "cpu")
    model.compile(backend=seeded_minilm.backend(), dynamic=True)
    model.encode(text(9))
    if strict_torch().cuda.is_initialized():
        raise AssertionError("a client has started CUDA")
    return model.encode


def _freed(processes: ExitStack) -> int:
    """The MiB that the card gets back when they end, which includes their contexts."""
    before = gpu_mebibytes()
    processes.close()
    readings = [before, before]
    for _ in range(_MOST_READINGS):
        readings.append(gpu_mebibytes())
        if readings[-1] == readings[-2] < before:
            return before - readings[-1]
        time.sleep(0.3)
    raise AssertionError(f"the card's memory did not fall and then stay the same: {readings} MiB")


def run() -> Iterator[Row]:
    need("sentence_transformers")
    os.environ.update(_ENVIRONMENT)
    CLIENTS.set_forkserver_preload(["sentence_transformers", "transformers.models.bert.modeling_bert", __name__])
    cuda_torch()
    with TemporaryDirectory() as folder, ExitStack() as our_side, ExitStack() as their_side:
        with ProcessPoolExecutor(1, CLIENTS) as helper:
            pool = our_side.enter_context(tb.LocalPool(cpu_workers=0))
            cases = helper.submit(_cases, folder).result()

        def crowd(make_model: Callable[[], Embed]) -> Senders:
            orders = [sentences.lengths(5000, seed).tolist() for seed in range(_PROCESSES)]
            return Senders([Script(make_model, cases, order, TOLERANCE) for order in orders])

        ours = our_side.enter_context(crowd(partial(_on_pool, folder, pool.address)))
        theirs = their_side.enter_context(crowd(partial(_on_cuda, folder)))
        theirs.run(1)
        ours.run(_WARM_UP_SECONDS)
        start_measuring()
        sides = [partial(ours.rate, _ROUND_SECONDS), partial(theirs.rate, _ROUND_SECONDS)]
        settle(sides[0], limit=3)
        mine, peer, alone = in_turns(*sides, partial(theirs.rate, _ROUND_SECONDS, 1), rounds=5, uncounted=1)
        work, peers = f"sentence-transformers, {_PROCESSES} processes", "the same on CUDA"
        yield Row(work, "texts/s", mine, peers, peer, mine / peer, 2)
        # CUDA's MPS lets the processes' kernels overlap, and can make none of them faster than it is alone.
        most = alone * _PROCESSES
        yield Row(work, "texts/s", mine, f"{_PROCESSES} x one alone on CUDA", most, mine / most)
        if unpacked := [stats.unpacked for stats in ours.stats() if stats.unpacked or not stats.packed_calls]:
            raise AssertionError(f"the calls were not packed: {unpacked[0]}")
        peer, mine = _freed(their_side), _freed(our_side)
        yield Row(f"{work}, GPU memory", "MiB", mine, peers, peer, mine / peer, at_most=0.15)
