"""Narrow weights take their own size, and a large file passes through a client without staying."""

from importlib import import_module

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy

import tensorbroker as tb
from support.arrays import close, same, sample
from support.models import parsed, reference
from support.pools import run_python, until, usage
from support.rig import Rig
from tensorbroker_worker import selftest
from tensorbroker_worker.scheduling.memory import Value

SIDE = 512


def quantised(dtype, side=SIDE, rows="n"):
    """A product with weights of this type, and those weights as float32."""
    rng = np.random.default_rng(0)
    w, scales = rng.integers(-2, 2, (side, side)).astype(dtype), rng.random((side // 32, side), "float32")
    is_float = "float" in np.dtype(dtype).name
    widening = "Cast<to = 1>(w)" if is_float else "DequantizeLinear<axis = 0, block_size = 32>(w, scales)"
    text = f"m (float[{rows}, {side}] x) => (float[{rows}, {side}] y) {{ wide = {widening} y = MatMul(x, wide) }}"
    return parsed(text, 25, w=w, scales=scales), w.astype("float32") * (1 if is_float else scales.repeat(32, 0))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "int8", "int4", "int2"])
def test_a_model_with_narrow_weights_is_right_and_can_be_published(client, dtype):
    source, weights = quantised(dtype)
    tb.publish("narrow", tb.onnx.load(source.SerializeToString()))
    for rows in (1, 40):
        close(tb.lookup("narrow")(x := sample((rows, SIDE))), x @ weights, 1e-4, 1e-3)
    tb.unpublish("narrow")


@pytest.mark.long_only("on_torch")
def test_published_weights_take_their_own_size_on_the_device(engine, backend, serve):
    address, side = serve().address, 2048
    with tb.connect(address, backend=backend) as client:
        before, kept = 0, []
        for dtype, bits in {"float16": 16, "bfloat16": 16, "int8": 8, "int4": 4}.items():
            kept.append(tb.onnx.load(quantised(dtype, side)[0]))
            kept[-1](sample((1, side))).numpy()
            field = "published_bytes" if engine == "numpy" else "device_bytes"
            least = before + side * side * bits // 8
            before = until(lambda: (now := getattr(usage(address, client.worker.pid), field)) >= least and now)  # noqa: B023
            assert before <= least + side * side // 7


