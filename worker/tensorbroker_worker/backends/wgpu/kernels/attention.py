"""Attention as one kernel that never stores the scores.

A thread keeps one query and its running result in registers, and goes through the keys a few at a time. When a
larger score comes, it scales down what it has so far. Where queries are many, a workgroup's threads have one each,
and share tiles of keys. Where they are few, several lanes divide one query's keys. A result that is wider than a
thread can hold is made in strips, each by its own workgroups.
"""

from tensorbroker_protocol.ops.graph import Graph
from tensorbroker_worker.backends.wgpu.codegen.access import LANES, Access
from tensorbroker_worker.backends.wgpu.codegen.expression import Kernel
from tensorbroker_worker.backends.wgpu.codegen.folds import power_of_two
from tensorbroker_worker.backends.wgpu.codegen.shader import Dispatch, Shader, Workspace

_THREADS = 64
_STEP = 4  # keys at a time
_STRIP = 16  # vectors of four
_PITCH = _THREADS + 1  # so that a column of cells lies in different banks
_SHARED_BYTES = 16 * _STRIP * _PITCH + 8 * _THREADS
_MAX_DEPTH = 256
_BUSY_THREADS = 2**15
# lavapipe stops a shader's loops after 65,535 iterations in all.
_MAX_TILED_KEYS, _MAX_KEYS = 2**15, 2**23


def fits(graph: Graph, index: int, max_shared: int) -> bool:
    keys, depth = graph.nodes[graph.nodes[index].operands[1]].spec.shape[-2:]
    return depth <= _MAX_DEPTH and keys <= _MAX_KEYS and max_shared >= _SHARED_BYTES


