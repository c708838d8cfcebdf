"""Seeded random nodes, and the inputs that once gave wrong values, against onnxruntime."""

from itertools import product

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

import tensorbroker as tb
from support.arrays import close, same
from support.models import parsed, reference
from support.random_nodes import MAKERS, Dice


def model_of(dice, op, inputs, attributes):
    """Inputs after the first are mostly weights, and those have no declared type."""
    arrays = {f"i{n}": np.asarray(array) for n, array in enumerate(inputs) if array is not None}
    fed = {name: array for name, array in arrays.items() if name == "i0" or dice.pick(0, 0, 1)}
    names = [f"i{n}" if f"i{n}" in arrays else "" for n in range(int(max(arrays)[1:]) + 1)]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op, names, ["y", "places"] if op == "TopK" else ["y"], **attributes)],
        "g",
        [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in fed.items()
        ],
        [onnx.ValueInfoProto(name="y")],
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items() if name not in fed],
    )
    return onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 24)]), fed


@pytest.mark.parametrize("make", MAKERS, ids=lambda make: make.__name__)
def test_random_nodes_agree(client, make, long):
    count = (60 if client.backend != "software" else 3) * (10 if long else 1)
    wrong, compared = [], 0
    for seed in range(count):
        op, inputs, attributes = make(dice := Dice(seed))
        model, fed = model_of(dice, op, inputs, attributes)
        try:
            (expected,) = reference(model, fed)
        except NoKernel:
            continue
        compared += 1
        tolerance = 4e-3 if expected.dtype == "float16" else 2e-5
        try:
            actual = tb.onnx.load(model)(fed).numpy()
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)
        except Exception as error:
            shapes = [None if x is None else x.tolist() if x.size < 5 else x.shape for x in inputs]
            wrong.append(f"{seed}: {op} {dice.dtype} {shapes} {attributes}: {' '.join(str(error).split())[:200]}")
    assert not wrong, "\n".join(wrong[:8])
    assert compared > count / 2


def test_a_rounded_scale_picks_the_elements_that_it_means(client):
    body = 'y = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , s)'
    model = tb.onnx.load(parsed(f"g (float[30] x) => (float[] y) {{ {body} }}", s=np.float32([1 / 3])))
    same(model(np.arange(30, dtype="float32")), np.arange(0, 30, 3, dtype="float32"))


def test_one_cubic_sample_is_the_first_row(client):
    body = 'y = Resize<mode="cubic", coordinate_transformation_mode="pytorch_half_pixel">(x, , , s)'
    model = tb.onnx.load(parsed(f"g (float[4, 2] x) => (float[] y) {{ {body} }}", s=np.int64([1, 2])))
    close(model(np.float32([[0, 1], [20, 21], [40, 41], [60, 61]])), [[0, 1]])


@pytest.mark.parametrize(
    "mapping",
    [
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
        "tf_half_pixel_for_nn",
    ],
)
def test_resizing_from_and_to_one_sample(cpu, mapping):
    """Taps and weights are worked out in the client, so the engine does not matter."""
    modes = [
        f'"nearest", nearest_mode="{way}"' for way in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    ]
    modes += ['"linear"', '"cubic"', '"cubic", exclude_outside=1', '"linear", antialias=1', '"cubic", antialias=1']
    cases = [((4, 3), [1, 5]), ((5, 4), [1, 1]), ((1, 1), [2, 3]), ((1, 2), [4, 1]), ((5, 1), [0.3, 2.5])]
    for mode, (shape, target) in product(modes, cases):
        is_scale = isinstance(target[0], float)
        text = f"""g (float[] x) => (float[] y) {{
            y = Resize<mode={mode}, coordinate_transformation_mode="{mapping}">(x, r, {"s" if is_scale else ", s"})
        }}"""
        wanted = np.array([1, 1, *target], "float32" if is_scale else "int64")
        model = parsed(text, 19, s=wanted, r=np.float32([0, 0, 0.1, 0.25, 1, 1, 0.8, 1.2]))
        x = Dice(0).rng.standard_normal((1, 1, *shape), "float32")
        actual, (expected,) = tb.onnx.load(model)(x).numpy(), reference(model, {"x": x})
        np.testing.assert_allclose(
            actual, expected, 1e-5, 1e-5, err_msg=f"{mode}, {shape} to {target}", strict=True
        )


def test_float16_overflows_neither_inside_an_op_nor_in_a_norm_that_is_spelt_out(client):
    fifties = np.full((64, 64), 50, "float16")
    gemm = parsed("g (float16[1,64] x) => (float16[] y) { y = Gemm<alpha=0.015625>(x, w) }", w=fifties)
    same(tb.onnx.load(gemm)(fifties[:1]), np.full((1, 64), 2500, "float16"))
    body = """m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) p = Pow(d, two) v = ReduceMean<axes=[-1]>(p)
    e = Add(v, tiny) s = Sqrt(e) y = Div(d, s) over = IsInf(p)"""
    text = f"g (float16[N,64] x) => (float16[] y, bool[] over) {{ {body} }}"
    row = np.zeros((1, 64), "float16")
    row[0, 5] = 800
    y, over = tb.onnx.load(parsed(text, two=np.float16(2), tiny=np.float16(1e-5)))(row)
    assert y.dtype == "float16"
    close(y, np.where(row, 63**0.5, -(63**-0.5)), rtol=1e-3)
    same(over, row > 0)
