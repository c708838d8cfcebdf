"""What fusion hands to the kernel generators."""

from typing import NamedTuple

from tensorbroker_protocol.ops.dtypes import Shape
from tensorbroker_protocol.ops.graph import Node
from tensorbroker_protocol.ops.views import View


class Load(NamedTuple):
    """An element of a buffer. With no buffer, the index itself."""

    dtype: str
    view: View
    buffer_id: int | None


class Padded(NamedTuple):
    """An element of a buffer where every coordinate is below its bound, and elsewhere the scalar at `fill`."""

    dtype: str
    view: View
    buffer_id: int
    coordinates: tuple[tuple[View, int], ...]
    fill: int


class Scalar(NamedTuple):
    dtype: str
    offset: int


class Constant(NamedTuple):
    dtype: str
    value: int


class Anchor(NamedTuple):
    """The value that the kernel's anchor has just computed."""

    dtype: str


class Staged(NamedTuple):
    """The current row's value from one of the kernel's stages."""

    dtype: str
    number: int


class Apply(NamedTuple):
    """An elementwise op or a cast of earlier terms."""

    dtype: str
    op: str
    operands: tuple[int, ...]
    node: int


Term = Load | Padded | Scalar | Constant | Anchor | Staged | Apply


class Expression(NamedTuple):
    """A value at each point of `shape`: the last of `terms`. Every view in it has that shape."""

    shape: Shape
    terms: tuple[Term, ...]

    @property
    def dtype(self) -> str:
        return self.terms[-1].dtype

    @property
    def loads(self) -> list[Load]:
        """Its loads, in order. A padded term's is followed by one for each of its coordinates."""
        loads = []
        for term in self.terms:
            if isinstance(term, Load | Padded):
                loads.append(Load(term.dtype, term.view, term.buffer_id))
            if isinstance(term, Padded):
                loads += [Load("uint32", view, None) for view, _ in term.coordinates]
        return loads


class RowReduction(NamedTuple):
    """A reduction of each row of `operand`, which is its last `axes` axes."""

    kind: str
    axes: int
    operand: Expression


class Kernel(NamedTuple):
    """Stores `result` in the elements of buffer `output` that `target` shows.

    A kernel has at most one anchor, a node that is not elementwise. `operands` are what it reads. Each of a
    matmul's has its batch axes, and then as many for its rows and for its columns as `matrix_axes` says.
    In place of an anchor, a kernel may have `stages`.
    """

    output: int
    target: View
    result: Expression
    anchor: Node | None = None
    anchor_index: int = -1
    operands: tuple[Expression, ...] = ()
    matrix_axes: tuple[tuple[int, int], ...] = ()
    stages: tuple[RowReduction, ...] = ()
