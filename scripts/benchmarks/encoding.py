"""Embedding texts of natural length: on a card beside a server that packs them, and on the CPU beside onnxruntime.

A load is processes x calls in flight.
"""

import asyncio
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec

import numpy as np

import tensorbroker as tb
from benchmarks import encoders, packed_server, sentences
from benchmarks.encoders import BERT_BASE, MINILM, Encoder
from benchmarks.measure import PROCESSES, Row, Skipped, check, cpu_session, cuda_torch, interleaved
from benchmarks.senders import Script, Senders, rates, seconds_to_reach

_TARGETS = {
    MINILM: {(12, 1): 0.9, (1, 1): 0.8, (48, 1): 0.8, (4, 64): 0.6},
    BERT_BASE: {(12, 1): 0.85, (1, 1): 0.85, (4, 64): 0.85},
}
_COLD_SECONDS, _WARM_UP_SECONDS, _ROUND_SECONDS = 7, 2.5, 0.25
_TOLERANCE = 1e-2
_GATHERED, _GATHERINGS = 32, 3

Cases = dict[int, tuple[np.ndarray, np.ndarray]]


def on_pool(address: str, name: str, awaited: bool) -> Callable:
    model = tb.lookup(name, device=tb.connect(address, backend="gpu", op_fallback=False).device)
    return (lambda ids: model(ids).numpy_async()) if awaited else (lambda ids: model(ids).numpy())


def _crowd(
    encoder: Encoder, cases: Cases, make_model: Callable, in_flight: int, pipelined: bool = False
) -> Senders:
    """Enough processes for each of the encoder's loads with this many calls in flight."""
    count = max(processes for processes, calls in _TARGETS[encoder] if calls == in_flight)
    orders = [sentences.lengths(5000, seed, encoder.median, encoder.longest).tolist() for seed in range(count)]
    return Senders([Script(make_model, cases, order, _TOLERANCE, in_flight, pipelined) for order in orders])


def _start(address: str, stack: ExitStack) -> dict[tuple[Encoder, int], tuple[Senders, Senders]]:
    """Our clients and the peer's, for each encoder and number of calls in flight. All is prepared side by side."""
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    servers = {encoder: f"ipc://{folder}/{encoder.name}" for encoder in _TARGETS}
    kinds = sorted({(encoder, calls) for encoder, loads in _TARGETS.items() for _, calls in loads}, reverse=True)
    ours, theirs, processes = {}, {}, []
    for encoder, server in servers.items():
        processes.append(PROCESSES.Process(target=packed_server.serve, args=(encoder, server), daemon=True))
        processes[-1].start()
        stack.callback(processes[-1].kill)
    with ProcessPoolExecutor(2 * len(_TARGETS), PROCESSES) as helpers:
        published = {encoder: helpers.submit(encoders.publish, encoder, address) for encoder in _TARGETS}
        cases = dict(zip(_TARGETS, helpers.map(encoders.cases, _TARGETS)))
        for encoder, calls in kinds:
            client = partial(packed_server.Client, servers[encoder])
            theirs[encoder, calls] = stack.enter_context(_crowd(encoder, cases[encoder], client, calls, True))
        for encoder, calls in kinds:
            published[encoder].result()
            model = partial(on_pool, address, encoder.name, calls > 1)
            ours[encoder, calls] = stack.enter_context(_crowd(encoder, cases[encoder], model, calls))
    for server, process in zip(servers.values(), processes):
        packed_server.wait_for(server, process)
    for crowd in (*ours.values(), *theirs.values()):
        crowd.ready()
    return {kind: (ours[kind], theirs[kind]) for kind in kinds}


def run(address: str) -> Iterator[Row]:
    cuda_torch()
    if find_spec("transformers") is None:
        raise Skipped("transformers is not installed")
    with ExitStack() as stack:
        crowds = _start(address, stack)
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
