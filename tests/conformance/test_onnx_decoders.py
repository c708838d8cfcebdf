"""Each way in which exports write a decoder takes the paged form, and gives onnxruntime's greedy texts."""

from unittest import mock

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import matmul_nbits_quantizer

import tensorbroker as tb
from support.decoders import KV_HEADS, POSITIONS, TOKENS, decoder, feed
from support.models import parsed, reference
from support.texts_beside_a_peer import Peer, paged_form, prompts
from tensorbroker._models.decoder import Decoder
from tensorbroker_protocol.ops.segments import UNLIMITED

DEPTH, WINDOW = 16, 14
ANGLES = np.outer(np.arange(100), 0.7 ** np.arange(DEPTH // 2)).astype("float32")
ROTARY = {"cosines": np.cos(ANGLES), "sines": np.sin(ANGLES)}
MASK, ADDED = "mask = Where(seen, nought, hidden)", "scores# = Add(scaled#, mask)"
STEP, INPUTS = "step = Gather(steps, position_ids)", "(q#, k#, v#, past_#_key, past_#_value, lasts, total)"
FIRST = "count = Squeeze(keys)\n start = Shape<start = 2, end = 3>(past_0_key)"


def spelt_out(edits=(), opset=17, **weights):
    return decoder(False, DEPTH, edits, opset, **{name: np.asarray(x) for name, x in weights.items()})


def grouped(attributes, edits=(), **weights):
    return decoder(True, DEPTH, {"<num_heads": f"<{attributes}, num_heads", **dict(edits)}, **weights)


def windowed(window=WINDOW):
    reach = "oldest = Sub(own, window)\n near = Greater(places, oldest)\n band = And(earlier, near)"
    return spelt_out({"seen = And(earlier, shown)": f"{reach}\n seen = And(band, shown)"}, window=window)


def stored_mask(table):
    """As GPT-2 and GPT-Neo have it."""
    corner = """
        rows = Slice(table, start, keys, axis_2)
        corner = Slice(rows, axis_0, keys, axis_3)
        causal = Cast<to = 9>(corner)
        mask = Where(shown, nought, hidden)
    """
    chosen = "kept# = Where(causal, scaled#, low)\n scores# = Add(kept#, mask)"
    edits = {"count = Squeeze(keys)": FIRST, MASK: corner, ADDED: chosen}
    return spelt_out(edits, table=table[None, None].astype("uint8"), axis_0=[0], axis_3=[3], low=np.float32(-1e4))


def scattered_mask():
    """As PyTorch exports `mask[..., :n] = values`."""
    lines = ["filled = Where(seen, nought, hidden)", "whole = Shape(filled)"]
    for axis in range(4):
        lines += [
            f"size{axis} = Gather(whole, number{axis})",
            f"range{axis} = Range(zero, size{axis}, one)",
            f"along{axis} = Reshape(range{axis}, shape{axis})",
            f"spread{axis} = Expand(along{axis}, whole)",
            f"index{axis} = Unsqueeze(spread{axis}, last)",
        ]
    lines += ["indices = Concat<axis = -1>(index0, index1, index2, index3)", "blank = Expand(nought, whole)"]
    numbers = {f"number{n}": n for n in range(4)} | {f"shape{n}": [-1, *[1] * (3 - n)] for n in range(4)}
    return spelt_out({MASK: "\n".join([*lines, "mask = ScatterND(blank, indices, filled)"])}, last=[-1], **numbers)


def counted_positions():
    """As OPT has them."""
    counted = """
        running = CumSum(attention_mask, one)
        masked = Mul(running, attention_mask)
        shifted = Add(masked, one)
        step = Gather(steps, shifted)
    """
    return spelt_out({STEP: counted})


def cut_table():
    cut = "length = Shape<start = 1>(attention_mask)\n first = Slice(steps, axis_0, length, axis_0)"
    return spelt_out({STEP: f"{cut}\n step = Gather(first, position_ids)"}, axis_0=[0])


def changing_table():
    """As Phi-3's long context has it."""
    branch = """
        length = Shape<start = 1>(attention_mask)
        is_long = Greater(length, limit)
        table = If(is_long) <then_branch = long () => (float[n, w] a) { a = Neg(steps) },
            else_branch = short () => (float[n, w] b) { b = Identity(steps) }>
        step = Gather(table, position_ids)
    """
    return spelt_out({STEP: branch}, limit=[8])


def in_float16(model):
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            array = np.maximum(onnx.numpy_helper.to_array(tensor), np.finfo("float16").min)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array.astype("float16"), tensor.name))
    for port in (*model.graph.input, *model.graph.output):
        if port.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return model


def in_4_bits(model):
    (quantiser := matmul_nbits_quantizer.MatMulNBitsQuantizer(model, block_size=32)).process()
    assert "MatMulNBits" in {node.op_type for node in quantiser.model.model.graph.node}
    return quantiser.model.model


