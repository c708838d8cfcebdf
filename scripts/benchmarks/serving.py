"""Many clients of a perceptron, beside a bare server that batches whatever waits."""

from collections.abc import Callable, Iterator
from functools import partial

import tensorbroker as tb
from benchmarks import perceptron
from benchmarks.measure import Row, cuda_torch
from benchmarks.senders import Senders, compared, repeating
from benchmarks.servers import Server

_TARGETS = {12: 1.3, 48: 1.3}  # by the number of clients
_WARM_UP_SECONDS = 2


def _crowd(make_model: Callable[[], perceptron.Model]) -> Senders:
    return Senders(repeating(make_model, zip(*perceptron.rows(max(_TARGETS)))))


def run(address: str) -> Iterator[Row]:
    cuda_torch()
    with tb.connect(address, backend="gpu"), Server(perceptron.batching_server) as server:
        perceptron.publish()
        with (
            _crowd(partial(perceptron.on_pool, address)) as ours,
            _crowd(partial(perceptron.on_server, server.address)) as theirs,
        ):
            server.ready()
            yield from compared("perceptron", ours, theirs, "a bare server", _TARGETS, _WARM_UP_SECONDS)
