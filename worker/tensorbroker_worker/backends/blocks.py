"""Where to cut a long matrix product. A block has the product's batch axes, rows, columns and depth."""

from collections.abc import Sequence
from math import prod


def factor_sizes(block: Sequence[int], a: Sequence[int], b: Sequence[int]) -> tuple[int, int]:
    """The elements that a block has of factors of these shapes."""
    shared, rows, columns = (prod(block[axis] for axis in axes) for axes in _sides(block, a, b))
    return shared * rows * block[-1], shared * columns * block[-1]


def axis_to_cut(block: Sequence[int], a: Sequence[int], b: Sequence[int], deep: int = 1) -> int:
    """The one whose halves read the least again. The depth counts as `deep` times shorter than it is."""
    shared, rows, columns = ([axis for axis in axes if block[axis] > 1] for axes in _sides(block, a, b))
    if shared:
        return shared[0]
    longer = max(rows, columns, key=lambda axes: prod(block[axis] for axis in axes))
    is_deeper = not longer or block[-1] > deep * prod(block[axis] for axis in longer)
    return len(block) - 1 if is_deeper else longer[0]


def _sides(block: Sequence[int], a: Sequence[int], b: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """The axes that both factors have, and those of each alone. Callers of one weight are only more rows."""
    rank = len(block) - 3
    in_a, in_b = ({axis for axis, size in enumerate(x[:-2], rank + 2 - len(x)) if size > 1} for x in (a, b))
    return sorted(in_a & in_b), [*sorted(in_a - in_b), rank], [*sorted(in_b - in_a), rank + 1]
