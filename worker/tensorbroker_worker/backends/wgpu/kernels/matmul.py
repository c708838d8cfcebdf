"""Matrix products: what all their kernels share, and which tilings are worth trying for a shape."""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

from tensorbroker_worker.backends.wgpu.codegen.access import LANES, Access
from tensorbroker_worker.backends.wgpu.codegen.expression import Kernel
from tensorbroker_worker.backends.wgpu.codegen.folds import power_of_two
from tensorbroker_worker.backends.wgpu.codegen.shader import Dispatch, Shader, Traits, Workspace
from tensorbroker_worker.backends.wgpu.codegen.storage import HELD_AS
from tensorbroker_worker.backends.wgpu.kernels import reduction
from tensorbroker_worker.backends.wgpu.kernels.matmul_tiles import Block, Operands, Strip, Tile

_BLOCKS = (
    Block(128, 128, 16, 8, 8),
    Block(96, 128, 8, 12, 8),
    Block(128, 64, 16, 8, 8),
    Block(64, 128, 16, 8, 8),
    Block(64, 128, 8, 8, 8),
    Block(64, 64, 16, 8, 4),
    Block(32, 64, 16, 4, 4),
    Block(16, 128, 16, 4, 4),
    Block(32, 32, 16, 4, 4),
    Block(128, 32, 16, 8, 4),
    Block(128, 16, 16, 4, 4),
    Block(16, 32, 64, 4, 4, 8),
    Block(32, 32, 64, 8, 4, 8),
    Block(32, 64, 64, 8, 4, 4),
    Block(32, 64, 32, 8, 4, 2),
)
_STRIPS = tuple(Strip(rows, columns) for rows in (1, 2, 4, 8) for columns in (16, 32))
# These give one row more workgroups. They read whole sectors only of a right operand that lies along the depth.
_THIN_STRIPS = (Strip(1, 4), Strip(1, 8))
# Small tiles keep compiling short on a software adapter, which tuning cannot make fast anyway.
_SOFTWARE_TILES = (Block(32, 32, 8, 4, 4), Strip(1, 16), Strip(4, 16))
TILES = tuple(dict.fromkeys((*_BLOCKS, *_STRIPS, *_THIN_STRIPS, *_SOFTWARE_TILES)))
# Roughly how many threads a large GPU needs to be busy.
_BUSY_THREADS = 2**15
# The longest sum that one thread makes. A longer one loses accuracy, and lavapipe cuts it short.
_MAX_THREAD_DEPTH = 2**14
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
_TILES_TRIED = 6
_SPLITS_TRIED = 3
_NARROW = 1024
_FEW_ROWS = 64
_FLOPS_PER_ELEMENT = 64  # what a GPU computes in the time that it takes to move one
_LIGHT_EPILOGUE = 9  # terms: enough for a bias, a residual and a clip


class Tiling(NamedTuple):
    """With `splits` above 1, that many workgroups share a tile's depth, and a second pass adds them up."""

    tile: Tile
    splits: int

    def __str__(self) -> str:
        return f"{type(self.tile).__name__.lower()}s {'x'.join(map(str, self.tile))}/{self.splits}"

    def is_valid(self) -> bool:
        return self.tile in TILES and self.splits in _SPLITS


