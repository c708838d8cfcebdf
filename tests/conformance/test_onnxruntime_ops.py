"""The ops that onnxruntime's tools write, and the newer ones for images, beside onnxruntime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import tensorbroker as tb
from support import attention_nodes
from support.models import reference
from support.random_nodes import Dice

rng = np.random.default_rng(0)


def f(*shape):
    return rng.standard_normal(shape, "float32")


def u(*shape, dtype="uint8"):
    return rng.integers(0, 256, shape).astype(dtype)


def i(values, dtype="int32"):
    return np.array(values, dtype)


def q(*shape, dtype="uint8"):
    """A quantised operand, with its scale and its zero point."""
    return u(*shape, dtype=dtype), np.float32(0.02), i(120 if dtype == "uint8" else 0, dtype)


OUT, MASK, TABLES = (np.float32(0.05), i(128, "uint8")), i([[1] * 5, [1, 1, 1, 0, 0]]), (f(16, 8), f(16, 8))
HEADS, GROUPS = {"num_heads": 2}, {"num_heads": 4, "kv_num_heads": 2}
STEP = [f(2, 1, 64), f(2, 1, 32), f(2, 1, 32), f(2, 2, 6, 16), f(2, 2, 6, 16), i([6, 6]), i(7)]
BOXES = [f(2, 3, 9, 8), np.float32([[0, 0, 7, 8], [1.5, 2, 4, 3.2], [-3, 5, 12, 6]]), i([1, 0, 1], "int64")]
# Each has the op, its inputs, its attributes and the dtypes of its outputs, of which "" is left out.
CASES = [
    ("Attention", [f(2, 5, 8), f(8, 24), f(24), mask], HEADS)
    for mask in (None, MASK, i([5, 3]), i([5, 3, 1, 0]), np.tril(np.ones((2, 5, 5), "int32")))
] + [
    (
        "Attention",
        [f(2, 5, 8), f(8, 28), f(28), MASK, None, f(1, 2, 5, 5)],
        HEADS | {"qkv_hidden_sizes": [8, 8, 12]},
    ),
    ("Attention", [f(2, 2, 8), f(8, 24), f(24), MASK, f(2, 2, 2, 3, 4)], HEADS | {"unidirectional": 1}, "f f"),
    ("MultiHeadAttention", [f(2, 3, 8), f(2, 5, 8), f(2, 5, 12), f(28), MASK], HEADS | {"scale": 0.3}),
    ("MultiHeadAttention", [f(2, 3, 8), f(2, 2, 5, 4), f(2, 2, 5, 4), None, i([5, 2]), f(2, 1, 3, 5)], HEADS),
    (
        "MultiHeadAttention",
        [*f(3, 2, 2, 8), None, None, None, *f(2, 2, 2, 3, 4)],
        HEADS | {"unidirectional": 1},
        "f f f",
    ),
    ("GroupQueryAttention", STEP, GROUPS | {"local_window_size": 3}, "f f f"),
    (
        "GroupQueryAttention",
        [*STEP[:5], i([6, 3]), i(7), *TABLES],
        GROUPS | {"do_rotary": 1, "softcap": 2.0},
        "f f f",
    ),
    ("GroupQueryAttention", [*STEP[:5], i([4, 2]), i(5), None, None, None, f(2, 4, 1, 5)], GROUPS, "f - -"),
    (
        "GroupQueryAttention",
        [f(1, 4, 128), None, None, None, None, i([3]), i(4), *TABLES],
        GROUPS | {"do_rotary": 1, "rotary_interleaved": 1},
        "f f f",
    ),
    (
        "GroupQueryAttention",
        [f(1, 4, 128), None, None, None, None, i([3]), i(4), *TABLES, i([[1, 1, 0, 1]], "int64")],
        GROUPS | {"do_rotary": 1},
        "f f f",
    ),
    ("GroupQueryAttention", STEP, GROUPS | {"local_window_size": 0}, "f f f"),
    ("GroupQueryAttention", [STEP[0], *f(2, 2, 0, 32), *STEP[3:5], i([5, 3]), i(6)], GROUPS, "f f f"),
    ("MultiHeadAttention", [f(2, 3, 8), *f(2, 2, 5, 8)], HEADS | {"unidirectional": 1}),
    ("MultiHeadAttention", [f(2, 3, 8), *f(2, 2, 0, 8)], HEADS),
    ("RotaryEmbedding", [f(2, 3, 32), i([[0, 1, 2], [5, 6, 9]], "int64"), *TABLES], {}),
    (
        "RotaryEmbedding",
        [f(2, 2, 3, 24), i([4], "int64"), *TABLES],
        HEADS | {"interleaved": 1, "rotary_embedding_dim": 16},
    ),
    (
        "EmbedLayerNormalization",
        [MASK * 3, MASK, f(9, 8), f(7, 8), f(2, 8), f(8), f(8), MASK],
        {"epsilon": 1e-5},
        "f int32 f",
    ),
    ("SkipLayerNormalization", [f(2, 3, 8), f(3, 8), f(8), f(8), f(8)], {"epsilon": 1e-3}, "f   f"),
    ("SkipSimplifiedLayerNormalization", [f(2, 3, 8), f(2, 3, 8), f(8)], {"epsilon": 1e-3}, "f   f"),
    (".SimplifiedLayerNormalization", [f(2, 3, 8), f(8)], {}),
    (".LayerNormalization", [f(2, 3, 8), f(8), f(8)], {}),
    ("Gelu", [f(2, 8)], {}),
    ("FastGelu", [f(2, 8), f(8)], {}),
    ("BiasGelu", [f(2, 8), f(8)], {}),
    ("QuickGelu", [f(2, 8)], {}),
    ("FusedMatMul", [f(4, 2, 3), f(2, 5, 4)], {"alpha": 0.5, "transA": 1, "transB": 1, "transBatchA": 1}),
    ("FusedGemm", [f(3, 4), f(5, 4), f(5)], {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.3}),
    (
        "FusedConv",
        [f(1, 2, 5, 5), f(3, 2, 3, 3), f(3), f(1, 3, 3, 3)],
        {"activation": "Clip", "activation_params": [0.0, 2.0]},
    ),
    ("MatMulNBits", [f(3, 96), u(40, 3, 16), f(120)], {"K": 96, "N": 40, "block_size": 32}),
    ("MatMulNBits", [f(2, 9, 70), u(40, 3, 16), f(120), u(80), None, f(40)], {"K": 70, "N": 40, "block_size": 32}),
    ("MatMulNBits", [f(1, 64), u(40, 2, 32), f(80), u(80)], {"K": 64, "N": 40, "block_size": 32, "bits": 8}),
    ("GatherBlockQuantized", [u(9, 32), MASK, f(9, 2), u(9, 1)], {"block_size": 32}),
    ("GatherBlockQuantized", [u(300, 64).astype(ml_dtypes.int4), MASK * 7, f(300, 2)], {"block_size": 32}),
    ("QLinearAdd", [*q(2, 8), *q(8), *OUT], {}, "uint8"),
    ("QLinearMul", [*q(2, 8), *q(2, 1), *OUT], {}, "uint8"),
    ("QLinearLeakyRelu", [*q(2, 8), *OUT], {"alpha": 0.4}, "uint8"),
    ("QLinearSigmoid", [*q(2, 8), *OUT], {}, "uint8"),
    ("QLinearSoftmax", [*q(2, 8), np.float32(1 / 256), i(0, "uint8")], {"opset": 13, "axis": -1}, "uint8"),
    ("QLinearConcat", [*OUT, *q(2, 3), *q(2, 4)], {"axis": 1}, "uint8"),
    ("QLinearWhere", [MASK > 0, *q(2, 5), *q(5), *OUT], {}, "uint8"),
    ("QLinearAveragePool", [*q(1, 2, 5, 5), *OUT], {"kernel_shape": [2, 2], "strides": [2, 1]}, "uint8"),
    ("QLinearGlobalAveragePool", [*q(1, 5, 5, 2), *OUT], {"channels_last": 1}, "uint8"),
    ("QGemm", [*q(3, 4), *q(5, 4), i(range(5)), *OUT], {"transB": 1, "alpha": 0.5}, "uint8"),
    ("QGemm", [*q(3, 4), u(4, 5), abs(f(5)), u(5)], {}),
    ("DynamicQuantizeMatMul", [f(3, 8), *q(8, 5), f(5)], {}),
    ("MatMulIntegerToFloat", [u(3, 8), u(8, 5), np.float32(0.1), abs(f(5)), i(3, "uint8"), u(5), f(5)], {}),
    ("QAttention", [u(2, 5, 8), u(8, 24), f(24), np.float32(0.01), np.float32(0.01), MASK, OUT[1], OUT[1]], HEADS),
    (".RoiAlign", BOXES, {"output_height": 2, "output_width": 3}),
    (".RoiAlign", BOXES, {"output_height": 2, "sampling_ratio": 2, "mode": "max", "spatial_scale": 0.7}),
]


def model_of(op, inputs, attributes, outputs="f"):
    """The first input is the model's, and the others are its weights. "-" is an output that is not compared."""
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    kinds = {f"y{n}" if kind else n: kind for n, kind in enumerate(outputs.split(" "))}
    results = [name if kind else "" for name, kind in kinds.items()]
    node = helper.make_node(
        op.lstrip("."), names, results, domain="" if op[0] == "." else "com.microsoft", **attributes
    )

    def port(name, dtype):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)

    weights = [onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in zip(names[1:], inputs[1:]) if name]
    ports = [port(name, kind) for name, kind in kinds.items() if kind not in ("", "-")]
    graph = helper.make_graph([node], "one", [port("x0", inputs[0].dtype)], ports, weights)
    if inputs[0].dtype == ml_dtypes.int4:
        graph.initializer.append(onnx.numpy_helper.from_array(inputs[0], graph.input.pop().name))
    opsets = [helper.make_opsetid("", 16), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), {
        "x0": np.asarray(inputs[0])
    } if graph.input else {}


