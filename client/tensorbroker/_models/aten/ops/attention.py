"""Attention, as PyTorch has it and as `tensorbroker::attention` does."""

import math
from collections.abc import Callable, Mapping
from functools import reduce
from operator import and_
from typing import Any

from tensorbroker._graph import tracing
from tensorbroker._graph.layers import layer
from tensorbroker._graph.nodes import Node
from tensorbroker._models.aten.table import Value, op
from tensorbroker._models.shared import functions as tb
from tensorbroker._models.shared.masks import as_before_softmax, constant_of
from tensorbroker._models.shared.values import identity
from tensorbroker._tensor.storage import node_of
from tensorbroker_protocol.ops.layers import Attention
from tensorbroker_protocol.symbolic.symbols import alike, terms_of


def _once(key: tuple[Any, ...], make: Callable[[], Node]) -> Value:
    """A mask is made once for all of a model's layers."""
    made = {} if (trace := tracing.current()) is None else trace.made
    if key not in made:
        made[key] = make()
    return tb.Tensor(made[key])


def _repeated(x: Value, heads: int) -> Value:
    """Keys or values that groups of heads share."""
    return x if x.shape[-3] in (1, heads) else tb.repeat(x, heads // x.shape[-3], axis=-3)


def _attend(query: Value, key: Value, value: Value, mask: Value, scale: Any, causal: bool) -> Value:
    if scale is None:
        scale = query.shape[-1] ** -0.5 if query.shape[-1] else 1
    if type(scale) not in (int, float):  # it is worked out from sizes
        query, scale = query * scale, 1
    if not key.shape[-2]:
        return (query @ key.mT) @ value
    nodes = [node_of(x) for x in (query, key, value, mask) if x is not None]
    return tb.Tensor(layer("attention", Attention(float(scale), causal), *nodes))


def _drops(arguments: Mapping[str, Any]) -> str | None:
    return "dropout_p above 0" if arguments["dropout"] else None


@op("scaled_dot_product_attention", promoted="query key value", refuses=_drops, is_product=True)
def scaled_dot_product(
    query: Value,
    key: Value,
    value: Value,
    mask: Value,
    dropout: float,
    causal: bool,
    *,
    scale: Any,
    enable_gqa: bool,
) -> Value:
    if enable_gqa:
        key, value = (_repeated(x, query.shape[-3]) for x in (key, value))
    if mask is not None and constant_of(node_of(mask)) == (mask.dtype == bool):
        mask = None  # it hides nothing
    elif mask is not None and mask.dtype == bool:
        mask = mask[(None,) * (2 - mask.ndim)]
    elif mask is not None and mask.size:
        bias = node_of(mask.astype(query.dtype, copy=False))
        mask = _once(("bias", identity(bias)), lambda: as_before_softmax(bias, False, bias.owner, drops_blind=True))
    return _attend(query, key, value, mask, scale, causal)


@op("attention", promoted="query key value", prefix="tensorbroker.", is_product=True)
def attention(
    query: Value, key: Value, value: Value, key_mask: Value, scale: Any, causal: bool, window: int, cap: float
) -> Value:
    """`torch/_ops.py` says what it computes."""
    key, value = (_repeated(x, query.shape[-3]) for x in (key, value))
    queries, keys = query.shape[-2], key.shape[-2]
    is_plainly_causal = causal and not cap and alike([queries], [keys])

    def seen() -> Node:
        rows, columns = (tb.arange(count, device=query.device) for count in (queries, keys))
        ahead = columns - (rows if alike([queries], [keys]) else rows + (keys - queries))[:, None]
        parts = [ahead <= 0] if causal and not is_plainly_causal else []
        parts += [abs(ahead) < window] if window else []
        parts += [] if key_mask is None else [key_mask.astype(bool)[:, None, None]]
        return node_of(reduce(and_, parts))

    mask = None
    if window or key_mask is not None or causal != is_plainly_causal:
        flags = None if key_mask is None else identity(node_of(key_mask))
        mask = _once(("seen", flags, terms_of(queries), terms_of(keys), causal, is_plainly_causal, window), seen)
    if not cap:
        return _attend(query, key, value, mask, scale, is_plainly_causal)
    scores = tb.tanh(query @ key.mT * (scale / cap)) * cap
    weights = tb.nn.softmax(scores if mask is None else tb.where(mask, scores, -math.inf))
    if mask is not None and (key_mask is not None or not alike([queries], [keys])):  # a query may see no key
        weights = tb.where(tb.any(mask, axis=-1, keepdims=True), weights, 0)
    return weights @ value
