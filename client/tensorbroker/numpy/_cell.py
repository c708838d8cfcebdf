"""The memory behind an array and its views, which is on the worker, in this process, or in both.

Small work on a value that is here needs no worker. Small work on one that is there loses time, and once that adds
up to the time that fetching the value takes, it is fetched. While anything outside holds the host's memory, that
memory is the value, and the cell has a loan.
"""

from typing import Any

import numpy as np

from tensorbroker._graph.nodes import Node
from tensorbroker._graph.origins import HostData
from tensorbroker._tensor.storage import Storage, session_of
from tensorbroker.numpy._host_memory import HostMemory
from tensorbroker.numpy._loan import Loan, host_data
from tensorbroker.numpy._walks import Walk
from tensorbroker_protocol.ops.dtypes import NAMES, Array, Spec
from tensorbroker_protocol.ops.views import View

OP_SECONDS, TRIP_SECONDS = 4e-5, 2e-4
_BYTES_PER_SECOND = 1e9
_LENT_IN_PARTS = 2**22  # bytes; a smaller cell is fetched whole in a few milliseconds


class Cell(Storage):
    _base, _frozen, _disposed, _viewers = None, None, False, 0
    lost_seconds = 0.0  # by small work that went to the worker
    host: Array | None = None
    held: Node | None = None  # its value for the worker, unless the one here is newer, or is shared
    loan: Loan | None = None
    walk: Walk | None = None  # over the elements of `held`
    has_shown_strides = False
    is_unread = True  # since the worker, or larger work here, computed it
    whole: View | None = None  # the very view by which an op's result shows all of it
    _lender: HostData | None = None  # whose array `host` is, if that must not be written to

    def __init__(self, owner: Any, spec: Spec) -> None:
        self.owner, self.spec = owner, spec

    def __del__(self) -> None:
        if (node := self.held) is not None:
            node.tensors -= 1
            if not node.tensors:
                node.owner.held.discard(node)

    def hold(self, node: Node | None) -> None:
        """Give `held` a new value. The old one's node is let go of, as when the cell ends."""
        replaced = Cell(self.owner, self.spec)
        replaced.held, self.held, self.walk = self.held, node, None
        if node is not None:
            node.tensors += 1
            node.owner.held.add(node)

    @staticmethod
    def here(array: Array, owner: Any) -> "Cell":
        cell = Cell(owner, Spec(NAMES[array.dtype], array.shape))
        cell.host, cell.is_unread = array, False
        return cell

    @staticmethod
    def there(node: Node) -> "Cell":
        cell = Cell(node.owner, node.spec)
        node.tensors += 1
        cell.held = node
        node.owner.held.add(node)
        if node.serial:
            if (local := node.owner.local).credit:
                local.spend(node.spec.size)
        elif node.owner.local.limit and (data := host_data(node)):
            cell.host, cell._lender, cell.is_unread = data.array, data, False
        return cell

    @staticmethod
    def sharing(outside: Array, owner: Any) -> "Cell":
        """Over the memory of one of NumPy's arrays."""
        cell = Cell.here((memory := HostMemory.under(outside)).array, owner)
        cell.loan = Loan(owner, cell.spec.checked(), memory, range(cell.spec.size))
        return cell

    @property
    def _node(self) -> Node:  # type: ignore[override]
        if self.held is None and (loan := self.open_loan()):
            return loan.value()
        if self.held is None:
            self.hold(self.owner.upload(self.host, self.spec))
            self.lost_seconds = 0.0
        assert self.held is not None
        return self.held

    def _replace(self, node: Node) -> None:
        self.is_unread = True
        if self.loan and (loan := self.open_loan()):
            loan.write(node)
        else:
            self.hold(node)
            self.host = self._lender = None

    def open_loan(self) -> Loan | None:
        """Its loan, which ends here if nothing outside holds the memory any more."""
        if (loan := self.loan) is None or loan.memory.is_held():
            return loan
        self.hold(loan.current() if loan.is_whole else loan.value())
        self.loan = None
        return None

    def lend(self, span: range) -> Array:
        """All of its memory, for code outside, which may use the elements of this span."""
        if (loan := self.open_loan()) is None:
            loan = self._start_loan()
        # With strides, NumPy's `as_strided` reaches from a view to the rest of its base.
        loan.widen(range(self.spec.size) if self.has_shown_strides or self.spec.nbytes < _LENT_IN_PARTS else span)
        self.loan, self._lender = loan, None
        self.hold(None)
        self.host = loan.memory.array if loan.is_whole else None
        return loan.memory.lend()

    def _start_loan(self) -> Loan:
        if self.host is None:
            loan = Loan(self.owner, self.spec, HostMemory(np.empty(self.spec.shape, self.spec.dtype)), range(0))
        else:
            memory = HostMemory(self.host if self._lender is None else self._lender.copy())
            loan = Loan(self.owner, self.spec, memory, range(self.spec.size))
        if self.held is not None:
            loan.remember(self.held, self._lender or host_data(self.held))
        return loan

    def fetch(self, timeout: float | None = None) -> None:
        if self.host is not None:
            return
        if loan := self.open_loan():
            loan.widen(range(self.spec.size), timeout)
            self.host = loan.memory.array
        else:
            session = session_of(node := self._node)
            self._lender = session.reader.read(node, session.connection.deadline(timeout))
            self.host = self._lender.array

    def element(self, offset: int) -> Any:
        """Of a value that is only on the worker. None unless a loop is walking through it in even steps."""
        if self.held is None or self.host is not None:
            return None
        walk = self.walk = self.walk or Walk()
        return walk.read(self.held, offset) if (found := walk.ahead.get(offset)) is None else found

    def note_lost_time(self, seconds: float) -> bool:
        """Returns whether as much has now been lost as bringing the value here would take."""
        self.lost_seconds += seconds
        fetching = self.spec.nbytes / _BYTES_PER_SECOND + (TRIP_SECONDS if self.host is None else 0)
        return self.lost_seconds >= fetching

    def note_read(self) -> None:
        if self.is_unread:
            self.is_unread = False
            self.owner.local.earn()

    def note_work(self, size: int) -> None:
        """NumPy has computed this many of its elements."""
        if size >= (local := self.owner.local).small:
            self.is_unread = True
            local.spend(size)

    def bring(self) -> bool:
        """Fetch it for an op in this process, unless that does not pay yet."""
        if (local := self.owner.local).is_keeping and self.spec.size < local.limit:
            if self.host is None:
                local.spend_on_fetch(self.spec.size)
                self.is_unread = False  # the program has not asked for this trip, so it earns nothing
        elif not self.note_lost_time(OP_SECONDS):
            return False
        self.fetch()
        return True

    def claim(self) -> bool:
        """May a small write be made here? If so, the worker's copy is dropped."""
        if self.held is not None and self.bring():
            if self._lender is not None:
                self.host, self._lender = self._lender.copy(), None
            self.hold(None)
        return self.held is None
