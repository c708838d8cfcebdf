"""Cuts a subgraph into kernels.

Nodes are visited from last to first. Each is absorbed into the kernel that reads it if it can be: a view
as index arithmetic, an elementwise op as part of an expression, a reduction of rows that is spread back over
them as a stage, and any other op as that kernel's one anchor. A node that is not absorbed gets a buffer and a
kernel of its own.
"""

from dataclasses import dataclass, field
from math import prod

from tensorbroker_protocol.ops.dtypes import Shape
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE
from tensorbroker_protocol.ops.graph import Node
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends import decoding
from tensorbroker_worker.backends.subgraph import Subgraph
from tensorbroker_worker.backends.wgpu.codegen.expression import (
    Anchor,
    Apply,
    Constant,
    Expression,
    Kernel,
    Load,
    Padded,
    RowReduction,
    Scalar,
    Staged,
    Term,
)
from tensorbroker_worker.backends.wgpu.codegen.padding import within_padding

# For each operand of an anchor: may arithmetic join it? Not where its elements are read many times.
_ANCHORS = {
    "argsort": (True,),
    "attention": (False,) * 4,
    "gather": (False, True),
    "matmul": (False, False),
    "packed_attention": (False,) * 6,
    "paged_attention": (),
    "reduce": (True,),
    "reduce_segments": (True, False),
    "sample": (False,) * 3,
    "scan": (True,),
    "searchsorted": (False, True),
    "sort": (True,),
    "store": (),
    "transform_filters": (False,),
    "transform_pixels": (False,),
    "transform_sums": (False,) * 3,
}
# Compile time grows with a kernel's length, and a matmul repeats its epilogue for every element of a tile.
_MAX_OPS = 96
_MAX_EPILOGUE_OPS = 24
_MAX_STAGES = 4
# One workgroup takes a whole row, so long rows need to be many.
_SHORT_ROW = 2**14
_LONG_ROW = 2**18
_MANY_ROWS = 256

# A node, and the element of it that each point of a region reads.
_Use = tuple[int, View]


@dataclass(eq=False)
class _Region:
    """An expression in the making. Without `arithmetic` it takes only views, as its points are reread."""

    draft: "_Draft"
    root: _Use
    arithmetic: bool
    rotates: bool = False  # may it compute both halves of a concat at each point, as rotary positions need?
    absorbed: dict[_Use, list[_Use]] = field(default_factory=dict)
    padded: dict[_Use, Padded] = field(default_factory=dict)
    halves: dict[_Use, View] = field(default_factory=dict)  # for a concat, which of its pieces each point reads


@dataclass(eq=False)
class _Draft:
    output: int
    target: View
    regions: list[_Region] = field(default_factory=list)  # the result, then the operands of the anchor or stages
    anchor: int | None = None
    matrix_axes: list[tuple[int, int]] = field(default_factory=list)
    stages: list[int] = field(default_factory=list)  # the last to run is first
    loads: int = 0
    ops: int = 0


def fuse(subgraph: Subgraph, max_loads: int) -> list[Kernel]:
    """The subgraph's kernels, in an order in which they can run."""
    fuser = _Fuser(subgraph, max_loads)
    for index in reversed(subgraph.members):
        uses = list(fuser.uses.pop(index, ()))
        if index in fuser.stored or (uses and not fuser.generated(index) and not fuser.absorb(index, uses)):
            fuser.materialise(index)
    return [fuser.finish(draft) for draft in reversed(fuser.drafts)]


def _plain(view: View) -> View:
    """One spelling for each index map, so that two uses of the same elements compare equal."""
    if 1 not in view.shape:
        return view
    return view._replace(strides=tuple(s if size > 1 else 0 for size, s in zip(view.shape, view.strides)))


def _is_elementwise(node: Node) -> bool:
    return node.op in ELEMENTWISE or node.op == "cast"


