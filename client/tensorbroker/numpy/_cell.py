"""The memory behind an array and its views, which is on the worker, in this process, or in both.

Small work on a value that is here needs no worker. Small work on one that is there pays rent, and once the rent
has come to what moving the value costs, it is moved.
"""

from typing import Any

from tensorbroker._graph.nodes import Node
from tensorbroker._graph.origins import HostData
from tensorbroker._tensor import scopes
from tensorbroker._tensor.storage import Storage, session_of
from tensorbroker_protocol.dtypes import NAMES, Array, Spec
from tensorbroker_protocol.views import View

OP_SECONDS, TRIP_SECONDS = 4e-5, 2e-4
_BYTES_PER_SECOND = 1e9


class Cell(Storage):
    _base, _frozen, _disposed, _viewers = None, None, False, 0
    rent = 0.0
    host: Array | None = None
    held: Storage | None = None  # unless the value here is newer
    whole: View | None = None  # the very view by which an op's result shows all of it
    _lender: HostData | None = None  # whose array `host` is, if that must not be written to

    def __init__(self, owner: Any, spec: Spec) -> None:
        self.owner, self.spec = owner, spec

    __del__ = staticmethod(tuple)  # type: ignore[assignment]  # `held` holds the node, and this does nothing fastest

    @staticmethod
    def here(array: Array, owner: Any) -> "Cell":
        cell = Cell(owner, Spec(NAMES[array.dtype], array.shape))
        cell.host = array
        return cell

    @staticmethod
    def there(node: Node) -> "Cell":
        cell = Cell(node.owner, node.spec)
        cell._hold(node)
        if not node.serial:
            data = node.payload if (origin := node.origin) is None else origin.data
            if isinstance(data, HostData) and node.owner.local_limit:
                cell.host, cell._lender = data.array, data
        return cell

    @property
    def _node(self) -> Node:  # type: ignore[override]
        if self.held is None:
            self._hold(self.owner.upload(self.host, self.spec))
            self.rent = 0.0
        assert self.held is not None
        return self.held._node

    def _replace(self, node: Node) -> None:
        self._hold(node)
        self.host = self._lender = None

    def fetch(self, timeout: float | None = None) -> None:
        if self.host is None:
            session = session_of(node := self._node)
            self._lender = session.reader.read(node, session.connection.deadline(timeout))
            self.host = self._lender.array

    def pay(self, seconds: float) -> bool:
        """Has the rent come to the price?"""
        self.rent += seconds
        return self.rent >= self.spec.nbytes / _BYTES_PER_SECOND + (TRIP_SECONDS if self.host is None else 0)

    def claim(self) -> bool:
        """May a small write be made here? If so, the worker's copy is dropped."""
        if self.held is not None and self.pay(OP_SECONDS):
            self.fetch()
            if self._lender is not None:
                self.host, self._lender = self._lender.copy(), None
            self.held = None
        return self.held is None

    def _hold(self, node: Node) -> None:
        self.held = Storage(node)
        if scopes.active:
            scopes.exempt([self.held])
