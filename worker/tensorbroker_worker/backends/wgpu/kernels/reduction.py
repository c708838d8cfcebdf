"""Reductions.

A workgroup is a grid of outputs by lanes. Each lane folds a strided share of one output's elements, and
then the lanes are combined as a tree. Whichever of the two is contiguous in memory varies fastest between
threads. A long reduction is split over workgroups, whose partial results a further pass reduces. That
fills the device, keeps the error of a sum near that of NumPy's pairwise one, and keeps loops short
(lavapipe stops a loop after 65,535 iterations).
"""

from collections.abc import Sequence

from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.wgpu.codegen.access import LANES, Access
from tensorbroker_worker.backends.wgpu.codegen.expression import Expression, Kernel
from tensorbroker_worker.backends.wgpu.codegen.folds import Fold, power_of_two
from tensorbroker_worker.backends.wgpu.codegen.shader import Dispatch, Shader, Workspace
from tensorbroker_worker.backends.wgpu.kernels.pointwise import each_element

_THREADS = 256
_STEPS = 32  # elements for each lane, in a split reduction
_MAX_STEPS = 256
_ENOUGH_GROUPS = 1024
_MAX_WINDOW = 49
MAX_SEGMENTED_ROWS = _THREADS * 2**15


def reduce(workspace: Workspace, kernel: Kernel) -> list[Dispatch]:
    assert kernel.anchor is not None
    (operand,) = kernel.operands
    kind, axes = kernel.anchor.attrs
    parts = [[a for a in range(len(operand.shape)) if a not in axes], axes]
    source = Access(operand, parts)
    outputs, length = source.sizes
    if length <= _MAX_WINDOW and _is_window(operand, axes):
        return [_over_windows(workspace, kernel, Fold(kind, operand.dtype), Access(operand, parts, fixed=1))]
    lanes_first = source.contiguous(1) >= source.contiguous(0)
    shader = Shader(workspace)
    width = 1
    if lanes_first and source.divisible(1):
        source.define(shader, "source", 1)
        a, b, c, d = (f"lift(values[{lane}], step * 4u + {lane}u)" for lane in LANES)
        fetch = (
            f"let values = source(output, step * 4u); return Cell(combine(combine({a}, {b}), combine({c}, {d})));"
        )
        length //= 4
    elif not lanes_first and source.divisible(0):
        source.define(shader, "source", 0)
        cells = ", ".join(f"lift(values[{lane}], step)" for lane in LANES)
        fetch = f"let values = source(output, step); return Cell({cells});"
        width = 4
    else:
        source.define(shader, "source")
        fetch = "return Cell(lift(source(output, step), step));"
    return _pass(shader, kernel, Fold(kind, operand.dtype), fetch, outputs, length, width, lanes_first)


