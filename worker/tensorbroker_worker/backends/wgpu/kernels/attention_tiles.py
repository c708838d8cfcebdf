"""Attention over many keys, as two matrix products in turn for each tile of keys.

A workgroup has 64 queries of one text in shared memory, and eight lanes share each four of them. A lane scores an
eighth of a tile's keys, and then sums an eighth of the values' columns. So what it reads from shared memory serves
four products, where a thread that has a query to itself reads as much for one. The weights pass between the two
steps through the keys' cells.

Every vector in a register holds one number for each of the four queries.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tensorbroker_worker.backends.wgpu.codegen.access import LANES

ROWS = 64
_QUADS, _SHARERS = ROWS // 4, 8
TILE_THREADS = _QUADS * _SHARERS
_PITCH = _QUADS + 1  # of a key's weights, so that the lanes write to different banks
_KEYS = (32, 16)  # more would leave room for too few workgroups


class Tiles(NamedTuple):
    depth: int
    width: int
    keys: int

    @classmethod
    def fitting(cls, depth: int, width: int, max_shared: int) -> "Tiles | None":
        options = (cls(depth, width, keys) for keys in _KEYS)
        return next((tiles for tiles in options if 16 * tiles.cells <= max_shared), None)

    @property
    def _deep(self) -> int:
        return -(-self.depth // 4)

    @property
    def _wide(self) -> int:
        """A lane's vectors of a value."""
        return -(-self.width // (4 * _SHARERS))

    @property
    def _starts(self) -> tuple[int, int, int]:
        """Of the keys or their weights, the values, and the lanes' parts of a maximum or a total."""
        keys = 4 * self._deep * _QUADS
        values = keys + self.keys * max(self._deep | 1, _PITCH)
        return keys, values, values + self.keys * self._wide * _SHARERS

    @property
    def cells(self) -> int:
        return self._starts[-1] + _PITCH * _SHARERS

    @property
    def _sums(self) -> list[str]:
        return [f"sum{c}_{i}" for c in range(self._wide) for i in LANES]

    def body(self) -> str:
        """It follows statements that define `block`, `batch`, `source` and `last_column`."""
        (key_cells, _, parts), keys = self._starts, range(self.keys // _SHARERS)
        fetch, stash = map(_joined, zip(*self._moves()))
        own_part = f"cells[{parts}u + lane * {_PITCH}u + quad]"
        all_parts = [f"cells[{parts + lane * _PITCH}u + quad]" for lane in range(_SHARERS)]
        weights = (
            f"let weight{n} = decayed(score{n} - base); total += weight{n};"
            f" cells[{key_cells + n * _SHARERS * _PITCH}u + lane * {_PITCH}u + quad] = weight{n};"
            for n in keys
        )
        return f"""
    let lane = thread % {_SHARERS}u;
    let quad = thread / {_SHARERS}u;
    let last = max(block.end_key, 1u) - 1u;
    let row = min(block.first_row + quad * 4u + vec4(0u, 1u, 2u, 3u), vec4(block.end_row - 1u));
    {" ".join(f"let seen{r} = seen_by(row[{r}]);" for r in LANES)}
    var top = vec4(negated(infinity()));
    {" ".join(f"var {name} = vec4(0.0);" for name in ("total", *self._sums))}
    {self._queries()}
    {{
        let next = block.first_key;
        {fetch}
        {stash}
    }}
    for (var start = block.first_key; block.end_key > start; start += {self.keys}u) {{
        workgroupBarrier();
        {self._scores()}
        var highest = top;
        {" ".join(f"highest = max(highest, score{n});" for n in keys)}
        {own_part} = highest;
        workgroupBarrier();
        {" ".join(f"highest = max(highest, {part});" for part in all_parts)}
        let base = vec4({", ".join(f"origin(highest[{r}])" for r in LANES)});
        let kept = decayed(top - base);
        top = highest;
        {" ".join(f"{name} *= kept;" for name in ("total", *self._sums))}
        {_joined(weights)}
        let next = start + {self.keys}u;
        {fetch}
        workgroupBarrier();
        for (var key = 0u; key < {self.keys}u; key += {_SHARERS}u) {{
            {_joined(map(self._mixed, range(_SHARERS)))}
        }}
        workgroupBarrier();
        {stash}
    }}
    {own_part} = total;
    workgroupBarrier();
    total = {" + ".join(all_parts)};
    {_joined(map(self._put, LANES))}"""

    def _queries(self) -> str:
        """They are stored turned, so that a cell has one element of four queries."""
        reads = (f"query_at(batch, min(first + {r}u, block.end_row - 1u), column)" for r in LANES)
        turned = (f"vec4({', '.join(f'q{r}[{i}]' for r in LANES)})" for i in LANES)
        return f"""for (var item = thread; item < {self._deep * _QUADS}u; item += {TILE_THREADS}u) {{
        let column = item / {_QUADS}u * 4u;
        let first = block.first_row + item % {_QUADS}u * 4u;
        {_joined(f"let q{r} = {self._in_depth(read)};" for r, read in enumerate(reads))}
        {_joined(f"cells[(column + {i}u) * {_QUADS}u + item % {_QUADS}u] = {q};" for i, q in enumerate(turned))}
    }}"""

    def _scores(self) -> str:
        keys, pitch, first = range(self.keys // _SHARERS), self._deep | 1, self._starts[0]

        def masked(n: int) -> str:
            each = (
                f"shown_if(seen{r}.y - seen{r}.x > key - seen{r}.x,"
                f" masked(scored(score{n}[{r}]), batch, row[{r}], min(key, last)))"
                for r in LANES
            )
            return f"{{ let key = start + lane + {n * _SHARERS}u; score{n} = vec4({', '.join(each)}); }}"

        return f"""{" ".join(f"var score{n} = vec4(0.0);" for n in keys)}
        for (var d = 0u; d < {self._deep}u; d++) {{
            {" ".join(f"let k{n} = cells[{first + n * _SHARERS * pitch}u + lane * {pitch}u + d];" for n in keys)}
            {" ".join(f"let q{i} = cells[d * {4 * _QUADS}u + {i * _QUADS}u + quad];" for i in LANES)}
            {" ".join(f"score{n} = fma(q{i}, vec4(k{n}[{i}]), score{n});" for i in LANES for n in keys)}
        }}
        {_joined(map(masked, keys))}"""

    def _mixed(self, n: int) -> str:
        """Adds the value of `key + n`."""
        (weights, values, _), pitch = self._starts, self._wide * _SHARERS
        reads = (
            f"let v{c} = cells[{values + n * pitch + c * _SHARERS}u + key * {pitch}u + lane];"
            for c in range(self._wide)
        )
        sums = (f"{name} = fma(w, vec4(v{at // 4}[{at % 4}]), {name});" for at, name in enumerate(self._sums))
        weight = f"let w = cells[{weights + n * _PITCH}u + key * {_PITCH}u + quad];"
        return f"{{ {' '.join([*reads, weight, *sums])} }}"

    def _put(self, r: int) -> str:
        puts = (
            f"put(result_row(batch, row[{r}]), (lane + {c * _SHARERS}u) * 4u,"
            f" vec4({', '.join(f'sum{c}_{i}[{r}]' for i in LANES)}), total[{r}]);"
            for c in range(self._wide)
        )
        return f"if block.end_row > block.first_row + quad * 4u + {r}u {{ {' '.join(puts)} }}"

    def _in_depth(self, vector: str) -> str:
        """A read past the end of the depth repeats the last element, which must not count again."""
        inside = f"vec4({self.depth}u) > column + vec4(0u, 1u, 2u, 3u)"
        return f"select(vec4(0.0), {vector}, {inside})" if self.depth % 4 else vector

    def _moves(self) -> Iterator[tuple[str, str]]:
        """Each of a thread's reads of the tile that begins at `next`, and the write of it to shared memory."""
        key_cells, value_cells, _ = self._starts
        key = self._in_depth("key_at(source, key_row(min(key, last)), column)")
        value = "value_at(source, key_row(min(key, last)), min(column, last_column))"
        value = f"select(vec4(0.0), {value}, last >= key)"  # a weight of 0 would not hide an infinity
        for name, read, start, count, pitch in (
            ("keys", key, key_cells, self._deep, self._deep | 1),
            ("values", value, value_cells, self._wide * _SHARERS, self._wide * _SHARERS),
        ):
            for first in range(0, self.keys * count, TILE_THREADS):
                # Where there are more threads than reads, the spare ones repeat a read.
                held, item = f"{name}{first}", f"((thread + {first}u) % {self.keys * count}u)"
                place = f"let key = next + {item} / {count}u; let column = {item} % {count}u * 4u;"
                yield (
                    f"var {held}: vec4<f32>; {{ {place} {held} = {read}; }}",
                    f"cells[{start}u + {item} / {count}u * {pitch}u + {item} % {count}u] = {held};",
                )


def _joined(statements: Iterable[str]) -> str:
    return "\n        ".join(statements)
