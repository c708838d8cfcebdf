"""A server for one BERT that lays its texts end to end, as text-embeddings-inference does, and its client.

A request is a text's ids as int32, and its answer is the mean over its tokens as float32. Answers keep their order.
"""

import bisect
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import zmq

from benchmarks import encoders
from benchmarks.encoders import Encoder
from benchmarks.measure import cuda_torch

# A CUDA graph is captured for each pair of these. The tokens' buckets are four to a doubling, in whole tiles.
_TEXTS = (1, 16, 64, 256)
_TOKENS = sorted({64 * int(np.ceil(2 ** (step / 4))) for step in range(33)})
_IDS_AT = _TEXTS[-1] + 8  # a batch's input is its texts' boundaries, and from here their ids
_OVERLAP_TOKENS = 2048  # a smaller batch gains more by growing than by starting behind the one in flight
_SPIN_SECONDS = 0.02  # then it sleeps, and leaves its core to whoever is measured next


class Client:
    def __init__(self, address: str) -> None:
        self._socket = zmq.Context().socket(zmq.DEALER)
        self._socket.connect(address)

    def send(self, ids: np.ndarray) -> None:
        self._socket.send(ids.astype("int32"))

    def receive(self) -> np.ndarray:
        return np.frombuffer(self._socket.recv(), "float32")[None]


def _packed(encoder: Encoder) -> Callable[[Any, Any, Any], None]:
    """The model over packed ids, with seven kernels to a layer. Ids past the last boundary are padding."""
    from benchmarks.triton_kernels import add_layer_norm

    torch, bert = cuda_torch(), encoders.build(encoder).bert.cuda().half()
    embeddings, layers, longest = bert.embeddings, bert.encoder.layer, encoder.longest
    places = embeddings.position_embeddings.weight + embeddings.token_type_embeddings.weight[0]
    siblings = [
        (layer.attention.self.query, layer.attention.self.key, layer.attention.self.value) for layer in layers
    ]
    weights = [torch.cat([part.weight for part in parts]) for parts in siblings]
    biases = [torch.cat([part.bias for part in parts]) for parts in siblings]

    def forward(boundaries: Any, ids: Any, means: Any) -> None:
        tokens = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
        texts = torch.searchsorted(boundaries, tokens, right=True) - 1
        positions = (tokens - boundaries[texts]).clamp(max=longest - 1)
        x = add_layer_norm(embeddings.word_embeddings(ids), places[positions], embeddings.LayerNorm)
        for layer, weight, bias in zip(layers, weights, biases):
            heads = torch.nn.functional.linear(x, weight, bias).view(len(ids), 3, encoder.heads, -1).unbind(1)
            mixed, *_ = torch.ops.aten._flash_attention_forward(
                *heads, boundaries, boundaries, longest, longest, 0.0, False, False
            )
            attended, widening, narrowing = layer.attention.output, layer.intermediate.dense, layer.output
            x = add_layer_norm(attended.dense(mixed.reshape(x.shape)), x, attended.LayerNorm)
            hidden = torch._addmm_activation(widening.bias, x, widening.weight.T, use_gelu=True)
            x = add_layer_norm(narrowing.dense(hidden), x, narrowing.LayerNorm)
        members = (texts == torch.arange(len(means), device=ids.device)[:, None]).half()
        # Attention never writes the padding's rows, and a NaN there would survive its weight of zero.
        torch.div(members @ x.nan_to_num(), boundaries.diff()[:, None].float(), out=means)

    return forward


def _bucket(size: int, buckets: Sequence[int]) -> int:
    return buckets[bisect.bisect_left(buckets, size)]


class _Staging(NamedTuple):
    """One batch's pinned memory, as tensors and as arrays."""

    given: Any
    given_array: np.ndarray
    means: Any
    means_array: np.ndarray
    done: Any


class _Card:
    """The captured graphs, which all read one input and write one output."""

    def __init__(self, encoder: Encoder) -> None:
        torch, self._forward = cuda_torch(), _packed(encoder)
        self._given = torch.zeros(_IDS_AT + _TOKENS[-1], dtype=torch.int32).cuda()
        self._means = torch.zeros(_TEXTS[-1], encoder.width).cuda()
        self._graphs, memory = {}, torch.cuda.graph_pool_handle()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            # The largest goes first, so that the others fit in its temporaries.
            for texts, tokens in itertools.product(reversed(_TEXTS), reversed(_TOKENS)):
                if tokens <= _bucket(min(texts * encoder.longest, _TOKENS[-1]), _TOKENS):
                    arguments = (self._given[: texts + 1], self._given[_IDS_AT:][:tokens], self._means[:texts])
                    self._forward(*arguments)
                    graph = self._graphs[texts, tokens] = torch.cuda.CUDAGraph()
                    graph.capture_begin(memory)
                    self._forward(*arguments)
                    graph.capture_end()
            torch.cuda.synchronize()

    def staging(self) -> _Staging:
        given, means = self._given.cpu().pin_memory(), self._means.cpu().pin_memory()
        return _Staging(given, given.numpy(), means, means.numpy(), cuda_torch().cuda.Event())

    def start(self, staging: _Staging, ends: list[int], ids: bytes) -> None:
        count, total, given = len(ends), ends[-1], staging.given_array
        given[1 : count + 1], given[count + 1 : _IDS_AT] = ends, total
        given[_IDS_AT : _IDS_AT + total] = np.frombuffer(ids, "int32")
        self._given.copy_(staging.given, non_blocking=True)
        self._graphs[_bucket(count, _TEXTS), _bucket(total, _TOKENS)].replay()
        staging.means[:count].copy_(self._means[:count], non_blocking=True)
        staging.done.record()


def serve(encoder: Encoder, address: str) -> None:
    """Two batches are in flight once the card is the slower side."""
    card, socket = _Card(encoder), zmq.Context().socket(zmq.ROUTER)
    socket.bind(address)
    free = [card.staging(), card.staging()]
    flying: deque[tuple[_Staging, list[bytes]]] = deque()
    peers: list[bytes] = []
    texts: list[bytes] = []
    active = time.monotonic()
    while True:
        while flying and flying[0][0].done.query():
            staging, answered = flying.popleft()
            for peer, mean in zip(answered, staging.means_array):
                socket.send(peer, zmq.SNDMORE)
                socket.send(mean.tobytes())
            free.append(staging)
            active = time.monotonic()
        if not free:
            continue
        try:
            while True:
                peers.append(socket.recv(zmq.NOBLOCK))
                texts.append(socket.recv())
        except zmq.Again:
            pass
        if not texts:
            if not flying and time.monotonic() > active + _SPIN_SECONDS:
                socket.poll()
            continue
        ends = list(itertools.accumulate([len(text) // 4 for text in texts[: _TEXTS[-1]]]))
        if not flying or ends[-1] >= _OVERLAP_TOKENS:
            count = bisect.bisect_right(ends, _TOKENS[-1])
            card.start(staging := free.pop(), ends[:count], b"".join(texts[:count]))
            flying.append((staging, peers[:count]))
            del peers[:count], texts[:count]
