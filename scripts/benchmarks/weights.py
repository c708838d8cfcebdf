"""What weights take: 4-bit ones on the device, and any in the client that has loaded them."""

import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import tensorbroker as tb
from benchmarks.measure import Row, in_new_process

_SIDE = 4096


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


def run(address: str) -> Iterator[Row]:
    with tb.connect(address), TemporaryDirectory() as folder:
        (grown, wide), (_, narrow) = (
            in_new_process(_loaded, address, _products(Path(folder, "model.onnx"), 16, in_4_bits))
            for in_4_bits in (False, True)
        )
    yield Row(
        "4-bit weights on the device", "MiB", narrow / 2**20, "float32", wide / 2**20, narrow / wide, None, 0.2
    )
    yield Row("a client's growth after loading 1 GiB", "MiB", grown, None, None, grown, None, 100)
