"""`tidy`: a block that disposes of the tensors made in it."""

import weakref
from collections.abc import Iterable
from contextvars import ContextVar, Token
from typing import Any, Protocol, Self, TypeVar

from tensorbroker._graph import trees

T = TypeVar("T")

# Of all threads and tasks. New tensors test this for emptiness, which costs less than the context variable.
active: set["Scope"] = set()
_innermost: ContextVar["Scope | None"] = ContextVar("tensorbroker scope", default=None)


class Disposable(Protocol):
    def dispose(self) -> None: ...


class Scope:
    def __init__(self) -> None:
        self._made: weakref.WeakValueDictionary[int, Disposable] = weakref.WeakValueDictionary()
        self._outer: Scope | None = None
        self._token: Token[Scope | None] | None = None

    def keep(self, tensors: T) -> T:
        """Hand a tensor, or the tensors in tuples, lists and dicts, to the enclosing block. Returns them."""
        leaves: list[Any] = []
        trees.flatten(tensors, leaves)
        for leaf in leaves:
            if self._made.pop(id(leaf), None) is not None:
                _adopt(self._outer, leaf)
        return tensors

    def __enter__(self) -> Self:
        if self in active:
            raise RuntimeError("this block is already open: call tb.tidy() for each one")
        self._outer = _innermost.get()
        self._token = _innermost.set(self)
        active.add(self)
        return self

    def __exit__(self, *exception: object) -> None:
        assert self._token is not None
        active.discard(self)
        _innermost.reset(self._token)
        for tensor in list(self._made.values()):
            tensor.dispose()
        self._made.clear()


def tidy() -> Scope:
    """A `with` block that disposes of the tensors made in it, except those given to its `keep`.

    It is optional, since dropping the last reference frees a tensor too. Each thread and task has its own blocks.
    """
    return Scope()


def exempt(tensors: Iterable[Disposable]) -> None:
    """For tensors inside an object, which a block's user has no way to keep."""
    for tensor in tensors if active else ():
        for scope in list(active):
            scope._made.pop(id(tensor), None)


def adopt(tensor: Disposable) -> None:
    _adopt(_innermost.get(), tensor)


def _adopt(scope: Scope | None, tensor: Disposable) -> None:
    # A task can outlive the block in which it was created.
    while scope is not None and scope not in active:
        scope = scope._outer
    if scope is not None:
        scope._made[id(tensor)] = tensor
