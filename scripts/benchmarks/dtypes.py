"""Narrow dtypes on the CPU worker, beside float32: one product, and a published model."""

import tempfile
from collections.abc import Iterator

import numpy as np

import tensorbroker as tb
from benchmarks import sentences
from benchmarks.measure import Row, check, interleaved


def run(address: str) -> Iterator[Row]:
    with tb.connect(address, backend="cpu"):
        yield from _products()
        yield from _files()


def _products() -> Iterator[Row]:
    rng, works = np.random.default_rng(0), {}
    for dtype in ("float32", "float16", "int8", "uint8", "int32"):
        a, b = (rng.integers(-128, 128, shape) for shape in ((256, 512), (512, 512)))
        a, b = (x.astype(dtype) / 64 if dtype.startswith("float") else x.astype(dtype) for x in (a, b))
        x, y = tb.asarray(a), tb.asarray(b)
        check((x @ y).numpy().astype(float), (a @ b).astype(float), 1e-3 if dtype.startswith("float") else 0)
        works[dtype] = lambda x=x, y=y: tb.eval(x @ y)
    yield from _rows("CPU worker, 256 x 512 x 512 in", dict(zip(works, interleaved(*works.values(), repeats=10))))


def _files() -> Iterator[Row]:
    """The narrow files are made with onnxruntime's tools, as publishers make them."""
    import onnx
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.float16 import convert_float_to_float16

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    models = {"float32": onnx.load(path), "float16": convert_float_to_float16(onnx.load(path), keep_io_types=True)}
    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(onnx.load(path), f"{folder}/int8.onnx", per_channel=True, reduce_range=True)
        models["int8"] = onnx.load(f"{folder}/int8.onnx")
    inputs, works = [sentences.inputs(sentences.sentence(n)) for n in sentences.lengths(20, 0)], {}
    for dtype, proto in models.items():
        session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
        model = tb.onnx.load(proto)
        # Where a last bit differs, quantising makes that a whole step.
        tolerance = {"float32": 1e-4, "float16": 5e-3, "int8": 0.1}[dtype]
        check(model(inputs[0]).numpy(), session.run(None, inputs[0])[0], tolerance)
        works[dtype] = lambda model=model: [model(one).numpy() for one in inputs]
    seconds = interleaved(*works.values(), rounds=5)
    yield from _rows("CPU worker, MiniLM on 20 sentences in", dict(zip(works, seconds)))


def _rows(work: str, seconds: dict[str, float]) -> Iterator[Row]:
    peer = seconds.pop("float32")
    for dtype, ours in seconds.items():
        yield Row(f"{work} {dtype}", "ms", ours * 1e3, "float32", peer * 1e3, ours / peer, at_most=3)
