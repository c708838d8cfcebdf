"""onnxruntime's attention ops. Inside them, queries, keys and values are (batch, heads, positions, depth).

Where its documents leave a case open, they do what its kernels for the CPU do. A flag is on only if it is 1.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from tensorbroker._graph.layers import layer
from tensorbroker._models.graph import MICROSOFT
from tensorbroker._models.onnx.ops.table import Ints, Value, integers, op
from tensorbroker._models.shared.masks import as_before_softmax
from tensorbroker._tensor.storage import node_of
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.ops.layers import Attention
from tensorbroker_protocol.symbolic.symbols import alike


def _in_heads(xp: Any, x: Value, heads: int) -> Value:
    return xp.reshape(x, (*x.shape[:2], heads, math.prod(x.shape[2:]) // heads)).swapaxes(1, 2)


def _joined(xp: Any, x: Value) -> Value:
    return xp.reshape(x.swapaxes(1, 2), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def _cut(x: Value, sizes: Ints) -> list[Value]:
    return [x[..., start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


def _after(xp: Any, past: Value, x: Value) -> Value:
    return x if past is None or not past.size else xp.concat([past, x], axis=2)


def _attend(xp: Any, query: Value, key: Value, value: Value, mask: Value, scale: float) -> Value:
    nodes = [node_of(x) for x in (query, key, value, mask) if x is not None]
    return xp.Tensor(layer("attention", Attention(scale or query.shape[-1] ** -0.5, False), *nodes))


def _shown(xp: Any, mask: Value, batch: int, keys: int) -> Value:
    """Which keys a mask shows. It has a flag for each, or each sequence's end, or the ends and then the starts.

    In one more form, the ends are followed by the offsets of packed sequences, which are of no use here.
    """
    if mask.ndim in (2, 3):
        return (mask > 0)[:, None, None] if mask.ndim == 2 else (mask > 0)[:, None]
    if mask.ndim == 1 and mask.shape[0] == 3 * batch + 2:
        mask = mask[:batch]
    if mask.ndim != 1 or mask.shape[0] not in (batch, 2 * batch):
        raise Unsupported(f"an attention mask of shape {mask.shape} is not supported for a batch of {batch}")
    places, bounds = xp.arange(keys, device=mask.device), xp.reshape(mask, (-1, batch, 1, 1, 1))
    return places < bounds[0] if len(bounds) == 1 else (places < bounds[0]) & (places >= bounds[1])


def _masked(
    xp: Any,
    query: Value,
    key: Value,
    value: Value,
    mask: Value,
    added: Value,
    causal: int,
    before: int,
    hidden: float,
    scale: float,
) -> Value:
    """`before` keys are from the past, and the first query goes with the one after them."""
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    zero, earlier = xp.zeros((), dtype=query.dtype, device=query.device), None
    if causal == 1 and queries > 1:
        rows, columns = xp.arange(queries, device=query.device)[:, None], xp.arange(keys, device=query.device)
        earlier = columns <= rows + before
        if not alike([before + queries], [keys]):
            earlier = earlier | (rows == queries - 1)  # onnxruntime hides no key from the last query
    if mask is None and added is None:
        return _joined(xp, _attend(xp, query, key, value, earlier, scale))
    bias = zero if mask is None else xp.where(_shown(xp, mask, batch, keys), zero, hidden)
    bias = bias if earlier is None else xp.where(earlier, bias, float(xp.finfo(query.dtype).min))
    bias = bias if added is None else bias + added
    if keys and (added is not None or earlier is not None or not math.isfinite(hidden)):
        bias = xp.Tensor(as_before_softmax(node := node_of(bias), False, node.owner))
    return _joined(xp, _attend(xp, query, key, value, bias, scale))


@op(MICROSOFT + "Attention", do_rotary=(0,), past_present_share_buffer=(0,))
def self_attention(
    xp: Any,
    x: Value,
    w: Value,
    bias: Value = None,
    mask: Value = None,
    past: Value = None,
    added: Value = None,
    /,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> Value:
    x = x if w is None else x @ w
    parts = _cut(x if bias is None else x + bias, qkv_hidden_sizes or [x.shape[-1] // 3] * 3)
    query, key, value = (_in_heads(xp, part, num_heads) for part in parts)
    if past is not None:
        key, value = _after(xp, past[0], key), _after(xp, past[1], value)
    if mask is not None and mask.ndim == 2 and mask.shape[1] == 1 and mask.shape != (key.shape[0], key.shape[2]):
        mask = None  # one flag for all keys would change no weight
    before = key.shape[2] - query.shape[2]
    result = _masked(xp, query, key, value, mask, added, unidirectional, before, mask_filter_value, scale)
    return result if outputs == 1 else (result, xp.stack([key, value]))


def _unusual_outputs(inputs: Sequence[str], outputs: Sequence[str]) -> str | None:
    return "its scores as an output" if any(outputs[3:]) else None


def _unusual_ports(inputs: Sequence[str], outputs: Sequence[str]) -> str | None:
    # Without those outputs, onnxruntime does not join the past to the new keys, and gives another result.
    if any(inputs[6:8]) and not any(outputs[1:3]):
        return "a past and no present"
    return _unusual_outputs(inputs, outputs)


@op(MICROSOFT + "MultiHeadAttention", objects=_unusual_ports)
def multi_head_attention(
    xp: Any,
    query: Value,
    key: Value = None,
    value: Value = None,
    bias: Value = None,
    mask: Value = None,
    added: Value = None,
    past_key: Value = None,
    past_value: Value = None,
    /,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Value:
    if key is None:
        query, key, value = xp.unstack(query, axis=3)
    elif value is None:
        key, value = xp.unstack(key, axis=3)
    elif key.ndim == 4:  # they were made earlier, and have their biases
        query, bias = query if bias is None else query + bias[: query.shape[-1]], None
        key, value = key.swapaxes(1, 2), value.swapaxes(1, 2)
    parts = [_in_heads(xp, x, num_heads) for x in (query, key, value)]
    if bias is not None:
        rows = _cut(bias, [num_heads * x.shape[-1] for x in parts])
        parts = [x + xp.reshape(row, (num_heads, 1, -1)) for x, row in zip(parts, rows)]
    key, value = _after(xp, past_key, parts[1]), _after(xp, past_value, parts[2])
    before = key.shape[2] - parts[1].shape[2]
    result = _masked(xp, parts[0], key, value, mask, added, unidirectional, before, mask_filter_value, scale)
    return result, key, value


def _rotated(xp: Any, x: Value, positions: Value, cosines: Value, sines: Value, interleaved: int) -> Value:
    """`positions` are (batch, positions). The depth beyond twice the tables' stays as it is."""
    half, outer, interleaved = cosines.shape[-1], x.shape[:-1], interleaved == 1
    cosine, sine = (
        xp.expand_dims(xp.take(t, positions, axis=0)[:, None], -1 if interleaved else -2) for t in (cosines, sines)
    )
    pairs, axis = (
        xp.reshape(x[..., : 2 * half], (*outer, *((half, 2) if interleaved else (2, half)))),
        -1 if interleaved else -2,
    )
    signs = xp.reshape(xp.arange(2, device=x.device).astype(x.dtype) * 2 - 1, (2, *(1,) * (-1 - axis)))
    turned = xp.reshape(pairs * cosine + xp.flip(pairs, axis=axis) * (sine * signs), (*outer, 2 * half))
    return turned if 2 * half == x.shape[-1] else xp.concat([turned, x[..., 2 * half :]], axis=-1)


