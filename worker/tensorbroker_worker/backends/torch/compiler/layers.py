"""Which layers PyTorch has kernels for, and their operands as those kernels take them."""

import math
from collections.abc import Sequence
from math import prod
from typing import Any

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.graph import Graph
from tensorbroker_protocol.ops.segments import PackedAttention
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.torch.compiler import costs, segments
from tensorbroker_worker.backends.torch.compiler.draft import Draft, turned, turned_back
from tensorbroker_worker.backends.torch.compiler.steps import HALVES, ROW_OPS, Operand, Planes, Step, Traits, whole

_ALIGNMENT = 16  # of a mask's rows, in elements
_DEPTH_UNIT = 8  # of what a card's attention reads
_VECTOR_KEYS = 16  # with fewer keys and no mask, the kernel for the CPU gives zeros for a query of NaN
_MAX_HEADS = 2**16 - 1
_MAX_TOKENS = 2**22
_MAX_ELEMENTS = 2**31 - 1
_CHANNELS_LAST = (0, 2, 3, 1)
# A convolution is cut between images, and a pool not at all. The expansions of longer ones are cut finer.
_UNCUT_SECONDS = 0.04


def has_kernel(graph: Graph, index: int, traits: Traits) -> bool:
    op, attrs, operands, spec = graph.nodes[index]
    given = [graph.nodes[operand].spec for operand in operands]
    if op == "gelu":
        return True
    if op in ROW_OPS:
        return attrs.axes == (len(spec.shape) - 1,) and 0 <= getattr(attrs, "epsilon", 0) < math.inf
    if op == "attention":
        depth, width = given[0].shape[-1], spec.shape[-1]
        if not traits.is_card:
            has_mask_or_keys = len(given) > 3 or given[1].shape[-2] >= _VECTOR_KEYS
            return 0 < attrs.scale < math.inf and depth == width and has_mask_or_keys
        if spec.shape[-2] == 1:
            return False  # the kernel would leave most of the card idle
        is_even = not (depth % _DEPTH_UNIT or width % _DEPTH_UNIT) and prod(spec.shape[:-2]) <= _MAX_HEADS
        return 0 < attrs.scale < math.inf and spec.dtype == "float32" and is_even
    rank = len(attrs.steps)
    if rank > 2 or spec.dtype not in ("float32", "float16")[: 1 + traits.is_card]:
        return False
    seconds = costs.seconds(Step(index, op, attrs, tuple(map(whole, operands, given)), spec), traits)
    if op == "pool":
        fits = attrs.kind == "max" or max(attrs.gaps) == 1
    else:
        fits, seconds = len(given[1].shape) == rank + 2, seconds / prod(spec.shape[: -rank - 1])
    return fits and seconds <= _UNCUT_SECONDS and max(spec.size, given[0].size) <= _MAX_ELEMENTS


def over_planes(
    draft: Draft, traits: Traits, index: int, attrs: Any, given: Sequence[Operand], spec: Spec
) -> Operand:
    """A convolution or a pool. `spec` has the dtype to compute in."""

    def as_planes(shape: tuple[int, ...]) -> tuple[int, ...]:
        *outer, channels = shape[:-rank] or (1,)
        return (prod(outer), channels, *(1,) * (2 - rank), *shape[-rank:])

    rank, dtype = len(attrs.steps), spec.dtype
    x, *weights = (draft.reshaped(operand, as_planes(operand.view.shape)) for operand in given)
    lengthened = {
        name: (int(name not in ("before", "after")), *n) for name, n in attrs._asdict().items() if type(n) is tuple
    }
    attrs = attrs._replace(**lengthened) if rank == 1 else attrs
    if weights:
        # Without tensor cores, cuDNN is faster with the channels first.
        channels_last = not traits.is_card or dtype in HALVES or attrs.precision == "tf32"
    else:
        channels_last = x.view.strides[1] == 1
    order = _CHANNELS_LAST if channels_last else range(4)
    planes = Planes(
        attrs,
        channels_last,
        traits.packs and any(w.base in draft.steady and not w.view.overlaps() for w in weights),
    )
    if planes.packed:
        weights = [draft.derived("pack", (attrs, x.view.shape), w, Spec(dtype, w.view.shape)) for w in weights]
    else:
        weights = [draft.dense(w, dtype, order) for w in weights]
    stored = Spec(dtype, tuple([as_planes(spec.shape)[axis] for axis in order]))
    result = draft.add(
        index, "convolve" if weights else "pool", planes, [draft.dense(x, dtype, order), *weights], stored
    )
    return draft.reshaped(turned_back(result, order), spec.shape)


