"""Embedding texts of natural length: on a card beside a server that packs them, and on the CPU beside onnxruntime.

A load is processes x calls in flight.
"""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

import tensorbroker as tb
from benchmarks import encoders, packed_server, sentences
from benchmarks.encoders import BERT_BASE, MINILM, Cases, Encoder
from benchmarks.measure import PROCESSES, Row, check, cpu_session, cuda_torch, interleaved, need, start_measuring
from benchmarks.senders import Script, Senders, rates, seconds_to_reach
from benchmarks.servers import Server

_TARGETS = {
    MINILM: {(12, 1): 0.9, (1, 1): 0.8, (48, 1): 0.8, (4, 64): 0.6},
    BERT_BASE: {(12, 1): 0.85, (1, 1): 0.85, (4, 64): 0.85},
}
_COLD_SECONDS, _WARM_UP_SECONDS, _ROUND_SECONDS = 6, 2, 0.2
_TOLERANCE = 1e-2
_GATHERED, _GATHERINGS = 32, 3


def on_pool(address: str, name: str, awaited: bool) -> Callable[[np.ndarray], Any]:
    model = tb.lookup(name, device=tb.connect(address, backend="gpu", op_fallback=False).device)
    return (lambda ids: model(ids).numpy_async()) if awaited else (lambda ids: model(ids).numpy())


def crowd(
    encoder: Encoder, cases: Cases, make_model: Callable[[], Any], count: int, in_flight: int, pipelined: bool
) -> Senders:
    orders = [sentences.lengths(5000, seed, encoder.median, encoder.longest).tolist() for seed in range(count)]
    return Senders([Script(make_model, cases, order, _TOLERANCE, in_flight, pipelined) for order in orders])


def _start(address: str, stack: ExitStack) -> dict[tuple[Encoder, int], tuple[Senders, Senders]]:
    """Our clients and the peer's, for each encoder and number of calls in flight. All is prepared side by side."""
    servers = {encoder: stack.enter_context(Server(partial(packed_server.serve, encoder))) for encoder in _TARGETS}
    crowds = {}
    with ProcessPoolExecutor(len(_TARGETS), PROCESSES) as helpers:
        for encoder, cases in zip(_TARGETS, helpers.map(partial(encoders.prepare, address=address), _TARGETS)):
            client = partial(packed_server.Client, servers[encoder].address)
            most = {calls: processes for processes, calls in sorted(_TARGETS[encoder])}
            for calls, processes in most.items():
                model = partial(on_pool, address, encoder.name, calls > 1)
                crowds[encoder, calls] = (
                    stack.enter_context(crowd(encoder, cases, model, processes, calls, pipelined=False)),
                    stack.enter_context(crowd(encoder, cases, client, processes, calls, pipelined=True)),
                )
    for starting in (*servers.values(), *(side for sides in crowds.values() for side in sides)):
        starting.ready()
    return crowds


def run(address: str) -> Iterator[Row]:
    need("transformers")
    cuda_torch()
    with ExitStack() as stack:
        crowds = _start(address, stack)
        start_measuring()
        for encoder, loads in _TARGETS.items():
            cold = True
            for (processes, calls), target in loads.items():
                ours, theirs = crowds[encoder, calls]
                # Each load has batches of other sizes, which are planned when first met.
                first = ours.run(_COLD_SECONDS if cold else _WARM_UP_SECONDS, processes)
                mine, peer = rates(ours, theirs, seconds=_ROUND_SECONDS, clients=processes)
                work = f"{encoder.name}, {processes} x {calls}"
                yield Row(work, "texts/s", mine, "a packed server", peer, mine / peer, target)
                if cold:
                    seconds, cold = seconds_to_reach(0.8 * mine, first), False
                    yield Row(f"{work}, 80% of that from cold", "s", seconds, None, None, seconds, at_most=5)


def _padded(texts: list[np.ndarray]) -> dict[str, np.ndarray]:
    longest = max(text.size for text in texts)
    ids = np.concatenate([np.pad(text, ((0, 0), (0, longest - text.size))) for text in texts])
    return sentences.inputs(ids) | {"attention_mask": (ids > 0).astype(ids.dtype)}


def run_on_cpu(address: str) -> Iterator[Row]:
    """Each sentence is a call of its own, and one event loop gathers them."""
    content = sentences.graph().SerializeToString()
    session = cpu_session(content)
    gatherings = [list(map(sentences.sentence, sentences.lengths(_GATHERED, seed))) for seed in range(_GATHERINGS)]

    def padded() -> list[np.ndarray]:
        return [session.run(None, _padded(texts))[0] for texts in gatherings]

    with tb.connect(address, backend="cpu") as client, asyncio.Runner() as runner:
        model = tb.publish("sentences", tb.onnx.load(content))

        async def gather(texts: list[np.ndarray]) -> list[np.ndarray]:
            return await asyncio.gather(*[model(**sentences.inputs(ids)).numpy_async() for ids in texts])

        def gathered() -> list[list[np.ndarray]]:
            return [runner.run(gather(texts)) for texts in gatherings]

        # Each side's threads spin for a while after its last call, and would take the other's cores.
        ours, peer = (seconds * 1e3 / _GATHERINGS for seconds in interleaved(gathered, padded, rounds=5, pause=0.2))
        for texts, answers, batch in zip(gatherings, gathered(), padded()):
            for ids, answer, row in zip(texts, answers, batch):
                (alone,) = session.run(None, sentences.inputs(ids))
                check(answer, alone, 1e-4)
                check(row[None, : ids.size], alone, 1e-4)
        work = f"{_GATHERED} gathered sentences on {client.engine}, time"
    yield Row(work, "ms", ours, "onnxruntime, one padded batch", peer, ours / peer, at_most=1.2)
