"""From a program and a shape to all of a plan that needs no device."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.messages.control import Obstacle, Terms
from tensorbroker_protocol.ops.dtypes import Spec, scalar_bytes
from tensorbroker_protocol.ops.graph import Graph, Template, dependants
from tensorbroker_protocol.ops.layers import LAYERS
from tensorbroker_worker.backends.interface import Compiler
from tensorbroker_worker.backends.subgraph import NodeError, OversizedView
from tensorbroker_worker.compiler import writes
from tensorbroker_worker.compiler.empty_pieces import without_empty_pieces
from tensorbroker_worker.compiler.expanding import Expanded, expanded
from tensorbroker_worker.compiler.stages import Layout, lay_out
from tensorbroker_worker.compiler.vmap import vmap


class Recipe(NamedTuple):
    """Inputs and outputs are given by their positions among the program's."""

    source: Template | Graph
    sizes: tuple[int, ...]
    callers: int
    wanted: tuple[int, ...]
    private: tuple[int, ...]  # the inputs that differ between callers
    published: tuple[int, ...]  # the inputs that are the same in every run
    off_host: tuple[int, ...]  # the small inputs that have no host copy
    donated: tuple[int, ...]  # the inputs that nothing reads afterwards
    terms: Terms
    whole: bool  # may small ops go to the device, if that spares a stop on the host?
    on_cpu: bool  # is the device the host's own processor, where that stop costs nothing?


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
    scalars: bytes  # that expansions add
    origins: Sequence[int]  # for each node, the program's


def draw(recipe: Recipe, compiler: Compiler | None) -> Blueprint:
    """`compiler` is None on a worker without a device. Raises NodeError."""
    source = recipe.source
    # A template's pieces all stay, since its plan may be resized to sizes at which none is empty.
    graph = without_empty_pieces(source) if isinstance(source, Graph) else source.at(recipe.sizes)
    if recipe.callers > 1:
        private = set(recipe.private)
        graph = vmap(graph, recipe.callers, [position in private for position in range(len(graph.inputs))])
    try:
        return _draw(graph, recipe, compiler, views_stored=False)
    except OversizedView:
        return _draw(graph, recipe, compiler, views_stored=True)


def _draw(whole: Graph, recipe: Recipe, compiler: Compiler | None, views_stored: bool) -> Blueprint:
    (graph, origins, numbers), layout = _placed(whole, recipe, compiler, views_stored)
    if layout.fallbacks and not recipe.terms.op_fallback:
        index, cause = next(iter(layout.fallbacks.items()))
        message = f"{whole.nodes[origins[index]].op} cannot run on the GPU, and op_fallback is off: {cause.reason}"
        raise NodeError(origins[index], Unsupported(message))
    wanted = tuple([graph.outputs[position] for position in recipe.wanted])
    steady = frozenset([graph.inputs[position] for position in recipe.published])
    donated = writes.expendable(graph, [graph.inputs[position] for position in recipe.donated], wanted)
    parts = []
    for number, (on_device, subgraph) in enumerate(layout.stages):
        later = [stage.subgraph.inputs for stage in layout.stages[number + 1 :]] if donated else ()
        if donated or on_device:
            subgraph = writes.in_place(subgraph, donated.difference(*later))
        subgraph = subgraph._replace(steady=steady)
        code = compiler.generate(subgraph) if on_device and compiler is not None else subgraph
        inputs, outputs = ({i: graph.nodes[i].spec for i in some} for some in (subgraph.inputs, subgraph.outputs))
        overwrites = {index: base for index in subgraph.reuses if (base := subgraph.memory_of(index)) in inputs}
        parts.append(Part(on_device, code, inputs, outputs, overwrites))
    inputs = {index: graph.nodes[index].spec for index in graph.inputs}
    scalars = b"".join([scalar_bytes(value, dtype) for dtype, value in numbers])
    return Blueprint(inputs, wanted, parts, tuple(layout.fallbacks.values()), scalars, origins)


def _placed(graph: Graph, recipe: Recipe, compiler: Compiler | None, views_stored: bool) -> tuple[Expanded, Layout]:
    """A layer stays whole only where it runs on a device that has a kernel for it."""
    layers = [index for index, node in enumerate(graph.nodes) if node.op in LAYERS]
    kept = {index for index in layers if compiler is not None and compiler.has_kernel(graph, index)}
    while True:
        result = expanded(graph, kept)
        layout = _layout(result.graph, recipe, compiler, views_stored)
        served = {result.origins[index] for on_device, part in layout.stages if on_device for index in part.members}
        if kept <= served:
            return result, layout
        kept &= served


def _layout(graph: Graph, recipe: Recipe, compiler: Compiler | None, views_stored: bool) -> Layout:
    obstacle = partial(compiler.obstacle, views_stored=views_stored) if compiler else None
    off_host, wanted = set(recipe.off_host), [graph.outputs[position] for position in recipe.wanted]
    on_host = [position not in off_host for position in range(len(graph.inputs))]
    layout = lay_out(graph, wanted, on_host, recipe.terms.host_threshold, obstacle)
    if not recipe.whole or len(layout.stages) < 2:
        return layout
    threshold, may_stay = 0, None
    if recipe.on_cpu:
        # NumPy's calls are the quickest. But what follows from weights alone must be seen as such by the compiler.
        changing = [index for position, index in enumerate(graph.inputs) if position not in recipe.published]
        threshold, may_stay = recipe.terms.host_threshold, dependants(graph.nodes, changing)
    fewer = lay_out(graph, wanted, on_host, threshold, obstacle, may_stay)
    return layout if fewer.fallbacks else fewer
