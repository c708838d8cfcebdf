"""`z.real` and `z.imag`, which as in NumPy follow z, and write through to it."""

from math import inf, nan
from typing import TYPE_CHECKING

import tensorbroker as tb
from tensorbroker import _scopes as scopes
from tensorbroker._graph import Node
from tensorbroker._holder import Holder, base_node, node_of, show, view_of, viewed, write
from tensorbroker._operands import elementwise

if TYPE_CHECKING:
    from tensorbroker._tensor import Tensor


class _Part(Holder):
    """The base of such a view. Its node is derived from the whole's, again after each write to that."""

    __slots__ = ("_name", "_source", "_value", "_whole")

    def __init__(self, whole: "Tensor", name: str) -> None:
        self._whole, self._name = viewed(whole, view_of(whole)), name
        scopes.exempt([self._whole])
        self._source: Node | None = None
        self._base, self._frozen, self._disposed, self._viewers = None, whole._frozen, False, 0

    def __del__(self) -> None:
        """`_value` holds the node."""

    @property
    def _node(self) -> Node:  # type: ignore[override]
        if (source := base_node(self._whole)) is not self._source:
            self._value, self._source = Holder(elementwise(self._name, self._whole)), source
            scopes.exempt([self._value])
        return self._value._node

    def _replace(self, node: Node) -> None:
        parts = {"real": tb.real(self._whole), "imag": tb.imag(self._whole), self._name: tb.Tensor(node)}
        write(self._whole, node_of(_joined(**parts)))


def part(whole: "Tensor", name: str) -> "Tensor":
    result, base = object.__new__(type(whole)), _Part(whole, name)
    return show(result, base, view_of(base), base._frozen)


def _joined(real: "Tensor", imag: "Tensor") -> "Tensor":
    """`real + 1j * imag` would spread NaN from one part to the other, and lose the signs of zeros."""
    upright = tb.where(tb.isnan(imag), complex(0, nan), tb.where(tb.isinf(imag), complex(0, inf), abs(imag) * 1j))
    # Each term has -0.0 for its other part, which a sum leaves no trace of.
    return real.astype(upright.dtype).conj() + tb.where(tb.signbit(imag), -upright, (-upright).conj())
