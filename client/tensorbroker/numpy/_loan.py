"""A cell's memory, while code outside shares it.

Nothing tells us of an outside write. So each op on the worker first compares the memory with what was last sent,
and each write of ours waits for its result and stores that in the memory.
"""

from time import perf_counter
from typing import Any

import numpy as np

from tensorbroker._graph import ops, tracing
from tensorbroker._graph.nodes import Node
from tensorbroker._graph.origins import HostData
from tensorbroker._session.fallbacks import warn_of_fallback
from tensorbroker._tensor import scopes
from tensorbroker._tensor.storage import Storage, session_of
from tensorbroker.numpy import _moving
from tensorbroker.numpy._host_memory import HostMemory
from tensorbroker_protocol.host.copying import copy_into, same_bytes
from tensorbroker_protocol.ops.dtypes import Spec, raw_bytes
from tensorbroker_protocol.ops.views import View

_NOTICE_SECONDS = 1.0


class SharingCost:
    """Times work that a private array would not need, and warns when all of that first comes to a second."""

    seconds = 0.0

    def __enter__(self) -> None:
        self._started = perf_counter()

    def __exit__(self, *exception: object) -> None:
        before = SharingCost.seconds
        SharingCost.seconds += perf_counter() - self._started
        if before < _NOTICE_SECONDS <= SharingCost.seconds:
            warn_of_fallback(
                "arrays that share their memory with host arrays have spent a second keeping the worker's copies "
                "up to date. np.array(host) and x.numpy() make private copies, which need no such work."
            )


def _held(node: Node) -> Storage:
    """Holds a node for a loan, which no `tidy` block may dispose of."""
    storage = Storage(node)
    if scopes.active:
        scopes.exempt([storage])
    return storage


def host_data(node: Node) -> HostData | None:
    """A node's value, if this process has it."""
    data = node.payload if (origin := node.origin) is None else origin.data
    return data if isinstance(data, HostData) else None


class Loan:
    """Only a span of the elements is shared, so that lending a row of a large array does not fetch the rest."""

    def __init__(self, owner: Any, spec: Spec, memory: HostMemory, span: range) -> None:
        self.memory, self.span = memory, span
        self._owner, self._spec = owner, spec
        self._on_worker: Storage | None = None  # all of the cell
        self._sent: HostData | None = None  # the span, as the worker has it
        self._was_constant = False

    @property
    def is_whole(self) -> bool:
        return len(self.span) == self._spec.size

    def remember(self, node: Node, data: HostData | None) -> None:
        """The worker has the cell's value in this node, and `data` is the span of that."""
        self._on_worker, self._sent, self._was_constant = _held(node), data, self.memory.is_constant()

    def current(self) -> Node | None:
        """The worker's copy, unless the memory has changed since that was made."""
        if self._on_worker is None or self._sent is None:
            return None
        if self._was_constant and self.memory.is_constant():
            return self._on_worker._node
        with SharingCost():
            return self._on_worker._node if same_bytes(self._sent.array, self._shared()) else None

    def value(self) -> Node:
        """The cell's value, as it is now."""
        if self._on_worker is None:
            return self._send()
        if (node := self.current()) is not None:
            return node
        with SharingCost():
            return self._send()

    def widen(self, span: range, timeout: float | None = None) -> None:
        """Share these elements too."""
        start, stop = (min(span.start, self.span.start), max(span.stop, self.span.stop))
        if (wider := range(start, stop) if self.span else span) != self.span:
            node = self.value() if self.span or self._on_worker is None else self._on_worker._node
            data = self._read(node, wider, timeout)
            self.span = wider
            copy_into(self._shared(), data.array.reshape(-1))
            self.remember(node, data)

    def write(self, node: Node) -> None:
        """Give the cell a new value. Unchanged bytes are left alone, as another process may write to them."""
        if tracing.current() is not None:
            raise ValueError("a compiled function cannot write to a host array: return the new value")
        with SharingCost():
            data = self._read(node, self.span)
            new, memory = raw_bytes(data.array), raw_bytes(self._shared())
            np.copyto(memory, new, where=new != (memory if self._sent is None else raw_bytes(self._sent.array)))
            self.remember(node, data)

    def _shared(self) -> Any:
        return self.memory.array.reshape(-1)[self.span.start : self.span.stop]

    def _send(self) -> Node:
        node: Node
        if self.is_whole:
            node = piece = self._owner.upload(self.memory.array, self._spec)
        else:
            assert self._on_worker is not None
            piece = self._owner.upload(self._shared(), Spec(self._spec.dtype, (len(self.span),)))
            node = ops.apply("assign", _view(self.span), self._on_worker._node, piece)
        self.remember(node, host_data(piece))
        return node

    def _read(self, node: Node, span: range, timeout: float | None = None) -> HostData:
        session = session_of(node)
        part = node if len(span) == self._spec.size else _moving.read(node, _view(span))
        return session.reader.read(part, session.connection.deadline(timeout))


def _view(span: range) -> View:
    return View((len(span),), (1,), span.start)