def attention(workspace: Workspace, kernel: Kernel) -> list[Dispatch]:
    assert kernel.anchor is not None
    shader, attrs = Shader(workspace), kernel.anchor.attrs
    outer = len(kernel.operands[0].shape) - 2
    query, key, value, *masks = (Access(x, [range(outer), [outer], [outer + 1]]) for x in kernel.operands)
    (batches, rows, depth), (_, keys, width) = query.sizes, value.sizes
    deep, wide = -(-depth // 4), min(_STRIP, -(-width // 4))
    lanes = _lanes(batches, rows, keys)
    blocks, strips = -(-rows * lanes // _THREADS), -(-width // (4 * wide))
    for name, access in (("query", query), ("key", key), ("value", value)):
        access.define_wide(shader, f"{name}_at", 2)
    for mask in masks:
        mask.define(shader, "mask_at")
    tile = min(32, power_of_two(_STRIP * _PITCH // (deep + wide) + 1) // 2) if lanes == 1 else 0
    shader.define(f"""
var<workgroup> cells: array<vec4<f32>, {max(wide * _PITCH, tile * (deep + wide))}>;
var<workgroup> tops: array<f32, {_THREADS}>;
var<workgroup> totals: array<f32, {_THREADS}>;
fn origin(top: f32) -> f32 {{ return select(top, 0.0, is_inf(top) && is_negative(top)); }}""")
    _define_put(shader, kernel, width)
    _define_score(shader, attrs.scale, masks[0].kind if masks else None)

    row_count, key_count, block_count, strip_count = map(shader.size, (rows, keys, blocks, strips))
    last_column = shader.size(width - (4 if value.divisible(2) else 1))
    body = f"""
    let lanes = {shader.size(lanes)};
    let shift = {shader.size(lanes.bit_length() - 1)};
    let lane = thread & (lanes - 1u);
    let first_row = (group % {block_count} * {_THREADS}u) >> shift;
    let first_column = group / {block_count} % {strip_count} * {4 * wide}u;
    let batch = group / {block_count} / {strip_count};
    let row = min(first_row + (thread >> shift), {row_count} - 1u);
    let last_column = {last_column};
    let end = {f"min({key_count}, first_row + ({_THREADS}u >> shift))" if attrs.causal else key_count};
    let seen = {"min(end, row + 1u)" if attrs.causal else "end"};
    {" ".join(f"let q{d} = {_within(f'query_at(batch, row, {4 * d}u)', depth - 4 * d)};" for d in range(deep))}
    {" ".join(f"var sum{c} = vec4(0.0);" for c in range(wide))}
    var top = negated(infinity());
    var total = 0.0;
    {_by_tiles(depth, wide, tile) if tile else _by_lanes(depth, wide)}

    tops[thread] = top;
    workgroupBarrier();
    var highest = top;
    for (var other = 0u; lanes > other; other++) {{ highest = max(highest, tops[thread - lane + other]); }}
    let part = exponential(top - origin(highest));
    totals[thread] = total * part;
    {" ".join(f"cells[{c * _PITCH}u + thread] = sum{c} * part;" for c in range(wide))}
    workgroupBarrier();
    for (var item = thread; ({_THREADS}u >> shift) * {wide}u > item; item += {_THREADS}u) {{
        let own = item / {wide}u;
        var sum = vec4(0.0);
        total = 0.0;
        for (var other = own << shift; (own + 1u) << shift > other; other++) {{
            sum += cells[item % {wide}u * {_PITCH}u + other];
            total += totals[other];
        }}
        if {row_count} > first_row + own {{
            // The total is at least 1, unless every key is hidden.
            let column = first_column + item % {wide}u * 4u;
            put(batch * {row_count} + first_row + own, column, sum / larger(total, 0.5));
        }}
    }}"""
    flops = 4 * batches * rows * keys * (strips * depth + width)
    return [shader.finish(body, _THREADS, batches * strips * blocks, flops)]


def _lanes(batches: int, rows: int, keys: int) -> int:
    if keys > _MAX_TILED_KEYS:
        return _THREADS
    wanted = max(_BUSY_THREADS // (batches * rows), _THREADS // power_of_two(rows), 1)
    return min(_THREADS, power_of_two(wanted), power_of_two(-(-keys // _STEP)))


def _within(vector: str, left: int) -> str:
    """A read past the end of the depth repeats the last element, which must not count again."""
    inside = ", ".join(str(lane < left).lower() for lane in LANES)
    return vector if left >= 4 else f"select(vec4(0.0), {vector}, vec4({inside}))"


def _by_tiles(depth: int, wide: int, tile: int) -> str:
    deep = -(-depth // 4)
    step = _step(
        depth,
        wide,
        f"cells[(at + {{n}}u) * {deep}u + {{d}}u]",
        f"cells[{tile * deep}u + (at + {{n}}u) * {wide}u + {{c}}u]",
    )

    def filled(count: int, start: int, read: str) -> str:
        return "\n        ".join(
            f"{{ let item = min(thread + {first}u, {tile * count - 1}u);"
            f" let key = min(start + item / {count}u, end - 1u);"
            f" let column = item % {count}u * 4u; cells[{start}u + item] = {read}; }}"
            for first in range(0, tile * count, _THREADS)
        )

    return f"""
    for (var start = 0u; end > start; start += {tile}u) {{
        {filled(deep, 0, "key_at(batch, key, column)")}
        {filled(wide, tile * deep, "value_at(batch, key, min(first_column + column, last_column))")}
        workgroupBarrier();
        for (var at = 0u; min({tile}u, end - start) > at; at += {_STEP}u) {{
            let first = start + at;
            {step}
        }}
        workgroupBarrier();
    }}"""


def _by_lanes(depth: int, wide: int) -> str:
    key = "min(first + {n}u, end - 1u)"
    step = _step(
        depth,
        wide,
        f"key_at(batch, {key}, {{d}}u * 4u)",
        f"value_at(batch, {key}, min(first_column + {{c}}u * 4u, last_column))",
    )
    return f"for (var first = lane * {_STEP}u; seen > first; first += lanes * {_STEP}u) {{ {step} }}"


def _step(depth: int, wide: int, key: str, value: str) -> str:
    """Takes in the keys from `first` on. `key` and `value` read vector `d` or `c` of the `n`th."""
    lines = []
    for n in range(_STEP):
        lines.append(f"var dot{n} = vec4(0.0);")
        for d in range(-(-depth // 4)):
            lines.append(f"dot{n} += q{d} * {_within(key.format(n=n, d=d), depth - 4 * d)};")
        lines.append(f"let score{n} = score(dot{n}, batch, row, first + {n}u, seen);")
    lines += [
        "let higher = max(max(top, max(score0, score1)), max(score2, score3));",
        "let base = origin(higher);",
        "let kept = exponential(top - base);",
        *(f"let weight{n} = exponential(score{n} - base);" for n in range(_STEP)),
        "top = higher;",
        "total = total * kept + (weight0 + weight1) + (weight2 + weight3);",
    ]
    for c in range(wide):
        lines.append(
            f"sum{c} = sum{c} * kept + {' + '.join(f'weight{n} * {value.format(n=n, c=c)}' for n in range(_STEP))};"
        )
    return "\n            ".join(lines)


def _define_score(shader: Shader, scale: float, mask: str | None) -> None:
    mark = "mask_at(batch, row, min(key, seen - 1u))"
    shader.define(f"""
fn score(terms: vec4<f32>, batch: u32, row: u32, key: u32, seen: u32) -> f32 {{
    let product = keep((terms.x + terms.y + terms.z + terms.w) * {shader.real(scale)});
    let shown = (seen > key) {f"& ({mark} != 0u)" if mask == "u32" else ""};
    return select(negated(infinity()), {f"keep(product + {mark})" if mask == "f32" else "product"}, shown);
}}""")


def _define_put(shader: Shader, kernel: Kernel, width: int) -> None:
    """`put(row, column, values)`: four neighbours in a row of the whole result, where they are inside it."""
    store = Access.storing(kernel)
    is_wide, columns = width % 4 == 0 and store.divisible(0), shader.size(width)
    store.define(shader, "store", 0 if is_wide else None)
    parts = [(0, "values")] if is_wide else [(lane, f"values[{lane}]") for lane in LANES]
    writes = [
        f"if {columns} > column + {n}u {{ store(row * {columns} + column + {n}u, {part}); }}" for n, part in parts
    ]
    shader.define(f"fn put(row: u32, column: u32, values: vec4<f32>) {{ {' '.join(writes)} }}")
