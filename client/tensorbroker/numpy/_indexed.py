"""Reading and writing an array's elements by a key, in this process or on the worker."""

from collections.abc import Iterator
from math import prod
from types import EllipsisType
from typing import Any, Self

import numpy as np

from tensorbroker._graph import tape, tracing
from tensorbroker._graph.nodes import Node
from tensorbroker._session.reader import known_value
from tensorbroker._tensor import indexing, scopes, storage, swaps
from tensorbroker._tensor.operands import operand
from tensorbroker._tensor.storage import base_node
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _advanced_indexing
from tensorbroker.array_api.searching import is_counted, where
from tensorbroker.numpy import _moving
from tensorbroker.numpy._cell import Cell
from tensorbroker.numpy._loan import SharingCost
from tensorbroker.numpy._located import SCALARS, Located, is_recording, on_host, scalar, small_value
from tensorbroker.numpy._selected import alike, has_room, parts_of
from tensorbroker_protocol.ops.dtypes import NAMES, Array
from tensorbroker_protocol.ops.views import View

_BASIC = frozenset({int, slice, type(None), EllipsisType, *(dtype.type for dtype in NAMES if dtype.kind in "iu")})
_tracing, _taping, _new = tracing.active, tape.active, object.__new__
_NumPyArray = np.ndarray


class Indexed(Located):
    __slots__ = ()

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
                is_ready = (cell is None or cell.host is self._host) and not (self._frozen or _tracing or _taping)
                data = self._local if is_ready else self._writable_here()
                if data is not None and (data.size < local.small or data[key].size < local.small):
                    data[key] = given
                    return
            self._fill(indexing.indexed(self._view, key), value, given)
            return
        if not indexing.is_advanced(key := _plain_key(key)):
            self._fill(indexing.indexed(self._view, key), value, given)
        elif given is not None and (few := self._small_key(key)) and (data := self._writable_here()) is not None:
            data[few[0]] = given
            self._note_write(few[1])
        elif (data := self._shared_memory()) is not None:
            with SharingCost():
                data[tuple(map(on_host, key))] = on_host(value)
        elif (parts := parts_of(value)) and (mask := self._as_mask(key)) and alike(mask, parts[1]._value()):
            chosen = Tensor(_node_for(parts[0], self.dtype, self._owner))
            self._put(self._view, base_node(where(Tensor(mask), chosen, self._tensor())))
        else:
            node = _node_for(value, self.dtype, storage.writable(self).owner)
            _advanced_indexing.write(self._plain(), _tensor_key(key), node)

    def _fill(self, view: View, value: Any, given: Any) -> None:
        """Write to a view of the same memory. `given` is the value, if it is small and here."""
        is_ours, cell = isinstance(value, Located), self._cell
        if is_ours and value._cell and value._base is self._base and value._view == view and not self._frozen:
            return  # as after `x[key] += y`
        is_small = not is_recording() and prod(view.shape) < self._owner.local.limit
        if is_ours and given is None and cell is not None and cell.held is not None:
            self._put(view, storage.cast(value._value(), cell.spec.dtype), is_small)
            return
        target = self._shown(view)
        if is_small and given is not None and (data := target._writable_here()) is not None:
            data[...] = given
            target._note_write(data.size)
        elif not isinstance(value, Tensor) and (data := target._shared_memory()) is not None:
            data[...] = value
        else:
            target._put(view, _node_for(value, self.dtype, target._owner_of_writes()), is_small)

    def _note_write(self, size: int) -> None:
        if self._cell is not None:
            self._cell.note_work(size)

    def _owner_of_writes(self) -> Any:
        return self._owner if self._shared_memory() is not None else storage.writable(self).owner

    def _put(self, view: View, node: Node, is_small: bool = False) -> None:
        """Write a value that is on the worker to a view of the same memory."""
        old = None if self._cell is None else self._cell.held
        if old is None or self._frozen or _tracing:
            if (data := self._shown(view)._shared_memory()) is not None:
                with SharingCost():
                    data[...] = Tensor(storage.spread(node, node.spec.shape, self._owner)).numpy(writeable=False)
                return
            old = storage.writable(self)
        (base := self._base)._replace(_moving.written(old, view, node))
        if not is_small and type(base) is Cell:
            base.lost_seconds = 0.0
        if (local := self._owner.local).credit:
            local.spend(prod(view.shape))

    def _sliced(self, key: Any) -> Any:
        view = indexing.indexed(self._view, key)
        if view.shape and (cell := self._cell) and cell.held:
            return self._over(cell, view, self._frozen)
        if view.shape or EllipsisType in map(type, key if type(key) is tuple else (key,)):
            return self._shown(view)
        if is_recording():
            return self._holding(self._shown(view)._value())
        if (last := self._last_read) and last[0] is base_node(self) and (known := known_value(last[1])):
            return known.array[key]
        if self._cell is not None and (found := self._cell.element(view.offset)) is not None:
            return found
        return self._shown(view).numpy()[()]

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
        if mask := self._as_mask(key):
            if is_counted(mask) or scopes.active or not has_room():
                return self._holding(_advanced_indexing.picked(self._value(), mask))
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
        items, arrays = [], []
        for item in key:
            if indexing.is_array(item):
                if (item := small_value(item, limit)) is None or (array := np.asarray(item)).dtype == object:
                    return None
                arrays.append(array)
            items.append(item)
        counts = [array.shape if array.dtype != bool else (np.count_nonzero(array),) for array in arrays]
        rest = sorted(self.shape)[sum(array.ndim if array.dtype == bool else 1 for array in arrays) :]
        count = prod(map(max, zip(*[(1,) * (8 - len(x)) + x for x in counts]))) * prod(rest)
        return (tuple(items), count) if count < limit else None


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
