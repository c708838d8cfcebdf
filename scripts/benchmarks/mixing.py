"""Chat and embeddings on one card, beside the bare engine and the packed server as two processes."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import tensorbroker as tb
from benchmarks import decoders, encoders, encoding, packed_server, streams
from benchmarks.encoders import MINILM
from benchmarks.generation import CHAT_STREAMS
from benchmarks.measure import PROCESSES, Row, median_of, need, settle, start_measuring
from benchmarks.senders import Senders
from benchmarks.servers import Server
from benchmarks.streams import Streams

_CLIENTS = (12, 48, 4, 1)
_TARGETS = {(12, "texts"): 2.5, (12, "tokens"): 0.8}
_ROUNDS, _ROUND_SECONDS, _WARM_UP_SECONDS = 5, 0.5, 1.5
_LATE_SECONDS = 0.1  # the crowd starts a little late, and tokens count only while it is sending


def _window(crowd: Senders, chat: Streams, clients: int, seconds: float) -> tuple[float, float]:
    """Texts and tokens a second."""
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(crowd.rate, seconds, clients)
        time.sleep(_LATE_SECONDS)
        tokens = chat.rate(seconds - _LATE_SECONDS)
    return sending.result(), tokens


def _warm_up(crowd: Senders, chat: Streams) -> None:
    """Each load has batches of other sizes, which are planned when first met."""
    with chat.running(CHAT_STREAMS):
        settle(partial(chat.rate, _ROUND_SECONDS / 2), limit=4)
        for clients in _CLIENTS:
            crowd.run(_WARM_UP_SECONDS, clients)
        settle(partial(crowd.rate, _ROUND_SECONDS / 2, _CLIENTS[0]), limit=2)


def _round(crowd: Senders, chat: Streams) -> dict[tuple[int, str], float]:
    """The rate of each kind of work, with each number of clients."""
    with chat.running(CHAT_STREAMS):
        crowd.run(_ROUND_SECONDS / 2, _CLIENTS[0])  # all streams start together, and have spread out by then
        windows = {clients: _window(crowd, chat, clients, _ROUND_SECONDS) for clients in _CLIENTS}
    return {
        (clients, kind): x for clients in sorted(windows) for kind, x in zip(("texts", "tokens"), windows[clients])
    }


def run(address: str) -> Iterator[Row]:
    need("transformers")
    with tb.connect(address, backend="gpu", op_fallback=False), ExitStack() as stack:
        server = stack.enter_context(Server(partial(packed_server.serve, MINILM)))
        with ProcessPoolExecutor(1, PROCESSES) as helper:
            cases = helper.submit(encoders.prepare, MINILM, address)
            sides = streams.start(decoders.SMALL, address, "gpu", [CHAT_STREAMS], stack)

        def crowd(make_model: Callable[[], Any], pipelined: bool) -> Senders:
            return stack.enter_context(
                encoding.crowd(MINILM, cases.result(), make_model, max(_CLIENTS), 1, pipelined)
            )

        ours = crowd(partial(encoding.on_pool, address, MINILM.name, False), pipelined=False), sides.ours
        theirs = crowd(partial(packed_server.Client, server.address), pipelined=True), sides.bare
        _warm_up(*ours)
        server.ready()
        _round(*theirs)
        start_measuring()
        _round(*ours)
        rounds = [(_round(*ours), _round(*theirs)) for _ in range(_ROUNDS)]
        sides.check(sides.ours.texts + sides.bare.texts)
        for clients, kind in rounds[0][0]:
            mine, peer = (median_of([rates[clients, kind] for rates in side]) for side in zip(*rounds))
            work = f"{CHAT_STREAMS} streams beside {clients} client{'s' * (clients > 1)} of MiniLM: {kind}"
            target = _TARGETS.get((clients, kind))
            yield Row(work, f"{kind}/s", mine, "two bare servers", peer, mine / peer, target)