def reduce_segments(workspace: Workspace, kernel: Kernel) -> list[Dispatch]:
    """The host does not know the segments' lengths, so none is split over workgroups.

    A lane folds its share in short runs, which keeps a long sum accurate.
    """
    assert kernel.anchor is not None
    shader, (operand, boundaries) = Shader(workspace), kernel.operands
    source, starts = Access(operand, [[1], [0]]), Access(boundaries, [[0]])
    (columns, rows), segments = source.sizes, starts.sizes[0] - 1
    width = 4 if source.divisible(0) else 1
    source.define(shader, "source", 0 if width > 1 else None)
    starts.define(shader, "start_at")
    Access.storing(kernel).define(shader, "store")
    values = ", ".join(f"values[{lane}]" for lane in LANES) if width > 1 else "values"
    fetch = f"let values = source(output, step); return Cell({values});"
    _define_cells(shader, Fold(kernel.anchor.attrs.kind, operand.dtype), width, fetch)
    # Enough for a segment of the mean length, and for one that has all the rows.
    lanes = min(_THREADS, power_of_two(max(-(-rows // (4 * segments)), -(-rows // _STEPS**2))))
    across = _THREADS // lanes
    lane_count, shift, outputs = map(shader.size, (lanes, across.bit_length() - 1, segments * columns))
    body = f"""
    let lane = thread >> {shift};
    let output = ((group << {shift}) + thread - (lane << {shift})) * {width}u;
    let segment = min(output, {outputs} - 1u) / {shader.size(columns)};
    let column = output - segment * {shader.size(columns)};
    let end = select(0u, u32(start_at(segment + 1u)), {outputs} > output);
    var cell = empty_cell();
    for (var step = u32(start_at(segment)) + lane; end > step;) {{
        var run = empty_cell();
        let stop = min(end, step + {_STEPS}u * {lane_count});
        for (; stop > step; step += {lane_count}) {{ run = merge(run, fetch(column, step)); }}
        cell = merge(cell, run);
    }}
    {_tree(lane_count, shift)}
    if {outputs} > output && lane == 0u {{
        {" ".join(f"store(output + {cell}u, result(cell[{cell}]));" for cell in range(width))}
    }}"""
    return [shader.finish(body, _THREADS, -(-segments * columns // (across * width)))]


def _is_window(operand: Expression, axes: Sequence[int]) -> bool:
    """Do the reduced axes step through a buffer along with other axes, as those of a sliding window do?"""
    for load in operand.loads:
        sizes = [size if stride else 1 for size, stride in zip(load.view.shape, load.view.strides)]
        view = load.view._replace(shape=tuple(sizes))
        if load.buffer_id is not None and (view.overlaps() or _is_split(view, axes)):
            return True
    return False


def _is_split(view: View, axes: Sequence[int]) -> bool:
    """Windows that only touch, as in 2 by 2 pooling: an axis that is kept lies between two that are reduced."""
    steps = sorted((abs(view.strides[axis]), axis in axes) for axis, size in enumerate(view.shape) if size > 1)
    return [reduced for _, reduced in steps[:3]] == [True, False, True]


def _over_windows(workspace: Workspace, kernel: Kernel, fold: Fold, source: Access) -> Dispatch:
    """For pools and depthwise convolutions: a thread makes whole outputs, with its window unrolled."""
    shader, store = Shader(workspace), Access.storing(kernel)
    outputs, length = source.sizes
    wide = source.divisible(0) and store.divisible(0)
    shader.define(fold.code())
    store.define(shader, "store", 0 if wide else None)
    written = shader.traffic
    source.define(shader, "source", 0 if wide else None)
    shader.traffic = 2 * written  # neighbouring windows share their elements
    lanes = [f"[{lane}]" for lane in LANES] if wide else [""]
    steps = [f"var total{n} = empty();" for n in range(len(lanes))]
    for k in range(length):
        steps.append(f"let v{k} = source(element, {k}u);")
        steps += [f"total{n} = combine(total{n}, lift(v{k}{lane}, {k}u));" for n, lane in enumerate(lanes)]
    results = ", ".join(f"result(total{n})" for n in range(len(lanes)))
    steps.append(f"store(element, {f'vec4({results})' if wide else results});")
    return each_element(shader, outputs, wide, "\n    ".join(steps), flops=8 * outputs * length)


def sum_partials(workspace: Workspace, kernel: Kernel, dtype: str, buffer_id: int, count: int) -> list[Dispatch]:
    """Finish a kernel whose anchor left `count` whole outputs in a scratch buffer, to be added up."""
    return _combine_partials(workspace, kernel, Fold("sum", dtype), buffer_id, count)


def _combine_partials(
    workspace: Workspace, kernel: Kernel, fold: Fold, buffer_id: int, count: int
) -> list[Dispatch]:
    shader = Shader(workspace)
    outputs = kernel.target.size
    shader.traffic += outputs * count
    fetch = f"return Cell({shader.buffer(buffer_id, 'Acc')}[step * {shader.size(outputs)} + output]);"
    return _pass(shader, kernel, fold, fetch, outputs, count, width=1, lanes_first=False)


def _pass(
    shader: Shader,
    kernel: Kernel,
    fold: Fold,
    fetch: str,
    outputs: int,
    length: int,
    width: int,
    lanes_first: bool,
) -> list[Dispatch]:
    """`fetch` is the body of a function of (output, step) that gives a Cell: `width` accumulators."""
    workspace = shader.workspace
    lanes = min(_THREADS, power_of_two(-(-length // (4 if lanes_first else 8))))
    if not lanes_first:
        lanes = min(lanes, _THREADS // min(32, power_of_two(outputs // width)))
    columns = _THREADS // lanes
    tiles = -(-outputs // (columns * width))
    steps = -(-length // lanes)
    whole = steps <= _STEPS or (steps <= _MAX_STEPS and tiles >= _ENOUGH_GROUPS)
    splits = (
        1 if whole else min(-(-steps // _STEPS), workspace.traits.max_binding // (outputs * fold.acc_bytes) or 1)
    )
    span = -(-steps // splits) * lanes

    cells = range(width)
    if splits == 1:
        Access.storing(kernel).define(shader, "store")
        put = " ".join(f"store(output + {cell}u, result(cell[{cell}]));" for cell in cells)
    else:
        buffer_id = workspace.scratch(splits * outputs * fold.acc_bytes)
        place = f"{shader.buffer(buffer_id, 'Acc', writable=True)}[split * {shader.size(outputs)} + output"
        put = " ".join(f"{place} + {cell}u] = cell[{cell}];" for cell in cells)
    _define_cells(shader, fold, width, fetch)

    size = shader.size
    lane_count, column_count, tile_count, span_length = map(size, (lanes, columns, tiles, span))
    lane_shift = size(0 if lanes_first else columns.bit_length() - 1)
    column_shift = size(lanes.bit_length() - 1 if lanes_first else 0)
    body = f"""
    let split = group / {tile_count};
    let lane = (thread >> {lane_shift}) & ({lane_count} - 1u);
    let column = (thread >> {column_shift}) & ({column_count} - 1u);
    let output = ((group - split * {tile_count}) * {column_count} + column) * {width}u;
    let inside = {size(outputs)} > output;
    let end = select(0u, min((split + 1u) * {span_length}, {size(length)}), inside);
    var cell = empty_cell();
    for (var step = split * {span_length} + lane; step < end; step += {lane_count}) {{
        cell = merge(cell, fetch(output, step));
    }}
    {_tree(lane_count, lane_shift)}
    if inside && lane == 0u {{ {put} }}"""
    dispatch = shader.finish(body, _THREADS, tiles * splits)
    if splits == 1:
        return [dispatch]
    return [dispatch, *_combine_partials(workspace, kernel, fold, buffer_id, splits)]


def _define_cells(shader: Shader, fold: Fold, width: int, fetch: str) -> None:
    cells = range(width)
    shader.define(f"""{fold.code()}
alias Cell = array<Acc, {width}>;
var<workgroup> cells: array<Cell, {_THREADS}>;
fn empty_cell() -> Cell {{ return Cell({", ".join("empty()" for _ in cells)}); }}
fn fetch(output: u32, step: u32) -> Cell {{ {fetch} }}
fn merge(a: Cell, b: Cell) -> Cell {{ return Cell({", ".join(f"combine(a[{c}], b[{c}])" for c in cells)}); }}""")


def _tree(lane_count: str, lane_shift: str) -> str:
    """Statements that merge each lane's `cell` into that of lane 0."""
    return f"""
    for (var half = {lane_count} >> 1u; half > 0u; half >>= 1u) {{
        if lane >= half && half * 2u > lane {{ cells[thread] = cell; }}
        workgroupBarrier();
        if half > lane {{ cell = merge(cell, cells[thread + (half << {lane_shift})]); }}
    }}"""
