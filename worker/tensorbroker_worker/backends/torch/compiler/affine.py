"""On the CPU, where nothing fuses: a layer's kernel takes over the row that then scales or shifts its result.

After its bias, a product by oneDNN also takes a GELU or a residual sum.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.torch.compiler.steps import Operand, Step

# By a step's op and its number of operands, the op whose row it can take as one more.
_TAKES = {("linear", 2): "add", ("convolve", 2): "add", ("normalise", 1): "multiply", ("normalise", 2): "add"}


def absorb(steps: Sequence[Step], stored: Collection[int]) -> list[Step]:
    readers = Counter([*stored, *(x.base for step in steps for x in step.operands)])
    made: dict[int, Step] = {}
    for step in steps:
        for x, *others in (step.operands, step.operands[::-1]) if step.op in ("add", "gelu", "multiply") else ():
            layer = made.get(x.base)
            if layer and readers[x.base] == 1 and (both := _joined(layer, step, x, *others)):
                del made[x.base]
                step = both._replace(value=step.value)
                break
        made[step.value] = step
    return list(made.values())


def _joined(layer: Step, step: Step, x: Operand, other: Operand | None = None) -> Step | None:
    """The layer, if it can also do the step, which reads its result as `x`."""
    if not (size := layer.spec.size) or step.spec.size != size or not x.view.covers(size):
        return None
    if (layer.op, len(layer.operands)) == ("linear", 3) and layer.attrs.gelu is None:
        if other is None:
            return layer._replace(attrs=layer.attrs._replace(gelu=step.attrs))
        if step.op == "add" and other.view.covers(size):
            residual = other._replace(view=View.of(layer.spec.shape))
            return layer._replace(operands=(*layer.operands, residual))
    row = other and _row(layer, step, other)
    return row and layer._replace(operands=(*layer.operands, row))


def _row(layer: Step, step: Step, other: Operand) -> Operand | None:
    """The other operand as one row, if that is what the step applies to each of the layer's, in their order."""
    if _TAKES.get((layer.op, len(layer.operands))) != step.op:
        return None
    if layer.op == "normalise" and step.op == "add" and not layer.attrs.centred:
        return None
    size, length = layer.spec.size, layer.spec.shape[-1]
    rows = other.view.broadcast(step.spec.shape).reshaped((size // length, length))
    if rows is None or rows.strides[1] != 1 or (rows.strides[0] and size > length):
        return None
    return other._replace(view=View((length,), (1,), rows.offset))
