"""Cuts a segment into kernels.

Nodes are visited from last to first. Each is absorbed into the kernel that reads it if it can be: a view
as index arithmetic, an elementwise op as part of an expression, and a reduce, matmul or gather as that
kernel's anchor. Any other node gets a buffer and a kernel of its own.
"""

from dataclasses import dataclass, field

from tensorbroker_protocol.dtypes import Shape
from tensorbroker_protocol.elementwise import ELEMENTWISE
from tensorbroker_protocol.views import View
from tensorbroker_worker.backends.segment import Segment
from tensorbroker_worker.backends.wgpu.expression import (
    Anchor,
    Apply,
    Constant,
    Expression,
    Kernel,
    Load,
    Scalar,
    Term,
)

_ANCHORS = frozenset({"reduce", "matmul", "gather"})
# Compile time grows with a kernel's length, and a matmul repeats its epilogue for every element of a tile.
_MAX_OPS = 96
_MAX_EPILOGUE_OPS = 24

# A node, and the element of it that each point of a region reads.
_Use = tuple[int, View]


@dataclass(eq=False)
class _Region:
    """An expression in the making. Without `arithmetic` it takes only views, as its points are reread."""

    draft: "_Draft"
    root: _Use
    arithmetic: bool
    absorbed: dict[_Use, list[_Use]] = field(default_factory=dict)


@dataclass(eq=False)
class _Draft:
    output: int
    target: View
    regions: list[_Region] = field(default_factory=list)  # the result, then the anchor's operands
    anchor: int | None = None
    loads: int = 0
    ops: int = 0


def fuse(segment: Segment, max_loads: int) -> list[Kernel]:
    """The segment's kernels, in an order in which they can run."""
    fuser = _Fuser(segment, max_loads)
    outputs = set(segment.outputs)
    for index in reversed(segment.members):
        uses = list(fuser.uses.pop(index, ()))
        if index in outputs or (uses and not fuser.generated(index) and not fuser.absorb(index, uses)):
            fuser.materialise(index)
    return [fuser.finish(draft) for draft in reversed(fuser.drafts)]


def _plain(view: View) -> View:
    """One spelling for each index map, so that two uses of the same elements compare equal."""
    if 1 not in view.shape:
        return view
    return view._replace(strides=tuple(s if size > 1 else 0 for size, s in zip(view.shape, view.strides)))


