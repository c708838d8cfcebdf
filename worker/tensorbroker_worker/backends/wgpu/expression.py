"""What fusion hands to the kernel generators."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorbroker_protocol.dtypes import Shape
from tensorbroker_protocol.graph import Node
from tensorbroker_protocol.views import View


class Load(NamedTuple):
    """An element of a buffer. With no slot, the index itself."""

    dtype: str
    view: View
    slot: int | None


class Scalar(NamedTuple):
    dtype: str
    offset: int


class Constant(NamedTuple):
    dtype: str
    value: int


class Anchor(NamedTuple):
    """The value that the kernel's reduce, matmul or gather has just computed."""

    dtype: str


class Apply(NamedTuple):
    """An elementwise op or a cast of earlier terms."""

    dtype: str
    op: str
    operands: tuple[int, ...]
    node: int


Term = Load | Scalar | Constant | Anchor | Apply


class Expression(NamedTuple):
    """A value at each point of `shape`: the last of `terms`. Every view in it has that shape."""

    shape: Shape
    terms: tuple[Term, ...]

    @property
    def dtype(self) -> str:
        return self.terms[-1].dtype

    @property
    def loads(self) -> list[Load]:
        return [term for term in self.terms if isinstance(term, Load)]

    def permuted(self, axes: Sequence[int]) -> "Expression":
        terms = (t._replace(view=t.view.permuted(axes)) if isinstance(t, Load) else t for t in self.terms)
        return Expression(tuple(self.shape[axis] for axis in axes), tuple(terms))


class Kernel(NamedTuple):
    """Stores `result` in the elements of buffer `output` that `target` shows.

    A kernel has at most one anchor, a node that is not elementwise. `operands` are what it reads.
    """

    output: int
    target: View
    result: Expression
    anchor: Node | None = None
    anchor_index: int = -1
    operands: tuple[Expression, ...] = ()
