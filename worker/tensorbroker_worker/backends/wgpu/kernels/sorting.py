"""A stable merge sort of each row, and binary search.

Values become unsigned keys of the same order, with NaN last. The first pass sorts tiles in shared memory: each
thread sorts a few neighbours, and runs of doubling length are merged. Each later pass merges pairs of runs from
one scratch buffer into the next. A merge is shared out by its output: a search along a diagonal (the "merge
path") finds how many of the first n results come from the first run.
"""

from typing import NamedTuple

from tensorbroker_worker.backends.wgpu.codegen.access import Access
from tensorbroker_worker.backends.wgpu.codegen.expression import Kernel
from tensorbroker_worker.backends.wgpu.codegen.folds import power_of_two
from tensorbroker_worker.backends.wgpu.codegen.shader import Dispatch, Shader, Workspace
from tensorbroker_worker.backends.wgpu.kernels.pointwise import each_element

_THREADS = 256


def _keys(kind: str, zeros_equal: bool) -> str:
    """Defines the type Key, `key_of(value)` and its inverse."""
    key, top = f"u{kind[1:]}", f"(Key(1) << {int(kind[1:]) - 1}u)"
    if kind == "f32":
        zero = f"if size_bits(x) == 0u {{ return {top}; }}" if zeros_equal else ""
        forth = (
            f"if is_nan(x) {{ return ~0u; }} {zero} return bitcast<u32>(x) ^ select({top}, ~0u, is_negative(x));"
        )
        back = f"bitcast<f32>(key ^ select(~0u, {top}, key >= {top}))"
    else:
        flip = top if kind[0] == "i" else "Key(0)"
        forth, back = f"return bitcast<Key>(x) ^ {flip};", f"bitcast<{kind}>(key ^ {flip})"
    return f"""
alias Key = {key};
fn key_of(x: {kind}) -> Key {{ {forth} }}
fn value_of(key: Key) -> {kind} {{ return {back}; }}"""


def _merge_path(first: str, second: str) -> str:
    """Leaves in `low` how many of the first `diagonal` results are the first run's. `{}` stands for an index."""
    return f"""
    var low = max(diagonal, second_count) - second_count;
    var high = min(diagonal, first_count);
    while low < high {{
        let probe = (low + high) >> 1u;
        if {first.format("probe")} <= {second.format("diagonal - 1u - probe")} {{ low = probe + 1u; }}
        else {{ high = probe; }}
    }}"""


def searchsorted(workspace: Workspace, kernel: Kernel) -> list[Dispatch]:
    assert kernel.anchor is not None
    shader = Shader(workspace)
    table, values = (Access(x, [range(len(x.shape) - 1), [len(x.shape) - 1]]) for x in kernel.operands)
    store = Access.storing(kernel)
    shader.define(_keys(table.kind, zeros_equal=True))
    for name, access in (("table_at", table), ("value_at", values), ("store", store)):
        access.define(shader, name)
    count = shader.size(values.sizes[1])
    body = f"""
    let batch = element / {count};
    let key = key_of(value_at(batch, element - batch * {count}));
    var low = 0u;
    var high = {shader.size(table.sizes[1])};
    while low < high {{
        let middle = (low + high) >> 1u;
        if key {">=" if kernel.anchor.attrs.right else ">"} key_of(table_at(batch, middle)) {{ low = middle + 1u; }}
        else {{ high = middle; }}
    }}
    store(element, i64(low));"""
    return [each_element(shader, store.sizes[0], False, body)]


def sort(workspace: Workspace, kernel: Kernel) -> list[Dispatch]:
    return _Sort(workspace, kernel).dispatches()


class _Runs(NamedTuple):
    """Scratch buffers in which each row is sorted in runs of `width`. `places` are the keys' first positions."""

    width: int
    keys: int
    places: int | None


