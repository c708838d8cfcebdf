"""A card's kernel for a narrow product of a few rows, as in a decoder's step. cuBLAS takes longer to start."""

from math import ceil, prod

from tensorbroker_worker.backends.torch.compiler.expressions import stored_type, to_store
from tensorbroker_worker.backends.torch.compiler.steps import HALVES, WIDTHS, Step, Traits
from tensorbroker_worker.backends.torch.compiler.texts import (
    CHUNK_BYTES,
    has_tensor_cores,
    is_aligned,
    kernel_of,
    strides_of,
)

_MOST_ROWS = 16
# cuBLAS reads a larger weight faster, which makes up for its start.
_MOST_ELEMENTS = 10 * 2**20
_MOST_WARPS = 24
_FEWEST_LOADS, _MOST_LOADS = 2, 7  # of a lane, for each factor. More would not fit in its registers


def with_kernel(step: Step, traits: Traits) -> Step:
    """Any other step is left as it is."""
    if step.op != "matmul" or getattr(step.attrs, "gelu", None) or not step.spec.size:
        return step
    a, b, *bias = step.operands
    if a.dtype not in HALVES or not has_tensor_cores(traits, a.dtype) or len(b.view.shape) != 2:
        return step
    (depth, columns), rows, per_chunk = b.view.shape, prod(a.view.shape[:-1]), CHUNK_BYTES // WIDTHS[a.dtype]
    is_thin = rows <= _MOST_ROWS and 0 < b.view.size <= _MOST_ELEMENTS
    if not is_thin or (matrix := a.view.reshaped((rows, depth))) is None:
        return step
    factors = a._replace(view=matrix), b._replace(view=b.view.permuted((1, 0)))
    if not all(is_aligned(x, per_chunk) for x in factors):
        return step
    chunks = depth // per_chunk
    if (at_once := max(_FEWEST_LOADS, ceil(chunks / (4 * _MOST_WARPS)))) > _MOST_LOADS:
        return step
    # Each block reads all of the rows, so with many of those there should be fewer blocks.
    warps, octets = ceil(chunks / (4 * at_once)), 2 if rows > 8 and at_once == _FEWEST_LOADS else 1
    constants = {
        "Factor": stored_type(a.dtype),
        "Result": stored_type(step.spec.dtype),
        "TO_STORE(x)": to_store(step.spec.dtype, "(x)"),
        "HAS_BIAS": len(bias),
        "CHUNKS": chunks,
        "EIGHTS": ceil(rows / 8),
        "OCTETS": octets,
        "AT_ONCE": at_once,
    }
    numbers = (rows - 1, columns, *(strides_of(x)[0] // per_chunk for x in factors))
    texts, blocks = ["tensor_cores.cu", "thin_product.cu"], ceil(columns / (8 * octets))
    return step._replace(op="fused", attrs=kernel_of(step, constants, texts, blocks, numbers, 32 * warps))
