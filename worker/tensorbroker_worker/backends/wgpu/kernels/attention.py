"""Attention as one kernel that never stores the scores.

A thread keeps one query and its running result in registers, and goes through the keys a few at a time. When a
larger score comes, it scales down what it has so far. Where queries are too few to fill the device, several lanes
divide one query's keys. A workgroup with enough queries reads the keys in tiles, which they share. A result that is
wider than a thread can hold is made in strips, each by its own workgroups.

Each query sees one range of keys. Packed texts differ from a batch only in those ranges, so a workgroup takes
neighbouring queries whatever texts they belong to, and no workgroup is idle because a text is short.
`paged_attention.py` has a third use. Long texts take the kernel of `attention_tiles.py`, with the same ranges.
"""

from collections.abc import Callable

from tensorbroker_protocol.ops.graph import Graph
from tensorbroker_protocol.ops.segments import PackedAttention
from tensorbroker_worker.backends.wgpu.codegen.access import LANES, Access
from tensorbroker_worker.backends.wgpu.codegen.expression import Kernel
from tensorbroker_worker.backends.wgpu.codegen.folds import power_of_two
from tensorbroker_worker.backends.wgpu.codegen.shader import Dispatch, Shader, Workspace
from tensorbroker_worker.backends.wgpu.kernels.attention_tiles import ROWS, TILE_THREADS, Tiles

_THREADS = 64
BLOCK_ROWS = _THREADS  # the most queries that a workgroup takes
_STEP = 4  # keys at a time
_STRIP = 16  # vectors of four
_PITCH = _THREADS + 1  # so that a column of cells lies in different banks
_CELLS = 1088  # enough for a strip of each thread, and for 32 keys and values of 64
_SHARED_BYTES = 16 * _CELLS + 8 * _THREADS
_MAX_DEPTH = 256
_MAX_PAGED_DEPTH = 512  # which spills registers, but the host cannot reach the cache
_BUSY_THREADS = 2**15
MAX_TILED_LANES = 8
_TILED_LENGTH, _TILED_QUERIES = 48, 2**11
# lavapipe stops a shader's loops after 65,535 iterations in all.
_MAX_TILED_KEYS, _MAX_KEYS = 2**15, 2**23

Operands = tuple[Access, Access, Access]  # queries, keys and values


def fits(graph: Graph, index: int, max_shared: int) -> bool:
    node = graph.nodes[index]
    shape = graph.nodes[node.operands[1]].spec.shape
    if node.op == "paged_attention":
        return shape[-1] <= _MAX_PAGED_DEPTH and max_shared >= _SHARED_BYTES
    keys = shape[-2] if node.op == "attention" else most_seen(node.attrs, shape[0])
    return shape[-1] <= _MAX_DEPTH and keys <= _MAX_KEYS and max_shared >= _SHARED_BYTES