class _Sort:
    def __init__(self, workspace: Workspace, kernel: Kernel) -> None:
        assert kernel.anchor is not None
        self._workspace, self._kernel = workspace, kernel
        self._indices = kernel.anchor.op == "argsort"
        (operand,) = kernel.operands
        self._source = Access(operand, [range(len(operand.shape) - 1), [len(operand.shape) - 1]])
        self._rows, self._length = self._source.sizes
        self._key_bytes = int(self._source.kind[1:]) // 8
        self._items = 8 if 9 * _THREADS * (self._key_bytes + 4) <= workspace.traits.max_shared else 4
        self._tile = self._items * _THREADS
        self._tiles = -(-self._length // self._tile)  # in a row

    def dispatches(self) -> list[Dispatch]:
        runs = self._runs(self._tile)
        dispatches = [self._sort_tiles(runs)]
        while runs is not None:
            cuts, merged = self._workspace.scratch(4 * self._rows * self._tiles), self._runs(2 * runs.width)
            dispatches += [self._cut(runs, cuts), self._merge(runs, cuts, merged)]
            runs = merged
        return dispatches

    def _runs(self, width: int) -> _Runs | None:
        """None once a run is a whole row, which goes to the kernel's result."""
        if width >= self._length:
            return None
        count, scratch = self._rows * self._length, self._workspace.scratch
        return _Runs(width, scratch(count * self._key_bytes), scratch(count * 4) if self._indices else None)

    def _if_indices(self, code: str) -> str:
        return code if self._indices else ""

    def _tile_shader(self, target: _Runs | None) -> Shader:
        """With a tile in shared memory, `merge` into a thread's own items, `share` of those, and `put`."""
        shader, items = Shader(self._workspace), range(self._items)
        shader.define(_keys(self._source.kind, zeros_equal=self._indices))
        if target is None:
            Access.storing(self._kernel).define(shader, "store")
            put = f"store(element, {'i64(places[at(cell)])' if self._indices else 'value_of(keys[at(cell)])'});"
        else:
            shader.traffic += self._rows * self._length * (1 + self._indices)
            put = f"{shader.buffer(target.keys, 'Key', writable=True)}[element] = keys[at(cell)];"
            if target.places is not None:
                put += f" {shader.buffer(target.places, 'u32', writable=True)}[element] = places[at(cell)];"
        room = (self._tile + 32) * 33 // 32  # a merge looks a little past the end
        steps = "".join(
            f"""
    {{
        let first = b >= end || (a < middle && key_a <= key_b);
        let taken = select(b, a, first);
        own_keys[{i}] = select(key_b, key_a, first);
        {self._if_indices(f"own_places[{i}] = places[at(taken)];")}
        let next = keys[at(taken + 1u)];
        a += u32(first); key_a = select(key_a, next, first);
        b += u32(!first); key_b = select(next, key_b, first);
    }}"""
            for i in items
        )
        share = " ".join(
            f"keys[at(start + {i}u)] = own_keys[{i}]; "
            + self._if_indices(f"places[at(start + {i}u)] = own_places[{i}];")
            for i in items
        )
        shader.define(f"""
var<workgroup> keys: array<Key, {room}>;
{self._if_indices(f"var<workgroup> places: array<u32, {room}>;")}
var<private> own_keys: array<Key, {self._items}>;
var<private> own_places: array<u32, {self._items}>;
// A gap after every 32 cells keeps the threads' runs of neighbours in different banks.
fn at(cell: u32) -> u32 {{ return cell + (cell >> 5u); }}
fn put(element: u32, cell: u32) {{ {put} }}
fn share(start: u32) {{ workgroupBarrier(); {share} workgroupBarrier(); }}
fn merge(start: u32, middle: u32, end: u32, diagonal: u32) {{
    let first_count = middle - start;
    let second_count = end - middle;
    {_merge_path("keys[at(start + {})]", "keys[at(middle + {})]")}
    var a = start + low;
    var b = middle + diagonal - low;
    var key_a = keys[at(a)];
    var key_b = keys[at(b)];{steps}
}}""")
        return shader

    def _each_cell(self, body: str) -> str:
        """Neighbouring threads take neighbouring cells. It is unrolled, so that the reads overlap."""
        return "\n    ".join(f"{{ let cell = thread + {i * _THREADS}u; {body} }}" for i in range(self._items))

    def _sort_tiles(self, target: _Runs | None) -> Dispatch:
        shader, items = self._tile_shader(target), range(self._items)
        self._source.define(shader, "source")
        # Short rows share a tile, each padded with the largest key, which stability keeps at its end.
        padded = min(self._tile, max(self._items, power_of_two(self._length)))
        rows_per_tile = self._tile // padded
        tiles, length, width = map(shader.size, (self._tiles, self._length, padded))
        locate = (
            f"let row = first_row + (cell >> {shader.size(padded.bit_length() - 1)}); "
            f"let k = first_k + (cell & ({width} - 1u)); "
            f"let inside = {shader.size(self._rows)} > row && {length} > k;"
        )
        load = "var key = ~Key(0); if inside { key = key_of(source(row, k)); } keys[at(cell)] = key;"
        take = " ".join(
            f"own_keys[{i}] = keys[at(own + {i}u)]; own_places[{i}] = first_k + ((own + {i}u) & ({width} - 1u));"
            for i in items
        )
        swaps = " ".join(_order(i, i + 1) for phase in items for i in items[phase % 2 : -1 : 2])
        body = f"""
    let first_row = group / {tiles} * {shader.size(rows_per_tile)};
    let first_k = group % {tiles} * {self._tile}u;
    let own = thread * {self._items}u;
    {self._each_cell(f"{locate} {load}")}
    workgroupBarrier();
    {take}
    {swaps}
    share(own);
    for (var run = {self._items}u; run < {width}; run <<= 1u) {{
        let start = own & ~(2u * run - 1u);
        merge(start, start + run, start + 2u * run, own - start);
        share(own);
    }}
    {self._each_cell(f"{locate} if inside {{ put(row * {length} + k, cell); }}")}"""
        groups = -(-self._rows // rows_per_tile) * self._tiles
        return shader.finish(body, _THREADS, groups, flops=groups * self._tile * 400)

    def _pair(self, shader: Shader, runs: _Runs, tile: str) -> str:
        """Statements that find the two runs from which a tile is merged, and its place among their results."""
        tiles, length, width = map(shader.size, (self._tiles, self._length, runs.width))
        return f"""
    let k = {tile} % {tiles} * {self._tile}u;
    let diagonal = k & (2u * {width} - 1u);
    let first_count = min({width}, {length} - (k - diagonal));
    let second_count = min({width}, {length} - (k - diagonal) - first_count);
    let origin = {tile} / {tiles} * {length} + k - diagonal;"""

    def _cut(self, runs: _Runs, cuts: int) -> Dispatch:
        shader = Shader(self._workspace)
        shader.define(f"alias Key = u{8 * self._key_bytes};")
        keys = shader.buffer(runs.keys, "Key")
        body = f"""{self._pair(shader, runs, "element")}
    {_merge_path(keys + "[origin + {}]", keys + "[origin + first_count + {}]")}
    {shader.buffer(cuts, "u32", writable=True)}[element] = low;"""
        return each_element(shader, self._rows * self._tiles, False, body)

    def _merge(self, runs: _Runs, cuts: int, target: _Runs | None) -> Dispatch:
        shader = self._tile_shader(target)
        shader.traffic += self._rows * self._length * (1 + self._indices)
        load = f"keys[at(cell)] = {shader.buffer(runs.keys, 'Key')}[element];"
        if runs.places is not None:
            load += f" places[at(cell)] = {shader.buffer(runs.places, 'u32')}[element];"
        # Cells past the end repeat the last element, which saves a branch.
        locate = "let near = min(cell, count - 1u); let element = near + select(second, first, middle > near);"
        cut = shader.buffer(cuts, "u32")
        body = f"""{self._pair(shader, runs, "group")}
    let left = first_count + second_count - diagonal;
    let count = min({self._tile}u, left);
    let taken = {cut}[group];
    var middle = first_count - taken;
    if left > count {{ middle = {cut}[group + 1u] - taken; }}
    let first = origin + taken;
    let second = origin + first_count + diagonal - taken - middle;
    {self._each_cell(f"{locate} {load}")}
    workgroupBarrier();
    merge(0u, middle, count, min(thread * {self._items}u, count));
    share(thread * {self._items}u);
    {self._each_cell("if count > cell { put(origin + diagonal + cell, cell); }")}"""
        return shader.finish(body, _THREADS, self._rows * self._tiles)


def _order(i: int, j: int) -> str:
    """Swap two of a thread's items if they are out of order."""
    swaps = (
        f"{{ let a = {own}[{i}]; let b = {own}[{j}]; "
        f"{own}[{i}] = select(a, b, swap); {own}[{j}] = select(b, a, swap); }}"
        for own in ("own_keys", "own_places")
    )
    return f"{{ let swap = own_keys[{i}] > own_keys[{j}]; {' '.join(swaps)} }}\n"
