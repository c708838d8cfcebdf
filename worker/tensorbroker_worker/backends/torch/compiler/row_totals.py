"""Lets a card's kernel find a row's sum or maximum itself, where it only spreads that back over the row.

So a norm or a softmax that is spelt out, or its gradient, reads its rows once. Each value on the way from the total
to its use becomes one with an element for each of the row's. None is ever stored, since each has one reader.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.torch.compiler import expressions
from tensorbroker_worker.backends.torch.compiler.source import LONGEST_ROW
from tensorbroker_worker.backends.torch.compiler.steps import POINTWISE, Operand, Step

_LENGTHS = range(32, LONGEST_ROW + 1)  # a warp has each row
_MOST_AXES = 6
_LONGEST_WAY = 8


def spread(steps: Sequence[Step], fixed: Collection[int]) -> list[Step]:
    """The `fixed` values stay as they are."""
    readers = Counter([base for step in steps for base in {x.base for x in step.operands}])
    made = {step.value: step for step in steps if readers[step.value] == 1 and step.value not in fixed}
    changed: dict[int, Step] = {}
    lengthened: dict[int, Step] = {}

    def along_rows(x: Operand, rows: int, length: int, way: int = _LONGEST_WAY) -> bool:
        """Change the step that makes this value for each row, if a row's total leads to it."""
        step = None if x.base in changed or not way else made.get(x.base)
        if step is None or step.spec.size != rows or len(step.spec.shape) > _MOST_AXES:
            return False
        shape = (*step.spec.shape, length)
        if step.op == "reduce":
            (whole,), (kind, axes) = step.operands, step.attrs
            is_row = axes == (len(whole.view.shape) - 1,) and whole.view.shape[-1] == length
            if not (is_row and whole.view.strides[-1] == 1 and kind in ("sum", "max")):
                return False
            if whole.dtype != step.spec.dtype or whole.dtype not in ("float32", "float64"):
                return False
            lengthened[step.value] = step._replace(op="total", spec=Spec(whole.dtype, whole.view.shape))
            return True
        if not _fuses(step):
            return False
        operands = []
        for own in step.operands:
            is_alike = all(other.view.covers(rows) for other in step.operands if other.base == own.base)
            _, strides, offset = own.view.broadcast(step.spec.shape)
            is_total = is_alike and along_rows(own, rows, length, way - 1)
            operands.append(own._replace(view=View.of(shape) if is_total else View(shape, (*strides, 0), offset)))
        if is_reached := any(own.base in lengthened for own in operands):
            lengthened[step.value] = step._replace(operands=tuple(operands), spec=Spec(step.spec.dtype, shape))
        return is_reached

    for step in steps:
        if not (step.spec.shape and (length := step.spec.shape[-1]) in _LENGTHS and _fuses(step)):
            continue
        rows, operands = step.spec.size // length, list(step.operands)
        for number, x in enumerate(operands):
            view, is_once = x.view.broadcast(step.spec.shape), [x.base for x in operands].count(x.base) == 1
            is_spread = not view.offset and view.runs() == View((rows, length), (1, 0), 0).runs()
            if is_once and is_spread and along_rows(x, rows, length):
                operands[number] = x._replace(view=View.of(step.spec.shape))
                changed[step.value] = step._replace(operands=tuple(operands))
    changed |= lengthened
    return [changed.get(step.value, step) for step in steps]


def _fuses(step: Step) -> bool:
    is_usual = step.op in POINTWISE and step.spec.size > 0 and len(step.spec.shape) <= _MOST_AXES
    return is_usual and expressions.template(step) is not None
