"""The published MiniLM graph on sentences of natural length, beside a server that pads them."""

from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

import tensorbroker as tb
from benchmarks import padding_server, sentences
from benchmarks.measure import Row, cuda_torch
from benchmarks.senders import Script, Senders, compared
from benchmarks.servers import Server

_WARM_UP_SECONDS = 4


class _Setting(NamedTuple):
    precision: Literal["highest", "float16"]
    dtype: str  # the peer's
    tolerance: float
    peer_tolerance: float
    targets: dict[int, float]  # by the number of clients


_SETTINGS = {
    "torch": _Setting("float16", "float16", 1e-2, 2e-2, {12: 0.7, 48: 2}),
    "wgpu": _Setting("highest", "float32", 1e-4, 1e-3, {12: 0.8, 48: 1.8}),
}


def _crowd(make_model: Callable[[], sentences.Model], count: int, tolerance: float) -> Senders:
    orders = [sentences.lengths(5000, seed).tolist() for seed in range(count)]
    return Senders([Script(make_model, sentences.cases(), order, tolerance) for order in orders])


def run(address: str) -> Iterator[Row]:
    cuda_torch()
    with tb.connect(address, backend="gpu") as client, TemporaryDirectory() as folder:
        precision, dtype, tolerance, peer_tolerance, targets = _SETTINGS[client.engine]
        padding_server.save_weights(weights := f"{folder}/weights.npz")
        with Server(partial(padding_server.serve, weights, dtype)) as server:
            tb.publish("sentences", tb.onnx.load(sentences.graph(), precision=precision))
            with (
                _crowd(partial(sentences.on_pool, address), max(targets), tolerance) as ours,
                _crowd(partial(padding_server.client, server.address), max(targets), peer_tolerance) as theirs,
            ):
                server.ready()
                work = f"sentences in {dtype}"
                yield from compared(work, ours, theirs, "a padding server", targets, _WARM_UP_SECONDS)
