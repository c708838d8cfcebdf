"""Text generation beside transformers' `generate`, both in float32 and greedy."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import tensorbroker as tb
from benchmarks import decoders
from benchmarks.measure import Row, cuda_torch, in_new_process, interleaved
from benchmarks.senders import Script, Senders, rates

_TOKENS, _CLIENTS, _SECONDS = 64, 12, 2
_SIDE = 4096


def _writer(start: Callable[[], decoders.Generate]) -> Callable[[np.ndarray], np.ndarray]:
    return partial(_text, start())


def _text(generate: decoders.Generate, prompt: np.ndarray) -> np.ndarray:
    """Its length and its start. Somewhere in all texts two logits tie, and rounding decides between them."""
    tokens = list(generate(prompt.tolist(), _TOKENS))
    return np.array([len(tokens), *tokens[:4]])


def _crowds(address: str, peer: decoders.Generate) -> list[float]:
    prompts = [np.array(decoders.prompt(seed)) for seed in range(2 * _CLIENTS)]
    cases = {seed: (prompt, _text(peer, prompt)) for seed, prompt in enumerate(prompts)}

    def crowd(start: Callable[[], decoders.Generate]) -> Senders:
        orders = [np.roll(list(cases), 2 * number).tolist() for number in range(_CLIENTS)]
        return Senders([Script(partial(_writer, start), cases, order, 0) for order in orders])

    with crowd(partial(decoders.on_pool, address)) as ours, crowd(decoders.on_transformers) as theirs:
        ours.run(6 * _SECONDS)
        return [texts * _TOKENS for texts in rates(ours, theirs, seconds=_SECONDS)]


def _first_and_later(address: str) -> tuple[float, float, float]:
    started = time.perf_counter()
    generate, seconds = decoders.on_pool(address), []
    ready = time.perf_counter() - started
    for seed in range(50, 56):
        started = time.perf_counter()
        list(generate(decoders.prompt(seed), _TOKENS))
        seconds.append(time.perf_counter() - started)
    return ready, seconds[0], statistics.median(seconds[1:])


def run(address: str) -> Iterator[Row]:
    cuda_torch()
    with tb.connect(address, backend="gpu") as client:
        tb.publish("decoder", tb.onnx.load(decoders.exported()))
        on_torch = client.engine == "torch"
    sides, seeds = (decoders.on_pool(address), decoders.on_transformers()), count()
    for seed in range(3):
        ours, expected = (list(side(decoders.prompt(seed), 16)) for side in sides)
        if ours != expected or len(set(ours)) < 4:
            raise AssertionError(f"wrong tokens: {ours} for {expected}")
    works = [lambda side=side: list(side(decoders.prompt(next(seeds) // 2), _TOKENS)) for side in sides]
    ours, peer = (_TOKENS / seconds for seconds in interleaved(*works, rounds=5))
    yield Row("one stream", "tokens/s", ours, "transformers", peer, ours / peer, 1 + on_torch)

    for _ in range(2):  # the first makes the plans for a long cache
        steps = np.diff([time.perf_counter() for _ in sides[0]([1, 2, 3, 4], 1015)]) * 1e3
    late, early = np.median(steps[990:1010]), np.median(steps[3:18])
    yield Row("token 1,000", "ms", late, "token 10", early, late / early, None, 1.5)

    ours, peer = _crowds(address, sides[1])
    yield Row("12 streams", "tokens/s", ours, "12 processes of transformers", peer, ours / peer, 2 + 2 * on_torch)

    ready, first, later = in_new_process(_first_and_later, address)
    yield Row("a new client's connect and lookup", "ms", ready * 1e3, None, None, ready * 1e3)
    yield Row(
        "a new client's first text", "ms", first * 1e3, "its later ones", later * 1e3, first / later, None, 1.2
    )


def _products(path: Path, count: int, in_4_bits: bool) -> Path:
    import onnx

    rng, shape, weights, steps = np.random.default_rng(0), f"K = {_SIDE}, N = {_SIDE}, block_size = 32", {}, ""
    for n in range(count):
        if in_4_bits:
            weights[f"w{n}"] = rng.integers(256, size=(_SIDE, _SIDE // 32, 16), dtype="uint8")
            weights[f"s{n}"] = rng.random(_SIDE**2 // 32, "float32") / 200
            steps += f" x{n + 1} = com.microsoft.MatMulNBits<{shape}>(x{n}, w{n}, s{n})"
        else:
            weights[f"w{n}"] = rng.standard_normal((_SIDE, _SIDE), "float32") / 64
            steps += f" x{n + 1} = MatMul(x{n}, w{n})"
    ports = f"(float[1, {_SIDE}] x0) => (float[1, {_SIDE}] x{count})"
    model = onnx.parser.parse_model(f'<opset_import: ["": 17, "com.microsoft": 1]> m {ports} {{{steps}}}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, path)
    return path


def _loaded(address: str, path: Path) -> tuple[float, int]:
    """The MiB that a client has grown by, and the bytes that the device has."""
    import psutil

    import tensorbroker.onnx._convert  # noqa: F401
    from tensorbroker._transport.broker_link import BrokerLink
    from tensorbroker_protocol.messages.control import GetStatus

    def on_device() -> int:
        time.sleep(1.5)  # a worker reports each second
        used = [worker.usage for worker in link.ask(GetStatus(), 10).workers if worker.usage]
        return sum(usage.device_bytes or usage.published_bytes for usage in used)  # NumPy has no device

    link, resident = BrokerLink(address, may_start=False), psutil.Process().memory_info().rss
    with tb.connect(address):
        before, model = on_device(), tb.onnx.load(path)
        model(np.ones((1, _SIDE), "float32")).numpy()
        return (psutil.Process().memory_info().rss - resident) / 2**20, on_device() - before


def run_weights(address: str) -> Iterator[Row]:
    with tb.connect(address), TemporaryDirectory() as folder:
        (grown, wide), (_, narrow) = (
            in_new_process(_loaded, address, _products(Path(folder, "model.onnx"), 16, in_4_bits))
            for in_4_bits in (False, True)
        )
    yield Row(
        "4-bit weights on the device", "MiB", narrow / 2**20, "float32", wide / 2**20, narrow / wide, None, 0.2
    )
    yield Row("a client's growth after loading 1 GiB", "MiB", grown, None, None, grown, None, 100)