def test_each_op_gives_what_onnxruntime_does(client):
    wrong = []
    for number, case in enumerate(CASES):
        model, inputs = model_of(*case)
        try:
            for actual, expected in zip(
                tb.onnx.InferenceSession(model).run(None, inputs), reference(model, inputs)
            ):
                # A quantised result may be rounded the other way.
                allowed = 1 if expected.dtype == "uint8" else 2e-5 * abs(expected).max()
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
                assert abs(actual.astype(float) - expected).max() <= allowed
        except Exception as error:
            wrong.append(f"{number} {case[0]}: {type(error).__name__}: {str(error)[:200]}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("make", attention_nodes.MAKERS, ids=lambda make: make.__name__)
def test_attention_with_random_attributes_and_inputs(client, make, long):
    for seed in range((40 if client.backend != "software" else 3) * (10 if long else 1)):
        model, inputs = model_of(*(case := make(Dice(seed))))
        results = tb.onnx.InferenceSession(model).run(None, inputs)
        for actual, expected in zip(results, reference(model, inputs), strict=True):
            # Scores that are added to a mask's -10,000 keep three decimals.
            np.testing.assert_allclose(actual, expected, 2e-3, 2e-3, err_msg=f"{seed}: {case[2]}", strict=True)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (
            ("MultiHeadAttention", [*f(3, 2, 2, 8), None, None, None, *f(2, 2, 2, 3, 4)], HEADS),
            "a past and no present",
        ),
        (("MultiHeadAttention", [*f(3, 2, 2, 8)], HEADS, "f f f f"), "its scores as an output"),
        (("GroupQueryAttention", STEP, GROUPS, "f f f f"), "its scores as an output"),
        (("GroupQueryAttention", [*STEP, None, None, None, None, f(4)], GROUPS), "12 inputs"),
        (("GroupQueryAttention", STEP, GROUPS | {"smooth_softmax": 1}), "smooth_softmax=1"),
        (("GroupQueryAttention", STEP, GROUPS | {"sliding_window_cache": 1}), "sliding_window_cache"),
    ],
)
def test_attention_that_would_differ_is_refused_at_load(cpu, case, cause):
    with pytest.raises(tb.Unsupported, match=cause):
        tb.onnx.load(model_of(*case)[0])


