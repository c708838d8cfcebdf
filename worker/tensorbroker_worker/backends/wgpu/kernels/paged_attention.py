"""Attention over a KV cache, in three passes: store the new keys and values, attend, and join the splits.

A query is one head of one token. The heads of a group are neighbours, so they share a workgroup's tiles of keys
even when a sequence has one new token. No workgroup has queries of two sequences, and one that has few gives each
several lanes. The host does not know the sequences' lengths, so every workgroup's range of keys is cut into the
same number of splits, which is larger the fewer tokens there are to fill the device.

The cache is an array of pages in float32, in which each value follows its key.
"""

from tensorbroker_protocol.ops.sequences import PAGE_TOKENS
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.wgpu.codegen.access import Access
from tensorbroker_worker.backends.wgpu.codegen.expression import Expression, Kernel, Load
from tensorbroker_worker.backends.wgpu.codegen.folds import power_of_two
from tensorbroker_worker.backends.wgpu.codegen.shader import Dispatch, Shader, Workspace
from tensorbroker_worker.backends.wgpu.kernels import attention
from tensorbroker_worker.backends.wgpu.kernels.attention import BLOCK_ROWS, MAX_TILED_LANES
from tensorbroker_worker.backends.wgpu.kernels.pointwise import each_element

_BUSY_GROUPS, _SOFTWARE_BUSY_GROUPS = 1024, 1
LEAST_SPLITS, _MOST_SPLITS = 2, 32
_SPLIT_KEYS = 32  # a split has a multiple of this, so that its tiles are full
# lavapipe stops a shader's loops after 65,535 iterations in all, and a split takes fewer than one for each key.
MOST_SOFTWARE_PAGES = 2**16 * LEAST_SPLITS // PAGE_TOKENS


def paged_attention(workspace: Workspace, kernel: Kernel) -> list[Dispatch]:
    layer = _Layer(workspace, kernel)
    return [layer.store(), layer.attend(), layer.join()]


