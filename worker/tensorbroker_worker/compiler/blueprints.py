"""From a program and a shape to all of a plan that needs no device."""

from functools import partial
from typing import Any, NamedTuple

from tensorbroker_protocol.control import Obstacle, Terms
from tensorbroker_protocol.dtypes import Spec
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.graph import Graph, Template
from tensorbroker_worker.backends.interface import Compiler
from tensorbroker_worker.backends.subgraph import NodeError, OversizedView
from tensorbroker_worker.compiler import writes
from tensorbroker_worker.compiler.stages import Layout, lay_out
from tensorbroker_worker.compiler.vmap import vmap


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

    on_device: bool
    code: Any  # the compiler's, or for the host, the subgraph
    inputs: dict[int, Spec]
    outputs: dict[int, Spec]
    overwrites: dict[int, int]  # the nodes that take over an input's memory


class Blueprint(NamedTuple):
    inputs: dict[int, Spec]
    outputs: tuple[int, ...]
    parts: list[Part]
    fallbacks: tuple[Obstacle, ...]


def draw(recipe: Recipe, compiler: Compiler | None) -> Blueprint:
    """`compiler` is None on a worker without a device. Raises NodeError."""
    graph = recipe.source if isinstance(recipe.source, Graph) else recipe.source.at(recipe.sizes)
    if recipe.callers > 1:
        private = set(recipe.private)
        graph = vmap(graph, recipe.callers, [position in private for position in range(len(graph.inputs))])
    try:
        return _draw(graph, recipe, compiler, views_stored=False)
    except OversizedView:
        return _draw(graph, recipe, compiler, views_stored=True)


def _draw(graph: Graph, recipe: Recipe, compiler: Compiler | None, views_stored: bool) -> Blueprint:
    wanted = tuple([graph.outputs[position] for position in recipe.wanted])
    layout = _layout(graph, wanted, recipe, compiler, views_stored)
    spent = writes.expendable(graph, [graph.inputs[position] for position in recipe.spent], wanted)
    parts = []
    for number, (on_device, subgraph) in enumerate(layout.stages):
        later = [stage.subgraph.inputs for stage in layout.stages[number + 1 :]] if spent else ()
        if spent or on_device:
            subgraph = writes.in_place(subgraph, spent.difference(*later))
        code = compiler.generate(subgraph) if on_device and compiler is not None else subgraph
        inputs, outputs = ({i: graph.nodes[i].spec for i in some} for some in (subgraph.inputs, subgraph.outputs))
        overwrites = {index: base for index in subgraph.reuses if (base := subgraph.memory_of(index)) in inputs}
        parts.append(Part(on_device, code, inputs, outputs, overwrites))
    inputs = {index: graph.nodes[index].spec for index in graph.inputs}
    return Blueprint(inputs, wanted, parts, tuple(layout.fallbacks.values()))


def _layout(
    graph: Graph, wanted: tuple[int, ...], recipe: Recipe, compiler: Compiler | None, views_stored: bool
) -> Layout:
    obstacle = partial(compiler.obstacle, views_stored=views_stored) if compiler else None
    far = set(recipe.far)
    on_host = [position not in far for position in range(len(graph.inputs))]
    layout = lay_out(graph, wanted, on_host, recipe.terms.host_threshold, obstacle)
    if layout.fallbacks and not recipe.terms.op_fallback:
        index, cause = next(iter(layout.fallbacks.items()))
        message = f"{graph.nodes[index].op} cannot run on the GPU, and op_fallback is off: {cause.reason}"
        raise NodeError(index, Unsupported(message))
    if (
        recipe.whole
        and len(layout.stages) > 1
        and not (single := lay_out(graph, wanted, on_host, 0, obstacle)).fallbacks
    ):
        return single
    return layout
