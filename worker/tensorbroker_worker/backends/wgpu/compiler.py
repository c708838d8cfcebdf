"""From a subgraph to the text of its kernels. It needs no device, so it can run in another process."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorbroker_protocol.host.sizes import format_size
from tensorbroker_protocol.messages.compute import label
from tensorbroker_protocol.messages.control import Obstacle
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.graph import Graph
from tensorbroker_protocol.ops.routines import ROUTINES
from tensorbroker_worker.backends import winograd
from tensorbroker_worker.backends.decoding import packed_inputs
from tensorbroker_worker.backends.interface import BETTER_ON_HOST
from tensorbroker_worker.backends.subgraph import OversizedView, Subgraph, index_error, negative_power_error
from tensorbroker_worker.backends.wgpu.codegen.expression import Kernel
from tensorbroker_worker.backends.wgpu.codegen.fusion import fuse
from tensorbroker_worker.backends.wgpu.codegen.ordering import with_fewer_stalls
from tensorbroker_worker.backends.wgpu.codegen.shader import Dispatch, Traits, Workspace
from tensorbroker_worker.backends.wgpu.codegen.storage import device_bytes
from tensorbroker_worker.backends.wgpu.kernels import attention, pointwise, reduction, rows, sampling, scan, sorting
from tensorbroker_worker.backends.wgpu.kernels import winograd as transforms
from tensorbroker_worker.backends.wgpu.kernels.matmul import Product, Tiling
from tensorbroker_worker.backends.wgpu.kernels.paged_attention import LEAST_SPLITS, paged_attention
from tensorbroker_worker.backends.wgpu.kernels.siblings import with_products

_MAX_ELEMENTS = 2**31 - 1  # kernels index with 32 bits
# A class of shapes is tuned if it is this part of its program's products, or about 0.1 ms of work.
_LARGE_PART = 1 / 8
_LARGE_WORK = 4 * 10**9
# A longer kernel runs in parts, with others' work in between. A part has enough workgroups to fill a large card
# several times, since the card drains after each.
_PART_SECONDS, _PART_GROUPS = 0.008, 512
_SOFTWARE_PART_SECONDS, _SOFTWARE_PART_GROUPS = 0.00002, 64
_GENERATORS = {
    "argsort": sorting.sort,
    "attention": attention.attention,
    "gather": pointwise.gather,
    "packed_attention": attention.packed_attention,
    "paged_attention": paged_attention,
    "reduce": reduction.reduce,
    "reduce_segments": reduction.reduce_segments,
    "sample": sampling.sample,
    "scan": scan.scan,
    "scatter": pointwise.scatter,
    "searchsorted": sorting.searchsorted,
    "sort": sorting.sort,
    "store": pointwise.store,
    "transform_filters": transforms.filters,
    "transform_pixels": transforms.pixels,
    "transform_sums": transforms.sums,
}


class Code(NamedTuple):
    """A buffer's id is the number of its node, or negative for scratch."""

    inputs: tuple[int, ...]
    outputs: dict[int, int]  # the id of each node's buffer
    dispatches: Sequence[Dispatch]
    specs: dict[int, Spec]
    scratch_bytes: dict[int, int]
    faults: dict[int, Exception]  # what it means if a kernel flags a node
    trials: Mapping[str, "Trial"] = {}  # the classes of products that should be tuned first


class Trial(NamedTuple):
    """One product in each tiling that is worth timing, the likeliest first."""

    codes: dict[Tiling, Code]
    scalar_bytes: int


