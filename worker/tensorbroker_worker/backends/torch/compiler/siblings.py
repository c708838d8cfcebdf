"""Products of one input with several weights, such as queries, keys and values, become one product.

Its weight is a "join" of theirs, side by side, and so is its bias. Each of them is then a view of its result.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.torch.compiler.editing import Editor, precision_of, widened_from
from tensorbroker_worker.backends.torch.compiler.steps import HALVES, MOST_COPIED_BYTES, Joined, is_worth_packing

# The siblings' results are all alive at once, so a long row of them, such as a mixture's experts, goes in parts.
_MOST = 4
# Tensor cores want each row to start at a multiple of this many elements.
_COLUMNS_UNIT = 8
# Larger weights fill the card one by one, so a second copy of them would gain nothing.
_COPIED_BYTES = 2**24
_PART_OF_MEMORY = 16


class _Sibling(NamedTuple):
    product: int
    weight: int  # a steady input
    matrix: View  # of that input


def merge_siblings(editor: Editor) -> None:
    nodes, families = editor.nodes, defaultdict[Hashable, list[_Sibling]](list)
    for index, node in editor.each("matmul"):
        precision = precision_of(node, editor.traits)
        if node.spec.dtype in ("float16", "float32") and (sibling := _sibling(editor, index, precision)):
            stored = nodes[sibling.weight].spec.dtype
            families[editor.source(node.operands[0]), node.spec.shape[:-1], precision, stored].append(sibling)
    spare = editor.traits.memory_bytes // _PART_OF_MEMORY
    room = min(MOST_COPIED_BYTES, spare)
    for family in families.values():
        for group in [family[start : start + _MOST] for start in range(0, len(family) - 1, _MOST)]:
            first, stored = nodes[group[0].product], nodes[group[0].weight].spec.dtype
            if not (editor.traits.is_card or _is_packed(editor, group)):
                continue
            # A narrow join takes the place of each weight's own narrow form, and weights that lie in it as they
            # are stored move there. Any other is one more copy.
            is_narrowed = stored == "float32" and precision_of(first, editor.traits) in HALVES
            moves = all(x.matrix.permuted((1, 0)).covers(nodes[x.weight].spec.size) for x in group)
            copied = 0 if is_narrowed or moves else sum(Spec(stored, x.matrix.shape).nbytes for x in group)
            if copied <= min(_COPIED_BYTES, room) and sum(nodes[x.product].spec.nbytes for x in group) <= spare:
                room -= copied
                _merge(editor, group)


def _is_packed(editor: Editor, group: Sequence[_Sibling]) -> bool:
    """On the CPU, only such products are short enough for their calls to count."""
    dtype, shape = editor.nodes[group[0].product].spec
    return is_worth_packing(editor.traits, dtype, sum(x.matrix.size for x in group), prod(shape[:-1]))


def _sibling(editor: Editor, product: int, precision: str) -> _Sibling | None:
    factor = editor.nodes[product].operands[1]
    if not editor.nodes[factor].spec.size or not (found := _steady(editor, *editor.source(factor), precision)):
        return None
    weight, (shape, strides, offset) = found
    if prod(shape[:-2]) != 1 or shape[-1] % _COLUMNS_UNIT:
        return None
    return _Sibling(product, weight, View(shape[-2:], strides[-2:], offset))


def _steady(editor: Editor, base: int, view: View, precision: str) -> tuple[int, View] | None:
    """A view as one of a steady input, which may be stored at the precision that it would be rounded to."""
    if base in editor.order and widened_from(editor.nodes, base) == precision:
        base, inner = editor.source(editor.nodes[base].operands[0])
        if (stored := view.through(inner)) is None:
            return None
        view = stored
    return (base, view) if base in editor.subgraph.steady and not view.overlaps() else None


def _merge(editor: Editor, group: Sequence[_Sibling]) -> None:
    def joined(pieces: dict[int, tuple[int, View]], shape: tuple[int, ...]) -> int:
        operands = tuple([editor.viewed(first, *piece) for piece in pieces.values()])
        return editor.add(first, "join", Joined(tuple(pieces)), operands, Spec(spec.dtype, shape))

    first = group[0].product
    _, attrs, (a, _), spec = editor.nodes[first]
    *starts, columns = [0, *accumulate(x.matrix.shape[1] for x in group)]
    weights = joined({start: x[1:] for start, x in zip(starts, group)}, (group[0].matrix.shape[0], columns))
    ends, rows, precision = [x.product for x in group], {}, precision_of(editor.nodes[first], editor.traits)
    for number, start in enumerate(starts):
        if (bias := editor.bias(ends[number])) and (row := _steady(editor, *bias[1:], precision)):
            ends[number], rows[start] = bias[0], row
    biases = joined(rows, (columns,)) if rows else None
    shape = (*editor.nodes[a].spec.shape[:-1], columns)
    result = editor.add(first, "matmul", attrs, (a, weights), Spec(spec.dtype, shape))
    if biases is not None:
        result = editor.add(first, "add", (), (result, biases), Spec(spec.dtype, shape))
    for end, start, sibling in zip(ends, starts, group):
        part = View.of(shape).sliced(-1, start, sibling.matrix.shape[1])
        editor.redirect(end, editor.viewed(first, result, part))
