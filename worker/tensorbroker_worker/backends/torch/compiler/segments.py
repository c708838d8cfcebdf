"""A card's kernels for packed tokens and sequences. Only they read the tables, so they can be part of a graph."""

import struct
from collections.abc import Collection, Iterator
from math import ceil
from typing import NamedTuple

from tensorbroker_protocol.ops.dtypes import REAL_FLOATS, Spec, identity
from tensorbroker_protocol.ops.rules import operations
from tensorbroker_protocol.ops.segments import UNLIMITED
from tensorbroker_protocol.ops.sequences import PAGE_TOKENS
from tensorbroker_protocol.sampling import NO_TOKEN
from tensorbroker_worker.backends.torch.compiler import costs, expressions
from tensorbroker_worker.backends.torch.compiler.expressions import TYPES, loaded, stored_type, to_store
from tensorbroker_worker.backends.torch.compiler.source import THREADS, Kernel
from tensorbroker_worker.backends.torch.compiler.steps import (
    CACHE,
    HALVES,
    OVER_SEGMENTS,
    WIDTHS,
    Step,
    Traits,
)
from tensorbroker_worker.backends.torch.compiler.texts import (
    CHUNK_BYTES,
    has_tensor_cores,
    is_aligned,
    kernel_of,
    strides_of,
)

_TILE_ROWS = 64
_SHARED_BYTES = 48 * 1024  # what a block may have on any card
_REGISTERS = 2**16  # of a multiprocessor
_OTHER_REGISTERS, _OTHER_EXACT_REGISTERS = 24, 64  # a thread's, beside those for its queries, scores and sums
_LONGEST_HEAD = 256  # a longer one does not fit in registers
_FILLING_BLOCKS = 1024  # about as many as a large card runs at once
# Of attention over pages, for each multiprocessor: the blocks that its registers allow, and the shares of the keys.
_RESIDENT_BLOCKS, _SHARES = 3, 4
_MOST_SPLITS = 32  # of a tile's keys, since one block merges them all
_SAMPLING_THREADS = 1024
# How many times as long a long text takes as a product of matrices with as many operations.
_TILES_SLOWNESS, _EXACT_SLOWNESS, _ROWS_SLOWNESS = 3, 8, 24
_COMBINING = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_LANES, _BAND = 4, 8  # a thread of a reduction has so many columns, and so many threads lie side by side


class _Schedule(NamedTuple):
    """How one of the two kernels for attention goes about a step."""

    texts: list[str]
    constants: dict[str, object]
    tasks: int
    full_tasks: int  # as many as would have work if all rows were one text
    blocks: int
    flops: float
    partial_floats: int = 0


def with_kernel(step: Step, traits: Traits, inputs: Collection[int], numbers: Iterator[int]) -> Step:
    """Any other step is left as it is. No step changes the `inputs`, and `numbers` gives new values."""
    if step.op not in (*OVER_SEGMENTS, "reduce_segments", "sample") or not step.spec.size:
        return step
    if step.op not in OVER_SEGMENTS:
        return step._replace(op="fused", attrs=_sampling(step) if step.op == "sample" else _reduction(step))
    schedule = _by_tiles(step, traits) if _takes_tiles(step, traits) else _by_rows(step, traits)
    schedule.constants["TABLES_ARE_INPUTS"] = int(all(x.base in inputs for x in step.operands[CACHE:]))
    extras = ((next(numbers), Spec("float32", (schedule.partial_floats,))),) if schedule.partial_floats else ()
    return step._replace(op="fused", attrs=_attention(step, schedule), extras=extras)


def parts(step: Step) -> Iterator[Step]:
    """A long attention as launches of some of its tasks each, which share one result."""
    kernel: Kernel = step.attrs
    (*numbers, _, _, tasks), count = kernel.numbers, kernel.tasks_per_part
    for first in range(0, tasks, count):
        own = (*numbers, count, first, min(tasks, first + count))
        yield step._replace(attrs=kernel._replace(blocks=count, numbers=own))


def header_words(traits: Traits) -> int:
    """The address of a KV cache's pages, and then a count of 32 bits for each partial result."""
    return 1 + _filling(traits)