def in_blocks(bits, depth, columns, rows="n"):
    """onnxruntime's MatMulNBits, with zero points."""
    rng, blocks = np.random.default_rng(0), depth // 32
    shapes = {"w": (columns, blocks, 4 * bits), "zeros": (columns, -(-blocks * bits // 8))}
    weights = {name: rng.integers(256, size=shape, dtype="uint8") for name, shape in shapes.items()}
    product = f"com.microsoft.MatMulNBits<K = {depth}, N = {columns}, block_size = 32, bits = {bits}>"
    text = f"m (float[{rows}, {depth}] x) => (float[{rows}, {columns}] y) {{ y = {product}(x, w, scales, zeros) }}"
    model = parsed(text, scales=rng.random(columns * blocks, "float32") / 2**bits, **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


@pytest.mark.parametrize("dtype", ["float16", "int8", "int4", "blocks"])
def test_a_narrow_weight_is_never_widened_whole(pool, backend, dtype):
    x = sample((2, 2080))  # as float32, its weight takes over 16 MiB
    if dtype == "blocks":
        (expected,) = reference(source := in_blocks(4, 2080, 2053), {"x": x})
    else:
        source, weights = quantised(dtype, 2080)
        expected = x @ weights
    with tb.connect(pool.address, backend=backend, memory_limit="15MiB", op_fallback=False):
        model = tb.onnx.load(source)
        close(model(x), expected, 1e-4, 1e-2)
        close(model(x[1:]), expected[1:], 1e-4, 1e-2)


@pytest.mark.parametrize(
    ("dtype", "rows"), [("float16", 1), ("bfloat16", 3), ("int8", 2), ("int4", 4), (4, 1), (8, 3)]
)
def test_a_cards_kernel_widens_as_it_multiplies(cpu, monkeypatch, dtype, rows):
    pytest.importorskip("torch")
    import_module("support.card_on_cpu").install(monkeypatch)
    x, rig = sample((rows, SIDE)), Rig("torch", adapters=False)
    if type(dtype) is int:
        (expected,) = reference(source := in_blocks(dtype, SIDE, SIDE + 3, rows), {"x": x})
    else:
        source, weights = quantised(dtype, rows=rows)
        expected = x @ weights
    model = tb.onnx.load(source)
    call, stored = model(x)._node.payload, {w._node.origin: w for w in model._weights.values()}
    values = [Value(node.spec, tb.Tensor(node).numpy()) for node in call.inputs]
    for position, origin in sorted(call.program.weights.items()):
        values.insert(position, Value(origin.spec, stored[origin].numpy(), digest="weight"))
    rig.memory.quota.limit = 3 * SIDE**2
    actual = rig.lanes.complete(
        selftest.Bench(rig.memory, rig.lanes).compute(
            call.program.structure, values, call.program.scalars + call.scalars
        )
    )
    np.testing.assert_allclose(actual, expected, 1e-4, 1e-3)


def test_wgpu_widens_inside_the_product(wgsl):
    for dtype in ("float16", "bfloat16", "int8", "int4"):
        model, before = tb.onnx.load(quantised(dtype)[0]), wgsl.stats().dispatches
        model(sample((1, SIDE))).numpy()
        assert wgsl.stats().dispatches - before <= 2  # a product, and the sum of its parts


@pytest.mark.parametrize("dtype", ["float16", "int8", "uint8", "int16", "uint16"])
def test_a_published_narrow_tensor_serves_every_use(client, dtype):
    arrays = {"a": sample((37, 61), dtype), "b": sample((300, 244), dtype, 1), "c": sample((45, 61), dtype, 2)}
    tensors, sums = tb.publish("packed", arrays), tb.compile(lambda x: x.max(axis=0))
    for name, x in tensors.items():
        same(x[::-1, 1::2] + 1, arrays[name][::-1, 1::2] + 1)
        same(x * x, arrays[name] * arrays[name])
        same(tb.take(x, [5, 3], axis=0), arrays[name][[5, 3]])
        same(tb.sort(x), np.sort(arrays[name]))
        same(sums(x), arrays[name].max(axis=0))
        same(x, arrays[name])
    tb.unpublish("packed")


def test_bfloat16_from_a_file_is_float32_that_stays_small(client, tmp_path):
    w = sample((64, 64)) / 4
    safetensors.numpy.save_file({"w": w.astype(ml_dtypes.bfloat16)}, path := tmp_path / "w.safetensors")
    loaded = tb.load(path)
    path.write_bytes(b"")
    for x in (loaded["w"], tb.publish("halves", loaded)["w"], tb.lookup("halves")["w"]):
        same(tb.compile(lambda y, x=x: y @ x.T)(w), w @ w.T)
        same(x + 1, w + 1)
        assert client.memory().bytes <= 2 * w.size
    loaded["w"][0] = w[0] = 0.1
    same(loaded["w"], w)
    tb.unpublish("halves")


def test_pytorch_parameters_and_bfloat16_become_tensors(cpu):
    torch = pytest.importorskip("torch")
    parameter = torch.nn.Parameter(torch.from_numpy(w := sample((3, 4))))
    for given in (parameter, parameter.bfloat16()):
        same(tb.asarray(given.T), w.T)
        same(tb.publish("parameter", given), w)
    tb.unpublish("parameter")


@pytest.mark.parametrize("name", ["model.onnx", "weights.safetensors"])
def test_a_large_file_never_lies_in_the_client(pool, tmp_path, name):
    weights = {f"w{n}": np.full((2048, 2048), n, "float32") for n in range(10)}
    if name.endswith("onnx"):
        text = f"m (float[1] x) => (float[n, n] y) {{ y = Sum(x, {', '.join(weights)}) }}"
        onnx.save(parsed(text, **weights), tmp_path / name)
    else:
        safetensors.numpy.save_file(weights, tmp_path / name)
    code = """
        import onnx, tensorbroker.onnx._convert
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024
        tb.connect(sys.argv[1], backend="cpu")
        before, is_model = peak(), sys.argv[2].endswith("onnx")
        shared = tb.publish("large", (tb.onnx.load if is_model else tb.load)(sys.argv[2]))
        print(int((shared(np.zeros(1, "float32")) if is_model else sum(shared.values())).max()), peak() - before)
        tb.unpublish("large")
    """
    total, mebibytes = map(int, run_python(code, pool.address, tmp_path / name).split())
    assert total == 45
    assert mebibytes < 80  # of 160
