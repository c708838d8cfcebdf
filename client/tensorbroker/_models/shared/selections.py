"""Moves the choice of a first or a last row ahead of the products whose other rows nothing reads.

A classifier or a reranker reads one token of its last layer, so most of that layer need only be computed for one.
"""

from collections.abc import Iterable, Sequence

from tensorbroker._graph import ops, tracing
from tensorbroker._graph.nodes import Node, pending
from tensorbroker._tensor.storage import node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import VARYING, alike

_FIRST, _LAST = 0, -1


def selected_early(results: Sequence[Tensor]) -> list[Tensor]:
    """The same values by less work, for all the results of a model's own trace.

    It may decide otherwise for a symbol than for its value, which `tb.compile` would take for a branch on a size.
    """
    if tracing.current() is None:
        return list(results)
    outputs = list(map(node_of, results))
    nodes = pending(outputs)
    rows = _rows_read(nodes, outputs)
    narrowed: set[Node] = set()  # that compute only their row: a product, or what leads from one to the choice
    for node in nodes:
        pays = node.op == "matmul" or not narrowed.isdisjoint(node.operands)
        if pays and rows[node] is not None and _is_by_rows(node):
            narrowed.add(node)
    made: dict[Node, Node] = {}

    def operand(reader: Node, position: int) -> Node:
        old = reader.operands[position]
        new, row = made.get(old, old), rows[reader]
        needs_choice = reader in narrowed and old not in narrowed and _has_rows(reader, position)
        return ops.apply("view", _row_view(old, row), new) if needs_choice and row is not None else new

    for node in nodes if narrowed else ():
        if node in narrowed or any(x in made for x in node.operands):
            operands = [operand(node, position) for position in range(len(node.operands))]
            attrs = node.attrs
            if node.op == "view" and node.operands[0] in narrowed:
                attrs = View.of((operands[0] if node in narrowed else node).spec.shape)
            made[node] = ops.apply(node.op, attrs, *operands, owner=node.owner)
    return [Tensor(made.get(node, node)) for node in outputs]


def _rows_read(nodes: Sequence[Node], outputs: Iterable[Node]) -> dict[Node, int | None]:
    """For each value, the one row of it that is read, or None. Rows lie along the last axis but one."""
    rows: dict[Node, int | None] = dict.fromkeys(outputs)
    for node in reversed(nodes):
        passed = rows[node] if rows[node] is not None and _is_by_rows(node) else None
        for position, operand in enumerate(node.operands):
            if passed is not None:
                row = passed if _has_rows(node, position) else None
            else:
                row = _chosen(node) if node.op == "view" else None
            rows[operand] = row if rows.get(operand, row) == row else None
    return rows


def _is_by_rows(node: Node) -> bool:
    """Does each of its rows depend only on that row of its operands, and can none of them fail?"""
    if node.op == "view":
        return _same(node.attrs, View.of(node.operands[0].spec.shape))
    if node.op in ("normalise", "softmax"):
        return len(node.spec.shape) - 2 not in node.attrs.axes
    if node.op == "matmul":
        # A worker can pack attention that is spelt out only if it has all of its queries.
        return VARYING.isdisjoint(map(type, node.operands[1].spec.shape))
    return node.op == "gelu" or (node.op in ELEMENTWISE and node.spec.dtype.startswith("float"))


def _has_rows(node: Node, position: int) -> bool:
    """Not if this operand is the same for all of the node's rows."""
    shape = node.operands[position].spec.shape
    return not position if node.op == "matmul" else len(shape) > 1 and not alike([shape[-2]], [1])


def _chosen(view: Node) -> int | None:
    (base,) = view.operands
    if len(base.spec.shape) < 2 or alike([base.spec.shape[-2]], [1]) or alike([base.spec.size], [0]):
        return None
    return next(
        (row for row in (_FIRST, _LAST) if _same(_squeezed(view.attrs), _squeezed(_row_view(base, row)))), None
    )


def _row_view(base: Node, row: int) -> View:
    *outer, count, width = base.spec.shape
    return View((*outer, 1, width), View.of(base.spec.shape).strides, 0 if row == _FIRST else (count - 1) * width)


def _squeezed(view: View) -> View:
    kept = [axis for axis, size in enumerate(view.shape) if not alike([size], [1])]
    return view.permuted(kept)


def _same(a: View, b: View) -> bool:
    return alike((*a.shape, *a.strides, a.offset), (*b.shape, *b.strides, b.offset))