def merged(model):
    """As Optimum joins a first step's graph and a later step's. The other branch would give other logits."""
    graph, helper, outputs = model.graph, onnx.helper, [port.name for port in model.graph.output]

    def branch(name, last):
        nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in graph.node]
        for ports in [ports for node in nodes for ports in (node.input, node.output)]:
            ports[:] = [f"inner {port}" if port in outputs else port for port in ports]
        nodes += [helper.make_node(last, [f"inner {port}"], [f"{name} {port}"]) for port in outputs]
        results = [
            helper.make_tensor_value_info(f"{name} {port}", onnx.TensorProto.FLOAT, None) for port in outputs
        ]
        return helper.make_graph(nodes, name, [], results)

    branches = {"then_branch": branch("later", "Neg"), "else_branch": branch("first", "Identity")}
    del graph.node[:]
    graph.node.append(helper.make_node("If", ["use_cache_branch"], outputs, **branches))
    graph.input.append(helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    return model


def one_op(call, opset=17):
    """In place of the attention that is spelt out, whose result goes unread."""
    return spelt_out({"out# = MatMul(attended#, wo#)": f"{call}\n out# = MatMul(own#, wo#)"}, opset)


SOFTMAX = "weights# = Softmax<axis = -1>(scores#)"
CAPPED = (
    "small# = Div(scaled#, cap)\n bent# = Tanh(small#)\n capped# = Mul(bent#, cap)\n scores# = Add(capped#, mask)"
)
ROUNDED = "wide# = Cast<to = 1>(scores#)\n exact# = Softmax<axis = -1>(wide#)\n weights# = Cast<to = 10>(exact#)"
ZEROED = "raw# = Softmax<axis = -1>(scores#)\n bad# = IsNaN(raw#)\n weights# = Where(bad#, nought, raw#)"
PACKED = {
    "attended#, present": "qkv# = Concat<axis = -1>(q#, k#, v#)\n attended#, present",
    INPUTS: '(qkv#, "", "", past_#_key, past_#_value, lasts, total, cosines, sines)',
}
SCALED_KEYS = {
    "normal# = LayerNormalization(x#, ones)": "normal# = Tanh(x#)",
    "products# = MatMul(query#, turned#)": "less# = Mul(scale, turned#)\n products# = MatMul(query#, less#)",
}
HEADS_APART = """
    k#_rows = Transpose<perm = [0, 2, 1, 3]>(k#_all)
    v#_rows = Transpose<perm = [0, 2, 1, 3]>(v#_all)
    k#_flat = Reshape(k#_rows, joined)
    v#_flat = Reshape(v#_rows, joined)
    own# = com.microsoft.MultiHeadAttention<num_heads = 4, unidirectional = 1>(q#, k#_flat, v#_flat, "", short)
"""
TRIANGLE = np.tri(128, dtype=bool)
# Each with its context, and the keys that a query sees before its own.
FORMS = {
    "capped, with a window": (
        lambda: grouped(f"softcap = 2.0, local_window_size = {WINDOW}"),
        POSITIONS,
        WINDOW - 1,
    ),
    "grouped, with a window": (lambda: grouped(f"local_window_size = {WINDOW}"), POSITIONS, WINDOW - 1),
    "packed and rotated": (lambda: grouped("do_rotary = 1", PACKED, **ROTARY), 100, UNLIMITED),
    "interleaved, at given positions": (
        lambda: grouped(
            "do_rotary = 1, rotary_interleaved = 1", {"total)": "total, cosines, sines, position_ids)"}, **ROTARY
        ),
        100,
        UNLIMITED,
    ),
    "4 bits": (lambda: in_4_bits(decoder(True, DEPTH)), POSITIONS, UNLIMITED),
    "grouped in float16": (lambda: in_float16(decoder(True, DEPTH)), POSITIONS, UNLIMITED),
    "spelt out in float16": (lambda: in_float16(spelt_out({SOFTMAX: ROUNDED})), POSITIONS, UNLIMITED),
    "merged": (lambda: merged(spelt_out()), POSITIONS, UNLIMITED),
    "a window": (windowed, POSITIONS, WINDOW - 1),
    "a window far wider than any test": (lambda: windowed(2**18), POSITIONS, 2**18 - 1),
    "a cap": (lambda: spelt_out({ADDED: CAPPED}, cap=np.float32(2)), POSITIONS, UNLIMITED),
    "a floor": (
        lambda: spelt_out({ADDED: "sum# = Add(scaled#, mask)\n scores# = Max(sum#, hidden)"}),
        POSITIONS,
        UNLIMITED,
    ),
    "no norm, and zeros for NaN": (lambda: spelt_out(SCALED_KEYS | {SOFTMAX: ZEROED}), POSITIONS, UNLIMITED),
    "a stored mask": (lambda: stored_mask(TRIANGLE), 128, UNLIMITED),
    "a stored window": (lambda: stored_mask(TRIANGLE & ~np.tri(128, k=-WINDOW, dtype=bool)), 128, WINDOW - 1),
    "a scattered mask": (scattered_mask, POSITIONS, UNLIMITED),
    "positions from the mask": (counted_positions, POSITIONS - 2, UNLIMITED),
    "a table that is cut first": (cut_table, POSITIONS, UNLIMITED),
    "MultiHeadAttention": (
        lambda: one_op("short# = Cast<to = 6>(attention_mask)" + HEADS_APART.replace("short)", "short#)")),
        POSITIONS,
        UNLIMITED,
    ),
    "ONNX's Attention": (
        lambda: one_op("own# = Attention<q_num_heads = 4, kv_num_heads = 2, is_causal = 1>(q#, k#, v#)", 23),
        POSITIONS,
        UNLIMITED,
    ),
}


def peer_of(source):
    is_half = source.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    switches = {port.name: np.array([False]) for port in source.graph.input if port.name == "use_cache_branch"}

    def logits_of(ids):
        inputs = feed([ids], depth=DEPTH)
        inputs |= {name: x.astype("float16") for name, x in inputs.items() if is_half and name.startswith("past")}
        return reference(source, inputs | switches)[0][0]

    return Peer(tb.onnx.load(source), logits_of, 0.1 if is_half else 1e-3)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("host_threshold", [None])
@pytest.mark.long_only("on_wgpu", "on_torch")
def test_greedy_texts_are_onnxruntimes_own(client, form):
    make, context, before = FORMS[form]
    model = (peer := peer_of(make())).model()
    peer.check_alone_in_company_and_from_a_prefix(client, model)
    assert (model._decoder.context, model._decoder.vocabulary) == (context, TOKENS)
    paged = paged_form(model)
    assert {layer.page.shape[1] for layer in paged.layers} == {KV_HEADS}
    assert {x.attrs.before for x in paged.body.padded.template.entries if x.op == "paged_attention"} == {before}


def test_a_branch_for_longer_texts_ends_the_context_where_it_is_taken(cpu):
    model = (peer := peer_of(changing_table())).model()
    peer.alone(model, *prompts(3), 5)
    with pytest.raises(ValueError, match=r"9 tokens.* 8"):
        tb.generate(model, *prompts(9))


def test_a_stored_mask_is_not_taken_from_a_model_that_differs_only_in_it(cpu):
    tb.publish("masked", tb.onnx.load(stored_mask(TRIANGLE)))
    tb.lookup("masked")._decoder.bound()
    peer = peer_of(source := stored_mask(TRIANGLE & ~np.tri(128, k=-3, dtype=bool)))
    tb.publish("masked", tb.onnx.load(source))
    peer.alone(tb.lookup("masked"), *prompts(9), 9)
    tb.unpublish("masked")


def test_a_stored_mask_that_is_no_window_is_obeyed_in_the_clients_loop(cpu):
    table = TRIANGLE.copy()
    table[5:, 2] = False
    peer = peer_of(stored_mask(table))
    with pytest.warns(tb.FallbackWarning, match="runs in the client"):
        peer.alone(peer.model(), *prompts(9), 5)


def test_streams_that_start_together_share_one_trace(cpu):
    model = (peer := peer_of(spelt_out())).model()
    with mock.patch.object(Decoder, "_traced", autospec=True, side_effect=Decoder._traced) as traced:
        peer.together(model, prompts(*range(2, 10)), 2)
    assert traced.call_count == 1


def test_a_classifier_is_refused_without_a_trace(cpu):
    model = tb.onnx.load(
        parsed("m (int64[b, n] input_ids) => (float[b, n] logits) { logits = Cast<to = 1>(input_ids) }")
    )
    assert "the axes batch, position and token" in model._decoder.refusal


@pytest.mark.parametrize(
    ("other", "advice"),
    [
        ("encoder_hidden_states", r"encoder-decoder.*Call the encoder once"),
        ("past_key_values.0.encoder.key", r"encoder-decoder.*Call the encoder once"),
        ("past_conv.0", r"hybrid.*past_conv.0.*loop of your own"),
    ],
)
def test_whisper_t5_and_hybrids_are_told_what_they_can_do(cpu, other, advice):
    source = parsed(
        "m (int64[b, n] input_ids, float[b, n, 4] other) => (float[b, n, 4] logits) { logits = Neg(other) }"
    )
    source.graph.input[1].name = source.graph.node[0].input[0] = other
    with pytest.raises(tb.Unsupported, match=advice) as refused:
        tb.generate(tb.onnx.load(source), [1])
    assert "optimum-cli" not in str(refused.value)