def _filling(traits: Traits) -> int:
    return traits.multiprocessors * _SHARES


def has_tiles(traits: Traits, dtype: str, depth: int, width: int) -> bool:
    """Can attention over such heads run on tensor cores?"""
    return has_tensor_cores(traits, dtype) and depth > 0 and max(depth, width) <= _LONGEST_HEAD


def _takes_tiles(step: Step, traits: Traits) -> bool:
    query, *others = step.operands
    depth, width, dtype = query.view.shape[-1], step.spec.shape[-1], query.dtype
    has_short_strides = all(abs(n) * WIDTHS[x.dtype] < 2**31 for x in others for n in strides_of(x)[:1])
    return has_short_strides and has_tiles(traits, dtype, depth, width)


def _attention(step: Step, schedule: _Schedule) -> Kernel:
    attrs, (query, _, value, *_), is_paged = step.attrs, step.operands, step.op == "paged_attention"
    (queries, heads, depth), (keys, groups, width), dtype = query.view.shape, value.view.shape, query.dtype
    constants = {
        "Factor": stored_type(dtype),
        "Real": TYPES[dtype],
        "Result": stored_type(step.spec.dtype),
        "LOADED(x)": loaded(dtype, "(x)"),
        "TO_STORE(x)": to_store(step.spec.dtype, "(x)"),
        "DEPTH": depth,
        "WIDTH": width,
        "GROUPS": groups,
        "GROUP_SIZE": heads // groups,
        "CAP": float(attrs.cap),
        "HAS_BIAS": int(not is_paged and len(step.operands) > 5),
        "IS_PAGED": int(is_paged),
        "PAGE_TOKENS": PAGE_TOKENS,
        "FILLING": 0,
    } | schedule.constants
    numbers = (
        *(stride for x in step.operands for stride in strides_of(x)),
        *struct.unpack("q", struct.pack("d", attrs.scale)),
        *(min(reach, UNLIMITED if is_paged else max(queries, keys)) for reach in (attrs.before, attrs.after)),
        *(_segments(step), schedule.blocks, 0, schedule.tasks),
    )
    kernel = kernel_of(step, constants, ["attention.cu", *schedule.texts], schedule.blocks, numbers)
    seconds = operations(step.op, attrs, step.spec, [x.view.shape for x in step.operands]) / schedule.flops
    # The time of a step over pages is not known before it runs, and its scheduler keeps it short.
    is_cut = seconds > costs.PRODUCT_SECONDS and not is_paged
    per_part = ceil(schedule.full_tasks * costs.PRODUCT_SECONDS / seconds) if is_cut else 0
    return kernel._replace(seconds=seconds, tasks_per_part=per_part)


def _segments(step: Step) -> int:
    return step.operands[CACHE + (step.op == "paged_attention")].view.size - 1