def _rounded(size: int) -> int:
    """Up to a power of two, or to one and a half times one."""
    step = 1 << max(0, (size - 1).bit_length() - 2)
    return -(-size // step) * step


def _axis_groups(rank: int, rows: int, columns: int) -> tuple[list[int], list[int], list[int]]:
    axes = list(range(rank))
    return axes[: -rows - columns], axes[-rows - columns : -columns], axes[-columns:]


class Factors:
    """One matmul, as (batch, rows, depth) times (batch, depth, columns)."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        left, right = kernel.operands
        batch, rows, left_depth = _axis_groups(len(left.shape), *kernel.matrix_axes[0])
        _, right_depth, columns = _axis_groups(len(right.shape), *kernel.matrix_axes[1])
        if all(right.shape[axis] == 1 for axis in columns):
            # A column comes out in the same order as a row, and the narrow tiles are made for rows.
            left, rows, left_depth, right, columns, right_depth = (
                right,
                columns,
                right_depth,
                left,
                rows,
                left_depth,
            )
        if not any(load.view.strides[axis] for load in right.loads for axis in batch):
            batch, rows = [], batch + rows
        # The columns of one matrix of the result. Narrow ones that share a left operand, as a convolution's
        # do, are laid side by side, so that no tile is half empty.
        self.width = prod(right.shape[axis] for axis in columns)
        if self.width < _NARROW and not any(load.view.strides[axis] for load in left.loads for axis in batch):
            batch, columns = [], batch + columns
        self.left = Access(left, [batch, rows, left_depth])
        self.right = Access(right, [batch, columns, right_depth])
        _, height, depth = self.left.sizes
        self.columns = self.right.sizes[1]
        self.operands = Operands(
            kind=self.left.kind,
            left_by_depth=height < 4 or self.left.contiguous(2) >= self.left.contiguous(1),
            # A strided convolution's windows are in order too, but only for a few elements.
            right_by_depth=self.right.contiguous(2) > self.right.contiguous(1)
            and self.right.run(2) >= min(8, depth),
        )
        self.is_light = len(kernel.result.terms) <= _LIGHT_EPILOGUE
        self.widens = len(right.terms) > 1
        # Siblings have the same kinship. Those that widen a weight are slow to compile, which only few rows repay.
        may_share = self.is_light and (not self.widens or height <= _FEW_ROWS)
        self.kinship = (left, *map(type, left.terms), len(batch), len(rows), self.operands) if may_share else None


class Product:
    """One kernel, for one matmul or for siblings: those with the same left operand, such as attention's three.

    Siblings' tiles lie side by side in the grid, so together they fill a device that none would fill alone.
    """

    def __init__(self, siblings: Sequence[Factors]) -> None:
        self.siblings, first = siblings, siblings[0]
        self._left, self._operands, self._dtype = first.left, first.operands, first.kernel.operands[0].dtype
        self.batch, self.rows, self.depth = first.left.sizes
        self.columns = sum(one.columns for one in siblings)
        self.flops = 2 * self.batch * self.rows * self.depth * self.columns
        elements = self.batch * (self.rows * self.depth + self.depth * self.columns + self.rows * self.columns)
        self.work = self.flops + _FLOPS_PER_ELEMENT * elements

    def __str__(self) -> str:
        columns = "+".join(str(one.columns) for one in self.siblings)
        return f"matmul {self.batch}x{self.rows}x{self.depth}x{columns}"

    def shape_class(self) -> str:
        # Rows change with every size of batch, so their classes are the widest.
        sizes = (self.batch, power_of_two(self.rows), self.depth, *(one.columns for one in self.siblings))
        dtypes = {load.dtype for one in self.siblings for x in one.kernel.operands for load in x.loads}
        traits = (
            self.depth % 4 == 0,
            all(one.right.divisible(1) for one in self.siblings),
            not self.siblings[0].is_light,
            *sorted(dtypes - {self._dtype}),
        )
        return " ".join(map(str, (*self._operands, *map(_rounded, sizes), *traits)))

    def candidates(self, traits: Traits) -> list[Tiling]:
        """Tilings for this shape, the likeliest first."""
        itemsize = HELD_AS[self._dtype].itemsize
        thin = _THIN_STRIPS if self.rows == 1 and self._operands.right_by_depth else ()
        tiles: list[Tile] = [*_SOFTWARE_TILES] if traits.software else [*_BLOCKS, *_STRIPS, *thin]
        tiles = [tile for tile in tiles if tile.shared_elements * itemsize <= traits.max_shared]
        if not self._operands.left_by_depth:
            tiles = [tile for tile in tiles if tile.rows % 4 == 0]
        guesses = [
            sorted((self._guess(Tiling(tile, n)), n, number) for n in _SPLITS) for number, tile in enumerate(tiles)
        ]
        guesses.sort()
        # Each tile is a shader to compile, but its other splits cost only their trials.
        return [
            Tiling(tiles[number], splits)
            for own in guesses[:_TILES_TRIED]
            for guess, splits, number in own[:_SPLITS_TRIED]
            if guess < min(1.4 * own[0][0], 2.5 * guesses[0][0][0])
        ]

    def dispatches(self, workspace: Workspace, tiling: Tiling) -> list[Dispatch]:
        tile = tiling.tile
        column_bytes = self.batch * self.rows * HELD_AS[self._dtype].itemsize
        splits = max(tiling.splits, -(-self.depth // (_MAX_THREAD_DEPTH * tile.depth_lanes)))
        splits = min(
            splits, *(workspace.traits.max_binding // (column_bytes * one.columns) for one in self.siblings)
        )
        span = -(-self.depth // (splits * tile.depth)) * tile.depth
        splits = -(-self.depth // span)

        shader, second_passes = Shader(workspace), []
        self._define_loader(shader, "left", self._left, self._operands.left_by_depth)
        for number, one in enumerate(self.siblings):
            buffer_id = workspace.scratch(splits * column_bytes * one.columns) if splits > 1 else None
            self._define_loader(shader, f"right{number}", one.right, self._operands.right_by_depth)
            self._define_put(shader, number, buffer_id)
            if buffer_id is not None:
                second_passes += reduction.sum_partials(workspace, one.kernel, self._dtype, buffer_id, splits)
        kind = self._operands.kind
        shader.define(f"""{tile.declarations(self._operands)}
var<private> sibling: u32;
fn right(batch: u32, line: u32, k: u32) -> vec4<{kind}> {{
    {self._by_sibling("return right{}(batch, line, k);".format)}
}}
fn put(layer: u32, row: u32, column: u32, values: vec4<{kind}>) {{
    {self._by_sibling("put{}(layer, row, column, values);".format)}
}}""")
        down, counts = -(-self.rows // tile.rows), self._tiles_across(tile)
        tiles_down, tiles_across, batches, length = map(shader.size, (down, sum(counts), self.batch, span))
        passing = (
            f"if sibling == {number}u && across >= {count} {{ sibling++; across -= {count}; }}"
            for number, count in enumerate(map(shader.size, counts[:-1]))
        )
        work = tile.body(self._operands)
        if len(self.siblings) > 1 and any(one.widens for one in self.siblings):
            # Arithmetic in the branch that picks an operand would stall its reads, so each has a loop of its own.
            work = self._by_sibling(lambda n: f"sibling = {n}u; {tile.body(self._operands)}")
        body = f"""
    var across = group % {tiles_across};
    {" ".join(passing)}
    let first_column = across * {tile.columns}u;
    let first_row = group / {tiles_across} % {tiles_down} * {tile.rows}u;
    let layer = group / {tiles_across} / {tiles_down};
    let batch = layer % {batches};
    let start = layer / {batches} * {length};
    let end = min(start + {length}, {shader.size(self.depth)});
{work}"""
        groups = splits * self.batch * down * sum(counts)
        return [shader.finish(body, tile.threads, groups, self.flops), *second_passes]

    def _tiles_across(self, tile: Tile) -> list[int]:
        return [-(-one.columns // tile.columns) for one in self.siblings]

    def _by_sibling(self, statement: Callable[[int], str]) -> str:
        *others, last = range(len(self.siblings))
        return "".join(f"if sibling == {n}u {{ {statement(n)} }} else " for n in others) + (
            f"{{ {statement(last)} }}"
        )

    def _guess(self, tiling: Tiling) -> float:
        """A relative time: padded work and loads, slowed where too few threads run, plus the second pass."""
        tile, splits = tiling
        groups = splits * self.batch * -(-self.rows // tile.rows) * sum(self._tiles_across(tile))
        span = -(-self.depth // (splits * tile.depth)) * tile.depth
        work = span * (tile.rows * tile.columns * tile.overhead + 16 * (tile.rows + tile.columns))
        work += 100 * tile.rows * tile.columns * tile.depth_lanes
        second_passes = 10**8 * len(self.siblings) + 60 * splits * self.batch * self.rows * self.columns
        return work * max(groups, _BUSY_THREADS / tile.threads) + (splits > 1) * second_passes

    def _define_loader(self, shader: Shader, name: str, access: Access, by_depth: bool) -> None:
        """`name(batch, line, k)`: four values along the depth or the line, zero past the depth's end.

        A line is a row of the left operand or a column of the right. Lines past the last repeat earlier
        ones, which costs no branch, and their products are never stored.
        """
        access.define_wide(shader, f"{name}_unguarded", 2 if by_depth else 1)
        depth = shader.size(self.depth)
        last_line = shader.size(access.sizes[1] - (4 if not by_depth and access.divisible(1) else 1))
        last_k = shader.size(self.depth - (4 if by_depth and access.divisible(2) else 1))
        inside = f"{depth} > k"
        if by_depth and not access.divisible(2):
            inside = f"vec4({depth}) > k + vec4(0u, 1u, 2u, 3u)"
        # Without a branch, the driver can lift the line's arithmetic out of the loop over the depth.
        shader.define(f"""
fn {name}(batch: u32, line: u32, k: u32) -> vec4<{access.kind}> {{
    let values = {name}_unguarded(batch, min(line, {last_line}), min(k, {last_k}));
    return select(vec4<{access.kind}>(), values, {inside});
}}""")

    def _define_put(self, shader: Shader, number: int, scratch: int | None) -> None:
        """`put<number>(layer, row, column, values)`: four neighbours in a row, where they are inside the result."""
        kind, one = self._operands.kind, self.siblings[number]
        wide = one.width % 4 == 0
        write: Callable[[str, str], str]
        if scratch is None:
            store = Access.storing(one.kernel)
            wide = wide and store.divisible(0)
            store.define(shader, f"store{number}", 0 if wide else None)
            write = f"store{number}({{}}, {{}});".format
        else:
            buffer = shader.buffer(scratch, f"vec4<{kind}>" if wide else kind, writable=True)
            write = (f"{buffer}[{{}} >> 2u] = {{}};" if wide else f"{buffer}[{{}}] = {{}};").format
        rows, columns = shader.size(self.rows), shader.size(one.columns)
        place = f"(layer * {rows} + row) * {columns} + column"
        if one.width != one.columns:
            width, gap = shader.size(one.width), shader.size((self.rows - 1) * one.width)
            matrix = shader.quotient("column", one.width)
            place = f"layer * {rows} * {columns} + row * {width} + column + {matrix} * {gap}"
        shader.define(f"fn place{number}(layer: u32, row: u32, column: u32) -> u32 {{ return {place}; }}")
        writes = write(f"place{number}(layer, row, column)", "values")
        if not wide:
            each = (write(f"place{number}(layer, row, column + {i}u)", f"values[{i}]") for i in LANES)
            writes = "\n    ".join(f"if {columns} > column + {i}u {{ {own} }}" for i, own in enumerate(each))
        shader.define(f"""
fn put{number}(layer: u32, row: u32, column: u32, values: vec4<{kind}>) {{
    if row >= {rows} || column >= {columns} {{ return; }}
    {writes}
}}""")
