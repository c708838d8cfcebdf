"""A card's kernels for Winograd's convolutions, and for pools of small windows."""

from math import ceil, prod

from tensorbroker_protocol.ops.graph import Graph
from tensorbroker_worker.backends import winograd
from tensorbroker_worker.backends.torch.compiler.editing import precision_of
from tensorbroker_worker.backends.torch.compiler.expressions import loaded, stored_type, to_store
from tensorbroker_worker.backends.torch.compiler.source import THREADS
from tensorbroker_worker.backends.torch.compiler.steps import Step, Traits
from tensorbroker_worker.backends.torch.compiler.texts import kernel_of, strides_of

_MOST_ELEMENTS = 2**28
_MOST_TAPS = 25
_MATRICES = {
    "transform_filters": winograd.OF_FILTERS,
    "transform_pixels": winograd.OF_PIXELS,
    "transform_sums": winograd.OF_SUMS,
}


def is_transformed(graph: Graph, index: int, traits: Traits) -> bool:
    """Tensor cores are faster without it. The transformed values must be a small part of the card's memory."""
    most = min(_MOST_ELEMENTS, traits.memory_bytes // 64)
    node = graph.nodes[index]
    is_plain = traits.is_card and len(node.spec.shape) == 4 and precision_of(node, traits) == "highest"
    return is_plain and winograd.pays(graph, index, most)


def with_kernel(step: Step) -> Step:
    """Any other step is left as it is."""
    if step.op == "pool" and step.spec.size and prod(step.attrs.layer.kernel) <= _MOST_TAPS:
        return _pool(step)
    return _transform(step) if step.op in _MATRICES else step


def _pool(step: Step) -> Step:
    (attrs, channels_last, _), (x,), dtype = step.attrs, step.operands, step.spec.dtype
    constants: dict[str, object] = {
        "Stored": stored_type(dtype),
        "LOADED(x)": loaded(dtype, "(x)"),
        "TO_STORE(x)": to_store(dtype, "(x)"),
        "IS_MAX": int(attrs.kind == "max"),
        "CHANNELS_LAST": int(channels_last),
    }
    for name, size, stride, gap in zip(("DOWN", "ACROSS"), attrs.kernel, attrs.steps, attrs.gaps):
        constants |= {name: size, f"STEP_{name}": stride, f"GAP_{name}": gap}
    results = step.spec.shape[1:3] if channels_last else step.spec.shape[2:]
    numbers = (*strides_of(x), step.spec.size, *x.view.shape[1:], *attrs.before, *results)
    kernel = kernel_of(step, constants, ["pool.cu"], ceil(step.spec.size / THREADS), numbers)
    return step._replace(op="fused", attrs=kernel)


def _transform(step: Step) -> Step:
    is_of_sums = step.op == "transform_sums"
    transformed = step.operands[0].view.shape if is_of_sums else step.spec.shape
    viewed, threads = step.operands[is_of_sums:], transformed[1] * transformed[2]
    images, channels, *sides = viewed[0].view.shape
    numbers = (*(stride for x in viewed for stride in strides_of(x)), threads, channels)
    if step.op != "transform_filters":
        results = winograd.result_sides(step.attrs, sides)
        numbers += (images, transformed[2], *sides, *step.attrs.before, *results)
    formulas = winograd.formulas(_MATRICES[step.op], "x[{}][{}]", "half[{}][{}]", "y[{}][{}]")
    constants = {
        "OF_SUMS": int(is_of_sums),
        "OF_PIXELS": int(step.op == "transform_pixels"),
        "TRANSFORM": "float half[6][6]; " + " ".join(f"{name} = {formula};" for name, formula in formulas),
    }
    kernel = kernel_of(step, constants, ["winograd.cu"], ceil(threads / THREADS), numbers)
    return step._replace(op="fused", attrs=kernel)
