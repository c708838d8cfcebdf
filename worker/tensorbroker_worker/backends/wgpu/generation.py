"""From a segment to the text of its kernels. It needs no device, so it can run in another process."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorbroker_protocol.compute import label
from tensorbroker_protocol.dtypes import Spec
from tensorbroker_protocol.graph import Graph
from tensorbroker_protocol.routines import ROUTINES
from tensorbroker_protocol.sizes import format_size
from tensorbroker_worker.backends.segment import OversizedView, Segment, index_error, negative_power_error
from tensorbroker_worker.backends.wgpu import pointwise, reduction, rows, scan, sorting
from tensorbroker_worker.backends.wgpu.expression import Kernel
from tensorbroker_worker.backends.wgpu.fusion import fuse
from tensorbroker_worker.backends.wgpu.matmul import Product, Tiling
from tensorbroker_worker.backends.wgpu.ordering import with_fewer_stalls
from tensorbroker_worker.backends.wgpu.shader import Dispatch, Workspace
from tensorbroker_worker.backends.wgpu.storage import device_bytes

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
    "gather": pointwise.gather,
    "reduce": reduction.reduce,
    "scan": scan.scan,
    "scatter": pointwise.scatter,
    "searchsorted": sorting.searchsorted,
    "sort": sorting.sort,
}


class Traits(NamedTuple):
    """Of an adapter."""

    dtypes: frozenset[str]
    max_binding: int
    max_shared: int
    max_loads: int
    software: bool
    tuned_work: float  # the least that is worth timing a product's tilings for
    fused_fma: bool = False

    def workspace(self) -> Workspace:
        return Workspace(self.fused_fma, self.max_binding, self.max_shared, "int64" in self.dtypes)

    def in_parts(self, dispatches: Sequence[Dispatch]) -> list[Dispatch]:
        part = (_SOFTWARE_PART_SECONDS, _SOFTWARE_PART_GROUPS) if self.software else (_PART_SECONDS, _PART_GROUPS)
        return [piece for dispatch in dispatches for piece in dispatch.parts(*part)]

    def obstacle(self, graph: Graph, index: int, views_stored: bool = False) -> str | None:
        """Why a node cannot run here, if it cannot. A view is taken to need no buffer, unless `views_stored`."""
        if graph.nodes[index].op in ROUTINES:
            return f"{graph.nodes[index].op.removesuffix('_complete')} has no GPU kernel"
        involved = [graph.nodes[index]]
        for operand in graph.nodes[index].operands:
            involved.append(graph.nodes[operand])
            while involved[-1].op == "view":
                involved.append(graph.nodes[involved[-1].operands[0]])
        for node in involved:
            if node.spec.dtype not in self.dtypes:
                return f"this adapter has no {node.spec.dtype} kernels"
            stored = views_stored or node.op != "view" or node is involved[0]
            if node.spec.size > _MAX_ELEMENTS or (stored and device_bytes(node.spec) > self.max_binding):
                return f"a tensor is larger than the {format_size(self.max_binding)} that this adapter can bind"
        return None


class Code(NamedTuple):
    """A slot is a buffer: that of a node, or with a negative number, scratch."""

    inputs: tuple[int, ...]
    outputs: dict[int, int]  # each node's slot
    dispatches: Sequence[Dispatch]
    specs: dict[int, Spec]
    scratch_bytes: dict[int, int]
    faults: dict[int, Exception]  # what it means if a kernel flags a node


class Trial(NamedTuple):
    """One product in each tiling that is worth timing, the likeliest first."""

    codes: dict[Tiling, Code]
    scalar_bytes: int


def generate(segment: Segment, traits: Traits, known: Mapping[str, Tiling]) -> tuple[Code, dict[str, Trial]]:
    """The code, and the classes of products that should be tuned first. Raises OversizedView."""
    graph, workspace = segment.graph, traits.workspace()
    kernels = fuse(segment, traits.max_loads)
    stored = [*segment.inputs, *(kernel.output for kernel in kernels)]
    if any(device_bytes(graph.nodes[index].spec) > traits.max_binding for index in stored):
        raise OversizedView
    products = {n: Product(k) for n, k in enumerate(kernels) if k.anchor is not None and k.anchor.op == "matmul"}
    tuned = worth_tuning([product for product in products.values() if product.work >= traits.tuned_work])
    trials: dict[str, Trial] = {}
    dispatches, texts = [], dict[str, str]()
    for number, kernel in enumerate(kernels):
        if (product := products.get(number)) is None:
            name, own = _without_product(workspace, graph, kernel)
        else:
            shape_class = product.shape_class()
            if product not in tuned or (tiling := known.get(shape_class)) is None:
                tiling, *others = candidates = product.candidates(workspace, traits.software)
                if product in tuned and others and shape_class not in trials:
                    codes = {each: _alone(segment, traits, product, each) for each in candidates}
                    trials[shape_class] = Trial(codes, graph.scalar_bytes)
            name, own = f"{product} in {tiling}", product.dispatches(workspace, tiling)
        name = f"{name}: {label(graph.nodes[kernel.output].spec)}"
        for dispatch in own:
            slots = tuple(map(segment.memory_of, dispatch.slots))
            dispatches.append(
                dispatch._replace(code=texts.setdefault(dispatch.code, dispatch.code), slots=slots, name=name)
            )
    return _code(
        segment, traits.in_parts(with_fewer_stalls(dispatches, workspace.scratch_bytes)), workspace
    ), trials


def worth_tuning(products: Sequence[Product]) -> set[Product]:
    """Of one program's products. Tuning dozens of small ones takes seconds, and gains less than its own noise."""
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


def _alone(segment: Segment, traits: Traits, product: Product, tiling: Tiling) -> Code:
    workspace = traits.workspace()
    dispatches = product.dispatches(workspace, tiling)
    slots = tuple({slot for dispatch in dispatches for slot in dispatch.slots if slot >= 0})
    return _code(Segment(segment.graph, segment.members, (), slots), traits.in_parts(dispatches), workspace)


def _code(segment: Segment, dispatches: Sequence[Dispatch], workspace: Workspace) -> Code:
    nodes = segment.graph.nodes
    outputs = {index: segment.memory_of(index) for index in segment.outputs}
    slots = {*segment.inputs, *outputs, *outputs.values(), *(slot for one in dispatches for slot in one.slots)}
    faults: dict[int, Exception] = {}
    for index in segment.members:
        if nodes[index].op in ("gather", "scatter"):
            faults[index] = index_error(nodes[nodes[index].operands[0]].spec.shape[-2])
        elif nodes[index].op == "pow":
            faults[index] = negative_power_error()
    specs = {slot: nodes[slot].spec for slot in slots if slot >= 0}
    return Code(segment.inputs, outputs, dispatches, specs, workspace.scratch_bytes, faults)