def _row_lengths(subgraph: Subgraph) -> dict[int, int]:
    """The reductions that could be stages, and the values made from them one for one, with their rows' length."""
    nodes, lengths = subgraph.graph.nodes, {}
    for index in subgraph.members:
        node = nodes[index]
        if node.op == "reduce" and node.spec.size and not node.attrs.kind.startswith("arg"):
            source = nodes[node.operands[0]].spec
            length = source.size // node.spec.size
            trailing = all(axis >= len(node.spec.shape) for axis in node.attrs.axes)
            if trailing and 1 < length <= (_LONG_ROW if node.spec.size >= _MANY_ROWS else _SHORT_ROW):
                lengths[index] = length
        elif node.op == "view" or _is_elementwise(node):
            for operand in node.operands:
                if operand in lengths and nodes[operand].spec.size == node.spec.size:
                    lengths[index] = lengths[operand]
    return lengths


class _Fuser:
    def __init__(self, subgraph: Subgraph, max_loads: int) -> None:
        self.graph = subgraph.graph
        self.nodes = subgraph.graph.nodes
        self.members = set(subgraph.members)
        self.reuses = subgraph.reuses
        # The nodes that must have a buffer.
        self.stored = {*subgraph.outputs, *subgraph.saved, *subgraph.reuses, *subgraph.reuses.values()}
        self.max_loads = max_loads
        self.uses: dict[int, dict[tuple[_Region, View], None]] = {}
        self.drafts: list[_Draft] = []
        self.row_lengths = _row_lengths(subgraph)
        # A weight that is too small to be packed, such as a bias, is widened at each read too.
        casts = [index for index in subgraph.members if self.nodes[index].op == "cast"]
        self.decoders = decoding.decoders(subgraph) | {
            x for x in casts if self.nodes[x].operands[0] in subgraph.steady
        }

    def generated(self, index: int) -> bool:
        """Can a kernel make this value without reading a buffer?"""
        node = self.nodes[index]
        if node.op in ("reduce", "matmul", "searchsorted"):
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
            if node.attrs.size < node.spec.size and index not in self.reuses:
                self._copy(node.operands[0], index, whole)
        elif node.op == "scatter":
            self._scatter(index, whole)
            if index not in self.reuses:
                self._copy(node.operands[0], index, whole)
        elif index in self.reuses:
            pass  # a reshape of a write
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
        if index in self.decoders:
            loads = len(uses) * (len(node.operands) - 1)
            return all(r.draft.loads + loads <= self.max_loads for r, _ in uses) and self._arithmetic(index, uses)
        if node.op == "assign":
            return len(uses) == 1 and self._padding(index, region, view)
        if len(uses) == 1 and not region.arithmetic and draft.ops < _MAX_EPILOGUE_OPS and self._is_scaling(node):
            return self._arithmetic(index, uses)
        # Each pass of a kernel with stages computes afresh what it needs.
        if len(uses) > (1 + len(draft.stages)) or any(r.draft is not draft or not r.arithmetic for r, _ in uses):
            return False
        if draft.loads + len(uses) * (len(node.operands) - 1) > self.max_loads:
            return False
        by_row = index in self.row_lengths and all(self._spreads_over_rows(index, draft, v) for _, v in uses)
        if by_row and node.op == "reduce":
            return self._stage(index, draft, len(uses))
        if node.op in _ANCHORS:
            return self._anchor(index, region, view)
        if node.op == "concat" and region.rotates:
            return self._halves(index, region, view)
        if not _is_elementwise(node) or draft.ops >= _MAX_OPS:
            return False
        is_cheap = by_row or (region.rotates and view.size <= 2 * node.spec.size)
        return (is_cheap or not any(view.overlaps() for _, view in uses)) and self._arithmetic(index, uses)

    def finish(self, draft: _Draft) -> Kernel:
        result, *operands = (self._expression(region) for region in draft.regions)
        if draft.anchor is not None:
            anchored = (self.nodes[draft.anchor], draft.anchor, tuple(operands), tuple(draft.matrix_axes))
            return Kernel(draft.output, draft.target, result, *anchored)
        reductions = [self.nodes[index].attrs for index in draft.stages]
        stages = [RowReduction(kind, len(axes), operand) for (kind, axes), operand in zip(reductions, operands)]
        return Kernel(draft.output, draft.target, result, stages=tuple(reversed(stages)))

    def _arithmetic(self, index: int, uses: list[tuple[_Region, View]]) -> bool:
        node = self.nodes[index]
        expansions: list[list[_Use]] = []
        for _, view in uses:
            expansions.append([])
            for operand in node.operands:
                spec = self.nodes[operand].spec
                same = spec.size == node.spec.size
                moved = view if same else view.through(View.of(spec.shape).broadcast(node.spec.shape))
                if moved is None:
                    return False
                expansions[-1].append((operand, moved))
        for (region, view), operands in zip(uses, expansions):
            region.draft.ops += 1
            self._expand(region, (index, view), operands)
        return True

    def _halves(self, index: int, region: _Region, view: View) -> bool:
        """A concat of two pieces of one shape reads both, and selects."""
        node = self.nodes[index]
        if len(node.operands) != 2 or len({self.nodes[piece].spec for piece in node.operands}) > 1:
            return False
        inner = prod(node.spec.shape[node.attrs.axis :]) // 2
        shape = (node.spec.size // (2 * inner), 2, inner)
        within, which = (view.through(View(shape, strides, 0)) for strides in ((inner, 0, 1), (0, 1, 0)))
        if within is None or which is None:
            return False
        region.halves[index, view] = _plain(which)
        self._expand(region, (index, view), [(piece, _plain(within)) for piece in node.operands])
        return True

    def _constant(self, index: int) -> int | None:
        """The scalar node whose value all of this node's elements have, if there is one."""
        while self.nodes[index].op == "view" and index in self.members:
            index = self.nodes[index].operands[0]
        return index if self.nodes[index].op == "scalar" and index in self.members else None

    def _is_scaling(self, node: Node) -> bool:
        """A product with a number costs less to repeat at each read than to store."""
        return node.op == "multiply" and any(self._constant(operand) is not None for operand in node.operands)

    def _padding(self, index: int, region: _Region, view: View) -> bool:
        """The windows of a pool or a depthwise convolution check their bounds, and need no padded copy."""
        (base, value), anchor = self.nodes[index].operands, region.draft.anchor
        fill = self._constant(base)
        if fill is None or anchor is None or self.nodes[anchor].op != "reduce" or self.generated(value):
            return False
        if (placed := within_padding(self.nodes[index].spec.shape, self.nodes[index].attrs, view)) is None:
            return False
        term = Padded(self.nodes[index].spec.dtype, placed[0], value, placed[1], self.graph.scalar_offsets[fill])
        region.padded[index, view] = term
        self.stored.add(value)
        return True

    def _spreads_over_rows(self, index: int, draft: _Draft, view: View) -> bool:
        """Does this use give each of the kernel's rows its own one of the node's values?"""
        rows, length = self.nodes[index].spec.size, self.row_lengths[index]
        if draft.anchor is not None or any(self.row_lengths[stage] != length for stage in draft.stages):
            return False
        return view.offset == 0 and view.runs() == View((rows, length), (1, 0), 0).runs()

    def _stage(self, index: int, draft: _Draft, uses: int) -> bool:
        if len(draft.stages) >= _MAX_STAGES:
            return False
        (operand,) = self.nodes[index].operands
        draft.stages.append(index)
        draft.loads -= uses
        self._open(draft, operand, self.nodes[operand].spec.shape, arithmetic=True)
        return True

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

    def _scatter(self, index: int, whole: View) -> None:
        """Its kernels visit the updates, not the result, so nothing joins them afterwards."""
        self._copy(index, index, whole)
        del self.uses[index]
        draft = self.drafts[-1]
        draft.anchor = index
        for operand, arithmetic in zip(self.nodes[index].operands[1:], (True, False)):
            self._open(draft, operand, self.nodes[operand].spec.shape, arithmetic)

    def _anchor(self, index: int, region: _Region, view: View) -> bool:
        node, draft = self.nodes[index], region.draft
        if draft.anchor is not None or draft.stages or not view.covers(node.spec.size):
            return False
        if node.op in ("matmul", "transform_sums") and draft.ops > _MAX_EPILOGUE_OPS:
            return False
        draft.anchor = index
        draft.loads -= 1
        batch = node.spec.shape[:-2]
        if node.op == "paged_attention":
            self._open_paged(draft, node)
        elif node.op == "store":
            self._open(draft, node.operands[1], node.spec.shape, arithmetic=True)
        for position, (operand, arithmetic) in enumerate(zip(node.operands, _ANCHORS[node.op])):
            shape = self.nodes[operand].spec.shape
            if node.op == "matmul":
                self._open_matrix(draft, operand, batch)
            elif node.op == "attention":
                scores = (node.spec.shape[-2], self.nodes[node.operands[1]].spec.shape[-2])
                is_read_once = scores[0] == 1 and position in (1, 2)
                self._open(draft, operand, batch + (scores if position == 3 else shape[-2:]), is_read_once)
            else:
                self._open(
                    draft, operand, batch + shape[position - 2 :] if node.op == "gather" else shape, arithmetic
                )
        return True

    def _open_paged(self, draft: _Draft, node: Node) -> None:
        """Queries by (token, group, head), keys and values by (token, group), and the table, but not the cache.

        The depth is cut into halves and pairs, so that a rotation of either is a view. Queries and keys are read
        in different passes, which have their own bindings, so each counts its loads in a draft of its own.
        """
        query, key, value, _, *table = node.operands
        (tokens, heads, depth), (_, groups, width) = self.nodes[query].spec.shape, self.nodes[value].spec.shape
        cut = (depth,) if depth % 4 else (2, depth // 4, 2)
        attending, storing = (_Draft(draft.output, draft.target, draft.regions, draft.anchor) for _ in range(2))
        attending.loads = len(table) + 1
        for own, operand, shape in (
            (attending, query, (tokens, groups, heads // groups, *cut)),
            (storing, key, (tokens, groups, *cut)),
            (storing, value, (tokens, groups, width)),
        ):
            self._open(own, operand, shape, True, View.of(shape))
            draft.regions[-1].rotates = True
        for operand in table:
            self._open(storing, operand, self.nodes[operand].spec.shape, arithmetic=False)

    def _open_matrix(self, draft: _Draft, index: int, batch: Shape) -> None:
        """A reshape that would copy is read in place, by rows and columns of several axes each.

        That is what makes a convolution, a product with a view of all windows, need no copy of the windows.
        """
        shape = self.nodes[index].spec.shape
        view, counts = View.of(shape), [1] * len(shape)
        source = self._reshaped_from(index)
        if index in self.decoders and (found := decoding.split(self.nodes, self.decoders, index)):
            index, view, counts = found
        elif source in self.members and self.nodes[source].op == "view":
            refined = self.nodes[source].attrs.refined(shape)
            if refined is not None and set(refined[1][:-2]) <= {1} and len(refined[0].shape) > len(shape):
                index, (view, counts) = self.nodes[source].operands[0], refined
        draft.matrix_axes.append((counts[-2], counts[-1]))
        self._open(draft, index, batch + view.shape[len(shape) - 2 :], False, view)

    def _open(self, draft: _Draft, index: int, shape: Shape, arithmetic: bool, view: View | None = None) -> None:
        root = (index, _plain((view or View.of(self.nodes[index].spec.shape)).broadcast(shape)))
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
            elif use in region.halves:
                positions[use] = len(terms) + 1
                choice = Apply(self.nodes[use[0]].spec.dtype, "where", (len(terms), *operands[::-1]), use[0])
                terms += [Load("uint32", region.halves[use], None), choice]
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
        if use in region.padded:
            return region.padded[use]
        if index == region.draft.anchor:
            return Anchor(dtype)
        if index in region.draft.stages:
            return Staged(dtype, region.draft.stages[::-1].index(index))
        if node.op == "scalar":
            return Scalar(dtype, self.graph.scalar_offsets[index])
        if node.op == "iota":
            return Load(dtype, view, None)
        if self.generated(index):
            return Constant(dtype, int(node.op == "reduce" and node.attrs.kind == "prod"))
        return Load(dtype, view, index)
