"""Nodes become steps. Views become strides, and a product of lower precision gets narrow copies of its factors."""

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import Any

from tensorbroker_protocol.ops.dtypes import SIGNED, Spec, identity
from tensorbroker_protocol.ops.graph import Node
from tensorbroker_protocol.ops.rules import ALL_OPS, PRODUCTS, Target
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends import decoding
from tensorbroker_worker.backends.subgraph import Subgraph, index_error, negative_power_error
from tensorbroker_worker.backends.torch.compiler import folding, layers
from tensorbroker_worker.backends.torch.compiler.draft import Draft, order_of, turned, turned_back
from tensorbroker_worker.backends.torch.compiler.editing import precision_of, widened_from
from tensorbroker_worker.backends.torch.compiler.steps import (
    CACHE,
    FLAGS,
    HALVES,
    OVER_SEGMENTS,
    POINTWISE,
    WIDTHS,
    Bounds,
    Epilogue,
    Linear,
    Operand,
    Traits,
    is_worth_packing,
    suits_onednn,
    whole,
)

# A factor is narrowed before it is viewed, where its maker's kernel can do that, unless it is a small part.
_SMALL_PART = 4


def _with_dense_rows(draft: Draft, x: Operand) -> Operand:
    """As they are in a KV cache."""
    return x if x.view.strides[-1] == 1 else draft.dense(x, x.dtype)


