"""A concat of two parts of one value, either of them negated, becomes a view, as in rotary positions.

The view has one more axis, which picks the part. The arithmetic that follows gets that axis too, so that it fuses.
"""

from tensorbroker_protocol.ops.dtypes import Shape, Spec
from tensorbroker_protocol.ops.rules import Target
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.torch.compiler.editing import Editor

_ARITHMETIC = ("add", "multiply", "subtract")


def view_rotations(editor: Editor) -> None:
    nodes = editor.nodes
    for index, (_, attrs, pieces, spec) in editor.each("concat"):
        if len(pieces) != 2 or attrs.axis != len(spec.shape) - 1 or not all(nodes[x].spec.size for x in pieces):
            continue
        (base, first, is_negated), (other, second, is_also_negated) = (_piece(editor, x) for x in pieces)
        if base != other or base in editor.pinned or first[:2] != second[:2] or is_negated == is_also_negated:
            continue
        both = editor.add(index, "iota", Spec("int32", (2, 1)), (), Spec("int32", (2, 1)))
        is_second = editor.add(index, "cast", Target("bool"), (both,), Spec("bool", (2, 1)))
        split = Spec(spec.dtype, _split(spec.shape))
        strides = (*first.strides[:-1], second.offset - first.offset, first.strides[-1])
        parts = editor.viewed(index, base, View(split.shape, strides, first.offset))
        signed = (editor.add(index, "negative", (), (parts,), split), parts)
        result = editor.add(index, "where", (), (is_second, *(signed[::-1] if is_negated else signed)), split)
        while (reader := _next_in_rows(editor, index)) is not None:
            op, _, operands, spec = nodes[reader]
            if op == "view":
                result = editor.viewed(reader, result, View.of(_split(spec.shape)))
            else:
                operands = tuple([result if x == index else _with_split(editor, reader, x) for x in operands])
                result = editor.add(reader, op, (), operands, Spec(spec.dtype, _split(spec.shape)))
            index = reader
        editor.redirect(index, result)


def _split(shape: Shape) -> Shape:
    *outer, last = shape or (1,)
    return (*outer, 2, last // 2) if last > 1 else (*outer, 1, 1)


def _piece(editor: Editor, index: int) -> tuple[int, View, bool]:
    """A node as a view of another, and whether that is then negated."""
    base, view = editor.source(index)
    if base in editor.order and base not in editor.pinned and editor.nodes[base].op == "negative":
        inner, part = editor.source(editor.nodes[base].operands[0])
        if (direct := view.through(part)) is not None:
            return inner, direct, True
    return base, view, False


def _next_in_rows(editor: Editor, index: int) -> int | None:
    """A node's only reader, if that is arithmetic or a reshape, and has the same rows."""
    reader, *others = editor.readers[index]
    (op, _, operands, spec), own = editor.nodes[reader], editor.nodes[index].spec
    fits = op in _ARITHMETIC or (editor.is_reshape(reader) and operands == (index,))
    fits = fits and (spec.size, spec.shape[-1:]) == (own.size, own.shape[-1:])
    return reader if fits and not others and reader not in editor.pinned else None


def _with_split(editor: Editor, before: int, index: int) -> int:
    return editor.viewed(before, index, View.of(_split(editor.nodes[index].spec.shape)))
