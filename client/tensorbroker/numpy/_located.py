"""Where an array's value is: in this process, on the worker, or in memory that other code shares."""

from functools import cached_property, lru_cache
from math import inf, prod
from typing import Any, Self

import numpy as np

from tensorbroker._client import Device
from tensorbroker._graph import tape, tracing
from tensorbroker._graph.nodes import Node
from tensorbroker._graph.origins import HostData
from tensorbroker._tensor import scopes, storage
from tensorbroker._tensor.complex_parts import complex_view
from tensorbroker._tensor.storage import Storage, base_node, base_of, view_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.numpy import _moving
from tensorbroker.numpy._cell import TRIP_SECONDS, Cell
from tensorbroker.numpy._device import ArrayDevice
from tensorbroker.numpy._host_memory import has_one_reference
from tensorbroker.numpy._host_views import part_of, view_within
from tensorbroker.numpy._selected import Selected
from tensorbroker_protocol.host.copying import copy_of
from tensorbroker_protocol.host.values import parse_positive
from tensorbroker_protocol.ops.dtypes import DTYPES, NAMES, Array, Shape, Spec
from tensorbroker_protocol.ops.views import View

SCALARS = frozenset({bool, int, float, complex, *(dtype.type for dtype in NAMES)})
_tracing, _taping, _new = tracing.active, tape.active, object.__new__
_NumPyArray = np.ndarray
_FOREIGN = Cell(None, Spec("bool", ()))  # for an array whose base is no cell
_FOREIGN.is_unread = False
_whole = lru_cache(1024)(View.of)  # not in a trace, since hashing a symbol would fix it


def is_recording() -> bool:
    """Is this thread in `tb.compile` or `tb.grad`, which must see every op?"""
    return bool(_tracing or _taping) and (tracing.current() is not None or tape.is_recording())