class Compiler(NamedTuple):
    traits: Traits
    tilings: Mapping[str, Tiling]

    def has_kernel(self, graph: Graph, index: int) -> bool:
        """The other layers' expansions fuse into one kernel each."""
        if graph.nodes[index].op == "attention":
            return attention.fits(graph, index, self.traits.max_shared)
        return winograd.pays(graph, index, self.traits.max_binding // 4)

    def obstacle(self, graph: Graph, index: int, views_stored: bool) -> Obstacle | None:
        if graph.nodes[index].op in ROUTINES:
            return Obstacle(f"{graph.nodes[index].op.removesuffix('_complete')} has no GPU kernel", "")
        if graph.nodes[index].op == "scatter" and graph.nodes[index].attrs.combines:
            return BETTER_ON_HOST  # threads would combine a row's updates in no fixed order
        involved, largest = [graph.nodes[index]], self.traits.max_binding
        for operand in graph.nodes[index].operands:
            involved.append(graph.nodes[operand])
            while involved[-1].op == "view":
                involved.append(graph.nodes[involved[-1].operands[0]])
        for node in involved:
            if (dtype := node.spec.dtype) not in self.traits.dtypes:
                remedy = "NumPy makes float64 by default: try dtype=tb.float32." if dtype == "float64" else ""
                return Obstacle(f"this adapter has no {dtype} kernels", remedy)
            stored = views_stored or node.op != "view" or node is involved[0]
            if node.spec.size > _MAX_ELEMENTS or (stored and device_bytes(node.spec) > largest):
                return Obstacle(
                    f"a tensor is larger than the {format_size(largest)} that this adapter can bind", ""
                )
        if graph.nodes[index].op in ("packed_attention", "paged_attention", "reduce_segments", "sample"):
            return self._obstacle_to_sizes(graph, index)
        return None

    def _obstacle_to_sizes(self, graph: Graph, index: int) -> Obstacle | None:
        node = graph.nodes[index]
        operands = [graph.nodes[operand].spec for operand in node.operands]
        if not all(spec.size for spec in operands):
            return BETTER_ON_HOST
        if node.op.endswith("attention") and not attention.fits(graph, index, self.traits.max_shared):
            return Obstacle(f"this adapter has no attention kernel for keys of {label(operands[1])}", "")
        if node.op == "paged_attention" and LEAST_SPLITS * device_bytes(node.spec) > self.traits.max_binding:
            return Obstacle(f"this adapter cannot bind attention's partial sums of {label(node.spec)}", "")
        if node.op == "reduce_segments" and operands[0].shape[0] > reduction.MAX_SEGMENTED_ROWS:
            return Obstacle(f"a GPU reduces texts of at most {reduction.MAX_SEGMENTED_ROWS:,} tokens in all", "")
        if node.op == "sample" and operands[0].shape[1] > sampling.MAX_VOCABULARY:
            return Obstacle(f"a GPU samples from at most {sampling.MAX_VOCABULARY:,} tokens", "")
        return None

    def generate(self, subgraph: Subgraph) -> Code:
        return _generate(winograd.in_steps(subgraph, lambda graph, index: True), *self)


def _generate(subgraph: Subgraph, traits: Traits, known: Mapping[str, Tiling]) -> Code:
    graph, workspace = subgraph.graph, Workspace(traits, packed_inputs(subgraph))
    kernels = fuse(subgraph, traits.max_loads)
    stored = [*subgraph.inputs, *(kernel.output for kernel in kernels)]
    if any(device_bytes(graph.nodes[index].spec) > traits.max_binding for index in stored):
        raise OversizedView
    steps = with_products(subgraph, kernels, traits.max_loads)
    tuned = worth_tuning([step for step in steps if isinstance(step, Product) and step.work >= traits.tuned_work])
    trials: dict[str, Trial] = {}
    dispatches, texts, likely = [], dict[str, str](), dict[tuple[str, str], list[Tiling]]()
    for step in steps:
        if isinstance(step, Kernel):
            name, own = _without_product(workspace, graph, kernel := step)
        else:
            product, kernel = step, step.siblings[0].kernel
            shape_class = product.shape_class()
            if product not in tuned or (tiling := known.get(shape_class)) is None:
                if (shape := (shape_class, str(product))) not in likely:
                    likely[shape] = product.candidates(traits)
                tiling, *others = candidates = likely[shape]
                if product in tuned and others and shape_class not in trials:
                    codes = {each: _alone(subgraph, traits, product, each) for each in candidates}
                    trials[shape_class] = Trial(codes, graph.scalar_bytes)
            name, own = f"{product} in {tiling}", product.dispatches(workspace, tiling)
        name = f"{name}: {label(graph.nodes[kernel.output].spec)}"
        for dispatch in own:
            buffer_ids = tuple(map(subgraph.memory_of, dispatch.buffer_ids))
            dispatches.append(
                dispatch._replace(
                    code=texts.setdefault(dispatch.code, dispatch.code), buffer_ids=buffer_ids, name=name
                )
            )
    ordered = with_fewer_stalls(dispatches, workspace.scratch_bytes)
    return _code(subgraph, traits, ordered, workspace)._replace(trials=trials)


def worth_tuning(products: Sequence[Product]) -> set[Product]:
    """The products that hold much of a program's time. Tuning the small ones would gain less than its noise."""
    classes = {product: product.shape_class() for product in products}
    work: Counter[str] = Counter()
    for product, shape_class in classes.items():
        work[shape_class] += product.work
    enough = min(_LARGE_WORK, _LARGE_PART * work.total())
    return {product for product, shape_class in classes.items() if work[shape_class] >= enough}


def _without_product(workspace: Workspace, graph: Graph, kernel: Kernel) -> tuple[str, list[Dispatch]]:
    if kernel.stages:
        return f"row {', '.join(stage.kind for stage in kernel.stages)}", [rows.rowwise(workspace, kernel)]
    if kernel.anchor is None:
        return "elementwise", [pointwise.elementwise(workspace, kernel, graph.nodes[kernel.output].spec.size)]
    return kernel.anchor.op, _GENERATORS[kernel.anchor.op](workspace, kernel)


def _alone(subgraph: Subgraph, traits: Traits, product: Product, tiling: Tiling) -> Code:
    workspace = Workspace(traits, packed_inputs(subgraph))
    dispatches = product.dispatches(workspace, tiling)
    buffer_ids = tuple(
        {buffer_id for dispatch in dispatches for buffer_id in dispatch.buffer_ids if buffer_id >= 0}
    )
    return _code(Subgraph(subgraph.graph, subgraph.members, (), buffer_ids), traits, dispatches, workspace)


def _code(subgraph: Subgraph, traits: Traits, whole: Sequence[Dispatch], workspace: Workspace) -> Code:
    part = (_SOFTWARE_PART_SECONDS, _SOFTWARE_PART_GROUPS) if traits.software else (_PART_SECONDS, _PART_GROUPS)
    dispatches = [piece for dispatch in whole for piece in dispatch.parts(*part)]
    nodes = subgraph.graph.nodes
    outputs = {index: subgraph.memory_of(index) for index in subgraph.outputs}
    buffer_ids = {
        *subgraph.inputs,
        *outputs,
        *outputs.values(),
        *(buffer_id for one in dispatches for buffer_id in one.buffer_ids),
    }
    faults: dict[int, Exception] = {}
    for index in subgraph.members:
        if nodes[index].op in ("gather", "scatter"):
            faults[index] = index_error(nodes[nodes[index].operands[0]].spec.shape[-2])
        elif nodes[index].op == "pow":
            faults[index] = negative_power_error()
    specs = {buffer_id: nodes[buffer_id].spec for buffer_id in buffer_ids if buffer_id >= 0}
    return Code(subgraph.inputs, outputs, dispatches, specs, workspace.scratch_bytes, faults)
