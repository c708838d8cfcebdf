"""What a tensor is underneath: NumPy's mutable, view-sharing behaviour, on top of nodes that never change.

A tensor is either a base, which holds a node, or a view, which holds a base and an index map. A write
gives the base a new node, so every view of it sees the change.
"""

from typing import ClassVar, TypeVar

from tensorbroker._graph import ops, tracing
from tensorbroker._graph.nodes import PUBLISHED, Node, Owner, pending
from tensorbroker._session.session import Session
from tensorbroker._tensor import scopes
from tensorbroker_protocol.errors import Disposed
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.rules import Target
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import alike

S = TypeVar("S", bound="Storage")


class Storage:
    __slots__ = ("__weakref__", "_base", "_disposed", "_frozen", "_last_read", "_node", "_view", "_viewers")

    # A new object whenever a base gives up a published value, so that a call need not look at each weight.
    last_weight_change: ClassVar[object] = object()

    _base: "Storage | None"
    _disposed: bool
    _frozen: str | None  # why it cannot be written to
    _node: Node  # of a base only
    _viewers: int  # of a base only
    _view: View  # of a view only
    _last_read: tuple[Node, Node] | None  # of a view only

    def __init__(self, node: Node, frozen: str | None = None) -> None:
        try:
            node.tensors += 1
        except AttributeError:
            raise TypeError("make a tensor with tb.asarray, not by calling Tensor") from None
        self._base = None
        self._node = node
        self._frozen = frozen
        self._disposed = False
        self._viewers = 0
        node.owner.held.add(node)
        if scopes.active:
            scopes.adopt(self)

    def __del__(self) -> None:
        try:
            base = self._base
        except AttributeError:
            return
        if base is None:
            node = self._node
            node.tensors -= 1
            if not node.tensors:
                node.owner.held.discard(node)
        else:
            base._viewers -= 1
            if base._disposed and not base._viewers:
                base._empty()

    def dispose(self) -> None:
        """Free the tensor now. Its views and copies, and reads in flight, keep what they need."""
        self._disposed = True
        if self._base is not None or not self._viewers:
            self._empty()

    def _unread(self) -> None:
        """Give a new view the rest of its state."""
        self._disposed, self._last_read = False, None

    def _replace(self, node: Node) -> None:
        # The temporary takes over the old node, and lets go of it as any tensor would.
        temporary = Storage(node)
        self._node, temporary._node = node, self._node
        if temporary._node.op == PUBLISHED:
            Storage.last_weight_change = object()

    def _empty(self) -> None:
        """Keep only the shape, the dtype and the client."""
        husk = Node("disposed", Spec(dtype_of(self), view_of(self).shape), base_of(self)._node.owner)
        husk.tensors = 1
        was_published = self._base is None and self._node.op == PUBLISHED
        self.__del__()
        self._node, self._base, self._last_read, self._viewers = husk, None, None, 0
        if was_published:
            Storage.last_weight_change = object()


class Widened(Storage):
    """A base of float32 that is kept as the `bits` of bfloat16, and widened at each use, until it is written to."""

    __slots__ = ("bits",)

    def __init__(self, bits: Storage) -> None:
        source = node_of(bits)
        super().__init__(husk := Node("widened", Spec("float32", source.spec.shape), source.owner), bits._frozen)
        source.owner.held.discard(husk)
        self.bits: Storage | None = bits
        scopes.exempt([self, bits])

    def _replace(self, node: Node) -> None:
        super()._replace(node)
        self.bits = None


def widened(bits: S) -> S:
    return show(object.__new__(type(bits)), Widened(bits), view_of(bits), bits._frozen)


def bits_of(x: Storage) -> Storage | None:
    """If it is all of a widened tensor."""
    base = x._base
    return base.bits if type(base) is Widened and x._view == view_of(base) else None


def base_of(x: Storage) -> Storage:
    return x if x._base is None else x._base


def dtype_of(x: Storage) -> str:
    return (x if x._base is None else x._base)._node.spec.dtype


def view_of(x: Storage) -> View:
    return View.of(x._node.spec.shape) if x._base is None else x._view


def disposed() -> Disposed:
    return Disposed("this tensor was disposed, by dispose() or at the end of a tb.tidy block that did not keep it")


def viewed(x: S, view: View, frozen: str | None = None) -> S:
    """A tensor that shows x's base through another view."""
    if x._disposed:
        raise disposed()
    Spec(dtype_of(x), view.shape).checked()
    return show(object.__new__(type(x)), base_of(x), view, frozen or x._frozen)


