"""Roughly what a step takes: its time, and its memory beside its operands and its result."""

from math import prod

from tensorbroker_protocol.ops.dtypes import COMPLEX, INTEGERS, REAL_FLOATS
from tensorbroker_protocol.ops.routines import ROUTINES, TRANSFORMS
from tensorbroker_protocol.ops.rules import PRODUCTS, operations
from tensorbroker_worker.backends.blocks import axis_to_cut
from tensorbroker_worker.backends.torch.compiler.steps import (
    OVER_SEGMENTS,
    REDONE_ON_HOST,
    WIDTHS,
    Operand,
    Planes,
    Step,
    Traits,
    bytes_of,
)

DECOMPOSITIONS = ROUTINES.difference(TRANSFORMS)
SEARCHES = frozenset({"argsort", "searchsorted", "sort"})
DIGIT_BITS = 16  # float64 holds a sum of 2**20 products of two such digits exactly
PRODUCT_SECONDS = 0.008  # a longer product runs in blocks
# On the CPU, one call of attention over packed tokens has this many scores, or else this many queries.
SCORES_AT_ONCE, LEAST_QUERIES = 2**21, 32

_CALL_SECONDS = 4e-6
_PASSES = 20  # of a sort, a transform or a hash
_CACHED = 4  # how much faster it is to read an element again
_TILE, _DEEP = 128, 16
_DECOMPOSITION_SLOWNESS = 30
# These take several calls, each with a temporary.
_COMPOSED = frozenset({"bitwise_right_shift", "floor_divide", "logaddexp", "pow", "remainder", "scramble", "sign"})


def seconds(step: Step, traits: Traits) -> float:
    touched = bytes_of(*step.spec) if not step.in_place else 0
    touched += sum(bytes_of(*spec) for _, spec in step.extras)
    for _, dtype, (shape, strides, _) in step.operands[step.op in ("assign", "gather", "scatter") :]:
        # What a fused kernel reads again is in a register or a cache.
        touched += bytes_of(dtype, [n for n, stride in zip(shape, strides) if stride or step.op != "fused"])
    passes = _PASSES if step.op in SEARCHES or step.op in TRANSFORMS or step.op in ("sample", "scramble") else 1
    moving = _CALL_SECONDS + passes * touched / traits.bytes_per_second
    if step.op == "fused":
        return moving + float(step.attrs.seconds)
    attrs = step.attrs.layer if type(step.attrs) is Planes else step.attrs
    if (op := "matmul" if step.op == "linear" else step.op) in PRODUCTS:
        count = operations(op, attrs, step.spec, [x.view.shape for x in step.operands])
        return moving + count / _flops(step.operands[0].dtype, attrs.precision, traits)
    if op == "panels":
        count, rows = int(attrs.rows * attrs.width), step.spec.size // step.spec.shape[-1]
        widening = count * int(attrs.passes) * WIDTHS[step.spec.dtype] / traits.bytes_per_second
        return moving + widening + 2 * count * rows / _flops(step.spec.dtype, "highest", traits)
    if op == "pool":
        return moving + bytes_of(*step.spec) * prod(attrs.kernel) / traits.bytes_per_second / _CACHED
    if step.op in DECOMPOSITIONS:
        size, side = step.spec.size + step.operands[0].view.size, min(step.operands[0].view.shape[-2:])
        return moving + _DECOMPOSITION_SLOWNESS * size * (side + _PASSES) / traits.float64_flops
    return moving