class _Fuser:
    def __init__(self, segment: Segment, max_loads: int) -> None:
        self.graph = segment.graph
        self.nodes = segment.graph.nodes
        self.members = set(segment.members)
        self.max_loads = max_loads
        self.uses: dict[int, dict[tuple[_Region, View], None]] = {}
        self.drafts: list[_Draft] = []

    def generated(self, index: int) -> bool:
        """Can a kernel make this value without reading a buffer?"""
        node = self.nodes[index]
        if node.op in ("reduce", "matmul"):
            return not self.nodes[node.operands[0]].spec.size
        return node.op in ("scalar", "iota")

    def materialise(self, index: int) -> None:
        node = self.nodes[index]
        if not node.spec.size:
            return
        whole = View.of(node.spec.shape)
        if node.op == "concat":
            start = 0
            for piece in node.operands:
                length = self.nodes[piece].spec.shape[node.attrs.axis]
                self._copy(piece, index, whole.sliced(node.attrs.axis, start, length))
                start += length
        elif node.op == "assign":
            # Drafts run in reverse, so the base is copied first.
            self._copy(node.operands[1], index, node.attrs)
            if node.attrs.size < node.spec.size:
                self._copy(node.operands[0], index, whole)
        elif (source := self._reshaped_from(index)) != index:
            self._copy(source, index, View.of(self.nodes[source].spec.shape))
        else:
            self._copy(index, index, whole)
            uses = list(self.uses.pop(index))
            if not self.generated(index):
                absorbed = self.absorb(index, uses)
                assert absorbed, "a kernel always has room for its own node"

    def absorb(self, index: int, uses: list[tuple[_Region, View]]) -> bool:
        node = self.nodes[index]
        if node.op == "view":
            maps = [view.through(node.attrs) for _, view in uses]
            composed = [view for view in maps if view is not None]
            if len(composed) < len(uses):
                return False
            for (region, view), inner in zip(uses, composed):
                self._expand(region, (index, view), [(node.operands[0], _plain(inner))])
            return True
        region, view = uses[0]
        draft = region.draft
        if len(uses) > 1 or not region.arithmetic or draft.loads + len(node.operands) - 1 > self.max_loads:
            return False
        if node.op in _ANCHORS:
            return self._anchor(index, region, view)
        if (node.op not in ELEMENTWISE and node.op != "cast") or draft.ops >= _MAX_OPS or view.overlaps():
            return False
        operands = []
        for operand in node.operands:
            spec = self.nodes[operand].spec
            same = spec.size == node.spec.size
            moved = view if same else view.through(View.of(spec.shape).broadcast(node.spec.shape))
            if moved is None:
                return False
            operands.append((operand, moved))
        draft.ops += 1
        self._expand(region, (index, view), operands)
        return True

    def finish(self, draft: _Draft) -> Kernel:
        result, *operands = (self._expression(region) for region in draft.regions)
        if draft.anchor is None:
            return Kernel(draft.output, draft.target, result)
        return Kernel(draft.output, draft.target, result, self.nodes[draft.anchor], draft.anchor, tuple(operands))

    def _reshaped_from(self, index: int) -> int:
        while (node := self.nodes[index]).op == "view":
            if not node.attrs.covers(self.nodes[node.operands[0]].spec.size):
                break
            index = node.operands[0]
            if index not in self.members:
                break
        return index

    def _copy(self, source: int, output: int, target: View) -> None:
        if target.size:
            self.drafts.append(_Draft(output, target))
            self._open(self.drafts[-1], source, target.shape, arithmetic=True)

    def _anchor(self, index: int, region: _Region, view: View) -> bool:
        node, draft = self.nodes[index], region.draft
        if draft.anchor is not None or not view.covers(node.spec.size):
            return False
        if node.op == "matmul" and draft.ops > _MAX_EPILOGUE_OPS:
            return False
        draft.anchor = index
        draft.loads -= 1
        first, last = node.operands[0], node.operands[-1]
        first_shape, last_shape = self.nodes[first].spec.shape, self.nodes[last].spec.shape
        batch = node.spec.shape[:-2]
        if node.op == "reduce":
            self._open(draft, first, first_shape, arithmetic=True)
        else:
            self._open(draft, first, batch + first_shape[-2:], arithmetic=False)
            own_axes = 1 if node.op == "gather" else 2
            self._open(draft, last, batch + last_shape[-own_axes:], arithmetic=node.op == "gather")
        return True

    def _open(self, draft: _Draft, index: int, shape: Shape, arithmetic: bool) -> None:
        root = (index, _plain(View.of(self.nodes[index].spec.shape).broadcast(shape)))
        draft.regions.append(_Region(draft, root, arithmetic))
        self._use(draft.regions[-1], root)

    def _expand(self, region: _Region, use: _Use, operands: list[_Use]) -> None:
        region.absorbed[use] = operands
        region.draft.loads -= 1
        for operand in operands:
            self._use(region, operand)

    def _use(self, region: _Region, use: _Use) -> None:
        index, view = use
        uses = self.uses.setdefault(index, {})
        if (region, view) not in uses and not self.generated(index):
            region.draft.loads += 1
        uses[region, view] = None

    def _expression(self, region: _Region) -> Expression:
        uses = dict.fromkeys([region.root, *(use for operands in region.absorbed.values() for use in operands)])
        terms: list[Term] = []
        positions: dict[_Use, int] = {}
        for use in sorted(uses, key=lambda use: use[0]):
            operands = tuple(positions[operand] for operand in region.absorbed.get(use, ()))
            if operands and self.nodes[use[0]].op == "view":
                positions[use] = operands[0]
            else:
                positions[use] = len(terms)
                terms.append(self._term(region, use, operands))
        return Expression(region.root[1].shape, tuple(terms))

    def _term(self, region: _Region, use: _Use, operands: tuple[int, ...]) -> Term:
        index, view = use
        node = self.nodes[index]
        dtype = node.spec.dtype
        if operands:
            return Apply(dtype, node.op, operands, index)
        if index == region.draft.anchor:
            return Anchor(dtype)
        if node.op == "scalar":
            return Scalar(dtype, self.graph.scalar_offsets[index])
        if node.op == "iota":
            return Load(dtype, view, None)
        if self.generated(index):
            return Constant(dtype, int(node.op == "reduce" and node.attrs.kind == "prod"))
        return Load(dtype, view, index)