def _by_rows(step: Step, traits: Traits) -> _Schedule:
    queries, heads, _ = step.spec.shape
    tasks = ceil(queries * heads / (THREADS // 32))
    flops = traits.float64_flops if step.spec.dtype == "float64" else traits.float32_flops
    return _Schedule(
        ["attention_by_rows.cu"], {"RowBytes": "long long"}, tasks, tasks, tasks, flops / _ROWS_SLOWNESS
    )


def _by_tiles(step: Step, traits: Traits) -> _Schedule:
    attrs, (query, key, value, *_) = step.attrs, step.operands
    (queries, heads, depth), (_, groups, width), size = query.view.shape, value.view.shape, WIDTHS[query.dtype]
    is_exact = query.dtype == "float32" and attrs.precision == "highest"
    spans, columns = ceil(depth * size / (4 * CHUNK_BYTES)), ceil(width / 16) * 16
    bytes_per_key = (spans | 1) * 4 * CHUNK_BYTES + columns * size + CHUNK_BYTES + 4
    # Two stages must fit in shared memory. With a small head, short stages leave room for more blocks.
    keys = next(n for n in (64, 32, 16, 8) if n <= max(32, depth) and 2 * n * bytes_per_key <= _SHARED_BYTES)
    # Left to itself, the compiler takes so many registers that too few blocks hide one another's waits.
    registers = 8 * spans + columns // 2 + keys + (_OTHER_EXACT_REGISTERS if is_exact else _OTHER_REGISTERS)
    constants: dict[str, object] = {
        "RowBytes": "int",
        "KEYS": keys,
        "FEW_KEYS": max(keys // 2, 2 * CHUNK_BYTES // size),
        "RESIDENT": max(1, _REGISTERS // (THREADS * registers)),
        "HAS_WINDOW": int(step.op == "paged_attention" or min(attrs.before, attrs.after) < attrs.longest),
        "IS_EXACT": int(is_exact),
        "IS_ALIGNED": int(all(is_aligned(x, CHUNK_BYTES // size) for x in (query, key, value))),
    }
    rows, segments = queries * heads // groups, max(1, _segments(step))
    tasks, full_tasks = (
        (rows + segments * (_TILE_ROWS - 1)) // _TILE_ROWS * groups,
        ceil(rows / _TILE_ROWS) * groups,
    )
    flops = traits.half_flops if query.dtype in HALVES else traits.tf32_flops
    flops /= _EXACT_SLOWNESS if is_exact else _TILES_SLOWNESS
    texts = ["tensor_cores.cu", "attention_by_tiles.cu"]
    if step.op == "packed_attention":
        # Most segments may be empty, so the blocks are counted by the rows, and take several tasks if they must.
        blocks = min(tasks, max(_FILLING_BLOCKS, 2 * full_tasks))
        return _Schedule([*texts, "packed_tiles.cu"], constants, tasks, full_tasks, blocks, flops)
    filling = _filling(traits)
    constants |= {
        "FILLING": filling,
        "WAVE": traits.multiprocessors * _RESIDENT_BLOCKS,
        "MOST_SPLITS": _MOST_SPLITS,
    }
    tasks = min(tasks + filling, tasks * _MOST_SPLITS)
    partial_floats = min(tasks, 2 * filling) * _TILE_ROWS * (columns + 4)
    return _Schedule([*texts, "paged_tiles.cu"], constants, tasks, full_tasks, tasks, flops, partial_floats)


def _sampling(step: Step) -> Kernel:
    rows, vocabulary = step.operands[0].view.shape
    block = _SAMPLING_THREADS if vocabulary > 16 * _SAMPLING_THREADS else THREADS
    numbers = (vocabulary, *(stride for x in step.operands for stride in strides_of(x)))
    return kernel_of(step, {"NO_TOKEN": NO_TOKEN}, ["sample.cu"], rows, numbers, block)


def _reduction(step: Step) -> Kernel:
    (x, starts), dtype, kind = step.operands, step.spec.dtype, step.attrs.kind
    segments, width = step.spec.shape
    lanes = _LANES if is_aligned(x, _LANES) else 1
    across = min(_BAND * _LANES // lanes, 1 << (width // lanes - 1).bit_length())
    combined = expressions.template(Step(0, _COMBINING[kind], (), (x, x), step.spec)) or ""
    neutral = identity(kind, dtype)
    constants = {
        "Stored": stored_type(dtype),
        "Computed": TYPES[dtype],
        # A thread adds a few rows as they are, and those parts with more digits.
        "Total": "double" if dtype in REAL_FLOATS and kind == "sum" else TYPES[dtype],
        "LOADED(x)": loaded(dtype, "(x)"),
        "TO_STORE(x)": to_store(dtype, "(x)"),
        "COMBINED(a, b)": combined.format("(a)", "(b)"),
        "IDENTITY": (
            f"__uint_as_float({struct.unpack('I', struct.pack('f', neutral))[0]}u)"
            if dtype in REAL_FLOATS
            else f"(Total){neutral % 2**64}ull"
        ),
        "LANES": lanes,
        "ACROSS": across,
    }
    bands = -(-width // (lanes * across))
    numbers = (width, bands, *strides_of(x), *strides_of(starts))
    return kernel_of(step, constants, ["reduce_segments.cu"], segments * bands, numbers)