def attention(
    draft: Draft, traits: Traits, index: int, attrs: Any, given: Sequence[Operand], spec: Spec
) -> Operand:
    """PyTorch's kernels take two leading axes, and store their result as (first, queries, second, width)."""
    if spec.dtype == "float32" and (result := _as_texts(draft, traits, index, attrs, given, spec)):
        return result
    batch, keys = spec.shape[:-2], given[1].view.shape[-2]
    operands = [x if _is_aligned(x.view) else draft.dense(x, x.dtype) for x in given[:3]]
    for mask in given[3:]:
        *outer, _ = mask.view.shape
        rounded = Spec(spec.dtype, (*outer, -(-keys // _ALIGNMENT) * _ALIGNMENT))
        operands.append(draft.derived("bias", keys, mask, rounded))
    spread = [x._replace(view=x.view.broadcast((*batch, *x.view.shape[-2:]))) for x in operands]

    def copied(cut: int) -> int:
        return sum(x.view.size for x in spread if x.view.reshaped(folded(x, cut)) is None)

    def folded(x: Operand, cut: int) -> tuple[int, ...]:
        return (prod(batch[:cut]), prod(batch[cut:]), *x.view.shape[-2:])

    cut = min(reversed(range(max(1, len(batch)))), key=copied)
    query, *others = (draft.reshaped(x, folded(x, cut)) for x in spread)
    first, second, queries, _ = query.view.shape
    result = draft.add(
        index, "attention", attrs, [query, *others], Spec(spec.dtype, (first, queries, second, spec.shape[-1]))
    )
    return draft.reshaped(turned(result, (0, 2, 1, 3)), spec.shape)


def _as_texts(
    draft: Draft, traits: Traits, index: int, attrs: Any, given: Sequence[Operand], spec: Spec
) -> Operand | None:
    """By the kernel for packed tokens, which takes half of the time of PyTorch's in float32.

    None unless the texts lie end to end, and any mask is the same for all of a text's heads and queries.
    """
    (*batch, queries, width), (keys, depth) = spec.shape, given[1].view.shape[-2:]
    if not segments.has_tiles(traits, spec.dtype, depth, width) or (attrs.causal and queries != keys):
        return None
    spread = [x.view.broadcast((*batch, *x.view.shape[-2:])) for x in given[:3]]
    for cut in reversed(range(len(batch) + 1)):
        texts, heads = prod(batch[:cut]), prod(batch[cut:])
        order = (*range(cut), len(batch), *range(cut, len(batch)), len(batch) + 1)
        views = [x.permuted(order).reshaped((texts * x.shape[-2], heads, x.shape[-1])) for x in spread]
        operands = [x._replace(view=view) for x, view in zip(given, views) if view is not None]
        if len(operands) < len(views) or texts * max(queries, keys) > _MAX_TOKENS:
            continue
        masks = [x.view.broadcast((*batch, queries, keys)) for x in given[3:]]
        if any(size > 1 and step for x in masks for size, step in zip(x.shape[cut:-1], x.strides[cut:])):
            continue
        operands += [draft.multiples(length, texts + 1) for length in (queries, keys)]
        for shape, strides, offset in masks:
            of_keys = given[3]._replace(view=View((*shape[:cut], keys), (*strides[:cut], strides[-1]), offset))
            bias = draft.derived("bias", keys, of_keys, Spec("float32", of_keys.view.shape))
            operands.append(draft.reshaped(bias, (texts * keys,)))
        packed = PackedAttention(attrs.scale, max(queries, keys), precision=attrs.precision)
        packed = packed._replace(after=0) if attrs.causal else packed
        result = draft.add(
            index, "packed_attention", packed, operands, Spec(spec.dtype, (texts * queries, heads, width))
        )
        return turned_back(draft.reshaped(result, tuple([spec.shape[axis] for axis in order])), order)
    return None


def _is_aligned(view: View) -> bool:
    strides = [stride for size, stride in zip(view.shape[:-1], view.strides) if size > 1]
    return view.strides[-1] == 1 and not any(n % _DEPTH_UNIT or n < 0 for n in (view.offset, *strides))
