"""Running sums and products.

A workgroup is a grid of lines by lanes, and walks along its lines a tile at a time. Each lane totals a few
neighbours, the lanes' totals are scanned in shared memory, and a carry goes on to the next tile. A long line is
split over workgroups: one pass totals the splits, those totals are scanned, and the last pass starts from them.
"""

from collections.abc import Callable
from math import prod

from tensorbroker_worker.backends.wgpu.codegen.access import LANES, Access
from tensorbroker_worker.backends.wgpu.codegen.expression import Kernel
from tensorbroker_worker.backends.wgpu.codegen.folds import Fold, power_of_two
from tensorbroker_worker.backends.wgpu.codegen.shader import Dispatch, Shader, Workspace

_THREADS = 256
_ITEMS = 8  # for each lane, in each tile
_TILES = 8  # for each workgroup, in a split line
_MAX_TILES = 256
_ENOUGH_GROUPS = 512

Definer = Callable[[Shader], None]


def scan(workspace: Workspace, kernel: Kernel) -> list[Dispatch]:
    assert kernel.anchor is not None
    (operand,) = kernel.operands
    kind, axis = kernel.anchor.attrs
    source = Access(operand, [[a for a in range(len(operand.shape)) if a != axis], [axis]])
    store = Access.storing(kernel)
    lines, length = source.sizes
    inner = prod(operand.shape[axis + 1 :])
    wide = inner == 1 and source.divisible(1) and store.divisible(0)
    return _Scan(workspace, Fold(kind, operand.dtype), lines, length, inner, wide).passes(
        lambda shader: source.define(shader, "source", 1 if wide else None),
        lambda shader: store.define(shader, "store", 0 if wide else None),
    )


class _Scan:
    """Of `lines` lines, whose elements are `inner` apart in the result."""

    def __init__(self, workspace: Workspace, fold: Fold, lines: int, length: int, inner: int, wide: bool) -> None:
        self._workspace, self._fold = workspace, fold
        self._lines, self._length, self._inner, self._wide = lines, length, inner, wide
        most_lanes = _THREADS // min(32, power_of_two(inner))
        self._lanes = min(most_lanes, power_of_two(-(-length // _ITEMS)))
        self._bundles = -(-lines * self._lanes // _THREADS)
        tiles = -(-length // (self._lanes * _ITEMS))
        self._tiles = tiles if tiles <= (_MAX_TILES if self._bundles >= _ENOUGH_GROUPS else _TILES) else _TILES
        self._splits = -(-tiles // self._tiles)

    def passes(self, source: Definer, store: Definer) -> list[Dispatch]:
        """The definers give `source(line, k)` and `store(element, value)`."""
        if self._splits == 1:
            return [self._pass(source, store)]
        count = self._lines * self._splits
        totals, carries = (self._workspace.scratch(count * self._fold.acc_bytes) for _ in range(2))

        def read_totals(shader: Shader) -> None:
            total = f"{shader.buffer(totals, 'Acc')}[line * {shader.size(self._splits)} + k]"
            shader.define(f"fn source(line: u32, k: u32) -> Acc {{ return {total}; }}")

        def write_carries(shader: Shader) -> None:
            carry = f"{shader.buffer(carries, 'Acc', writable=True)}[element]"
            shader.define(f"fn store(element: u32, value: Acc) {{ {carry} = value; }}")

        between = _Scan(self._workspace, self._fold, self._lines, self._splits, inner=1, wide=False)
        return [
            self._pass(source, None, totals),
            *between.passes(read_totals, write_carries),
            self._pass(source, store, carries),
        ]

    def _pass(self, source: Definer, store: Definer | None, splits_id: int | None = None) -> Dispatch:
        """Without `store`, it writes each split's total to a buffer. With it, it reads each one's start there."""
        shader = Shader(self._workspace)
        shader.define(f"{self._fold.code()}\nvar<workgroup> cells: array<Acc, {_THREADS}>;")
        source(shader)
        size, columns = shader.size, _THREADS // self._lanes
        lanes_first = self._inner == 1
        place = f"line * {size(self._splits)} + split"
        start = finish = writes = ""
        if store is not None:
            store(shader)
            writes = "\n        ".join(self._writes())
            if splits_id is not None:
                start = f"if split > 0u && end > 0u {{ carry = {shader.buffer(splits_id, 'Acc')}[{place} - 1u]; }}"
        elif splits_id is not None:
            finish = f"if lane == 0u && end > 0u {{ {shader.buffer(splits_id, 'Acc', True)}[{place}] = carry; }}"
        reads = "\n        ".join(self._reads())
        bundles, tiles = size(self._bundles), size(self._tiles)
        body = f"""
    let lanes = {size(self._lanes)};
    let shift = {size(0 if lanes_first else columns.bit_length() - 1)};
    let lane = (thread >> shift) & (lanes - 1u);
    let column = (thread >> {size(self._lanes.bit_length() - 1 if lanes_first else 0)}) & {size(columns - 1)};
    let split = group / {bundles};
    let line = (group - split * {bundles}) * {size(columns)} + column;
    let end = select(0u, {size(self._length)}, {size(self._lines)} > line);
    let inner = {size(self._inner)};
    let origin = line / inner * end * inner + line % inner;
    var carry = empty();
    {start}
    for (var tile = 0u; tile < {tiles}; tile++) {{
        let k = ((split * {tiles} + tile) * lanes + lane) * {_ITEMS}u;
        {reads}
        var total = sum{_ITEMS - 1};
        for (var reach = 1u; reach < lanes; reach <<= 1u) {{
            cells[thread] = total;
            workgroupBarrier();
            if lane >= reach {{ total = combine(cells[thread - (reach << shift)], total); }}
            workgroupBarrier();
        }}
        cells[thread] = total;
        workgroupBarrier();
        var before = carry;
        if lane > 0u {{ before = combine(carry, cells[thread - (1u << shift)]); }}
        carry = combine(carry, cells[thread + ((lanes - 1u - lane) << shift)]);
        workgroupBarrier();
        {writes}
    }}
    {finish}"""
        return shader.finish(body, _THREADS, self._bundles * self._splits)

    def _reads(self) -> list[str]:
        """Statements that leave a lane's running totals in sum0, sum1 and so on."""
        width, blank = (4, "vec4(empty())") if self._wide else (1, "empty()")
        lines = [
            f"var item{i} = {blank}; if end > k + {i}u {{ item{i} = source(line, k + {i}u); }}"
            for i in range(0, _ITEMS, width)
        ]
        items = [f"item{i - i % 4}[{i % 4}]" if self._wide else f"item{i}" for i in range(_ITEMS)]
        sums = [f"let sum{i} = combine(sum{i - 1}, {items[i]});" for i in range(1, _ITEMS)]
        return [*lines, f"let sum0 = {items[0]};", *sums]

    def _writes(self) -> list[str]:
        values = [f"combine(before, sum{i})" for i in range(_ITEMS)]
        return [
            f"if end > k + {i}u {{ store(origin + (k + {i}u) * inner, "
            f"{'vec4(' + ', '.join(values[i + lane] for lane in LANES) + ')' if self._wide else values[i]}); }}"
            for i in range(0, _ITEMS, 4 if self._wide else 1)
        ]
