"""An array, as far as where its value is: reading, writing and indexing it, here or on the worker."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from math import inf, prod
from typing import Any, Self

import numpy as np

from tensorbroker._client import Device
from tensorbroker._graph import tape, tracing
from tensorbroker._graph.nodes import Node
from tensorbroker._graph.origins import HostData
from tensorbroker._session.reader import known_value
from tensorbroker._tensor import indexing, scopes, storage, swaps
from tensorbroker._tensor.complex_parts import complex_view
from tensorbroker._tensor.operands import operand
from tensorbroker._tensor.storage import Storage, base_node, base_of, view_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _advanced_indexing
from tensorbroker.array_api.searching import where
from tensorbroker.numpy import _moving
from tensorbroker.numpy._cell import TRIP_SECONDS, Cell
from tensorbroker.numpy._device import ArrayDevice
from tensorbroker.numpy._host_memory import has_one_reference
from tensorbroker.numpy._host_views import part_of, view_within
from tensorbroker.numpy._loan import SharingCost
from tensorbroker.numpy._selected import Selected, alike, has_room, parts_of
from tensorbroker_protocol.host.copying import copy_of
from tensorbroker_protocol.host.values import parse_positive
from tensorbroker_protocol.ops.dtypes import DTYPES, NAMES, Array, Shape, Spec
from tensorbroker_protocol.ops.views import View

SCALARS = frozenset({bool, int, float, complex, *(dtype.type for dtype in NAMES)})
_BASIC = frozenset({int, slice, type(None), type(...), *(dtype.type for dtype in NAMES if dtype.kind in "iu")})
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

    __del__ = staticmethod(tuple)  # type: ignore[assignment]  # a cell counts no views, and this does nothing fastest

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

    def _mine(self) -> Array | None:
        """Its value, if a small write may be made to that."""
        if self._frozen is not None or ((_tracing or _taping) and is_recording()):
            return None
        data, cell = self._here(), self._cell
        if cell is None or (cell.held is None and cell is not _FOREIGN):
            return data
        return self._here() if cell is not _FOREIGN and self._owner.local.limit and cell.claim() else None

    def _outside(self) -> Array | None:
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
        if (cell := self._cell) and (held := cell.held) and not _tracing:
            return held._node if cell.whole is self._view else _moving.read(held._node, self._view)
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
            if 2 * self.size >= cell.spec.size or cell.pay(TRIP_SECONDS):
                cell.fetch(None if timeout is None else parse_positive(timeout))
                data = self._here()
            elif (last := self._last_read) is None or last[0] is not cell._node:
                self._last_read = (cell._node, self._value())
        return super().numpy(timeout=timeout) if data is None or tracing.current() else copy_of(data)

    def __iter__(self) -> Iterator[Any]:
        if self.ndim == 1 and not is_recording() and self._here() is None:
            self.numpy()
        return map(self.__getitem__, range(len(self)))

    # Loops over elements spend their time in the next two, so each sees to its usual case before it calls anything.

    def __getitem__(self, key: Any) -> Any:
        for item in key if type(key) is tuple else (key,):
            if type(item) not in _BASIC:
                return self._picked(key)
        cell, data = self._cell, self._local
        if cell is None or data is None or cell.host is not self._host or _tracing or _taping:
            if cell is None:
                cell = self._base  # type: ignore[assignment]
            elif cell.host is None:
                return self._sliced(key)
            if (data := self._here()) is None or is_recording():
                return self._sliced(key)
        if type(part := data[key]) is not _NumPyArray:
            if cell.is_unread:  # type: ignore[union-attr]
                cell.note_read()  # type: ignore[union-attr]
            return part
        result = _new(type(self))
        result._cell = self._cell
        result._host = self._host
        result._local = part
        result._owner = self._owner
        result._frozen = self._frozen
        return result

    def _part(self, part: Array) -> Self:
        """Of a NumPy view of the value that is here."""
        result: Self = self[...]
        result._local = part
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        cell, local, given = self._cell, self._owner.local, value
        if type(value) not in SCALARS:
            if type(value) is not type(self):
                given = small_value(value, local.limit)
            else:
                if type(key) is int and cell is not None and value._cell is cell:
                    value = swaps.row_to_store(self, key, value)
                given = value._small()
        for item in key if type(key) is tuple else (key,):
            if type(item) not in _BASIC:
                break
        else:
            if given is not None and (cell is None or cell.held is None):
                is_ready = cell is None or cell.host is self._host
                data = self._local if is_ready and not (self._frozen or _tracing or _taping) else self._mine()
                if data is not None and (data.size < local.small or data[key].size < local.small):
                    data[key] = given
                    return
            self._shown(indexing.indexed(self._view, key))._fill(value, given)
            return
        if not indexing.is_advanced(key := _plain_key(key)):
            self._shown(indexing.indexed(self._view, key))._fill(value, given)
        elif given is not None and (few := self._small_key(key)) and (data := self._mine()) is not None:
            data[few[0]] = given
            self._note_write(few[1])
        elif (data := self._outside()) is not None:
            with SharingCost():
                data[tuple(map(on_host, key))] = on_host(value)
        elif (parts := parts_of(value)) and (mask := self._as_mask(key)) and alike(mask, parts[1]._value()):
            chosen = Tensor(_node_for(parts[0], self.dtype, self._owner))
            self._put(base_node(where(Tensor(mask), chosen, self._tensor())))
        else:
            node = _node_for(value, self.dtype, storage.writable(self).owner)
            _advanced_indexing.write(self._plain(), _tensor_key(key), node)

    def _fill(self, value: Any, given: Any) -> None:
        """`given` is the value, if it is small and here."""
        if (
            isinstance(value, Located)
            and value._cell
            and value._base is self._base
            and value._view == self._view
            and not self._frozen
        ):
            return  # as after `x[key] += y`
        is_small = not is_recording() and prod(self._view.shape) < self._owner.local.limit
        if is_small and given is not None and (data := self._mine()) is not None:
            data[...] = given
            self._note_write(data.size)
            return
        if not isinstance(value, Tensor) and (data := self._outside()) is not None:
            data[...] = value
        else:
            self._put(_node_for(value, self.dtype, self._owner_of_writes()), is_small)

    def _note_write(self, size: int) -> None:
        if self._cell is not None:
            self._cell.note_work(size)

    def _owner_of_writes(self) -> Any:
        return self._owner if self._outside() is not None else storage.writable(self).owner

    def _put(self, node: Node, is_small: bool = False) -> None:
        """Write a value that is on the worker."""
        if (data := self._outside()) is not None:
            with SharingCost():
                data[...] = Tensor(storage.spread(node, node.spec.shape, self._owner)).numpy(writeable=False)
            return
        (base := self._base)._replace(_moving.written(storage.writable(self), self._view, node))
        if not is_small and type(base) is Cell:
            base.rent = 0.0
        if (local := self._owner.local).credit:
            local.spend(prod(self._view.shape))

    def _plain(self) -> Tensor:
        if self._disposed:
            raise storage.disposed()
        return storage.show(_new(Tensor), self._base, self._view, self._frozen)

    def _sliced(self, key: Any) -> Any:
        result = self._shown(indexing.indexed(self._view, key))
        if result._view.shape or any(item is Ellipsis for item in _plain_key(key)):
            return result
        if is_recording():
            return self._holding(result._value())
        if (last := self._last_read) and last[0] is base_node(self) and (known := known_value(last[1])):
            return known.array[key]
        return result.numpy()[()]

    def _picked(self, key: Any) -> Any:
        if not indexing.is_advanced(key := _plain_key(key)):
            return self._sliced(key)
        if few := self._small_key(key):
            if self._owner.local.is_keeping:
                self._small()  # which fetches it
            if (data := self._here()) is not None:
                # On the worker, a mask's count is read, and so are the few elements that small work picks.
                for x in (*key, self) if few[1] < self._owner.local.small else key:
                    if type(x) is type(self) and x._cell is not None and (x is self or x.dtype == bool):
                        x._cell.note_read()
                return self._made(data[few[0]], self._owner)
        if has_room() and not scopes.active and (mask := self._as_mask(key)):
            return self._selecting(self._holding(self._value()), self._holding(mask))
        return scalar(self._owning(_advanced_indexing.read(self._plain(), _tensor_key(key))))

    def _as_mask(self, key: tuple[Any, ...]) -> Node | None:
        """If the key is a mask of its shape, which is only on the worker."""
        if len(key) > 1 or not isinstance(mask := key[0], Located) or is_recording():
            return None
        fits = mask.dtype == bool and mask.shape == self.shape != () and mask._owner is self._owner
        return mask._value() if fits and mask._here() is None else None

    def _small_key(self, key: tuple[Any, ...]) -> tuple[tuple[Any, ...], int] | None:
        """With NumPy's arrays, and about how many elements it picks, if they are here and pick few."""
        if is_recording():
            return None
        limit = self._owner.local.limit
        items = tuple([small_value(item, limit) if indexing.is_array(item) else item for item in key])
        arrays = [np.asarray(item) for item, given in zip(items, key) if indexing.is_array(given)]
        if any(array.dtype == object for array in arrays):
            return None
        counts = [array.shape if array.dtype != bool else (np.count_nonzero(array),) for array in arrays]
        rest = sorted(self.shape)[sum(array.ndim if array.dtype == bool else 1 for array in arrays) :]
        count = prod(map(max, zip(*[(1,) * (8 - len(x)) + x for x in counts]))) * prod(rest)
        return (items, count) if count < limit else None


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


def _plain_key(key: Any) -> tuple[Any, ...]:
    return key if type(key) is tuple else (key,)


def _tensor_key(key: tuple[Any, ...]) -> tuple[Any, ...]:
    def item(x: Any) -> Any:
        return x if not isinstance(x, Located) else x._tensor() if (data := x._small()) is None else data

    return tuple(map(item, key))


def _node_for(value: Any, dtype: np.dtype[Any], owner: Any) -> Any:
    if isinstance(value, Located):
        return storage.cast(value._value(), NAMES[dtype])
    if isinstance(value, np.generic):
        value = np.asarray(value).astype(dtype).item()
    elif isinstance(value, np.ndarray | str) and np.asarray(value).dtype.kind not in "biufc":
        value = np.asarray(value, dtype)
    return operand(value, NAMES[dtype], owner)