@op(MICROSOFT + "RotaryEmbedding", is_packed_batching=(0,), scale=(1.0,))
def rotary_embedding(
    xp: Any,
    x: Value,
    positions: Value,
    cosines: Value,
    sines: Value,
    /,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    half = rotary_embedding_dim // 2 or cosines.shape[-1]
    heads = x if x.ndim == 4 else _in_heads(xp, x, num_heads if rotary_embedding_dim else x.shape[-1] // (2 * half))
    if positions.ndim < 2:  # the first one's
        positions = xp.reshape(positions, (1, 1)) + xp.arange(heads.shape[2], device=x.device)
    # The tables are read in rows of the length that is rotated, however wide they are.
    tables = [xp.reshape(xp.reshape(t, -1)[: len(t) * half], (len(t), half)) for t in (cosines, sines)]
    result = _rotated(xp, heads, positions, tables[0], tables[1], interleaved)
    return result if x.ndim == 4 else _joined(xp, result)


def _written(xp: Any, past: Value, x: Value, starts: Value, length: int) -> Value:
    """Each sequence's past up to its start, then x, and then zeros."""
    places = xp.arange(length, device=x.device) - starts[:, None]
    new = xp.take_along_axis(x, xp.clip(places, 0, x.shape[2] - 1)[:, None, :, None], axis=2)
    result = xp.where(((places >= 0) & (places < x.shape[2]))[:, None, :, None], new, 0)
    if past is None or not past.size:
        return result
    return xp.where(
        (places < 0)[:, None, :, None], xp.pad(past, [(0, 0), (0, 0), (0, length - past.shape[2]), (0, 0)]), result
    )


def _given_positions(xp: Any, ids: Value, own: Value, is_first_prompt: bool) -> Value:
    """Of a first prompt's ids, only the very first counts: all sequences start there."""
    ids = xp.reshape(ids, -1)
    return ids[0] + own if is_first_prompt else xp.reshape(ids[: own.size], own.shape)


@op(
    MICROSOFT + "GroupQueryAttention",
    static="total",
    objects=_unusual_outputs,
    smooth_softmax=(-1, 0),
    qk_output=(0,),
    causal=(1,),
)
def grouped_attention(
    xp: Any,
    query: Value,
    key: Value,
    value: Value,
    past_key: Value,
    past_value: Value,
    lasts: Value,
    total: Ints,
    cosines: Value = None,
    sines: Value = None,
    position_ids: Value = None,
    added: Value = None,
    /,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    is_whole: bool,
) -> Value:
    """`lasts` has each sequence's last position, so sequences may differ in where their past ends."""
    counts, (length,), queries = (num_heads, kv_num_heads, kv_num_heads), integers(total), query.shape[1]
    parts = (
        (query, key, value)
        if key is not None
        else _cut(query, [n * query.shape[-1] // sum(counts) for n in counts])
    )
    query, key, value = (_in_heads(xp, x, heads) for x, heads in zip(parts, counts))
    before = 0 if past_key is None else past_key.shape[2]
    if key.shape[2] not in (0, queries):
        raise Unsupported(f"GroupQueryAttention needs a new key for each of its {queries} queries, or none")
    if length > before + key.shape[2]:
        raise ValueError(f"{before} past and {key.shape[2]} new positions are fewer than the total of {length}")
    positions = xp.arange(queries, device=query.device)[None]
    if not is_whole:
        lasts = xp.reshape(lasts, -1).astype("int64")
        starts = xp.zeros_like(lasts) if length == queries else lasts + (1 - queries)
        # A sequence that does not fit has an index that is out of range, so reading the result raises an error.
        room = xp.arange(max(length, before), device=query.device)
        lasts = xp.take(room, xp.where((starts < 0) | (lasts < 0), room.shape[0], lasts))
        positions = starts[:, None] + positions
    if do_rotary == 1:
        at = positions
        if position_ids is not None:
            at = _given_positions(xp, position_ids, positions, length == queries and not is_whole)
        query = _rotated(xp, query, at, cosines, sines, rotary_interleaved)
        key = _rotated(xp, key, at, cosines, sines, rotary_interleaved) if key.shape[2] else key
    if not key.shape[2] and is_whole:  # it shares the keys and values of another layer
        key, value = past_key, past_value
    elif not key.shape[2]:
        is_kept = xp.arange(before, device=query.device)[:, None] <= xp.reshape(lasts, (-1, 1, 1, 1))
        key, value = xp.where(is_kept, past_key, 0), xp.where(is_kept, past_value, 0)
    elif before or length != queries:
        key, value = (
            _written(xp, *pair, starts, max(length, before)) for pair in ((past_key, key), (past_value, value))
        )
    # Only with a softcap does onnxruntime end a padded query's window at its sequence's last key.
    places, at = xp.arange(key.shape[2], device=query.device), positions[:, None, None, :, None]
    end = at if is_whole else xp.minimum(at, xp.reshape(lasts, (-1, 1, 1, 1, 1)))
    mask = shown = places <= end
    if local_window_size >= 0:
        mask = shown = shown & (places > (end if softcap else at) - local_window_size)
    if added is not None:
        added = xp.pad(added, [(0, 0)] * 3 + [(0, key.shape[2] - added.shape[3])])
        added = xp.reshape(added, (added.shape[0], min(added.shape[1], kv_num_heads), -1, *added.shape[2:]))
        # onnxruntime takes the least float for -inf, so that a query that has only such keys gives zeros.
        mask = xp.where(shown & (added > xp.finfo(added.dtype).min) if length > 1 else shown, added, -math.inf)
    groups = xp.reshape(query, (query.shape[0], kv_num_heads, num_heads // kv_num_heads, *query.shape[2:]))
    if softcap:
        scores = groups @ key[:, :, None].mT * (scale or query.shape[-1] ** -0.5)
        scores = xp.tanh(scores / softcap) * softcap if softcap > 0 else scores
        weights = xp.nn.softmax(xp.where(shown, scores if added is None else scores + added, -math.inf))
        may_see_none = not (is_whole and local_window_size)
        result = (xp.where(shown, weights, 0) if may_see_none else weights) @ value[:, :, None]
    else:
        result = _attend(xp, groups, key[:, :, None], value[:, :, None], mask, scale)
    return _joined(xp, xp.reshape(result, query.shape)), key, value