class Located(Tensor):
    """Always a view.

    One that NumPy has just made here gets its cell, and its index map, only when it needs them.
    """

    __slots__ = ("__dict__", "_cell", "_host", "_local", "_owner")
    _disposed, _last_read = False, None
    _cell: Cell | None
    _host: Array | None  # the cell's, when `_local` was made
    _local: Array | None  # not `_data`, which `numpy.ma` would take for the value
    _owner: Any

    def __del__(self) -> None:
        """A cell does not count its views."""

    def _unread(self) -> None:
        self._host = self._local = self._last_read = None
        base = self._base
        self._cell, self._owner = (base, base.owner) if type(base) is Cell else (_FOREIGN, base._node.owner)

    @classmethod
    def _over(cls, cell: Cell, view: View, frozen: str | None) -> Self:
        """`storage.show`, for what each op and slice makes."""
        result = _new(cls)
        result._base = result._cell = cell
        result._view = view
        result._frozen = frozen
        result._owner = cell.owner
        result._host = result._local = None
        if scopes.active:
            scopes.adopt(result)
        return result

    @classmethod
    def _of(cls, x: Tensor) -> Self:
        """The same memory, as an array."""
        if type(x) is cls:
            return x
        base_node(x)
        return storage.show(_new(cls), base_of(x), view_of(x), x._frozen)

    @classmethod
    def _taking(cls, x: Tensor) -> Self:
        """What `tb.compile` or `tb.grad` has returned. No work here could have saved its round trip."""
        result = cls._owning(x)
        result._owner.local.spend(inf)
        return result

    @classmethod
    def _owning(cls, x: Tensor) -> Self:
        """A result that nothing else has."""
        base = base_of(x)
        if type(base) is not Tensor:
            return cls._of(x)
        if x is base:
            return cls._holding(base_node(x), x._frozen)
        return cls._over(Cell.there(base_node(x)), x._view, x._frozen)

    @classmethod
    def _holding(cls, node: Node, frozen: str | None = None) -> Self:
        cell = Cell.there(node)
        cell.whole = view = (View.of if _tracing else _whole)(node.spec.shape)
        return cls._over(cell, view, frozen)

    @classmethod
    def _sharing(cls, outside: Array, owner: Any) -> Self:
        """The same memory as one of NumPy's arrays."""
        cell = Cell.sharing(outside, owner)
        assert cell.host is not None
        frozen = None if outside.flags.writeable else "a read-only host array"
        return cls._over(cell, view_within(outside, cell.host), frozen)

    @classmethod
    def _selecting(cls, elements: Self, mask: Self) -> Self:
        result = cls._over(Selected(elements, mask), mask._view, None)
        del result._view
        return result

    @classmethod
    def _made(cls, array: Any, owner: Any) -> Any:
        """What NumPy has made. A scalar stays one."""
        if type(array) is not _NumPyArray:
            return array
        result = _new(cls)
        result._cell = result._host = result._frozen = None
        result._local = array
        result._owner = owner
        if array.size >= owner.local.small:
            result._base.note_work(array.size)  # type: ignore[attr-defined]
        return result

    @cached_property
    def _base(self) -> Storage:  # type: ignore[override]
        if self._cell is None:
            self._local = self._host = np.asarray(self._local, order="C")
            self._cell = Cell.here(self._local, self._owner)
        return self._cell

    @cached_property
    def _view(self) -> View:  # type: ignore[override]
        if isinstance(cell := self._base, Cell) and self._local is None and cell.whole:
            return cell.whole  # of what a mask has picked
        assert self._local is not None and self._host is not None
        return view_within(self._local, self._host)

    @property
    def shape(self) -> Shape:
        if self._local is not None:
            return self._local.shape
        return (view_of(self) if self._cell is _FOREIGN else self._view).shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        if (view := self._view.reshaped(self.reshape(shape).shape)) is None:
            raise AttributeError("this view cannot take that shape in place: use .reshape()")
        self._view = view
        self._unread()

    @property
    def dtype(self) -> np.dtype[Any]:
        if self._local is not None:
            return self._local.dtype
        return DTYPES[base.spec.dtype if type(base := self._base) is Cell else storage.dtype_of(self)]

    @property
    def size(self) -> int:
        return prod(self.shape) if self._local is None else self._local.size

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def device(self) -> Device:
        return ArrayDevice(self._owner)

    def dispose(self) -> None:
        if not self._disposed:
            super().dispose()
            self._cell, self._host, self._local = _FOREIGN, None, None

    def _here(self) -> Array | None:
        """Its value, if this process has it."""
        cell = self._cell
        if cell is None or cell.host is self._host:
            return self._local
        view, self._host, self._local = self._view, cell.host, None
        if cell.host is not None and not tracing.current():
            self._local = part_of(cell.host, view)
        elif cell.host is not None:
            self._host = None
        return self._local

    def _small(self) -> Array | None:
        """Its value, if work on it is for this process."""
        if (_tracing or _taping) and is_recording():
            return None
        cell = self._cell
        local = self._owner.local
        if (data := self._local if cell is None or cell.host is self._host else self._here()) is None:
            is_few = type(cell) is Cell and cell is not _FOREIGN and prod(self._view.shape) < local.limit
            if not (is_few and cell and cell.bring()) or (data := self._here()) is None:
                return None
        if data.size >= local.small:
            return data if data.size < local.limit else None
        if cell is not None and cell.is_unread:
            cell.note_read()
        return data

    def _writable_here(self) -> Array | None:
        """Its value, if a small write may be made to that."""
        if self._frozen is not None or ((_tracing or _taping) and is_recording()):
            return None
        data, cell = self._here(), self._cell
        if cell is None or (cell.held is None and cell is not _FOREIGN):
            return data
        return self._here() if cell is not _FOREIGN and self._owner.local.limit and cell.claim() else None

    def _shared_memory(self) -> Array | None:
        """Its value, if that is memory which code outside holds, and NumPy may write to it for us."""
        is_shared = (cell := self._cell) and cell.loan and cell.open_loan()
        return self._here() if is_shared and self._frozen is None and not is_recording() else None

    def _lend(self) -> Array | None:
        """A NumPy array that shares its memory. None if it shows a `tb.Tensor`, which has none on the host."""
        self._take_over()
        if parts := complex_view(self):
            whole = self._of(parts[0])._lend()
            shown = None if whole is None else getattr(whole, parts[1])
        elif self._disposed or not (view := self._view).size or self._cell is _FOREIGN or tracing.current():
            return None
        else:
            assert self._cell is not None
            self._cell.note_read()
            first, last = view.bounds()
            shown = part_of(self._cell.lend(range(first, last + 1)), view)
        if shown is not None and self._frozen is not None:
            shown.flags.writeable = False
        return shown

    def _shown(self, view: View, frozen: str | None = None) -> Self:
        if self._disposed:
            raise storage.disposed()
        if self._cell is _FOREIGN:
            self._take_over()
        if type(base := self._base) is Cell:
            return self._over(base, view, frozen or self._frozen)
        return storage.show(_new(type(self)), base, view, frozen or self._frozen)

    def _take_over(self) -> None:
        """Move the value of a `tb.Tensor` that nothing else has, as in `np.asarray(model(x))`, into a cell."""
        is_tensor = type(self._base) is Tensor and not (self._disposed or self._frozen or is_recording())
        if is_tensor and has_one_reference(vars(self), "_base"):
            self._base = Cell.there(self._base._node)
            self._owner.local.spend(inf)  # as for what a compiled function has returned
            self._unread()

    def _value(self) -> Node:
        """For an op on the worker."""
        if (cell := self._cell) and (node := cell.held) and not _tracing:
            return node if cell.whole is self._view else _moving.read(node, self._view)
        if cell and cell.loan:
            cell.open_loan()
        data = self._here()
        if (
            data is not None
            and cell
            and cell.held is None
            and 2 * data.size < cell.spec.size
            and not is_recording()
        ):
            piece: Node = self._owner.upload(data, Spec(NAMES[data.dtype], data.shape))
            return piece
        return base_node(self) if cell and cell.whole is self._view else _moving.read(base_node(self), self._view)

    def _tensor(self) -> Tensor:
        return Tensor(self._value())

    def numpy(self, *, timeout: float | None = None, writeable: bool = True) -> Array:
        if self._cell is not None:
            self._cell.note_read()
        if not writeable:
            if self._here() is None or (self._cell and self._cell.held):
                return super().numpy(timeout=timeout, writeable=False)
            return np.asarray(HostData(self.numpy()))  # a value that is only here may yet be written to
        if (
            (data := self._here()) is None
            and (cell := self._cell)
            and cell is not _FOREIGN
            and not tracing.current()
        ):
            if 2 * self.size >= cell.spec.size or cell.note_lost_time(TRIP_SECONDS):
                cell.fetch(None if timeout is None else parse_positive(timeout))
                data = self._here()
            elif (last := self._last_read) is None or last[0] is not cell._node:
                self._last_read = (cell._node, self._value())
        return super().numpy(timeout=timeout) if data is None or tracing.current() else copy_of(data)

    def _plain(self) -> Tensor:
        if self._disposed:
            raise storage.disposed()
        return storage.show(_new(Tensor), self._base, self._view, self._frozen)


def spec_of(base: Storage) -> Spec:
    return (base if type(base) is Cell else base._node).spec


def stand_in(x: Located) -> tuple[Array, Array]:
    """A NumPy view that is laid out as x is, and its base, whose bytes are never touched."""
    whole = np.empty(spec_of(x._base).size, "uint8")
    shown = part_of(whole, x._view)
    shown.flags.writeable = x._frozen is None
    return shown, whole


def scalar(x: Any) -> Any:
    """A result without axes is read, and is NumPy's scalar."""
    return x.numpy()[()] if isinstance(x, Located) and not x.shape and not is_recording() else x


def on_host(value: Any) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value


def small_value(value: Any, limit: int) -> Any:
    """A value with NumPy's arrays in place of ours. None if any is large or on the worker."""
    if isinstance(value, Located):
        return value._small()
    if isinstance(value, np.ndarray):
        return value if value.size < limit else None
    if type(value) in (list, tuple) and not SCALARS.issuperset(map(type, value)):
        items = [small_value(item, limit) for item in value]
        return (
            None if any(new is None and old is not None for new, old in zip(items, value)) else type(value)(items)
        )
    return None if isinstance(value, Tensor) else value
