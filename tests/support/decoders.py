"""A small decoder with Optimum's names and seeded weights, and onnxruntime's tokens for it."""

import numpy as np
import onnx

from support.models import parsed, reference_session

TOKENS, POSITIONS, LAYERS, HEADS, KV_HEADS, DEPTH = 97, 600, 2, 4, 2, 8
_START = """
    word = Gather(words, input_ids)
    step = Gather(steps, position_ids)
    x0 = Add(word, step)
"""
_MASKS = """
    keys = Shape<start = 1>(attention_mask)
    count = Squeeze(keys)
    places = Range(zero, count, one)
    own = Unsqueeze(position_ids, axes_1_3)
    earlier = LessOrEqual(places, own)
    flags = Cast<to = 9>(attention_mask)
    shown = Unsqueeze(flags, axes_1_2)
    seen = And(earlier, shown)
    mask = Where(seen, nought, hidden)
"""
_SPELT_OUT = """
    q#_heads = Reshape(q#, in_heads)
    query# = Transpose<perm = [0, 2, 1, 3]>(q#_heads)
    k#_heads = Reshape(k#, in_heads)
    key# = Transpose<perm = [0, 2, 1, 3]>(k#_heads)
    v#_heads = Reshape(v#, in_heads)
    value# = Transpose<perm = [0, 2, 1, 3]>(v#_heads)
    present_#_key = Concat<axis = -2>(past_#_key, key#)
    present_#_value = Concat<axis = -2>(past_#_value, value#)
    k#_single = Unsqueeze(present_#_key, axis_2)
    k#_twice = Expand(k#_single, twice)
    k#_all = Reshape(k#_twice, all_heads)
    v#_single = Unsqueeze(present_#_value, axis_2)
    v#_twice = Expand(v#_single, twice)
    v#_all = Reshape(v#_twice, all_heads)
    turned# = Transpose<perm = [0, 1, 3, 2]>(k#_all)
    products# = MatMul(query#, turned#)
    scaled# = Mul(products#, scale)
    scores# = Add(scaled#, mask)
    weights# = Softmax<axis = -1>(scores#)
    mixed# = MatMul(weights#, v#_all)
    back# = Transpose<perm = [0, 2, 1, 3]>(mixed#)
    attended# = Reshape(back#, joined)
"""
_LENGTHS = """
    sums = ReduceSum<keepdims = 0>(attention_mask, axis_1)
    ends = Sub(sums, one)
    lasts = Cast<to = 6>(ends)
    keys = Shape<start = 1>(attention_mask)
    count = Squeeze(keys)
    total = Cast<to = 6>(count)
"""
_GROUPED = f"""
    attended#, present_#_key, present_#_value = com.microsoft.GroupQueryAttention
        <num_heads = {HEADS}, kv_num_heads = {KV_HEADS}>(q#, k#, v#, past_#_key, past_#_value, lasts, total)
"""
_LAYER = """
    normal# = LayerNormalization(x#, ones)
    q# = MatMul(normal#, wq#)
    k# = MatMul(normal#, wk#)
    v# = MatMul(normal#, wv#)
    ATTENTION
    out# = MatMul(attended#, wo#)
    xNEXT = Add(x#, out#)
"""


def decoder(grouped=False, depth=DEPTH, edits=(), opset=17, **more):
    """`grouped`: attention is onnxruntime's one op. `edits` replace parts of its text, and read `more` weights."""
    width = HEADS * depth
    rng, names = np.random.default_rng(0), [f"{n}_{part}" for n in range(LAYERS) for part in ("key", "value")]
    shapes = {"words": (TOKENS, width), "steps": (POSITIONS, width), "head": (width, TOKENS)}
    for part, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS), ("o", HEADS)):
        shapes |= {f"w{part}{n}": (width, heads * depth) for n in range(LAYERS)}
    weights = {name: 0.4 * rng.standard_normal(shape, "float32") for name, shape in shapes.items()}
    weights |= {"ones": np.ones(width, "float32"), "nought": np.float32(0), "hidden": np.finfo("float32").min}
    numbers = {"zero": 0, "one": 1, "axis_1": [1], "axis_2": [2], "axes_1_2": [1, 2], "axes_1_3": [1, 3]}
    numbers |= {"in_heads": [0, 0, -1, depth], "twice": [1, 1, 2, 1, 1], "all_heads": [0, HEADS, -1, depth]}
    weights |= {name: np.array(value) for name, value in (numbers | {"joined": [0, 0, -1]}).items()}
    start, layer = (
        _START + (_LENGTHS if grouped else _MASKS),
        _LAYER.replace("ATTENTION", _GROUPED if grouped else _SPELT_OUT),
    )
    for old, new in dict(edits).items():
        assert old in start + layer, old
        start, layer = start.replace(old, new), layer.replace(old, new)
    past = ", ".join(f"float[batch, {KV_HEADS}, past, {depth}] past_{name}" for name in names)
    present = ", ".join(f"float[batch, {KV_HEADS}, total, {depth}] present_{name}" for name in names)
    text = f"""
    decoder (int64[batch, new] input_ids, int64[batch, total] attention_mask, int64[batch, new] position_ids,
        {past}) => (float[batch, new, {TOKENS}] logits, {present}) {{
        {start}
        {"".join(layer.replace("#", str(n)).replace("NEXT", str(n + 1)) for n in range(LAYERS))}
        logits = MatMul(x{LAYERS}, head)
    }}"""
    model = parsed(text, opset, scale=np.float32(depth**-0.5), **weights | more)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    renamed = {f"past_{name}": f"past_key_values.{name.replace('_', '.')}" for name in names}
    renamed |= {f"present_{name}": f"present.{name.replace('_', '.')}" for name in names}
    for port in (*model.graph.input, *model.graph.output):
        port.name = renamed.get(port.name, port.name)
    for ports in [ports for node in model.graph.node for ports in (node.input, node.output)]:
        ports[:] = [renamed.get(name, name) for name in ports]
    return model


def feed(ids, past=None, mask=None, depth=DEPTH):
    """A step's inputs, after the `present` of the step before."""
    ids = np.asarray(ids)
    past = past or [np.zeros((len(ids), KV_HEADS, 0, depth), "float32")] * 2 * LAYERS
    seen = past[0].shape[2]
    names = [f"past_key_values.{n}.{part}" for n in range(LAYERS) for part in ("key", "value")]
    return dict(
        zip(names, past),
        input_ids=ids,
        attention_mask=np.ones((len(ids), seen + ids.shape[1]), "int64") if mask is None else np.asarray(mask),
        position_ids=np.broadcast_to(np.arange(seen, seen + ids.shape[1]), ids.shape).copy(),
    )


def greedy(model, prompt, count, depth=DEPTH):
    """With no cache: each token comes of the whole text so far."""
    text, session = list(prompt), reference_session(model)
    for _ in range(count):
        text.append(int(session.run(["logits"], feed([text], depth=depth))[0][0, -1].argmax()))
    return text[len(prompt) :]