class Lowering:
    def __init__(self, subgraph: Subgraph, traits: Traits) -> None:
        self._nodes, self._traits, self._draft = list(subgraph.graph.nodes), traits, Draft(subgraph)
        self.numbers = self._draft.numbers
        self._places = {index: whole(index, self._nodes[index].spec) for index in subgraph.inputs}
        self._narrowed: dict[tuple[int, str], Operand] = {}
        self._viewed: dict[int, int] = {}  # for a view that is not stored, what it shows
        self._members = set(subgraph.members)
        self._inputs, self._saved = set(subgraph.inputs), subgraph.saved
        self._halves: dict[int, Operand] = {}  # for a node that only widens floats of 16 bits, those floats
        self._widened: dict[int, Operand] = {}  # the same, for the form that such a node is
        self._siblings: dict[Operand, list[Operand]] = {}  # the weights that lie side by side in a join
        self.decoders = decoding.decoders(subgraph) if traits.is_card else set()
        self.faults: list[tuple[int, Exception]] = []
        self.scalars: dict[int, tuple[str, slice]] = {}
        self._graph = subgraph.graph
        self._readers = Counter(
            [*subgraph.outputs, *(x for n in subgraph.members for x in self._nodes[n].operands)]
        )
        self._exact = self._find_exact(subgraph)
        draft, outputs, claims = self._draft, set(subgraph.outputs), Counter(subgraph.outputs)
        stores = set()
        for index in subgraph.members:
            if self._nodes[index].op == "store":
                stores.add(self._store(index))
            op, attrs, operands, spec = self._nodes[index]
            given = [self._places[operand] for operand in operands]
            if op == "view":
                shown = self._past_reshapes(operands[0])
                place = draft.viewed(self._places[shown], attrs)
                if index in outputs and index not in subgraph.reuses:
                    claims[place.base] += 1
                    needs_copy = claims[place.base] > 1 or not self._is_spare(place, subgraph)
                else:
                    needs_copy = index in subgraph.saved
                if needs_copy:
                    place = draft.add(index, "copy", (), [place], spec)
                    claims[index] += 1
                else:
                    self._viewed[index] = shown
            else:
                place = self._computed(index, given, index in subgraph.reuses)
                if index in outputs and not place.view.covers(spec.size):
                    place = draft.add(None, "copy", (), [place], spec)
            self._places[index] = place
        self.outputs = [(index, self._places[index].base, self._nodes[index].spec) for index in subgraph.outputs]
        # A value may have been made both wide and narrow, and be read in only one of the two.
        live = stores | {value for _, value, _ in self.outputs}
        for step in reversed(draft.steps):
            live.update([x.base for x in step.operands] if step.value in live else ())
        self.steps, self.forms = (
            [step for step in some if step.value in live] for some in (draft.steps, draft.forms)
        )

    def _find_exact(self, subgraph: Subgraph) -> set[int]:
        """The nodes that lead to more than narrow factors, directly or by elementwise ops."""
        exact = set(subgraph.outputs)
        for index in reversed(subgraph.members):
            op, _, operands, _ = node = self._nodes[index]
            if op in PRODUCTS and precision_of(node, self._traits) in HALVES:
                exact.update(operands[PRODUCTS[op] :])
            elif op != "narrowed" and (index in exact or not (op == "view" or op in POINTWISE)):
                exact.update(operands)
        return exact

    def _store(self, index: int) -> int:
        """Adds the write, and gives its value. What is left of the node is a view of what it stores."""
        _, _, (state, value), spec = self._nodes[index]
        self._nodes[index] = Node("view", first_rows := View.of(spec.shape), (value,), spec)
        given = [self._places[state], self._places[value]]
        return self._draft.add(None, "assign", first_rows, given, self._nodes[state].spec, True).base

    def _past_reshapes(self, index: int) -> int:
        """A view counts elements in C order, so it can skip a reshape, which may have needed a copy."""
        while (base := self._viewed.get(index)) is not None:
            if not self._nodes[index].attrs.covers(self._nodes[base].spec.size):
                break
            index = base
        return index

    def _is_spare(self, place: Operand, subgraph: Subgraph) -> bool:
        """Is it a reshape of a temporary, whose memory an output can have?"""
        if place.base not in self._members or place.base in subgraph.reuses:
            return False
        return place.view.covers(self._nodes[place.base].spec.size)

    def _computed(self, index: int, given: list[Operand], in_place: bool) -> Operand:
        op, attrs, _, spec = self._nodes[index]
        if op in ("gather", "scatter") and spec.size:
            length = given[0].view.shape[-2]
            given[1] = self._checked(index, given[1], "int64", Bounds(-length, length - 1), index_error(length))
        if op == "pow" and spec.dtype in SIGNED and spec.size:
            bounds = Bounds(0, identity("min", spec.dtype))
            given[1] = self._checked(index, given[1], spec.dtype, bounds, negative_power_error())
        if op == "scalar":
            return self._scalar(spec.dtype, self._graph.scalar_offsets[index])
        if op in ("assign", "scatter") and not in_place:
            given[0], in_place = self._draft.add(None, "copy", (), given[:1], spec), True
        if op in PRODUCTS:
            return self._product(index)
        is_sum = op == "reduce" and attrs.kind == "sum" and self._can_fuse(self._nodes[index].operands[0])
        if is_sum and (total := folding.total(self._draft, index, given[0], attrs.axes, spec)):
            return total
        if op == "join":
            return self._joined(index, spec.dtype)
        if op == "widened":
            form = self._draft.dense(stored := given[0]._replace(dtype=attrs.dtype), spec.dtype)
            self._widened[form.base] = stored
            return form
        # Only an input can be read as another dtype, since a kernel may hand its values on in registers.
        if (half := widened_from(self._nodes, index)) and (op == "cast" or given[0].base in self._inputs):
            op, attrs, given = "cast", Target(spec.dtype), [given[0]._replace(dtype=half)]
            self._halves.update({} if index in self._saved else {index: given[0]})
        if op == "narrowed":
            narrow = self._narrow(self._nodes[index].operands[0], attrs.dtype)
            return self._draft.pointwise(index, "cast", Target(spec.dtype), [narrow], spec)
        if op == "pool":
            return layers.over_planes(self._draft, self._traits, index, attrs, given, spec)
        if op in POINTWISE:
            return self._draft.pointwise(index, op, attrs, given, spec)
        return self._draft.add(index, op, attrs, given, spec, in_place)

    def _scalar(self, dtype: str, start: int) -> Operand:
        """Those of one dtype are elements of one value, which spares each run a call for each."""
        (position, first), end = divmod(start, width := WIDTHS[dtype]), self._graph.scalar_bytes
        place = (dtype, slice(first, end - (end - first) % width))
        value = next(
            (value for value, known in self.scalars.items() if known == place), FLAGS - 1 - len(self.scalars)
        )
        self.scalars[value] = place
        return Operand(value, dtype, View((), (), position))

    def _checked(self, index: int, x: Operand, dtype: str, bounds: Bounds, error: Exception) -> Operand:
        """A bad index would trip an assert on a card, which spoils the context for every client."""
        flag = Operand(FLAGS, "bool", View((), (), len(self.faults)))
        self.faults.append((index, error))
        return self._draft.add(None, "check", bounds, [x, flag], Spec(dtype, x.view.shape))

    def _joined(self, index: int, dtype: str) -> Operand:
        _, attrs, operands, spec = self._nodes[index]
        order = range(len(spec.shape))[::-1]
        given = [turned(self._places[x], order) for x in operands]
        first, *others = (x._replace(dtype="bfloat16") if x.dtype == "uint16" else x for x in given)
        joined = turned(self._draft.derived("join", attrs, first, Spec(dtype, spec.shape[::-1]), *others), order)
        self._siblings[joined] = [self._places[x] for x in operands]
        return joined

    def _product(self, index: int) -> Operand:
        op, attrs, operands, spec = node = self._nodes[index]
        precision, draft = precision_of(node, self._traits), self._draft
        given = [self._places[x] for x in operands]
        if op == "matmul" and (fold := self._fold(index, precision)):
            if type(attrs) is Epilogue:
                fold = draft.pointwise(None, "add", (), [fold, given[2]], spec)
                fold = draft.pointwise(None, "gelu", attrs.gelu, [fold], spec) if attrs.gelu else fold
            return fold
        if op == "matmul" and precision == "highest" and (thin := self._thin(index, given)):
            return thin
        own = Spec(precision if precision in HALVES else spec.dtype, spec.shape)
        if own != spec and op != "convolve":  # which narrows and reorders in one pass
            given[: PRODUCTS[op]] = [self._narrow(x, precision) for x in operands[: PRODUCTS[op]]]
        if type(attrs) is Epilogue:
            given[2] = self._bias(operands[2], attrs, own.dtype)
        else:
            attrs = ALL_OPS[op].attrs(*attrs)._replace(precision=precision)
        if op == "attention":
            result = layers.attention(draft, self._traits, index, attrs, given, own)
        elif op in OVER_SEGMENTS:
            if op == "paged_attention":
                given[:CACHE] = [_with_dense_rows(draft, x) for x in given[:CACHE]]
                given[CACHE] = given[CACHE]._replace(view=View.of(()))
            result = draft.add(index, op, attrs, given, spec if index in self._exact else own)
        elif op == "convolve":
            result = layers.over_planes(draft, self._traits, index, attrs, given, own)
        else:
            result = self._matmul(index, attrs, given, spec if index in self._exact else own)
        if result.dtype == spec.dtype:
            return result
        self._narrowed[index, precision] = result
        return draft.pointwise(None, "cast", Target(spec.dtype), [result], spec)

    def _can_fuse(self, index: int) -> bool:
        """Is it elementwise, or a view of all of such a node, and has it one reader?"""
        if not self._traits.is_card or index not in self._members or self._readers[index] > 1:
            return False
        op, _, operands, spec = self._nodes[index]
        if op == "view":
            return spec.size == self._nodes[operands[0]].spec.size and self._can_fuse(operands[0])
        return op in POINTWISE and index not in self.decoders

    def _thin(self, index: int, given: Sequence[Operand]) -> Operand | None:
        _, attrs, operands, spec = self._nodes[index]
        if not self._traits.is_card or type(attrs) is Epilogue or any(x.dtype != spec.dtype for x in given):
            return None
        a, b = given
        if len(spec.shape) == 2 and spec.shape[0] == 1 and self._can_fuse(operands[1]):
            return folding.with_vector(self._draft, index, a, b, spec)
        if len(spec.shape) == 2 and spec.shape[1] == 1 and self._can_fuse(operands[0]):
            return folding.with_vector(self._draft, index, b, turned(a, (1, 0)), spec)
        return folding.term_by_term(self._draft, index, a, b, spec)

    def _fold(self, index: int, precision: str) -> Operand | None:
        _, _, (a, b, *_), spec = self._nodes[index]
        *batch, depth, columns = self._nodes[b].spec.shape
        if b not in self.decoders or spec.dtype != "float32" or prod(batch) != 1 or columns < 2 or not depth:
            return None
        found = decoding.split(self._nodes, self.decoders, b)
        if found is None or not 0 < spec.size <= folding.MOST_ROWS * columns:
            return None
        last, (shape, strides, offset), counts = found
        if last in self._halves and self._halves[last].dtype == precision:
            return None  # cuBLAS reads it as it is
        weight = self._draft.viewed(self._places[last], View(shape[len(batch) :], strides[len(batch) :], offset))
        return folding.folded(self._draft, index, self._places[a], weight, counts[-2], spec)

    def _matmul(self, index: int, attrs: Any, given: Sequence[Operand], spec: Spec) -> Operand:
        """Where all rows meet one matrix, they are taken in the order in which they are stored."""
        (a, b, *bias), draft = given, self._draft
        rank, (depth, columns) = len(spec.shape), b.view.shape[-2:]
        if prod(b.view.shape[:-2]) != 1 or len(a.view.shape) != rank or not a.view.size * columns:
            return draft.add(index, "matmul", attrs, given, spec)
        order = order_of(a.view)
        order = order if order[-1] == rank - 1 and rank > 2 else range(rank)
        a, b, op = turned(a, order), draft.reshaped(b, (depth, columns)), "matmul"
        weights = self._siblings.get(b) or [self._widened.get(b.base, b)._replace(view=b.view)]
        are_weights = all(x.base in draft.steady and not x.view.overlaps() for x in weights)
        # A weight that is widened needs a form anyway, and one serves all counts of rows.
        rows = 1 if b.base in self._widened else a.view.size // depth
        if are_weights and is_worth_packing(self._traits, spec.dtype, b.view.size, rows):
            b = draft.derived("pack", None, weights[0], Spec(b.dtype, b.view.shape), *weights[1:])
            op, attrs = "linear", Linear(attrs.precision, packed=True)
        elif suits_onednn(self._traits, spec.dtype, a.view.size // depth, depth, columns):
            op, attrs = "linear", Linear(attrs.precision, packed=False)
        stored = Spec(spec.dtype, (*a.view.shape[:-1], columns))
        return turned_back(draft.add(index, op, attrs, [a, b, *bias], stored), order)

    def _narrow(self, index: int, dtype: str) -> Operand:
        if (index, dtype) not in self._narrowed:
            node, base, place = self._nodes[index], self._viewed.get(index), self._places[index]
            is_large_part = base is not None and self._nodes[base].spec.size <= _SMALL_PART * node.spec.size
            if base is not None and (is_large_part or (base, dtype) in self._narrowed):
                place = self._draft.viewed(self._narrow(base, dtype), node.attrs)
            elif index in self._halves:
                place = self._halves[index]
                place = place if place.dtype == dtype else self._draft.dense(place, dtype, order_of(place.view))
            elif node.op == "join":
                place = self._joined(index, dtype)
            else:
                place = self._draft.dense(place, dtype, order_of(place.view))
            self._narrowed[index, dtype] = place
        return self._narrowed[index, dtype]

    def _bias(self, index: int, attrs: Epilogue, dtype: str) -> Operand:
        row = self._places[index]
        if attrs.gelu and dtype == "float16":  # the GELU of -inf is NaN, and that of any other low number is 0
            return self._draft.derived("saturate", (), row, Spec(dtype, row.view.shape))
        row = self._narrow(index, dtype)
        return row if row.view.strides == (1,) else self._draft.dense(row, dtype)
