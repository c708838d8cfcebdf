"""What this engine can run, and its code for a subgraph."""

from functools import partial
from typing import NamedTuple

from tensorbroker_protocol.messages.control import Obstacle
from tensorbroker_protocol.ops.dtypes import COMPLEX
from tensorbroker_protocol.ops.graph import Graph
from tensorbroker_protocol.ops.routines import ROUTINES
from tensorbroker_worker.backends import winograd
from tensorbroker_worker.backends.interface import BETTER_ON_HOST
from tensorbroker_worker.backends.panels import with_panels
from tensorbroker_worker.backends.subgraph import Subgraph
from tensorbroker_worker.backends.torch.compiler import costs, images, layers, row_totals, segments, thin_products
from tensorbroker_worker.backends.torch.compiler.affine import absorb
from tensorbroker_worker.backends.torch.compiler.expressions import is_atomic
from tensorbroker_worker.backends.torch.compiler.fusion import fuse
from tensorbroker_worker.backends.torch.compiler.lowering import Lowering
from tensorbroker_worker.backends.torch.compiler.rewrites import rewritten
from tensorbroker_worker.backends.torch.compiler.steps import FLAGS, Code, Step, Traits, bytes_of, whole
from tensorbroker_worker.backends.torch.compiler.widening import with_wide_forms

_MAX_AXES = 24
_CACHED_ELEMENTS = 2**18
# PyTorch cannot be interrupted. On the host, an op that would take longer runs where it can be.
_STOPPABLE_SECONDS = 0.5


class Compiler(NamedTuple):
    traits: Traits

    def has_kernel(self, graph: Graph, index: int) -> bool:
        return layers.has_kernel(graph, index, self.traits)

    def obstacle(self, graph: Graph, index: int, views_stored: bool) -> Obstacle | None:
        op, attrs, operands, spec = graph.nodes[index]
        given = [graph.nodes[operand].spec for operand in operands]
        if any(len(shape) > _MAX_AXES for _, shape in (spec, *given)):
            return Obstacle(f"PyTorch's kernels take at most {_MAX_AXES} axes", "")
        if op in costs.SEARCHES and given[0].dtype in COMPLEX:
            return Obstacle("PyTorch does not order complex numbers", "")
        if op == "scatter" and attrs.combines and not (self.traits.is_card and is_atomic(attrs.kind, spec.dtype)):
            return BETTER_ON_HOST
        if op == "scramble" and not self.traits.is_card and spec.size > _CACHED_ELEMENTS:
            return BETTER_ON_HOST  # which makes its hundred passes over one block at a time
        if (op == "reduce" and graph.nodes[operands[0]].op == "view") or (
            not self.traits.is_card and (op in ROUTINES or op in costs.SEARCHES)
        ):
            step = Step(index, op, attrs, tuple(map(whole, operands, given)), spec)
            if costs.seconds(step, self.traits) > _STOPPABLE_SECONDS:
                return BETTER_ON_HOST
        return None

    def generate(self, subgraph: Subgraph) -> Code:
        nodes = len(subgraph.graph.nodes)
        has_state = any(subgraph.graph.nodes[x].op in ("paged_attention", "store") for x in subgraph.members)
        if not self.traits.is_card:
            subgraph = with_panels(with_wide_forms(subgraph, self.traits) if has_state else subgraph)
        subgraph = rewritten(subgraph, self.traits)
        subgraph = winograd.in_steps(subgraph, partial(images.is_transformed, traits=self.traits))
        graph, lowered = subgraph.graph, Lowering(subgraph, self.traits)
        kept = {FLAGS, *(value for _, value, _ in lowered.outputs)}
        steps, numbers = lowered.steps, lowered.numbers
        # What a write changes must have been read by then, so no reader may be put off past it.
        changed = {step.operands[0].base for step in steps if step.in_place}
        pinned = {step.value for step in steps if any(x.base in changed for x in step.operands)}
        if self.traits.is_card:
            steps = fuse(row_totals.spread(steps, kept | pinned), kept, pinned, lowered.decoders)
            inputs = set(subgraph.inputs) - changed
            steps = [segments.with_kernel(step, self.traits, inputs, numbers) for step in steps]
            steps = [images.with_kernel(thin_products.with_kernel(step, self.traits)) for step in steps]
        else:
            steps = absorb(steps, kept | pinned)
        last_reader = {operand.base: number for number, step in enumerate(steps) for operand in step.operands}
        sizes: dict[int, int] = {}  # of the values that are alive
        timed, held, peak = [], 0, 0
        for number, step in enumerate(steps):
            if step.in_place:
                sizes[step.value] = sizes.pop(step.operands[0].base, 0)
            else:
                sizes[step.value] = bytes_of(*step.spec)
                held += sizes[step.value]
            for value, spec in step.extras:
                sizes[value] = bytes_of(*spec)
                held += sizes[value]
            used = {step.value, *dict(step.extras), *(operand.base for operand in step.operands)}
            dead = tuple([value for value in used - kept if last_reader.get(value, number) == number])
            timed.append(step._replace(seconds=costs.seconds(step, self.traits), dead=dead))
            peak = max(peak, held + costs.scratch(timed[-1], self.traits))
            held -= sum(sizes.pop(value, 0) for value in dead)
        positions = {index: position for position, index in enumerate(subgraph.inputs)}
        return Code(
            {index: graph.nodes[index].spec for index in subgraph.inputs},
            lowered.scalars,
            lowered.forms,
            timed,
            lowered.outputs,
            {i: positions[base] for i in subgraph.outputs if (base := subgraph.memory_of(i)) in positions},
            peak,
            lowered.faults,
            nodes,
            has_state,
        )