def show(result: S, base: Storage, view: View, frozen: str | None) -> S:
    """Make a blank object a view."""
    base._viewers += 1
    result._base, result._view, result._frozen = base, view, frozen
    result._unread()
    if scopes.active:
        scopes.adopt(result)
    return result


def base_node(x: Storage) -> Node:
    """The value of the tensor's base, as it is now."""
    if x._disposed:
        raise disposed()
    base = x if x._base is None else x._base
    if type(base) is Widened and base.bits is not None:
        return ops.apply("from_bfloat16", (), node_of(base.bits))
    node = base._node
    if tracing.active and (trace := tracing.current()) is not None and node.owner is not trace:
        return trace.capture(base, node.spec)
    return node


def node_of(x: Storage) -> Node:
    """The tensor's value, as it is now."""
    if x._base is not None:
        return restrided(base_node(x), x._view)
    return base_node(x) if x._disposed or tracing.active else x._node


def node_in_shape(x: Storage, shape: tuple[int, ...]) -> Node:
    """The tensor's value, in a shape of the same size."""
    if (view := view_of(x).reshaped(shape)) is None:
        return restrided(node_of(x), View.of(shape))
    return restrided(base_node(x), view)


def node_to_read(x: Storage) -> Node:
    """A view keeps its last read beside the base's node, for as long as that is the base's value."""
    if x._base is None:
        return base_node(x) if x._disposed or tracing.active else x._node
    source = base_node(x)
    last = x._last_read
    if last is None or last[0] is not source:
        x._last_read = last = (source, restrided(source, x._view))
    return last[1]


def writable(x: Storage) -> Node:
    """The base's node, if this tensor may be written to."""
    base = base_of(x)
    if x._disposed:
        raise disposed()
    if x._frozen is not None:
        raise ValueError(f"cannot write to {x._frozen}: make a copy with x.copy()")
    if (trace := tracing.current()) is not None and base._node.owner is not trace:
        raise ValueError("a compiled function cannot write to a tensor from outside: return the new value")
    return base_node(x)


def write(x: Storage, value: Node) -> None:
    """Give x's elements this value, which has their dtype and broadcasts to their shape."""
    base_of(x)._replace(written(writable(x), view_of(x), value))


def written(old: Node, view: View, value: Node) -> Node:
    """A base's node after a write through this view."""
    if value.owner is not None and value.owner is not old.owner:
        raise ops.mixed(old.owner, value.owner)
    confirm(value)
    if view.covers(old.spec.size):
        if not tracing.active and value.spec.shape == view.shape == old.spec.shape and value.op != "scalar":
            return value
        if whole := spread_over(value, view.shape).reshaped(old.spec.shape):
            return restrided(value, whole, old.owner)
    return ops.apply("assign", view, old, spread(value, view.shape, old.owner))


def confirm(value: Node) -> None:
    """Wait for a value that may fail, before a write of it replaces what cannot be had again."""
    if value.may_fail and isinstance(session := value.owner, Session):
        sources = [operand for node in pending([value]) for operand in node.operands]
        session.wait([value])
        for node in (value, *sources):
            node.may_fail = False


def spread(value: Node, shape: tuple[int, ...], owner: Owner) -> Node:
    """A value as it is assigned to elements of this shape."""
    if not tracing.active and value.spec.shape == shape and value.op != "scalar":
        return value
    return restrided(value, spread_over(value, shape), owner)


def spread_over(value: Node, shape: tuple[int, ...]) -> View:
    """Broadcasting, as assignment does it: spare leading axes of size 1 are dropped."""
    own = value.spec.shape
    while len(own) > len(shape) and own[0] == 1:
        own = own[1:]
    return View.of(own).broadcast(shape)


def restrided(node: Node, view: View, owner: Owner | None = None) -> Node:
    same = alike(view.shape, node.spec.shape) if tracing.active else view.shape == node.spec.shape
    if same and node.op != "scalar" and view.covers(node.spec.size):
        return node
    return ops.apply("view", view, node, owner=owner)


def cast(node: Node, dtype: str) -> Node:
    return node if node.spec.dtype == dtype else ops.apply("cast", Target(dtype), node)


def session_of(node: Node) -> Session:
    if not isinstance(node.owner, Session):
        raise TypeError(
            "a tensor has no value while tb.compile traces a function. Read it outside the function, "
            "and use tb.where in place of `if` or of a mask."
        )
    return node.owner
