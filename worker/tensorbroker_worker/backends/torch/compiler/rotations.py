"""A concat of two parts of one value, either of them negated, becomes a view, as in rotary positions.

The view has one more axis, which picks the part. The arithmetic that follows gets that axis too, so that it fuses.
"""

from tensorbroker_protocol.ops.dtypes import Shape, Spec
from tensorbroker_protocol.ops.rules import Target
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.torch.compiler.editing import Editor

_ARITHMETIC = ("add", "multiply", "subtract")


def view_rotations(editor: Editor) -> None:
    nodes, is_second = editor.nodes, None
    for index, (_, attrs, pieces, spec) in editor.each("concat"):
        if len(pieces) != 2 or attrs.axis != len(spec.shape) - 1 or not all(nodes[x].spec.size for x in pieces):
            continue
        negated = [x in editor.order and x not in editor.pinned and nodes[x].op == "negative" for x in pieces]
        (base, first), (other, second) = (
            editor.source(nodes[x].operands[0] if is_negated else x) for x, is_negated in zip(pieces, negated)
        )
        if base != other or base in editor.pinned or first[:2] != second[:2] or sum(negated) != 1:
            continue
        if is_second is None:
            both = editor.add(index, "iota", Spec("int32", (2, 1)), (), Spec("int32", (2, 1)))
            is_second = editor.add(index, "cast", Target("bool"), (both,), Spec("bool", (2, 1)))
        split = Spec(spec.dtype, _split(spec.shape))
        strides = (*first.strides[:-1], second.offset - first.offset, first.strides[-1])
        parts = editor.viewed(index, base, View(split.shape, strides, first.offset))
        signed = (editor.add(index, "negative", (), (parts,), split), parts)
        result = editor.add(index, "where", (), (is_second, *(signed if negated[1] else signed[::-1])), split)
        while (reader := _arithmetic_after(editor, index)) is not None:
            operands = [result if x == index else _with_split(editor, reader, x) for x in nodes[reader].operands]
            index, result = reader, editor.add(reader, nodes[reader].op, (), tuple(operands), split)
        editor.redirect(index, result)


def _split(shape: Shape) -> Shape:
    *outer, last = shape or (1,)
    return (*outer, 2, last // 2) if last > 1 else (*outer, 1, 1)


def _arithmetic_after(editor: Editor, index: int) -> int | None:
    reader, *others = editor.readers[index]
    node = editor.nodes[reader]
    fits = node.op in _ARITHMETIC and node.spec == editor.nodes[index].spec
    return reader if fits and not others and reader not in editor.pinned else None


def _with_split(editor: Editor, before: int, index: int) -> int:
    return editor.viewed(before, index, View.of(_split(editor.nodes[index].spec.shape)))
