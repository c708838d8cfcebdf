"""`z.real` and `z.imag`, which as in NumPy follow z, and write through to it."""

from math import inf, nan
from typing import Any

from tensorbroker._graph import ops
from tensorbroker._graph.nodes import Node
from tensorbroker._tensor import scopes
from tensorbroker._tensor.operands import elementwise
from tensorbroker._tensor.storage import S, Storage, base_node, cast, dtype_of, show, view_of, viewed, write


class _Part(Storage):
    """The base of such a view. Its node is derived from the whole's, again after each write to that."""

    __slots__ = ("_name", "_source", "_value", "_whole")

    def __init__(self, whole: Storage, name: str) -> None:
        self._whole, self._name = viewed(whole, view_of(whole)), name
        scopes.exempt([self._whole])
        self._source: Node | None = None
        self._base, self._frozen, self._disposed, self._viewers = None, whole._frozen, False, 0

    def __del__(self) -> None:
        """`_value` holds the node."""

    @property
    def _node(self) -> Node:  # type: ignore[override]
        if (source := base_node(self._whole)) is not self._source:
            self._value, self._source = Storage(elementwise(self._name, self._whole)), source
            scopes.exempt([self._value])
        return self._value._node

    def _replace(self, node: Node) -> None:
        parts = {name: elementwise(name, self._whole) for name in ("real", "imag")} | {self._name: node}
        write(self._whole, _joined(dtype_of(self._whole), **parts))


def part(whole: S, name: str) -> S:
    result, base = object.__new__(type(whole)), _Part(whole, name)
    return show(result, base, view_of(base), base._frozen)


def complex_view(x: Storage) -> tuple[Any, str] | None:
    """If x shows one part of complex elements: those elements, as a view of their base, and the part's name."""
    if type(base := x._base) is not _Part or not x._view.size:
        return None
    view = x._view.through(view_of(base._whole))
    return None if view is None else (viewed(base._whole, view), base._name)


def _joined(dtype: str, real: Node, imag: Node) -> Node:
    """`real + 1j * imag` would spread NaN from one part to the other, and lose the signs of zeros."""

    def where(test: str, *choices: Any) -> Node:
        nodes = [x if type(x) is Node else ops.scalar(x, dtype) for x in choices]
        return ops.apply("where", (), elementwise(test, imag), *nodes)

    finite = elementwise("multiply", elementwise("abs", imag), 1j)
    flipped = elementwise("negative", where("isnan", complex(0, nan), where("isinf", complex(0, inf), finite)))
    # Each term has -0.0 for its other part, which a sum leaves no trace of.
    signed = where("signbit", flipped, elementwise("conj", flipped))
    return elementwise("add", elementwise("conj", cast(real, dtype)), signed)
