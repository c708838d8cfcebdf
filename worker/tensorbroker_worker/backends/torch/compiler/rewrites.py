"""The rewrites of a subgraph that leave a network's layer with as few kernels as it can have."""

from collections.abc import Callable, Collection
from itertools import accumulate
from math import prod
from operator import mul

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.graph import Graph, Node
from tensorbroker_protocol.ops.rules import Target
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.subgraph import Subgraph
from tensorbroker_worker.backends.torch.compiler.editing import Editor, precision_of
from tensorbroker_worker.backends.torch.compiler.rotations import view_rotations
from tensorbroker_worker.backends.torch.compiler.siblings import merge_siblings
from tensorbroker_worker.backends.torch.compiler.steps import HALVES, POINTWISE, Epilogue, Traits

# cuBLAS has only the GELU of tanh. It stands in for erf's only where rounding costs more than the difference. In
# trained encoders that is a quarter of bfloat16's error, but twice float16's.
_COARSER_THAN_TANH = ("bfloat16",)
_MANY_ROWS = 1024


def rewritten(subgraph: Subgraph, traits: Traits) -> Subgraph:
    if any(subgraph.graph.nodes[index].op == "matmul" for index in subgraph.members):
        rewrites: list[Callable[[Editor], None]] = [merge_siblings]
        if traits.is_card:
            subgraph = _without_outer_products(subgraph)
            rewrites = [_skip_stacks, *rewrites, _unflatten_rows, view_rotations, _add_epilogues, _narrow_residuals]
        for rewrite in rewrites:
            rewrite(editor := Editor(subgraph, traits))
            subgraph = editor.edited()
    return subgraph


def _without_outer_products(subgraph: Subgraph) -> Subgraph:
    """A product of depth 1 is a multiplication, and so is not rounded.

    Models work out their rotary angles so, and bfloat16 would tell no positions past 256 from their neighbours.
    """
    nodes = list(subgraph.graph.nodes)
    for index in subgraph.members:
        op, _, operands, spec = nodes[index]
        if op == "matmul" and spec.dtype == "float32" and nodes[operands[0]].spec.shape[-1] == 1:
            nodes[index] = Node("multiply", (), operands, spec)
    return subgraph._replace(graph=Graph(nodes, subgraph.graph.outputs))