def attention(workspace: Workspace, kernel: Kernel) -> list[Dispatch]:
    assert kernel.anchor is not None
    shader, attrs = Shader(workspace), kernel.anchor.attrs
    outer = len(kernel.operands[0].shape) - 2
    query, key, value, *masks = (Access(x, [range(outer), [outer], [outer + 1]]) for x in kernel.operands)
    (batches, rows, _), keys = query.sizes, value.sizes[1]
    masked = "product"
    for mask in masks:
        mask.define(shader, "mask_at")
        mark = "mask_at(batch, row, key)"
        masked = f"keep(product + {mark})" if mask.kind == "f32" else f"shown_if({mark} != 0u, product)"
    end = f"min({shader.size(keys)}, row + 1u)" if attrs.causal else shader.size(keys)
    shader.define(f"""
fn seen_by(row: u32) -> vec2<u32> {{ return vec2(0u, {end}); }}
fn key_batch(batch: u32) -> u32 {{ return batch; }}
fn key_row(key: u32) -> u32 {{ return key; }}
fn masked(product: f32, batch: u32, row: u32, key: u32) -> f32 {{ return {masked}; }}
fn result_row(batch: u32, row: u32) -> u32 {{ return batch * {shader.size(rows)} + row; }}""")
    if tiles := _tiles(workspace, (query, key, value), rows, keys):
        length = shader.size(rows)
        shader.define(f"fn rows_at(number: u32) -> vec2<u32> {{ return vec2(number * {ROWS}u, {length}); }}")
        return [_in_tiles(shader, kernel, (query, key, value), tiles, -(-rows // ROWS), keys, cap=0)]
    lanes = _lanes(batches, rows, keys)
    tiled = lanes <= MAX_TILED_LANES and rows * lanes >= _THREADS
    return [_in_equal_blocks(shader, kernel, (query, key, value), keys, lanes, tiled, cap=0)]


def packed_attention(workspace: Workspace, kernel: Kernel) -> list[Dispatch]:
    assert kernel.anchor is not None
    shader, attrs = Shader(workspace), kernel.anchor.attrs
    query, key, value = (Access(x, [[1], [0], [2]]) for x in kernel.operands[:3])
    query_starts, key_starts, *biases = (Access(x, [[0]]) for x in kernel.operands[3:])
    (heads, rows, _), (groups, keys, _), segments = query.sizes, value.sizes, key_starts.sizes[0] - 1
    query_starts.define(shader, "query_start")
    key_starts.define(shader, "key_start")
    masked = "product"
    for bias in biases:
        bias.define(shader, "bias_at")
        masked = "shown_if(!is_hidden(bias_at(key_row(key))), keep(product + bias_at(key_row(key))))"
    count, before, after = map(shader.size, (segments, min(attrs.before, keys), min(attrs.after, rows)))
    shader.define(f"""
fn seen_by(row: u32) -> vec2<u32> {{
    // In the padding the segment is the last boundary's, and no key is seen.
    {search(shader, "segment", segments, lambda later: f"i32(row) >= query_start({later})")}
    let next = min(segment + 1u, {count});
    let end = key_start(next);
    let place = i32(row) + end - query_start(next);
    let window = vec2(place - i32({before}), place + i32({after}) + 1);
    return vec2<u32>(clamp(window, vec2(key_start(segment)), vec2(end)));
}}
fn key_batch(head: u32) -> u32 {{ return head / {shader.size(heads // groups)}; }}
fn key_row(key: u32) -> u32 {{ return key; }}
fn masked(product: f32, head: u32, row: u32, key: u32) -> f32 {{ return {masked}; }}
fn result_row(head: u32, row: u32) -> u32 {{ return row * {shader.size(heads)} + head; }}""")
    seen = most_seen(attrs, keys)
    if tiles := _tiles(workspace, (query, key, value), rows // max(1, segments), seen):
        shader.define(f"""
// A text's first block. This needs no sum over the earlier texts, and skips at most one number for each.
fn first_block(segment: u32) -> u32 {{ return (u32(query_start(segment)) + segment * {ROWS - 1}u) / {ROWS}u; }}
fn rows_at(number: u32) -> vec2<u32> {{
    {search(shader, "segment", segments, lambda later: f"number >= first_block({later})")}
    let end = select(u32(query_start(min(segment + 1u, {count}))), {shader.size(rows)}, segment == {count});
    return vec2(u32(query_start(segment)) + (number - first_block(segment)) * {ROWS}u, end);
}}""")
        blocks = (rows + (segments + 1) * (ROWS - 1)) // ROWS
        return [_in_tiles(shader, kernel, (query, key, value), tiles, blocks, seen, attrs.cap)]
    lanes = _lanes(heads, rows, seen)
    # A workgroup's tiles cover the keys of all its texts in turn, which is slow if each has few queries.
    tiled = lanes <= MAX_TILED_LANES and keys <= min(rows, _MAX_TILED_KEYS)
    return [_in_equal_blocks(shader, kernel, (query, key, value), seen, lanes, tiled, attrs.cap)]


def most_seen(attrs: PackedAttention, keys: int) -> int:
    return max(1, min(keys, attrs.longest, attrs.before + attrs.after + 1))


def search(shader: Shader, name: str, last: int, holds: Callable[[str], str]) -> str:
    """Statements that find the greatest number up to `last` for which a condition holds, as it does up to there."""
    return f"""var {name} = 0u;
    for (var step = {shader.size(power_of_two(last + 1) // 2)}; step > 0u; step >>= 1u) {{
        let later = min({name} + step, {shader.size(last)});
        {name} = select({name}, later, {holds("later")});
    }}"""


def _tiles(workspace: Workspace, operands: Operands, length: int, keys: int) -> Tiles | None:
    """For texts of at least this `length` on average, if they fill tiles, and those fill the device."""
    (batches, rows, depth), width = operands[0].sizes, operands[2].sizes[2]
    fills = batches * rows >= _TILED_QUERIES
    if not (fills and min(length, keys) >= _TILED_LENGTH and keys <= _MAX_TILED_KEYS):
        return None
    return Tiles.fitting(depth, width, workspace.traits.max_shared)


def _in_tiles(
    shader: Shader, kernel: Kernel, operands: Operands, tiles: Tiles, blocks: int, keys: int, cap: float
) -> Dispatch:
    """`rows_at(number)` must give a block's first query, and the end of its text."""
    (batches, rows, depth), width = operands[0].sizes, operands[2].sizes[2]
    define_put(shader, kernel, width)
    last_column, count = _define_reads(shader, kernel, operands, cap), shader.size(blocks)
    shader.define(f"var<workgroup> cells: array<vec4<f32>, {tiles.cells}>;")
    body = f"""
    let rows = rows_at(group % {count});
    if rows.x >= rows.y {{ return; }}
    let end_row = min(rows.x + {ROWS}u, rows.y);
    let block = Block(rows.x, end_row, 0u, seen_by(rows.x).x, seen_by(end_row - 1u).y);
    let batch = group / {count};
    let source = key_batch(batch);
    let last_column = {last_column};
{tiles.body()}"""
    return shader.finish(body, TILE_THREADS, batches * blocks, 2 * batches * rows * keys * (depth + width))


def _define_reads(shader: Shader, kernel: Kernel, operands: Operands, cap: float) -> str:
    """`query_at`, `key_at`, `value_at` and `scored`. Returns the last column at which a value may be read."""
    assert kernel.anchor is not None
    for name, access in zip(("query", "key", "value"), operands):
        access.define_wide(shader, f"{name}_at", 2)
    score = f"keep(product * {shader.real(kernel.anchor.attrs.scale / (cap or 1))})"
    score = f"keep(hyperbolic_tan({score}) * {shader.real(cap)})" if cap else score
    shader.define(f"""
struct Block {{ first_row: u32, end_row: u32, shift: u32, first_key: u32, end_key: u32 }}
fn scored(product: f32) -> f32 {{ return {score}; }}""")
    return shader.size(operands[2].sizes[2] - (4 if operands[2].divisible(2) else 1))


def _in_equal_blocks(
    shader: Shader, kernel: Kernel, operands: Operands, keys: int, lanes: int, tiled: bool, cap: float
) -> Dispatch:
    """A query sees at most `keys`. `result_row(batch, row)` must give its place among all rows of the result."""
    rows, height = operands[0].sizes[1], _THREADS // lanes
    define_put(shader, kernel, operands[2].sizes[2])
    shader.define(f"""
fn block_at(number: u32) -> Block {{
    let first = number * {shader.size(height)};
    let end = min(first + {shader.size(height)}, {shader.size(rows)});
    return Block(first, end, {shader.size(lanes.bit_length() - 1)}, seen_by(first).x, seen_by(end - 1u).y);
}}
fn finish(batch: u32, row: u32, column: u32, sum: vec4<f32>, top: f32, total: f32) {{
    put(result_row(batch, row), column, sum, total);
}}""")
    return attend(shader, kernel, operands, -(-rows // height), keys, tiled, cap)


def attend(
    shader: Shader, kernel: Kernel, operands: Operands, blocks: int, keys: int, tiled: bool, cap: float
) -> Dispatch:
    """Operands are read by (batch, row, column). A batch has `blocks`, and a query sees about `keys`.

    The shader must define:

    - `block_at(number)`: a workgroup's queries, the logarithm of each one's lanes, and the keys of its tiles.
    - `seen_by(row)`: the first key that a query sees, and the end. Neither falls as the row grows.
    - `key_batch(batch)` and `key_row(key)`: where a key and its value are stored.
    - `masked(product, batch, row, key)`: the score.
    - `finish(batch, row, column, sum, top, total)`: takes four weighted sums, the top score and the weights' total.
    """
    query, _, value = operands
    (batches, rows, depth), width = query.sizes, value.sizes[2]
    deep, wide = -(-depth // 4), min(_STRIP, -(-width // 4))
    strips = -(-width // (4 * wide))
    last_column = _define_reads(shader, kernel, operands, cap)
    pitches = (deep | 1) + (wide | 1)
    tile = min(32, power_of_two(_CELLS // pitches + 1) // 2) if tiled else 0
    shader.define(f"""
var<workgroup> cells: array<vec4<f32>, {max(wide * _PITCH, tile * pitches)}>;
var<workgroup> tops: array<f32, {_THREADS}>;
var<workgroup> totals: array<f32, {_THREADS}>;""")

    block_count, strip_count = map(shader.size, (blocks, strips))
    body = f"""
    let block = block_at(group % {block_count});
    if block.first_row >= block.end_row {{ return; }}
    let shift = block.shift;
    let lanes = 1u << shift;
    let lane = thread & (lanes - 1u);
    let first_column = group / {block_count} % {strip_count} * {4 * wide}u;
    let batch = group / {block_count} / {strip_count};
    let source = key_batch(batch);
    let row = min(block.first_row + (thread >> shift), block.end_row - 1u);
    let last_column = {last_column};
    {" ".join(f"let q{d} = {_within(f'query_at(batch, row, {4 * d}u)', depth - 4 * d)};" for d in range(deep))}
    let seen = seen_by(row);
    {" ".join(f"var sum{c} = vec4(0.0);" for c in range(wide))}
    var top = negated(infinity());
    var total = 0.0;
    {_by_tiles(depth, wide, tile) if tile else _by_lanes(depth, wide)}

    tops[thread] = top;
    workgroupBarrier();
    var highest = top;
    for (var other = 0u; lanes > other; other++) {{ highest = max(highest, tops[thread - lane + other]); }}
    let part = decay(top - origin(highest));
    totals[thread] = total * part;
    {" ".join(f"cells[{c * _PITCH}u + thread] = sum{c} * part;" for c in range(wide))}
    workgroupBarrier();
    for (var item = thread; ({_THREADS}u >> shift) * {wide}u > item; item += {_THREADS}u) {{
        let own = item / {wide}u;
        var sum = vec4(0.0);
        total = 0.0;
        top = tops[own << shift];
        for (var other = own << shift; (own + 1u) << shift > other; other++) {{
            sum += cells[item % {wide}u * {_PITCH}u + other];
            total += totals[other];
            top = max(top, tops[other]);
        }}
        if block.end_row > block.first_row + own {{
            finish(batch, block.first_row + own, first_column + item % {wide}u * 4u, sum, top, total);
        }}
    }}"""
    flops = 4 * batches * rows * keys * (strips * depth + width)
    return shader.finish(body, _THREADS, batches * strips * blocks, flops)


def _lanes(batches: int, rows: int, keys: int) -> int:
    if keys > _MAX_TILED_KEYS:
        return _THREADS
    least = 2 if batches * rows < _BUSY_THREADS else 1
    wanted = max(_BUSY_THREADS // (batches * rows), _THREADS // power_of_two(rows), least)
    return min(MAX_TILED_LANES if rows >= keys else _THREADS, power_of_two(wanted), power_of_two(-(-keys // _STEP)))


def _within(vector: str, left: int) -> str:
    """A read past the end of the depth repeats the last element, which must not count again."""
    inside = ", ".join(str(lane < left).lower() for lane in LANES)
    return vector if left >= 4 else f"select(vec4(0.0), {vector}, vec4({inside}))"


def _by_tiles(depth: int, wide: int, tile: int) -> str:
    """A key takes an odd number of cells, so that the lanes' keys lie in different banks."""
    deep = -(-depth // 4)
    values = tile * (deep | 1)
    step = _step(
        depth,
        wide,
        f"cells[(key{{n}} - start) * {deep | 1}u + {{d}}u]",
        f"cells[{values}u + (key{{n}} - start) * {wide | 1}u + {{c}}u]",
    )

    def filled(count: int, start: int, read: str) -> str:
        return "\n        ".join(
            f"{{ let item = min(thread + {first}u, {tile * count - 1}u);"
            f" let key = key_row(min(start + item / {count}u, last - 1u));"
            f" let column = item % {count}u * 4u;"
            f" cells[{start}u + item / {count}u * {count | 1}u + item % {count}u] = {read}; }}"
            for first in range(0, tile * count, _THREADS)
        )

    return f"""
    let last = block.end_key;
    for (var start = block.first_key; last > start; start += {tile}u) {{
        {filled(deep, 0, "key_at(source, key, column)")}
        {filled(wide, values, "value_at(source, key, min(first_column + column, last_column))")}
        workgroupBarrier();
        let end = min(start + {tile}u, min(last, seen.y));
        for (var first = max(start, seen.x) + lane; end > first; first += lanes * {_STEP}u) {{ {step} }}
        workgroupBarrier();
    }}"""


def _by_lanes(depth: int, wide: int) -> str:
    step = _step(
        depth,
        wide,
        "key_at(source, key_row(key{n}), {d}u * 4u)",
        "value_at(source, key_row(key{n}), min(first_column + {c}u * 4u, last_column))",
    )
    return f"""
    let end = seen.y;
    for (var first = seen.x + lane; end > first; first += lanes * {_STEP}u) {{ {step} }}"""


def _step(depth: int, wide: int, key: str, value: str) -> str:
    """Takes in a lane's keys from `first` on. `key` and `value` read vector `d` or `c` of `key{n}`.

    Past `end` the last key is read again, since a weight of 0 would not hide a NaN in another text's value.
    """
    lines = []
    for n in range(_STEP):
        lines.append(f"let key{n} = min(first + {n}u * lanes, end - 1u); var dot{n} = vec4(0.0);")
        for d in range(-(-depth // 4)):
            lines.append(f"dot{n} += q{d} * {_within(key.format(n=n, d=d), depth - 4 * d)};")
        score = f"masked(scored(dot{n}.x + dot{n}.y + dot{n}.z + dot{n}.w), batch, row, key{n})"
        lines.append(f"let score{n} = shown_if(end > first + {n}u * lanes, {score});")
    lines += [
        "let higher = max(max(top, max(score0, score1)), max(score2, score3));",
        "let base = origin(higher);",
        "let kept = decay(top - base);",
        *(f"let weight{n} = decay(score{n} - base);" for n in range(_STEP)),
        "top = higher;",
        "total = total * kept + (weight0 + weight1) + (weight2 + weight3);",
    ]
    for c in range(wide):
        lines.append(
            f"sum{c} = sum{c} * kept + {' + '.join(f'weight{n} * {value.format(n=n, c=c)}' for n in range(_STEP))};"
        )
    return "\n            ".join(lines)


def define_put(shader: Shader, kernel: Kernel, width: int) -> None:
    """`put(row, column, sum, total)`: four neighbours in a row of the whole result, where they are inside it."""
    store = Access.storing(kernel)
    is_wide, columns = width % 4 == 0 and store.divisible(0), shader.size(width)
    store.define(shader, "store", 0 if is_wide else None)
    parts = [(0, "values")] if is_wide else [(lane, f"values[{lane}]") for lane in LANES]
    writes = [
        f"if {columns} > column + {n}u {{ store(row * {columns} + column + {n}u, {part}); }}" for n, part in parts
    ]
    shader.define(f"""
fn put(row: u32, column: u32, sum: vec4<f32>, total: f32) {{
    // The total is at least 1, unless every key is hidden.
    let values = sum / larger(total, 0.5);
    {" ".join(writes)}
}}""")
