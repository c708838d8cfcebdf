"""onnxruntime's attention ops with random attributes and optional inputs. A maker gives what `model_of` takes."""

import numpy as np

DEPTH = 16  # onnxruntime rotates no less
LEAST = float(np.finfo("float32").min)


def floats(d, *shape):
    return d.rng.standard_normal(shape, "float32")


def maybe(d, value):
    return d.pick(None, value)


def settings(d, **choices):
    """None leaves an attribute out."""
    return {name: value for name, values in choices.items() if (value := d.pick(None, *values)) is not None}


def key_mask(d, batch, queries, keys, is_self=True):
    """MultiHeadAttention takes fewer forms."""
    ends, starts = d.rng.integers(0, keys + 1, batch), d.rng.integers(0, keys, batch)
    shapes = [(batch, keys), (batch, queries, keys), *([(batch, 1), (1, 1)] if is_self else [])]
    bounds = [ends, np.r_[ends, starts, starts, 0, 0], *([np.r_[ends, starts]] if is_self else [])]
    mask = d.pick(None, None, *bounds, *(d.rng.integers(-1, 3, shape) for shape in shapes))
    return None if mask is None else mask.astype("int32")


def score_bias(d, batch, heads, queries, keys, may_hide=True):
    bias = floats(d, d.pick(1, batch), d.pick(1, heads), queries, keys)
    bias[:, :, 0, : d.pick(0, 0, 1, keys)] = d.pick(-np.inf, LEAST) if may_hide else 0
    return maybe(d, bias)


def masking(d):
    return settings(
        d, unidirectional=[0, 1, 1, 2], scale=[0.0, 0.3, -0.2], mask_filter_value=[-1.5, -3e38, LEAST, -np.inf]
    )


def attention(d):
    batch, heads, queries, before = d.pick(1, 2, 3), d.pick(1, 2), d.pick(1, 2, 4), d.pick(0, 0, 1, 3)
    sizes = [heads * depth for depth in (4, 4, 4 if before else d.pick(4, 6))]
    has_past = before or (sizes[0] == sizes[2] and d.pick(0, 1))
    past = floats(d, 2, batch, heads, before, 4) if has_past else None
    keys, attributes = before + queries, masking(d) | {"num_heads": heads}
    attributes |= {"qkv_hidden_sizes": sizes} if sizes[0] != sizes[2] or d.pick(0, 1) else {}
    inputs = [floats(d, batch, queries, 6), floats(d, 6, sum(sizes)) / 2, floats(d, sum(sizes))]
    inputs += [key_mask(d, batch, queries, keys), past]
    inputs += [score_bias(d, batch, heads, queries, keys) if past is None else None]
    return "Attention", inputs, attributes, "f f" if has_past else "f"


def quantised_attention(d):
    batch, queries, before = d.pick(1, 2), d.pick(1, 3), d.pick(0, 2)
    x, w = (d.rng.integers(0, 100, shape).astype("uint8") for shape in ((batch, queries, 6), (6, 24)))
    scale, zero = d.pick((np.float32(0.02), np.uint8(50)), (np.linspace(0.01, 0.03, 24, dtype="float32"), w[0]))
    inputs = [x, w, floats(d, 24), np.float32(0.01), scale, key_mask(d, batch, queries, before + queries)]
    inputs += [maybe(d, np.uint8(40)), maybe(d, zero), floats(d, 2, batch, 2, before, 4) if before else None]
    return "QAttention", inputs, masking(d) | {"num_heads": 2}, "f f" if before else "f"


def multi_head_attention(d):
    batch, heads, queries, before = d.pick(1, 2, 3), d.pick(1, 2), d.pick(1, 3, 4), d.pick(0, 0, 1, 3)
    new, is_split = d.pick(queries, queries, 1, 2, 5), not before and d.pick(0, 0, 1)
    width = 4 if before or is_split else d.pick(4, 6)
    shapes = [(batch, heads, new, depth) if is_split else (batch, new, heads * depth) for depth in (4, width)]
    inputs = [floats(d, batch, queries, heads * 4), *(floats(d, *shape) for shape in shapes)]
    inputs += [maybe(d, floats(d, heads * (8 + width))), key_mask(d, batch, queries, before + new, False)]
    inputs += [score_bias(d, batch, heads, queries, before + new)]
    if before or (not is_split and width == 4 and d.pick(0, 0, 1)):
        inputs += [floats(d, batch, heads, before, depth) for depth in (4, width)]
    return (
        "MultiHeadAttention",
        inputs,
        masking(d) | {"num_heads": heads},
        "f f f" if len(inputs) > 6 or d.pick(0, 1) else "f",
    )


def grouped_attention(d):
    (heads, shared), queries = d.pick((4, 2), (2, 2), (3, 1)), d.pick(1, 1, 3, 4)
    before, spare = d.pick(0, 0, 1, 5), d.pick(0, 0, 0, 1, 6)
    batch, total = 1 if before and queries > 1 else d.pick(1, 2, 3), before + queries
    # In a first prompt a sequence may be shorter than the queries. Later, its past may be shorter than the others'.
    lasts = (
        d.rng.integers(queries - 1 if before else 0, total, batch) if d.pick(0, 1) else np.full(batch, total - 1)
    )
    # A past with spare room has room for the new keys too.
    form, room = d.pick("apart", "apart", "packed", "no keys"), total + spare - 1 if spare else before
    if form == "packed":
        inputs = [floats(d, batch, queries, (heads + 2 * shared) * DEPTH), None, None]
    else:
        new, room = (0, total + spare) if form == "no keys" else (queries, room)
        inputs = [floats(d, batch, queries, heads * DEPTH), *floats(d, 2, batch, new, shared * DEPTH)]
    inputs += [*floats(d, 2, batch, shared, room, DEPTH)] if room or d.pick(0, 1) else [None, None]
    inputs += [lasts.astype("int32").reshape(d.pick(-1, -1, (-1, 1))), np.array(d.pick(total, [total]), "int32")]
    attributes = settings(d, scale=[0.0, 0.3], local_window_size=[-1, -2, 0, 1, 2, 20], softcap=[0.0, 2.0, -1.0])
    attributes |= settings(d, do_rotary=[0, 1, 1, 1, 2], rotary_interleaved=[0, 1, 2])
    inputs += [*floats(d, 2, 24, DEPTH // 2)] if attributes.get("do_rotary") else [None, None]
    inputs += [maybe(d, d.rng.integers(0, 9, (batch, d.pick(queries, queries, queries + 1))))]
    inputs += [score_bias(d, batch, heads, queries, total, may_hide=total > 1)]
    return "GroupQueryAttention", inputs, attributes | {"num_heads": heads, "kv_num_heads": shared}, "f f f"


def rotary_embedding(d):
    batch, heads, length, depth = d.pick(1, 2), d.pick(1, 3), d.pick(1, 4), d.pick(8, 12)
    x = floats(d, *d.pick((batch, length, heads * depth), (batch, heads, length, depth)))
    attributes = settings(d, interleaved=[0, 1, 2], rotary_embedding_dim=[0, 4, depth])
    attributes |= (
        {"num_heads": heads} if attributes.get("rotary_embedding_dim") else settings(d, num_heads=[0, heads])
    )
    positions = d.pick(np.int64([3]), np.int64(2), d.rng.integers(0, 9, (batch, length)))
    half = d.pick(depth, attributes.get("rotary_embedding_dim") or depth) // 2
    return "RotaryEmbedding", [x, positions, *floats(d, 2, 12, half)], attributes


MAKERS = [attention, quantised_attention, multi_head_attention, grouped_attention, rotary_embedding]
