"""Matrix products: what all their kernels share, and which tilings are worth trying for a shape."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from tensorbroker_worker.backends.wgpu.codegen.access import LANES, Access
from tensorbroker_worker.backends.wgpu.codegen.expression import Kernel
from tensorbroker_worker.backends.wgpu.codegen.shader import Dispatch, Shader, Workspace
from tensorbroker_worker.backends.wgpu.codegen.storage import HELD_AS
from tensorbroker_worker.backends.wgpu.kernels import reduction
from tensorbroker_worker.backends.wgpu.kernels.matmul_tiles import Block, Operands, Strip, Tile

_BLOCKS = (
    Block(128, 128, 16, 8, 8),
    Block(96, 128, 8, 12, 8),
    Block(128, 64, 16, 8, 8),
    Block(64, 128, 16, 8, 8),
    Block(64, 64, 16, 8, 4),
    Block(32, 64, 16, 4, 4),
    Block(16, 128, 16, 4, 4),
    Block(32, 32, 16, 4, 4),
    Block(128, 32, 16, 8, 4),
    Block(128, 16, 16, 4, 4),
    Block(16, 32, 64, 4, 4, 8),
    Block(32, 32, 64, 8, 4, 8),
    Block(32, 64, 64, 8, 4, 4),
)
_STRIPS = tuple(Strip(rows, columns) for rows in (1, 2, 4, 8) for columns in (16, 32))
# Small tiles keep compiling short on a software adapter, which tuning cannot make fast anyway.
_SOFTWARE_TILES = (Block(32, 32, 8, 4, 4), Strip(1, 16), Strip(4, 16))
TILES = tuple(dict.fromkeys((*_BLOCKS, *_STRIPS, *_SOFTWARE_TILES)))
# Roughly how many threads a large GPU needs to be busy.
_BUSY_THREADS = 2**15
# The longest sum that one thread makes. A longer one loses accuracy, and lavapipe cuts it short.
_MAX_THREAD_DEPTH = 2**14
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
_TILES_TRIED = 6
_SPLITS_TRIED = 3
_NARROW = 1024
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


class Product:
    """One matmul kernel, as (batch, rows, depth) times (batch, depth, columns)."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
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
        self._width = prod(right.shape[axis] for axis in columns)
        if self._width < _NARROW and not any(load.view.strides[axis] for load in left.loads for axis in batch):
            batch, columns = [], batch + columns
        self._left = Access(left, [batch, rows, left_depth])
        self._right = Access(right, [batch, columns, right_depth])
        self._dtype = left.dtype
        self.batch, self.rows, self.depth = self._left.sizes
        self.columns = self._right.sizes[1]
        self.flops = 2 * self.batch * self.rows * self.depth * self.columns
        elements = self.batch * (self.rows * self.depth + self.depth * self.columns + self.rows * self.columns)
        self.work = self.flops + _FLOPS_PER_ELEMENT * elements
        self._operands = Operands(
            kind=self._left.kind,
            left_by_depth=self.rows < 4 or self._left.contiguous(2) >= self._left.contiguous(1),
            # A strided convolution's windows are in order too, but only for a few elements.
            right_by_depth=self._right.contiguous(2) > self._right.contiguous(1)
            and self._right.run(2) >= min(8, self.depth),
        )

    def __str__(self) -> str:
        return f"matmul {self.batch}x{self.rows}x{self.depth}x{self.columns}"

    def shape_class(self) -> str:
        sizes = (_rounded(n) for n in (self.batch, self.rows, self.depth, self.columns))
        return " ".join(
            map(
                str,
                (
                    *self._operands,
                    *sizes,
                    self.depth % 4 == 0,
                    self._right.divisible(1),
                    len(self._kernel.result.terms) > _LIGHT_EPILOGUE,
                    *sorted({load.dtype for x in self._kernel.operands for load in x.loads} - {self._dtype}),
                ),
            )
        )

    def candidates(self, workspace: Workspace, software: bool) -> list[Tiling]:
        """Tilings for this shape, the likeliest first."""
        itemsize = HELD_AS[self._dtype].itemsize
        tiles: list[Tile] = [*_SOFTWARE_TILES] if software else [*_BLOCKS, *_STRIPS]
        tiles = [tile for tile in tiles if tile.shared_elements * itemsize <= workspace.max_shared]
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
            if guess < min(1.7 * own[0][0], 2.5 * guesses[0][0][0])
        ]

    def dispatches(self, workspace: Workspace, tiling: Tiling) -> list[Dispatch]:
        tile = tiling.tile
        outputs = self.batch * self.rows * self.columns
        output_bytes = outputs * HELD_AS[self._dtype].itemsize
        splits = max(tiling.splits, -(-self.depth // (_MAX_THREAD_DEPTH * tile.depth_lanes)))
        splits = min(splits, workspace.max_binding // output_bytes)
        span = -(-self.depth // (splits * tile.depth)) * tile.depth
        splits = -(-self.depth // span)
        buffer_id = workspace.scratch(splits * output_bytes) if splits > 1 else None

        shader = Shader(workspace)
        self._define_loader(shader, "left", self._left, self._operands.left_by_depth)
        self._define_loader(shader, "right", self._right, self._operands.right_by_depth)
        self._define_put(shader, buffer_id)
        shader.define(tile.declarations(self._operands))
        down, across = -(-self.rows // tile.rows), -(-self.columns // tile.columns)
        tiles_down, tiles_across, batches, length = map(shader.size, (down, across, self.batch, span))
        body = f"""
    let first_column = group % {tiles_across} * {tile.columns}u;
    let first_row = group / {tiles_across} % {tiles_down} * {tile.rows}u;
    let layer = group / {tiles_across} / {tiles_down};
    let batch = layer % {batches};
    let start = layer / {batches} * {length};
    let end = min(start + {length}, {shader.size(self.depth)});
{tile.body(self._operands)}"""
        dispatch = shader.finish(body, tile.threads, splits * self.batch * down * across, self.flops)
        if buffer_id is None:
            return [dispatch]
        return [dispatch, *reduction.sum_partials(workspace, self._kernel, self._dtype, buffer_id, splits)]

    def _guess(self, tiling: Tiling) -> float:
        """A relative time: padded work and loads, slowed where too few threads run, plus the second pass."""
        tile, splits = tiling
        groups = splits * self.batch * -(-self.rows // tile.rows) * -(-self.columns // tile.columns)
        span = -(-self.depth // (splits * tile.depth)) * tile.depth
        work = span * (tile.rows * tile.columns * tile.overhead + 16 * (tile.rows + tile.columns))
        work += 100 * tile.rows * tile.columns * tile.depth_lanes
        second_pass = 0 if splits == 1 else 10**8 + 60 * splits * self.batch * self.rows * self.columns
        return work * max(groups, _BUSY_THREADS / tile.threads) + second_pass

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

    def _define_put(self, shader: Shader, scratch: int | None) -> None:
        """`put(layer, row, column, values)`: four neighbours in a row, where they are inside the result."""
        kind = self._operands.kind
        wide = self._width % 4 == 0
        write: Callable[[str, str], str]
        if scratch is None:
            store = Access.storing(self._kernel)
            wide = wide and store.divisible(0)
            store.define(shader, "store", 0 if wide else None)
            write = "store({}, {});".format
        else:
            buffer = shader.buffer(scratch, f"vec4<{kind}>" if wide else kind, writable=True)
            write = (f"{buffer}[{{}} >> 2u] = {{}};" if wide else f"{buffer}[{{}}] = {{}};").format
        rows, columns = shader.size(self.rows), shader.size(self.columns)
        place = f"(layer * {rows} + row) * {columns} + column"
        if self._width != self.columns:
            width, gap = shader.size(self._width), shader.size((self.rows - 1) * self._width)
            matrix = shader.quotient("column", self._width)
            place = f"layer * {rows} * {columns} + row * {width} + column + {matrix} * {gap}"
        shader.define(f"fn place(layer: u32, row: u32, column: u32) -> u32 {{ return {place}; }}")
        writes = write("place(layer, row, column)", "values")
        if not wide:
            each = (
                f"if {columns} > column + {i}u {{ {write(f'place(layer, row, column + {i}u)', f'values[{i}]')} }}"
                for i in LANES
            )
            writes = "\n    ".join(each)
        shader.define(f"""
fn put(layer: u32, row: u32, column: u32, values: vec4<{kind}>) {{
    if row >= {rows} || column >= {columns} {{ return; }}
    {writes}
}}""")