def _skip_stacks(editor: Editor) -> None:
    """A view of one column of some that were stacked side by side, as indices are, reads that column itself."""
    nodes = editor.nodes
    for index, _ in editor.each("view"):
        base, (shape, strides, offset) = editor.source(index)
        op, attrs, pieces, spec = nodes[base]
        if op != "concat" or base not in editor.order or attrs.axis != len(spec.shape) - 1:
            continue
        count, steps = len(pieces), [stride * (size > 1) for size, stride in zip(shape, strides)]
        if all(nodes[x].spec.shape[-1] == 1 for x in pieces) and not any(step % count for step in steps):
            view = View(shape, tuple([step // count for step in steps]), offset // count)
            if (piece := pieces[offset % count]) not in editor.pinned and base not in editor.pinned:
                editor.redirect(index, editor.viewed(index, piece, view))


def _unflatten_rows(editor: Editor) -> None:
    """A product gets back the axes of rows that were transposed and then flattened, which would take a copy.

    It can then take its rows in the order in which they are stored.
    """
    nodes = editor.nodes
    for index, (_, attrs, (a, b), spec) in editor.each("matmul"):
        if len(spec.shape) != 2 or a in editor.pinned or not editor.is_reshape(a):
            continue
        (rows, depth), turned = nodes[a].spec.shape, nodes[a].operands[0]
        counts = list(accumulate(nodes[turned].spec.shape, mul))
        if turned not in editor.order or nodes[turned].op != "view" or not depth or rows not in counts:
            continue
        if nodes[turned].attrs.reshaped((rows, depth)) is not None:
            continue
        outer = nodes[turned].spec.shape[: counts.index(rows) + 1]
        factor, spec = (
            editor.viewed(index, turned, View.of((*outer, depth))),
            Spec(spec.dtype, (*outer, spec.shape[1])),
        )
        end, result = index, editor.add(index, "matmul", attrs, (factor, b), spec)
        if bias := editor.bias(index):
            end, result = bias[0], editor.add(index, "add", (), (result, editor.viewed(index, *bias[1:])), spec)
        editor.redirect(end, result)


def _add_epilogues(editor: Editor) -> None:
    """A narrow product takes over its bias, and a GELU after that, where only such products read the result.

    So it does where the sum is read in parts on its way to such products, as by rotary positions. Anywhere else the
    bias joins the next kernel for nothing, and is not rounded there. In float32, cuBLAS's kernels for a product
    with a bias are no faster than the two apart, unless the rows are many and the sum would be a pass of its own.
    """
    nodes = editor.nodes
    for index, node in editor.each("matmul"):
        (a, b), precision = node.operands, precision_of(node, editor.traits)
        is_matrix = prod(nodes[b].spec.shape[:-2]) == 1 and nodes[b].spec.size
        if not is_matrix or (bias := editor.bias(index)) is None:
            continue
        end, gelu = bias[0], None
        if precision not in HALVES:
            is_large = node.spec.dtype == "float32" and prod(node.spec.shape[:-1]) >= _MANY_ROWS
            readers = {nodes[reader].op for reader, _ in editor.uses(end)}
            if not (precision == "highest" and is_large and readers <= {"attention", "packed_attention"}):
                continue
        found = editor.only_reader(end, "gelu")
        if found and (nodes[found[0]].attrs.tanh or precision in _COARSER_THAN_TANH):
            end, gelu = found[0], nodes[found[0]].attrs
        is_parted = any(nodes[x].op == "view" and not editor.is_reshape(x) for x in editor.readers[end])
        if _is_only_a_factor(editor, end, precision, POINTWISE if is_parted else ()):
            operands = (a, b, editor.viewed(index, *bias[1:]))
            editor.redirect(end, editor.add(index, "matmul", Epilogue(precision, gelu), operands, node.spec))


def _is_only_a_factor(editor: Editor, index: int, precision: str, through: Collection[str]) -> bool:
    """At this precision, either at once or after some of these ops."""
    unvisited, seen = [index], {index}
    while unvisited:
        for reader, taken in editor.uses(unvisited.pop()):
            if taken != precision and (reader in editor.pinned or editor.nodes[reader].op not in through):
                return False
            if taken != precision and reader not in seen:
                seen.add(reader)
                unvisited.append(reader)
    return True


def _narrow_residuals(editor: Editor) -> None:
    """In `normalise(x + f(x))`, where f takes x only as a narrow factor, the sum reads that narrow x too.

    The wide x is then never stored, which spares a third of the norm's traffic.
    """
    nodes = editor.nodes
    for index, node in editor.each("add"):
        if node.spec.dtype != "float32" or [nodes[x].op for x in editor.readers[index]] != ["normalise"]:
            continue
        for term, branch in (node.operands, node.operands[::-1]):
            x, _ = editor.source(term)
            uses = [use for use in editor.uses(x) if use[0] != index] if x in editor.order else []
            precision, *others = {taken for _, taken in uses} or [None]
            if precision in HALVES and not others and _reads(editor, branch, {reader for reader, _ in uses}):
                rounded = editor.add(index, "narrowed", Target(precision), (term,), nodes[term].spec)
                nodes[index] = node._replace(operands=(rounded, branch))
                break


def _reads(editor: Editor, index: int, sources: set[int]) -> bool:
    """Is a node computed from any of these?"""
    earliest, unvisited, seen = min(map(editor.order.__getitem__, sources)), [index], set[int]()
    while unvisited and sources.isdisjoint(unvisited):
        seen.update(unvisited)
        operands = {x for later in unvisited for x in editor.nodes[later].operands} - seen
        unvisited = [x for x in operands if editor.order.get(x, -1) >= earliest]
    return bool(unvisited)
