"""The two ways in which a workgroup computes its tile of a matrix product.

A body has `batch`, `layer`, `first_row`, `first_column` and the depth range `start` to `end`. It reads with
`left` and `right`, and writes with `put`. Loops over a tile are unrolled, so its values stay in registers.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tensorbroker_worker.backends.wgpu.codegen.access import LANES


class Operands(NamedTuple):
    """`by_depth`: the operand's loader gives four neighbours along the depth, not four lines."""

    kind: str
    left_by_depth: bool
    right_by_depth: bool

    def accumulate(self, total: str, factor: str, row: str) -> str:
        if self.kind == "f32":
            return f"{total} = fma(vec4({factor}), {row}, {total});"
        return f"{total} += {factor} * {row};"


class Block(NamedTuple):
    """A tile for matrices with many rows and columns.

    The workgroup walks the depth in steps. It holds one step of both operands in shared memory, as rows of
    depth, while it fetches the next from the buffers. Each thread keeps `thread_rows` by `thread_columns`
    sums, as 4 by 4 squares spread over the tile so that a warp's reads fall in different banks.

    A few hundred rows make too few tiles to fill a GPU. Then `depth_lanes` sets of threads each take a part of
    every step, and their sums meet in shared memory, which saves the second pass of a split.
    """

    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int
    depth_lanes: int = 1

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * (self.columns // self.thread_columns) * self.depth_lanes

    @property
    def shared_elements(self) -> int:
        sums = self.depth_lanes * self.rows * self.columns if self.depth_lanes > 1 else 0
        return max(sums, self.depth * (self.rows + self.columns + 8))

    @property
    def overhead(self) -> float:
        return 1 + 2 / self.thread_rows + 2 / self.thread_columns

    def declarations(self, operands: Operands) -> str:
        return f"""
var<workgroup> tile: array<vec4<{operands.kind}>, {self.shared_elements // 4}>;
const left_start = 0u;
const right_start = {self.depth * _pitch(self.rows)}u;"""

    def body(self, operands: Operands) -> str:
        across, down = self.columns // self.thread_columns, self.rows // self.thread_rows
        warp = min(across, 8)  # a warp covers this many threads across, and the rest down
        sums = [(r, c) for r in range(self.thread_rows) for c in range(self.thread_columns // 4)]
        moves = [
            *self._moves("left", "first_row", self.rows, operands.left_by_depth),
            *self._moves("right", "first_column", self.columns, operands.right_by_depth),
        ]
        fetch, stash = ("\n        ".join(lines) for lines in zip(*moves))
        places = [
            (f"(y + {r // 4 * down}u) * 4u + {r % 4}u", f"(x + {c * across}u)", f"sum{r}_{c}") for r, c in sums
        ]
        return f"""
    let lane = {f"thread / {across * down}u" if self.depth_lanes > 1 else "0u"};
    let x = thread / 32u % {across // warp}u * {warp}u + thread % {warp}u;
    let y = (thread - lane * {across * down}u) / {32 * across // warp}u * {32 // warp}u + thread % 32u / {warp}u;
    {" ".join(f"var sum{r}_{c} = vec4<{operands.kind}>();" for r, c in sums)}
    {{
        let k = start;
        {fetch}
        {stash}
    }}
    workgroupBarrier();
    for (var k = start + {self.depth}u; end + {self.depth}u > k; k += {self.depth}u) {{
        {fetch}
        {_lines(self._multiply(operands, across, down), 8)}
        workgroupBarrier();
        {stash}
        workgroupBarrier();
    }}
    {self._puts(places)}"""

    def _puts(self, places: list[tuple[str, str, str]]) -> str:
        """For each of a thread's sums: its row, its four columns' number, and its name."""
        if self.depth_lanes == 1:
            puts = (
                f"put(layer, first_row + {row}, first_column + {quad} * 4u, {name});" for row, quad, name in places
            )
            return _lines(puts, 4)
        quads = self.columns // 4
        count = self.rows * quads
        writes = (f"tile[lane * {count}u + ({row}) * {quads}u + {quad}] = {name};" for row, quad, name in places)
        return f"""{_lines(writes, 4)}
    workgroupBarrier();
    for (var at = thread; at < {count}u; at += {self.threads}u) {{
        let total = {" + ".join(f"tile[at + {lane * count}u]" for lane in range(self.depth_lanes))};
        put(layer, first_row + at / {quads}u, first_column + at % {quads}u * 4u, total);
    }}"""

    def _moves(self, name: str, first: str, lines: int, by_depth: bool) -> Iterator[tuple[str, str]]:
        """Each of a thread's reads of one step, and the write of it to shared memory."""
        count, pitch, quads = self.depth * lines // 4, _pitch(lines), lines // 4
        for number in range(-(-count // self.threads)):
            held = f"{name}{number}"
            # Where there are more threads than reads, the spare ones repeat a read.
            unit = f"((thread + {number * self.threads}u) % {count}u)"
            if by_depth:
                # More than four threads along one line would write to the same banks.
                along = min(4, self.depth // 4)
                line = f"{unit} / {along}u % {lines}u"
                k = f"({unit} % {along}u + {unit} / {along * lines}u * {along}u) * 4u"
                read = f"{name}(batch, {first} + {line}, k + {k})"
                # Neighbouring threads write different parts of one vec4, which Vulkan stores apart.
                write = " ".join(
                    f"tile[{name}_start + ({k} + {lane}u) * {pitch}u + {line} / 4u][{line} % 4u] = {held}[{lane}];"
                    for lane in LANES
                )
            else:
                quad, k = f"{unit} % {quads}u", f"{unit} / {quads}u"
                read = f"{name}(batch, {first} + {quad} * 4u, k + {k})"
                write = f"tile[{name}_start + {k} * {pitch}u + {quad}] = {held};"
            yield f"let {held} = {read};", write

    def _multiply(self, operands: Operands, across: int, down: int) -> Iterator[str]:
        part = self.depth // self.depth_lanes
        yield f"let a = left_start + lane * {part * _pitch(self.rows)}u + y;"
        yield f"let b = right_start + lane * {part * _pitch(self.columns)}u + x;"
        for k in range(part):
            for r in range(self.thread_rows // 4):
                yield f"let a{k}_{r} = tile[a + {k * _pitch(self.rows) + r * down}u];"
            for c in range(self.thread_columns // 4):
                yield f"let b{k}_{c} = tile[b + {k * _pitch(self.columns) + c * across}u];"
            for r in range(self.thread_rows):
                for c in range(self.thread_columns // 4):
                    yield operands.accumulate(f"sum{r}_{c}", f"a{k}_{r // 4}[{r % 4}]", f"b{k}_{c}")


class Strip(NamedTuple):
    """For a few rows, where reading the right operand once is all that counts.

    The threads divide the depth among themselves. Each multiplies 4 by 4 squares of the right operand
    straight from its buffer, and their sums meet in shared memory at the end.
    """

    rows: int
    columns: int

    @property
    def threads(self) -> int:
        return 256

    @property
    def depth_lanes(self) -> int:
        return self.threads * 4 // self.columns

    @property
    def depth(self) -> int:
        return self.depth_lanes * 4

    @property
    def shared_elements(self) -> int:
        return self.rows * self.threads * 4

    @property
    def overhead(self) -> float:
        return 2

    def declarations(self, operands: Operands) -> str:
        return f"var<workgroup> sums: array<vec4<{operands.kind}>, {self.rows * self.threads}>;"

    def body(self, operands: Operands) -> str:
        quads, lanes, rows = self.columns // 4, self.depth_lanes, range(self.rows)
        runs = min(8, lanes // self.rows)
        if operands.right_by_depth:
            place = f"let quad = thread / {lanes}u; let lane = thread % {lanes}u;"
            loads = [f"let b{i} = right(batch, column + {i}u, k);" for i in LANES]
            right = [f"vec4({', '.join(f'b{i}[{k}]' for i in LANES)})" for k in LANES]
        else:
            place = f"let quad = thread % {quads}u; let lane = thread / {quads}u;"
            loads = [f"let b{k} = right(batch, column, k + {k}u);" for k in LANES]
            right = [f"b{k}" for k in LANES]
        if operands.left_by_depth:
            loads += [f"let a{r} = left(batch, first_row + {r}u, k);" for r in rows]
            left = [[f"a{r}[{k}]" for k in LANES] for r in rows]
        else:
            loads += [f"let a{r}_{k} = left(batch, first_row + {r}u, k + {k}u);" for r in rows[::4] for k in LANES]
            left = [[f"a{r // 4 * 4}_{k}[{r % 4}]" for k in LANES] for r in rows]
        products = (operands.accumulate(f"sum{r}", left[r][k], right[k]) for r in rows for k in LANES)
        return f"""
    {place}
    let column = first_column + quad * 4u;
    {" ".join(f"var sum{r} = vec4<{operands.kind}>();" for r in rows)}
    for (var k = start + lane * 4u; k < end; k += {self.depth}u) {{
        {_lines(iter(loads), 8)}
        {_lines(products, 8)}
    }}
    {" ".join(f"sums[{r * self.threads}u + lane * {quads}u + quad] = sum{r};" for r in rows)}
    workgroupBarrier();
    // Each output's lanes are added in {runs} runs at once, and then the runs are.
    let first = thread / {runs * quads}u * {self.threads}u + thread % {runs * quads}u;
    if thread < {self.rows * runs * quads}u {{
        sums[first] = {" + ".join(f"sums[first + {at}u]" for at in range(0, self.threads, runs * quads))};
    }}
    workgroupBarrier();
    if thread < {self.rows * quads}u {{
        let at = thread / {quads}u * {self.threads}u + thread % {quads}u;
        let total = {" + ".join(f"sums[at + {run * quads}u]" for run in range(runs))};
        put(layer, first_row + thread / {quads}u, first_column + thread % {quads}u * 4u, total);
    }}"""


Tile = Block | Strip


def _pitch(lines: int) -> int:
    """The vec4s in one row of a shared tile. The spare one staggers the rows across the banks."""
    return lines // 4 + 1


def _lines(lines: Iterator[str], indent: int) -> str:
    return ("\n" + " " * indent).join(lines)
