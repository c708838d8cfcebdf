"""A card's kernels for the ops on packed tokens. Only they read the boundaries, so they can be part of a graph.

Their texts are in `cuda/`, and lack only the types and the sizes that a model never changes.
"""

import struct
from collections.abc import Iterator
from importlib.resources import files
from math import ceil

from tensorbroker_protocol.ops.dtypes import REAL_FLOATS, identity
from tensorbroker_protocol.ops.rules import operations
from tensorbroker_worker.backends.torch.compiler import costs, expressions
from tensorbroker_worker.backends.torch.compiler.expressions import TYPES, loaded, stored_type, to_store
from tensorbroker_worker.backends.torch.compiler.source import THREADS, Kernel
from tensorbroker_worker.backends.torch.compiler.steps import HALVES, WIDTHS, Operand, Step, Traits

_TEXTS = {path.name: path.read_text() for path in (files(__package__) / "cuda").iterdir()}
_WARPS = THREADS // 32
_CHUNK_BYTES = 16
_SHARED_BYTES = 48 * 1024  # what a block has on any card
_REGISTERS, _SPARE_REGISTERS = 2**16, 40  # of a multiprocessor, and a thread's beside its queries, scores and sums
_LONGEST_HEAD = 256  # a longer one does not fit in registers
_FIRST_TENSOR_CORES = {"float16": 75, "bfloat16": 80, "float32": 80}
_FILLING_BLOCKS = 1024  # about as many as a large card runs at once
# How many times as long a long text takes as a product of matrices with as many operations.
_TILES_SLOWNESS, _ROWS_SLOWNESS = 3, 24
_COMBINING = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_LANES, _BAND = 4, 8  # a thread of a reduction has so many columns, and so many threads lie side by side


def with_kernel(step: Step, traits: Traits) -> Step:
    """Any other step is left as it is."""
    if step.op not in ("packed_attention", "reduce_segments") or not step.spec.size:
        return step
    kernel = _attention(step, traits) if step.op == "packed_attention" else _reduction(step)
    return step._replace(op="fused", attrs=kernel)


def parts(step: Step) -> Iterator[Step]:
    """A long attention as launches of some of its tasks each, which share one result."""
    kernel: Kernel = step.attrs
    (*numbers, _, _, tasks), count = kernel.numbers, kernel.tasks_per_part
    for first in range(0, tasks, count):
        own = (*numbers, count, first, min(tasks, first + count))
        yield step._replace(attrs=kernel._replace(threads=count * THREADS, numbers=own))


def _attention(step: Step, traits: Traits) -> Kernel:
    attrs, (query, key, value, query_starts, key_starts, *bias) = step.attrs, step.operands
    (queries, heads, depth), (keys, groups, width) = query.view.shape, value.view.shape
    dtype, segments = query.dtype, query_starts.view.size - 1
    reach = max(queries, keys)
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
        "HAS_BIAS": len(bias),
    }
    has_tensor_cores = dtype in _FIRST_TENSOR_CORES and traits.capability >= _FIRST_TENSOR_CORES[dtype]
    has_near_rows = all(abs(x.view.strides[0]) * WIDTHS[dtype] < 2**31 for x in (key, value, *bias))
    if has_tensor_cores and has_near_rows and 0 < depth <= _LONGEST_HEAD and width <= _LONGEST_HEAD:
        is_exact = dtype == "float32" and attrs.precision == "highest"
        tiling = _tiling(dtype, depth, width, is_exact)
        constants |= tiling | {
            "HAS_WINDOW": int(min(attrs.before, attrs.after) < attrs.longest),
            "IS_EXACT": int(is_exact),
            "IS_ALIGNED": int(all(_is_aligned(x, _CHUNK_BYTES // WIDTHS[dtype]) for x in (query, key, value))),
        }
        rows, tile = queries * heads // groups, 16 * _WARPS * tiling["STRIPS"]
        name, tasks = "attention_by_tiles.cu", (rows + max(1, segments) * (tile - 1)) // tile * groups
        full_tasks = -(-rows // tile) * groups
        # Most segments may be empty, so the blocks are counted by the rows, and take several tasks if they must.
        blocks = min(tasks, max(_FILLING_BLOCKS, 2 * full_tasks))
        flops = (
            traits.half_flops if dtype in HALVES else traits.tf32_flops / (3 if is_exact else 1)
        ) / _TILES_SLOWNESS
    else:
        name, tasks = "attention_by_rows.cu", -(-queries * heads // _WARPS)
        blocks = full_tasks = tasks
        flops = (traits.float64_flops if dtype == "float64" else traits.float32_flops) / _ROWS_SLOWNESS
    numbers = (
        *(stride for x in (query, key, value, query_starts, key_starts) for stride in x.view.strides),
        bias[0].view.strides[0] if bias else 0,
        *struct.unpack("q", struct.pack("d", attrs.scale)),
        *(min(attrs.before, reach), min(attrs.after, reach), segments),
        *(blocks, 0, tasks),
    )
    seconds = operations(step.op, attrs, step.spec, [x.view.shape for x in step.operands]) / flops
    per_part = ceil(full_tasks * costs.PRODUCT_SECONDS / seconds) if seconds > costs.PRODUCT_SECONDS else 0
    kernel = _kernel(step, constants, ["attention.cu", name], blocks, numbers)
    return kernel._replace(seconds=seconds, tasks_per_part=per_part)


def _tiling(dtype: str, depth: int, width: int, is_exact: bool) -> dict[str, int]:
    """Two stages must fit in shared memory. Models with small heads have short texts, so their stages are short."""
    size = WIDTHS[dtype]
    spans, columns = ceil(depth * size / 64), ceil(width / 16) * 16
    bytes_per_key = (spans | 1) * 64 + columns * size + _CHUNK_BYTES + 4
    keys = next(n for n in (64, 32, 16, 8) if n <= max(32, depth) and 2 * n * bytes_per_key <= _SHARED_BYTES)
    # Left to itself, the compiler takes so many registers that too few blocks hide one another's waits.
    registers = 8 * spans + (columns + keys) // 2 + _SPARE_REGISTERS * (1 + is_exact)
    resident = max(1, _REGISTERS // (THREADS * registers))
    return {"KEYS": keys, "FEW_KEYS": max(keys // 2, 32 // size), "STRIPS": 1, "RESIDENT": resident}


def _reduction(step: Step) -> Kernel:
    (x, starts), dtype, kind = step.operands, step.spec.dtype, step.attrs.kind
    segments, width = step.spec.shape
    lanes = _LANES if _is_aligned(x, _LANES) else 1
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
    numbers = (width, bands, *x.view.strides, *starts.view.strides)
    return _kernel(step, constants, ["reduce_segments.cu"], segments * bands, numbers)


def _is_aligned(x: Operand, count: int) -> bool:
    """Can its rows be read so many elements at a time?"""
    (*outer, length), (*strides, inner), offset = x.view
    steps = [stride for size, stride in zip(outer, strides) if size > 1]
    return inner == 1 and not any(n % count for n in (length, offset, *steps))


def _kernel(
    step: Step, constants: dict[str, object], names: list[str], blocks: int, numbers: tuple[int, ...]
) -> Kernel:
    head = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    offsets = tuple(x.view.offset * WIDTHS[x.dtype] for x in step.operands)
    return Kernel(head + "".join(_TEXTS[name] for name in names), step.op, blocks * THREADS, offsets, numbers)