@pytest.mark.parametrize(
    ("lasts", "total", "error"), [([9, 6], 7, IndexError), ([6, -1], 7, IndexError), ([6, 6], 10, ValueError)]
)
def test_lengths_that_do_not_fit_the_past_are_an_error(cpu, lasts, total, error):
    model, inputs = model_of("GroupQueryAttention", [*STEP[:5], i(lasts), i(total)], GROUPS)
    with pytest.raises(error):
        tb.onnx.load(model)(inputs).numpy()


def test_inputs_and_settings_that_are_not_supported_are_all_named(cpu):
    model, _ = model_of(
        "MatMulNBits", [f(3, 32), u(4, 1, 16), f(4), None, i([0] * 32)], {"K": 32, "N": 4, "block_size": 32}
    )
    model.graph.node.extend(model_of("Attention", [f(1)], HEADS | {"do_rotary": 1})[0].graph.node)
    model.graph.node.extend(model_of("MoE", [f(1)], {})[0].graph.node)
    with pytest.raises(tb.Unsupported, match=r"do_rotary=1.*the input groups.*microsoft.MoE.*patch_onnxruntime"):
        tb.onnx.load(model)


@pytest.mark.network
@pytest.mark.parametrize("kind", ["optimised", "float16", "4 bits", "8 bits"])
@pytest.mark.long_only("optimised", "float16", "8 bits")
def test_minilm_as_onnxruntimes_tools_write_it(cpu, kind, tmp_path):
    pytest.importorskip("torch")  # which the optimiser imports
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import matmul_nbits_quantizer, quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    source, path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), str(tmp_path / "model.onnx")
    made = optimize_model(source, "bert", 12, 384, opt_level=0)
    if kind == "float16":
        made.convert_float_to_float16()
    elif kind == "4 bits":
        (made := matmul_nbits_quantizer.MatMulNBitsQuantizer(made.model, block_size=32)).process()
        made = made.model
    made.save_model_to_file(path)
    if kind == "8 bits":
        quantize_dynamic(path, path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    assert "com.microsoft" in {node.domain for node in onnx.load(path).graph.node}
    model = tb.onnx.load(path)
    for length in (9, 23):
        ids = rng.integers(1000, 20_000, (2, length))
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        inputs["attention_mask"][1, -3:] = 0
        (expected,) = reference(path, inputs)
        allowed = {"float16": 1e-2, "8 bits": 0.1}.get(kind, 1e-4)
        assert np.linalg.norm(model(inputs).numpy() - expected) <= allowed * np.linalg.norm(expected)
