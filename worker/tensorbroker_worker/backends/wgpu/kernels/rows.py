"""Kernels that reduce each row and then use the result across that row, as softmax and the norms do.

A group of lanes takes one row. It makes a pass for each stage's reduction, and a last pass for the result.
Only the first pass waits for memory, since the row is then in cache.
"""

from collections.abc import Callable
from math import prod

from tensorbroker_worker.backends.wgpu.codegen.access import Access
from tensorbroker_worker.backends.wgpu.codegen.expression import Kernel, RowReduction
from tensorbroker_worker.backends.wgpu.codegen.folds import Fold, power_of_two
from tensorbroker_worker.backends.wgpu.codegen.shader import Dispatch, Shader, Workspace

_THREADS = 256
_ELEMENTS_PER_LANE = 16
_UNROLLED = 4
# With fewer threads than this, a kernel's time is that of one thread, so each takes fewer elements.
_BUSY_THREADS = 2**17


def rowwise(workspace: Workspace, kernel: Kernel) -> Dispatch:
    shader = Shader(workspace)
    store = Access.storing(kernel)
    length = prod(kernel.stages[0].operand.shape[-kernel.stages[0].axes :])
    rows = store.sizes[0] // length
    each = min(_ELEMENTS_PER_LANE, max(4, rows * length // _BUSY_THREADS))
    lanes = min(_THREADS, power_of_two(-(-length // each)))
    passes = [_reduction(shader, number, stage) for number, stage in enumerate(kernel.stages)]
    wide = length % 4 == 0 and store.divisible(0)
    store.define(shader, "store", 0 if wide else None)
    body = f"""
    let lanes = {shader.size(lanes)};
    let lane = thread & (lanes - 1u);
    let row = (group * {_THREADS}u + thread) >> {shader.size(lanes.bit_length() - 1)};
    let end = select(0u, {shader.size(length)}, {shader.size(rows)} > row);
    {"".join(passes)}
    {store.start_row("store")}
    {_along_row(wide, lambda k: f"store(row * end + {k});")}"""
    return shader.finish(body, _THREADS, -(-rows * lanes // _THREADS))


def _along_row(wide: bool, statement: Callable[[str], str]) -> str:
    """Loops over a lane's elements. The first is unrolled, so that several reads are in flight at once."""
    width = 4 if wide else 1
    return f"""{{
        let step = lanes * {width}u;
        var k = lane * {width}u;
        for (; end > k + {_UNROLLED - 1}u * step; k += {_UNROLLED}u * step) {{
            {" ".join(statement(f"k + {i}u * step") for i in range(_UNROLLED))}
        }}
        for (; end > k; k += step) {{ {statement("k")} }}
    }}"""


def _reduction(shader: Shader, number: int, stage: RowReduction) -> str:
    """Statements that leave the row's total in `stage<number>`, for every lane."""
    axes = range(len(stage.operand.shape))
    source = Access(stage.operand, [axes[: -stage.axes], axes[-stage.axes :]])
    wide = source.divisible(1)
    source.define(shader, f"source{number}", 1 if wide else None)
    fold, kind, combine, cells = (
        Fold(stage.kind, stage.operand.dtype),
        source.kind,
        f"fold{number}",
        f"cells{number}",
    )
    shader.define(f"""
var<private> stage{number}: {kind};
var<workgroup> {cells}: array<{kind}, {_THREADS}>;
fn {combine}(a: {kind}, b: {kind}) -> {kind} {{ return {fold.combined("a", "b")}; }}""")
    value = f"{combine}({combine}(v[0], v[1]), {combine}(v[2], v[3]))" if wide else "v"
    return f"""
    {{
        var total = {fold.identity()};
        {source.start_row(f"source{number}")}
        {_along_row(wide, lambda k: f"{{ let v = source{number}(row, {k}); total = {combine}(total, {value}); }}")}
        {cells}[thread] = total;
        workgroupBarrier();
        for (var half = lanes >> 1u; half > 0u; half >>= 1u) {{
            if half > lane {{ total = {combine}(total, {cells}[thread + half]); {cells}[thread] = total; }}
            workgroupBarrier();
        }}
        stage{number} = {cells}[thread - lane];
    }}"""
