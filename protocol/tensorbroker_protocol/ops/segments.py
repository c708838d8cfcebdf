"""Ops on packed tokens: many texts that lie end to end along the first axis.

Only a worker's compiler makes these ops, so no client can send one, and kernels may trust their boundaries.
Boundaries are an int32 vector that starts at 0 and never falls. Segment `s` is the rows from `starts[s]` up to
`starts[s + 1]`, and may be empty. Rows past the last boundary are padding. They may hold anything, and so may a
result's. Nothing in one segment, not even NaN, may reach the result of another.
"""

from typing import NamedTuple

from tensorbroker_protocol.ops.dtypes import BOOL, REALS, Spec, check_precision

UNLIMITED = 2**30


class PackedAttention(NamedTuple):
    scale: float
    longest: int  # no segment has more queries or more keys than this
    before: int = UNLIMITED  # a query sees this many keys before its own place,
    after: int = UNLIMITED  # and this many after it. Neither is negative, and causal attention has 0 here
    precision: str = "highest"
    cap: float = 0.0  # if above 0, a scaled score `x` becomes `cap * tanh(x / cap)`, before the bias is added


class SegmentReduction(NamedTuple):
    kind: str


def packed_attention(
    attrs: PackedAttention,
    query: Spec,
    key: Spec,
    value: Spec,
    query_starts: Spec,
    key_starts: Spec,
    bias: Spec | None = None,
) -> Spec:
    """Queries (q, heads, d), keys (k, groups, d) and values (k, groups, w) give (q, heads, w).

    Head `h` reads group `h // (heads // groups)`. A segment's queries see only that segment's keys, and take the
    last places among them, as new tokens do after a KV cache. `bias` (k,) is added to each key's scores. Where it
    is -inf the key is hidden, whatever its score. A query that sees no key gives zeros.
    """
    check_precision(attrs.precision)
    floats = [x for x in (query, key, value, bias) if x is not None]
    if query.dtype not in ("float32", "float64") or any(x.dtype != query.dtype for x in floats):
        raise TypeError(f"packed_attention is not defined for {' and '.join(map(str, floats))}")
    (queries, heads, depth), (keys, groups, width) = query.shape, value.shape
    if key.shape != (keys, groups, depth) or heads % groups or (bias is not None and bias.shape != (keys,)):
        raise ValueError(f"packed_attention is not defined for {' and '.join(map(str, floats))}")
    if _segments(query_starts) != _segments(key_starts):
        raise ValueError("queries and keys must have as many segments")
    return Spec(query.dtype, (queries, heads, width))


def reduce_segments(attrs: SegmentReduction, x: Spec, starts: Spec) -> Spec:
    """Rows (n, c) give (segments, c). An empty segment gives the reduction's identity."""
    if attrs.kind not in ("sum", "prod", "max", "min") or x.dtype not in REALS | BOOL:
        raise TypeError(f"segments of {x.dtype} have no {attrs.kind}")
    _, width = x.shape
    return Spec(x.dtype, (_segments(starts), width))


def _segments(starts: Spec) -> int:
    if starts.dtype != "int32" or len(starts.shape) != 1:
        raise TypeError(f"boundaries must be a vector of int32, not {starts}")
    return starts.shape[0] - 1