def scratch(step: Step, traits: Traits) -> int:
    op, operands = step.op, step.operands
    if op == "fused" or not step.spec.size:
        return 0
    size = step.spec.size + sum(x.view.size for x in operands)
    flipped = sum(bytes_of(x.dtype, x.view.shape) for x in operands if min(x.view.strides, default=0) < 0)
    if op in ROUTINES:
        return flipped + 3 * size * (16 if step.spec.dtype in COMPLEX else 8)
    if op in SEARCHES:
        return flipped + 16 * size
    if op == "matmul":
        *batch, rows, columns, depth = block_of(step)
        # A batch of second factors is spread over all of the result's, as the first factors always are.
        matrices = prod(batch) if prod(operands[1].view.shape[:-2]) > 1 else 1
        sizes = [prod(batch) * rows * depth, matrices * depth * columns, prod(batch) * rows * columns]
        copied = [size for x, size in zip(operands[:2], sizes) if _is_copied(x, step.spec.shape[:-2])]
        copied += [4 * sizes[-1]] if step.seconds > PRODUCT_SECONDS else []
        halves_are_widened = step.spec.dtype == "float16" and not traits.is_card
        widened = 8 * (digits(step.spec.dtype) + 1) if step.spec.dtype in INTEGERS else 4 * halves_are_widened
        return flipped + sum(copied) * WIDTHS[operands[0].dtype] + widened * sum(sizes)
    if op == "linear":  # dense copies of a block's factors, and its result where that is not the step's
        *outer, columns, _ = block_of(step) if is_cut(step) else (*step.spec.shape, 0)
        factors = operands[1].view.shape[0] * (prod(outer) + columns * (not step.attrs.packed))
        return flipped + WIDTHS[step.spec.dtype] * (factors + 2 * prod(outer) * columns * is_cut(step))
    if op == "panels":
        return flipped + int(step.attrs.scratch) + bytes_of(*step.spec)
    if op in ("convolve", "pool"):  # a padded copy, and a library's workspace or indices
        return 2 * bytes_of(operands[0].dtype, operands[0].view.shape) + 8 * step.spec.size
    if op == "attention":
        return 2 * bytes_of(*step.spec) + (_causal_bytes(step) if step.attrs.causal else 0)
    if op in OVER_SEGMENTS:  # padded copies of the texts that share a call, and their scores and mask
        keys, heads = step.attrs.longest, step.spec.shape[1]
        keys = keys if op == "paged_attention" else min(keys, operands[1].view.shape[0])
        scores = min(step.spec.shape[0] * heads * keys, max(SCORES_AT_ONCE, LEAST_QUERIES * heads * keys))
        return flipped + 3 * (size + scores) * WIDTHS[step.spec.dtype]
    if op in ("gather", "scatter"):
        return flipped + 48 * operands[1].view.size + (bytes_of(operands[-1].dtype, operands[-1].view.shape))
    if op in ("reduce", "reduce_segments"):
        is_plain = step.attrs.kind == "sum" or (
            step.attrs.kind in ("max", "min") and step.spec.dtype in REAL_FLOATS
        )
        copies = 3 if step.spec.dtype == "float16" else 2  # one of them in float32
        return flipped + (0 if is_plain else copies * bytes_of(operands[0].dtype, operands[0].view.shape))
    if op == "scan" and step.spec.dtype in ("bool", "float16"):
        return flipped + 8 * size
    is_composed = op in _COMPOSED or ((op == "expm1" or op in REDONE_ON_HOST) and step.spec.dtype in COMPLEX)
    return flipped + (4 * bytes_of(*step.spec) if is_composed else 0)


def is_cut(step: Step) -> bool:
    """Does it run in parts, with other work in between?"""
    if step.op == "fused":
        return bool(step.attrs.tasks_per_part)
    has_parts = not step.attrs.packed if step.op == "linear" else step.op in (*PRODUCTS, "panels")
    return has_parts and step.seconds > PRODUCT_SECONDS and step.spec.size > 0


def block_of(step: Step) -> list[int]:
    """Of a product: its batch axes, rows, columns and depth."""
    block = [*step.spec.shape, step.operands[0].view.shape[-1] or 1]
    most = max(1.0, prod(block) * PRODUCT_SECONDS / step.seconds)
    a, b = (x.view.shape for x in step.operands[:2])
    if prod(b[:-2]) > 1:
        a = b = step.spec.shape  # the kernel then takes one pair of matrices for each of the result's
    while prod(block) > most:
        # Cutting the depth adds passes over the result, so it comes last.
        axis = axis_to_cut(block, a, b, _DEEP)
        unit = _TILE if block[axis] > 4 * _TILE else 1
        block[axis] = -(-block[axis] // (2 * unit)) * unit
    return block


def part_of(step: Step) -> list[int]:
    """Of a convolution: its images. Of attention: its two leading axes, and its queries."""
    part = list(step.operands[0].view.shape[: 3 if step.op == "attention" else 1])
    most = prod(part) * PRODUCT_SECONDS / step.seconds
    for axis, least in zip(range(len(part)), (1, 1, _TILE)):
        while prod(part) > most and part[axis] > least:
            part[axis] = -(-part[axis] // 2)
    if step.op == "attention" and step.attrs.causal and part[2] < (shape := step.operands[0].view.shape)[2]:
        part[2] = min(part[2], max(_TILE, _DEEP * shape[3]))  # each part has a mask of its own
    return part


def _causal_bytes(step: Step) -> int:
    """The kernels know of a causal mask only where it is the only one, and starts at the first query."""
    (*outer, queries), (query, key, _, *masks) = part_of(step), step.operands
    if not masks and queries == query.view.shape[2]:
        return 0
    own = [size for mask in masks for size, stride in zip(outer, mask.view.strides) if stride]
    return 12 * prod(own) * queries * key.view.shape[2]


def digits(dtype: str) -> int:
    return -(-8 * WIDTHS[dtype] // DIGIT_BITS)


def _flops(dtype: str, precision: str, traits: Traits) -> float:
    if dtype in INTEGERS:
        return traits.float64_flops / sum(range(digits(dtype) + 1))
    if WIDTHS[dtype] == 2:
        return traits.half_flops
    if precision == "tf32":
        return traits.tf32_flops
    flops = traits.float64_flops if dtype in ("float64", "complex128") else traits.float32_flops
    return flops / 4 if dtype in COMPLEX else flops


def _is_copied(factor: Operand, batch: tuple[int, ...]) -> bool:
    """BLAS takes matrices that lie evenly apart, and have one axis that is contiguous."""
    *_, rows, columns = factor.view.shape
    *_, down, across = factor.view.strides
    if not ((across == 1 and (down >= columns or rows == 1)) or (down == 1 and (across >= rows or columns == 1))):
        return True
    return factor.view.broadcast((*batch, rows, columns)).reshaped((prod(batch), rows, columns)) is None
