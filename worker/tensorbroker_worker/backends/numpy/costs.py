"""What a node takes in NumPy: time, counted in elements touched, and memory beside its operands and result."""

from collections.abc import Sequence

from tensorbroker_protocol.ops.dtypes import COMPLEX, FLOATS, ITEMSIZE
from tensorbroker_protocol.ops.graph import Node
from tensorbroker_protocol.ops.routines import ROUTINES, TRANSFORMS
from tensorbroker_protocol.ops.sequences import PAGE_TOKENS
from tensorbroker_worker.backends.numpy.segments import BLOCK_QUERIES, BLOCK_SCORES
from tensorbroker_worker.backends.numpy.sums import LONGEST_RUN

CALL_COST = 500
_SOFTMAX_PASSES = 6
_ATTENTION_OPS = ("packed_attention", "paged_attention")
_HARD_COST = 20  # for each element, of an op that makes many passes
_HARD_OPS = frozenset({"argsort", "erf", "sample", "scramble", "searchsorted", "sort", *TRANSFORMS})
# These may make an operand contiguous.
_COPYING_OPS = frozenset({"erf", "gather", "scatter", "scramble", "searchsorted"})
# Past this, an op runs where it can be stopped, if it does much more than copying its data there would.
_STOPPABLE_COST = 10**9
_COPY_COST = 8
_DRAW_BYTES = 48  # for each logit of one row
# LAPACK's wrappers keep the interpreter's lock whenever they have few results.
_LOCKING_COST = 10**8


def cost(nodes: Sequence[Node], index: int) -> int:
    node = nodes[index]
    touched = node.spec.size + sum(nodes[operand].spec.size for operand in node.operands)
    if node.op == "matmul":
        return touched + node.spec.size * nodes[node.operands[0]].spec.shape[-1] // 16
    if node.op == "panels":
        rows = node.spec.size // node.spec.shape[-1]
        return touched + int(node.attrs.rows * node.attrs.width * (2 * node.attrs.passes + 1 + rows // 16))
    if node.op in _ATTENTION_OPS:  # roughly, since it depends on the texts' lengths
        queries, heads, depth = nodes[node.operands[0]].spec.shape
        each = _SOFTMAX_PASSES + (depth + node.spec.shape[-1]) // 16
        return touched + queries * heads * _most_seen(nodes, node) * each
    if node.op == "reduce_segments":  # a segment with rows takes a call of its own
        return touched + CALL_COST * min(node.spec.shape[0], nodes[node.operands[0]].spec.shape[0])
    if _is_lapack(node):
        return touched * (_HARD_COST + min(nodes[node.operands[0]].spec.shape[-2:]))
    return touched * (_HARD_COST if node.op in _HARD_OPS else 1)


def needs_process(nodes: Sequence[Node], index: int) -> bool:
    if nodes[index].op in ("matmul", "panels", "sample", "store", "view", *_ATTENTION_OPS):
        return False
    if _is_lapack(nodes[index]):
        return cost(nodes, index) > _LOCKING_COST
    stored = nodes[index].spec.size + sum(_stored(nodes, operand) for operand in nodes[index].operands)
    return cost(nodes, index) > max(_STOPPABLE_COST, _COPY_COST * stored)


def flattened(nodes: Sequence[Node], index: int) -> int:
    """The bytes that a view of a strided view copies."""
    node = nodes[index]
    if node.op != "view" or (inner := nodes[node.operands[0]]).op != "view":
        return 0
    return 0 if inner.attrs.covers(nodes[inner.operands[0]].spec.size) else inner.spec.nbytes


def scratch(nodes: Sequence[Node], index: int) -> int:
    """A node's temporary bytes. A copy that is no larger than a tensor which already counts is left out."""
    node = nodes[index]
    operands, extra = [nodes[operand].spec for operand in node.operands], flattened(nodes, index)
    double = 16 if node.spec.dtype in COMPLEX or node.op in TRANSFORMS else 8
    if node.op in TRANSFORMS:
        # A length with a large prime factor is padded to more than twice its size, in several arrays.
        extra += double * node.attrs.n * (2 if _is_smooth(node.attrs.n) else 9)
    elif node.op == "panels":
        extra += node.attrs.scratch + node.spec.nbytes
    elif node.op in _ATTENTION_OPS:
        (queries, heads, _), seen = node.spec.shape, _most_seen(nodes, node)
        scores = min(min(queries, BLOCK_QUERIES) * heads * seen, max(BLOCK_SCORES, heads * seen))
        # Beside a block's scores, there are the queries' totals and a window's mask, which all heads share.
        extra += ITEMSIZE[node.spec.dtype] * (scores + 2 * queries * heads) + 4 * scores // max(1, heads)
        extra += sum(nodes[x].spec.nbytes for x in node.operands[:3] if nodes[x].op == "view")
        if node.op == "paged_attention":  # one sequence's keys and values, side by side, and its result
            extra += operands[3].nbytes * seen // PAGE_TOKENS + node.spec.nbytes
    elif node.op == "sample":
        extra += _DRAW_BYTES * operands[0].shape[1]
    elif node.op == "reduce_segments":
        rows, columns = operands[0].shape
        extra += 8 * columns * (1 + (rows // LONGEST_RUN).bit_length())
    elif _is_lapack(node):
        # NumPy computes in double precision. LAPACK gets one matrix at a time, and its workspace.
        matrices = max(1, node.spec.size // max(1, node.spec.shape[-1]) if node.op != "solve" else 1)
        size = node.spec.size + sum(spec.size for spec in operands)
        extra += double * (size + size // matrices) + node.spec.nbytes
    elif node.op == "reduce" and node.attrs.kind == "sum" and node.spec.dtype in FLOATS:
        extra += node.spec.nbytes * (operands[0].size // max(1, node.spec.size) // LONGEST_RUN).bit_length()
    elif node.op in _COPYING_OPS or (node.op == "reduce" and node.attrs.kind.startswith("arg")):
        copied = node.operands[:1] if node.op == "gather" else node.operands
        extra += sum(nodes[x].spec.nbytes for x in copied if nodes[x].spec.size > _stored(nodes, x))
    if needs_process(nodes, index):
        shared = sum(_stored(nodes, x) * nodes[x].spec.nbytes // max(1, nodes[x].spec.size) for x in node.operands)
        extra += shared + node.spec.nbytes
    return extra


def _is_lapack(node: Node) -> bool:
    return node.op in ROUTINES and node.op not in TRANSFORMS


def _most_seen(nodes: Sequence[Node], node: Node) -> int:
    """The most keys that a block of attention's queries sees. Of paged attention it is only typical."""
    window: int = node.attrs.before + node.attrs.after + BLOCK_QUERIES
    seen = min(int(node.attrs.longest), window)
    return seen if node.op == "paged_attention" else min(seen, nodes[node.operands[1]].spec.shape[0])


def _stored(nodes: Sequence[Node], index: int) -> int:
    """How many elements a node stores. A broadcast, or a view of windows, shows more than that."""
    node = nodes[index]
    return min(node.spec.size, nodes[node.operands[0]].spec.size) if node.op == "view" else node.spec.size


def _is_smooth(length: int) -> bool:
    for factor in range(2, 100):
        while length > 1 and not length % factor:
            length //= factor
    return length <= 1
