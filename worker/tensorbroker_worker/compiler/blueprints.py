"""From a program and a shape to all of a plan that needs no device."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from tensorbroker_protocol.control import Terms
from tensorbroker_protocol.dtypes import Spec
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.graph import Graph, Template
from tensorbroker_worker.backends.segment import NodeError, OversizedView, Segment
from tensorbroker_worker.backends.wgpu.generation import Code, Traits, Trial, generate
from tensorbroker_worker.backends.wgpu.matmul import Tiling
from tensorbroker_worker.compiler import writes
from tensorbroker_worker.planner import Layout, lay_out
from tensorbroker_worker.vmap import vmap


class Recipe(NamedTuple):
    """Inputs and outputs are given by their positions among the program's."""

    source: Template | Graph
    sizes: tuple[int, ...]
    callers: int
    wanted: tuple[int, ...]
    private: tuple[int, ...]  # the inputs that differ between callers
    far: tuple[int, ...]  # the small inputs that have no host copy
    spent: tuple[int, ...]  # the inputs that nothing reads afterwards
    terms: Terms
    whole: bool  # may small ops go to the device, if that spares a stop on the host?


class Part(NamedTuple):
    """One stage. Its numbers are nodes."""

    work: Segment | Code
    inputs: dict[int, Spec]
    outputs: dict[int, Spec]
    overwrites: dict[int, int]  # the nodes that take over an input's memory


class Blueprint(NamedTuple):
    inputs: dict[int, Spec]
    outputs: tuple[int, ...]
    parts: list[Part]
    fallbacks: tuple[str, ...]
    trials: dict[str, Trial]


def draw(recipe: Recipe, traits: Traits | None, tilings: Mapping[str, Tiling]) -> Blueprint:
    """`traits` is None on a worker without a device. Raises NodeError."""
    graph = recipe.source if isinstance(recipe.source, Graph) else recipe.source.at(recipe.sizes)
    if recipe.callers > 1:
        private = set(recipe.private)
        graph = vmap(graph, recipe.callers, [position in private for position in range(len(graph.inputs))])
    try:
        return _draw(graph, recipe, traits, tilings, views_stored=False)
    except OversizedView:
        return _draw(graph, recipe, traits, tilings, views_stored=True)


def _draw(
    graph: Graph, recipe: Recipe, traits: Traits | None, tilings: Mapping[str, Tiling], views_stored: bool
) -> Blueprint:
    wanted = tuple([graph.outputs[position] for position in recipe.wanted])
    layout = _layout(graph, wanted, recipe, traits, views_stored)
    spent = writes.expendable(graph, [graph.inputs[position] for position in recipe.spent], wanted)
    parts, trials = [], {}
    for number, (on_device, segment) in enumerate(layout.stages):
        later = [stage.segment.inputs for stage in layout.stages[number + 1 :]] if spent else ()
        if spent or on_device:
            segment = writes.in_place(segment, spent.difference(*later))
        work: Segment | Code = segment
        if on_device and traits is not None:
            work, untuned = generate(segment, traits, tilings)
            trials.update(untuned)
        inputs, outputs = ({i: graph.nodes[i].spec for i in some} for some in (segment.inputs, segment.outputs))
        overwrites = {index: base for index in segment.reuses if (base := segment.memory_of(index)) in inputs}
        parts.append(Part(work, inputs, outputs, overwrites))
    inputs = {index: graph.nodes[index].spec for index in graph.inputs}
    return Blueprint(inputs, wanted, parts, tuple(layout.fallbacks.values()), trials)


def _layout(
    graph: Graph, wanted: tuple[int, ...], recipe: Recipe, traits: Traits | None, views_stored: bool
) -> Layout:
    obstacle = partial(traits.obstacle, views_stored=views_stored) if traits else None
    far = set(recipe.far)
    on_host = [position not in far for position in range(len(graph.inputs))]
    layout = lay_out(graph, wanted, on_host, recipe.terms.host_threshold, obstacle)
    if layout.fallbacks and not recipe.terms.op_fallback:
        index, reason = next(iter(layout.fallbacks.items()))
        message = f"{graph.nodes[index].op} cannot run on the GPU, and op_fallback is off: {reason}"
        raise NodeError(index, Unsupported(message))
    if (
        recipe.whole
        and len(layout.stages) > 1
        and not (single := lay_out(graph, wanted, on_host, 0, obstacle)).fallbacks
    ):
        return single
    return layout
