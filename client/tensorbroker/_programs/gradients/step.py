"""What a differentiation rule is given."""

from collections.abc import Callable
from functools import cached_property

from tensorbroker._graph.tape import Entry
from tensorbroker._tensor.storage import restrided
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.ops.views import View


class Backward:
    """One recorded op, and the gradient of its result."""

    def __init__(self, entry: Entry, gradient: Tensor) -> None:
        self.entry = entry
        self.attrs = entry.attrs
        self.gradient = gradient
        self.result = Tensor(entry.result)

    @cached_property
    def operands(self) -> list[Tensor]:
        owner = self.entry.result.owner
        return [Tensor(restrided(node, View.of(node.spec.shape), owner)) for node in self.entry.operands]


# The gradient of the operand at a position, or None for zero. It may have the shape and dtype of the result.
# As in PyTorch, a complex gradient is the direction of steepest ascent, so derivatives are conjugated.
Rule = Callable[[Backward, int], Tensor | None]


def conjugate(x: Tensor) -> Tensor:
    return x.conj() if x.dtype.kind == "c" else x
