"""Nodes become steps. Views become strides, and a product of lower precision gets narrow copies of its factors."""

from collections import Counter
from itertools import count

from tensorbroker_protocol.dtypes import Spec
from tensorbroker_protocol.ops import Product, Target
from tensorbroker_protocol.views import View
from tensorbroker_worker.backends.subgraph import Subgraph
from tensorbroker_worker.backends.torch.compiler.steps import Operand, Step, Traits, whole

# A factor is narrowed before it is viewed, where its maker's kernel can do that, unless it is a small part.
_SMALL_PART = 4


class Lowering:
    def __init__(self, subgraph: Subgraph, traits: Traits) -> None:
        self.steps: list[Step] = []
        self._nodes, self._traits = subgraph.graph.nodes, traits
        self._numbers = count(len(self._nodes))
        self._places = {index: whole(index, self._nodes[index].spec) for index in subgraph.inputs}
        self._narrowed: dict[tuple[int, str], Operand] = {}
        self._viewed: dict[int, int] = {}  # for a view that is not stored, what it shows
        outputs, claims = set(subgraph.outputs), Counter(subgraph.outputs)
        for index in subgraph.members:
            op, attrs, operands, spec = self._nodes[index]
            if op == "scalar":
                self._places[index] = whole(index, spec)
            elif op == "matmul":
                self._places[index] = self._product(index, Product(*attrs).precision)
            elif op != "view":
                given = [self._places[operand] for operand in operands]
                self._places[index] = self._add(index, op, attrs, given, spec, index in subgraph.reuses)
            else:
                self._places[operands[0]], place = self._view(self._places[operands[0]], attrs)
                if index in outputs and index not in subgraph.reuses:
                    claims[place.base] += 1
                    needs_copy = claims[place.base] > 1 or not self._is_spare(place, subgraph)
                else:
                    needs_copy = index in subgraph.saved
                if needs_copy:
                    place = self._add(index, "copy", (), [place], spec)
                    claims[index] += 1
                else:
                    self._viewed[index] = operands[0]
                self._places[index] = place
        self.outputs = [(index, self._places[index].base, self._nodes[index].spec) for index in subgraph.outputs]

    def _add(
        self, value: int, op: str, attrs: object, operands: list[Operand], spec: Spec, in_place: bool = False
    ) -> Operand:
        self.steps.append(Step(value, op, attrs, tuple(operands), spec, in_place))
        return whole(value, spec)

    def _is_spare(self, place: Operand, subgraph: Subgraph) -> bool:
        """Is it a reshape of a temporary, whose memory an output can have?"""
        if place.base >= len(self._nodes) or place.base in subgraph.reuses or place.base in subgraph.inputs:
            return False
        node = self._nodes[place.base]
        return node.op != "scalar" and place.view.covers(node.spec.size)

    def _view(self, inner: Operand, view: View) -> tuple[Operand, Operand]:
        """Where `inner` is afterwards, since it may have to be stored, and its view."""
        if not view.size:
            return inner, inner._replace(view=View.of(view.shape))
        if inner.view.covers(inner.view.size):
            return inner, inner._replace(view=view)
        if (direct := view.through(inner.view)) is not None:
            return inner, inner._replace(view=direct)
        stored = self._add(next(self._numbers), "copy", (), [inner], Spec(inner.dtype, inner.view.shape))
        return stored, stored._replace(view=view)

    def _product(self, index: int, precision: str) -> Operand:
        _, _, operands, spec = self._nodes[index]
        if not self._traits.is_card or spec.dtype != "float32":
            precision = "highest"
        elif precision == "bfloat16" and not self._traits.has_bfloat16:
            precision = "tf32"
        if precision in ("highest", "tf32"):
            return self._add(index, "matmul", Product(precision), [self._places[x] for x in operands], spec)
        return self._add(index, "matmul", Product(), [self._narrow(x, precision) for x in operands], spec)

    def _narrow(self, index: int, dtype: str) -> Operand:
        if (index, dtype) not in self._narrowed:
            node, base = self._nodes[index], self._viewed.get(index)
            if base is None or self._nodes[base].spec.size > _SMALL_PART * node.spec.size:
                given, spec = [self._places[index]], Spec(dtype, node.spec.shape)
                self._narrowed[index, dtype] = self._add(next(self._numbers), "cast", Target(dtype), given, spec)
            else:
                self._narrowed[base, dtype], self._narrowed[index, dtype] = self._view(
                    self._narrow(base, dtype), node.attrs
                )
        return self._narrowed[index, dtype]