class _Layer:
    def __init__(self, workspace: Workspace, kernel: Kernel) -> None:
        assert kernel.anchor is not None
        self._workspace, self._kernel, self._attrs = workspace, kernel, kernel.anchor.attrs
        self._cache = kernel.anchor.operands[3]
        query, key, value, *self._table = kernel.operands
        self._query = Access(query, [[1], [0, 2], range(3, len(query.shape))])
        self._key, self._value = (Access(x, [[0], [1], range(2, len(x.shape))]) for x in (key, value))
        (self._tokens, self._groups, self._depth), self._width = self._key.sizes, self._value.sizes[2]
        self._heads, self._sequences = query.shape[2], self._table[1].shape[0]  # the heads of one group
        self._blocks = self._tokens * self._heads // BLOCK_ROWS + self._sequences
        self._rows, self._vectors = self._tokens * self._groups * self._heads, -(-self._width // 4)
        # Most of a large step's tokens are in prompts, so few of its sequences' slots are in use.
        in_use = self._blocks - self._sequences + min(self._sequences, BLOCK_ROWS)
        busy = _SOFTWARE_BUSY_GROUPS if workspace.traits.software else _BUSY_GROUPS
        wanted = power_of_two(-(-busy // (in_use * self._groups)))
        self._splits = min(max(wanted, LEAST_SPLITS), _MOST_SPLITS)
        self._sums = workspace.scratch(16 * self._splits * self._rows * self._vectors)
        self._totals = workspace.scratch(8 * self._splits * self._rows)  # each after its top score

    def store(self) -> Dispatch:
        shader = self._with_table()
        self._key.define(shader, "key_at")
        self._value.define(shader, "value_at")
        depth, width, groups = map(shader.size, (self._depth, self._width, self._groups))
        columns, cache = max(self._depth, self._width), shader.buffer(self._cache, "f32", writable=True)
        body = f"""
    let line = element / {shader.size(columns)};
    let column = element - line * {shader.size(columns)};
    let token = line / {groups};
    let batch = line - token * {groups};
    {attention.search(shader, "sequence", self._sequences, lambda later: f"token >= u32(start_at({later}))")}
    if sequence == {shader.size(self._sequences)} {{ return; }}
    enter(sequence);
    let place = (key_row(token + lead) * {groups} + batch) * ({depth} + {width}) + column;
    if {depth} > column {{ {cache}[place] = key_at(token, batch, column); }}
    if {width} > column {{ {cache}[place + {depth}] = value_at(token, batch, column); }}"""
        return each_element(shader, self._tokens * self._groups * columns, False, body)

    def attend(self) -> Dispatch:
        shader = self._with_table()
        heads, groups, splits = map(shader.size, (self._heads, self._groups, self._splits))
        sums, totals = shader.buffer(self._sums, "vec4<f32>", True), shader.buffer(self._totals, "vec2<f32>", True)
        shader.define(f"""
var<private> split: u32;
// Each sequence has a spare block, so that its first can be found without a sum over those before it.
fn first_block(sequence: u32) -> u32 {{ return u32(start_at(sequence)) * {heads} / {BLOCK_ROWS}u + sequence; }}
fn block_at(number: u32) -> Block {{
    let block = number / {splits};
    split = number - block * {splits};
    {attention.search(shader, "sequence", self._sequences - 1, lambda later: f"block >= first_block({later})")}
    enter(sequence);
    let first = u32(start_at(sequence)) * {heads} + (block - first_block(sequence)) * {BLOCK_ROWS}u;
    let end = min(first + {BLOCK_ROWS}u, u32(start_at(sequence + 1u)) * {heads});
    var shift = {MAX_TILED_LANES.bit_length() - 1}u;
    for (; shift > 0u && end - first > {BLOCK_ROWS}u >> shift; shift--) {{}}
    let keys = vec2(seen_by(first).x, seen_by(end - 1u).y);
    let span = ((keys.y - keys.x - 1u) / ({splits} * {_SPLIT_KEYS}u) + 1u) * {_SPLIT_KEYS}u;
    return Block(first, end, shift, keys.x + split * span, min(keys.y, keys.x + (split + 1u) * span));
}}
fn seen_by(row: u32) -> vec2<u32> {{
    let position = row / {heads} + lead;
    return vec2(position - min(position, {shader.size(self._attrs.before)}), position + 1u);
}}
fn key_batch(batch: u32) -> u32 {{ return batch; }}
fn masked(product: f32, batch: u32, row: u32, key: u32) -> f32 {{ return product; }}
fn finish(batch: u32, row: u32, column: u32, sum: vec4<f32>, top: f32, total: f32) {{
    if column >= {shader.size(self._width)} {{ return; }}
    let line = split * {shader.size(self._rows)} + (row / {heads} * {groups} + batch) * {heads} + row % {heads};
    {sums}[line * {shader.size(self._vectors)} + column / 4u] = sum;
    if column == 0u {{ {totals}[line] = vec2(top, total); }}
}}""")
        keys = attention.most_seen(self._attrs, self._attrs.longest)
        operands = self._query, self._cached(keys, self._depth, 0), self._cached(keys, self._width, self._depth)
        blocks = self._blocks * self._splits
        return attention.attend(shader, self._kernel, operands, blocks, keys, True, self._attrs.cap)

    def join(self) -> Dispatch:
        """The splits are unrolled, so that all of a thread's reads are in flight at once."""
        shader, splits = Shader(self._workspace), range(self._splits)
        attention.define_put(shader, self._kernel, self._width)
        shader.traffic += self._splits * self._rows * self._width
        sums, totals = shader.buffer(self._sums, "vec4<f32>"), shader.buffer(self._totals, "vec2<f32>")
        rows, vectors = shader.size(self._rows), shader.size(self._vectors)
        reads = (f"let own{n} = {totals}[{n}u * {rows} + row]; top = max(top, own{n}.x);" for n in splits)
        additions = (
            f"{{ let part = exponential(own{n}.x - origin(top)); total += own{n}.y * part;"
            f" sum += {sums}[{n}u * {rows} * {vectors} + element] * part; }}"
            for n in splits
        )
        body = f"""
    let row = element / {vectors};
    var top = negated(infinity());
    {" ".join(reads)}
    var sum = vec4(0.0);
    var total = 0.0;
    {" ".join(additions)}
    put(row, (element - row * {vectors}) * 4u, sum, total);"""
        return each_element(shader, self._rows * self._vectors, False, body)

    def _with_table(self) -> Shader:
        """After `enter(sequence)`, a token's position is its row plus `lead`, and `key_row` gives its place."""
        shader = Shader(self._workspace)
        for name, operand in zip(("start_at", "past_at", "first_at", "page_at"), self._table):
            Access(operand, [[0]]).define(shader, name)
        shader.traffic = 0
        shader.define(f"""
var<private> lead: u32;
var<private> first_page: u32;
fn enter(sequence: u32) {{
    lead = u32(past_at(sequence) - start_at(sequence));
    first_page = u32(first_at(sequence));
}}
fn key_row(key: u32) -> u32 {{
    return u32(page_at(first_page + key / {PAGE_TOKENS}u)) * {PAGE_TOKENS}u + key % {PAGE_TOKENS}u;
}}""")
        return shader

    def _cached(self, keys: int, columns: int, offset: int) -> Access:
        """The count of rows only serves the estimate of traffic, but an axis of one would lose its stride."""
        shape, pitch = (max(2, keys), self._groups, columns), self._depth + self._width
        load = Load("float32", View(shape, (self._groups * pitch, pitch, 1), offset), self._cache)
        return Access(Expression(shape, (load,)), [[1], [0], [2]])
