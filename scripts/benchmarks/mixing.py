"""Chat and embeddings on one card, beside the bare engine and the packed server as two processes."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryDirectory

import tensorbroker as tb
from benchmarks import decoders, encoders, encoding, packed_server, sentences, streams
from benchmarks.encoders import MINILM
from benchmarks.generation import CHAT_STREAMS
from benchmarks.measure import PROCESSES, Row, median_of, need, settle
from benchmarks.senders import Script, Senders
from benchmarks.streams import Streams

_CLIENTS, _ROUNDS, _ROUND_SECONDS = 12, 5, 0.6
_TOLERANCE = 1e-2


def _rates(crowd: Senders, chat: Streams) -> tuple[float, float]:
    """Texts and tokens a second. Tokens count only while the crowd is sending, which starts a little late."""
    texts: list[float] = []
    tokens: list[float] = []

    def texts_beside_chat() -> float:
        with ThreadPoolExecutor(1) as thread:
            sending = thread.submit(crowd.rate, _ROUND_SECONDS)
            time.sleep(_ROUND_SECONDS / 6)
            tokens.append(chat.rate(_ROUND_SECONDS * 5 / 6))
        texts.append(sending.result())
        return texts[-1]

    with chat.running(CHAT_STREAMS):
        settle(partial(chat.rate, _ROUND_SECONDS / 2))
        settle(texts_beside_chat)
        for _ in range(_ROUNDS):
            texts_beside_chat()
    return median_of(texts[-_ROUNDS:]), median_of(tokens[-_ROUNDS:])


def run(address: str) -> Iterator[Row]:
    need("transformers")
    with tb.connect(address, backend="gpu", op_fallback=False), ExitStack() as stack:
        socket = f"ipc://{stack.enter_context(TemporaryDirectory())}/server"
        server = PROCESSES.Process(target=packed_server.serve, args=(MINILM, socket), daemon=True)
        server.start()
        stack.callback(server.kill)
        with ProcessPoolExecutor(2, PROCESSES) as helpers:
            published, cases = (
                helpers.submit(encoders.publish, MINILM, address),
                helpers.submit(encoders.cases, MINILM),
            )
            sides = streams.start(decoders.SMALL, address, "gpu", [CHAT_STREAMS], stack)
        published.result()

        def crowd(make_model: Callable, pipelined: bool) -> Senders:
            orders = [sentences.lengths(5000, seed).tolist() for seed in range(_CLIENTS)]
            scripts = [Script(make_model, cases.result(), order, _TOLERANCE, 1, pipelined) for order in orders]
            return stack.enter_context(Senders(scripts))

        crowds = (
            crowd(partial(encoding.on_pool, address, MINILM.name, False), pipelined=False),
            crowd(partial(packed_server.Client, socket), pipelined=True),
        )
        packed_server.wait_for(socket, server)
        for starting in crowds:
            starting.ready()
        ours, theirs = _rates(crowds[0], sides.ours), _rates(crowds[1], sides.bare)
        sides.check(sides.ours.texts + sides.bare.texts)
    work = f"{CHAT_STREAMS} streams beside {_CLIENTS} clients of MiniLM"
    for unit, mine, peer, target in zip(("texts", "tokens"), ours, theirs, (2.5, 0.8)):
        yield Row(f"{work}: {unit}", f"{unit}/s", mine, "two bare servers", peer, mine / peer, target)
