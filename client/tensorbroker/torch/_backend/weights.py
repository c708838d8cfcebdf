"""Keeps the pool's copies of a graph's weights in step with this process's tensors.

Three things tell of a change, and none reads a whole large tensor:

- A tensor's address and its version counter show that it was replaced, or written to in the ordinary way.
- Writes through `.data` or NumPy, and to tensors of inference mode, move no counter. So each call compares all of
  a small tensor, and the next stripe of a large one.
- A large parameter is instead marked as copy-on-write, with no other owner, if PyTorch has allocated its memory and
  NumPy has not seen it. Any write then clears the mark, and copies nothing.
"""

import contextlib
import ctypes
import os
import threading
import warnings
import weakref
from array import array
from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, ClassVar
from zlib import crc32

import numpy as np
import torch

from tensorbroker._models.model import Model
from tensorbroker._programs.publishing import hold
from tensorbroker._session.session import Session
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.ops.dtypes import Array

_WHOLE_BYTES = 2**14
_STRIPES, _NARROWEST, _WIDEST = 2**10, 2**10, 2**12  # a stripe's width is in bytes
_LATE = (
    "part of a weight of shape {} was changed through .data or a NumPy array, which PyTorch does not note, so "
    "earlier calls may have used its old values. Write to the tensor itself under torch.no_grad(), or call "
    "torch.autograd.graph.increment_version on it after such a write."
)

# `Tensor.data_ptr` asks for the right to write, which would clear the mark.
_address, _offset, _is_marked = torch._C._data_address, torch.Tensor.storage_offset, torch._C._is_cow_tensor
_version = attrgetter("_version")
_locks: dict[int, threading.RLock] = {}  # by process, so that a forked child waits for no thread that it lacks


class _Weight:
    """One tensor's values at one time. It does not keep the tensor alive, and is read only while that is."""

    last_change: ClassVar[object] = object()  # a new one whenever any is found to be stale

    def __init__(self, tensor: torch.Tensor, is_marked: bool) -> None:
        size, self._shape, self._dtype = tensor.element_size(), tuple(tensor.shape), tensor.dtype
        self._strides = [stride * size for stride in tensor.stride()]
        span = (
            size + sum([(n - 1) * stride for n, stride in zip(self._shape, self._strides)]) if tensor.numel() else 0
        )
        start = _address(tensor) + _offset(tensor) * size
        self.memory = memoryview((ctypes.c_char * span).from_address(start) if span else b"").cast("B")
        self.version = None if tensor.is_inference() else tensor._version
        self.is_stale = False
        self.shared: tuple[Session, Tensor] | None = None
        # A storage that NumPy has seen can no longer be resized.
        is_exposed = not is_marked or not tensor.untyped_storage().resizable()
        self.copy = bytes(self.memory) if is_exposed and span <= _WHOLE_BYTES else None
        self._width, self._turn = min(max(span // _STRIPES, _NARROWEST), _WIDEST), 0
        starts = range(0, span if is_exposed and self.copy is None else 0, self._width)
        self.sums = array("L", [crc32(self.memory[start : start + self._width]) for start in starts])

    def values(self) -> Array:
        """As the pool keeps them, with bfloat16 as its bits."""
        dtype = "uint16" if self._dtype == torch.bfloat16 else str(self._dtype).removeprefix("torch.")
        return np.ndarray(self._shape, dtype, self.memory, strides=self._strides)

    def has_next_stripe(self) -> bool:
        turn = self._turn = (self._turn + 1) % len(self.sums)
        return self._has_stripe(turn)

    def seems_unchanged(self, tensor: torch.Tensor) -> bool:
        if self.is_stale or self.version != (None if tensor.is_inference() else tensor._version):
            return False
        if self.sums and not self._has_stripe(self._turn):
            if self._has_stripe((self._turn - 1) % len(self.sums)):
                self.expire()  # first, since the warning may be raised
                warnings.warn(_LATE.format(self._shape), RuntimeWarning, stacklevel=2)
            return False
        return (self.copy is None or self.copy.startswith(self.memory)) and (
            not self.sums or self.has_next_stripe()
        )

    def expire(self) -> None:
        self.is_stale, _Weight.last_change = True, object()

    def _has_stripe(self, number: int) -> bool:
        start = number * self._width
        return crc32(self.memory[start : start + self._width]) == self.sums[number]


class _Storage:
    """The weights that lie in one storage, by their layouts. They share its mark."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # PyTorch fails if a marked storage is made larger, as a buffer may be. One with no counter needs the mark.
        if tensor.nbytes > _WHOLE_BYTES and (isinstance(tensor, torch.nn.Parameter) or tensor.is_inference()):
            with contextlib.suppress(RuntimeError):  # for memory that is not PyTorch's own
                torch._lazy_clone(tensor.detach())
        self.address, self.is_marked = _address(tensor), _is_marked(tensor)
        self.weights: dict[tuple[Any, ...], _Weight] = {}


_storages: weakref.WeakKeyDictionary[Any, _Storage] = weakref.WeakKeyDictionary()


def _weight_of(tensor: torch.Tensor) -> _Weight:
    """All graphs share one for each tensor, so it is read and sent once."""
    storage = _storages.get(key := tensor.untyped_storage())
    if storage is None or (storage.address, storage.is_marked) != (_address(tensor), _is_marked(tensor)):
        for stale in storage.weights.values() if storage else ():
            stale.expire()
        storage = _storages[key] = _Storage(tensor)
    layout = (_offset(tensor), tensor.shape, tensor.stride(), tensor.dtype)
    if (weight := storage.weights.get(layout)) is None or not weight.seems_unchanged(tensor):
        if weight is not None:
            weight.expire()
        weight = storage.weights[layout] = _Weight(tensor, storage.is_marked)
    return weight


class _Binding:
    """A model, and what shows quickly that its weights are still these tensors' values."""

    def __init__(self, model: Model, weights: Sequence[_Weight], marks: list[bool], ends: Sequence[Any]) -> None:
        self.model, self._weights, self._marks, self._ends = model, weights, marks, ends
        self._counted = [weight.version is not None for weight in weights]
        self._versions = [weight.version for weight in compress(weights, self._counted)]
        self._copies = [weight.copy for weight in weights if weight.copy is not None]
        self._small = [weight.memory for weight in weights if weight.copy is not None]
        self._large = [weight for weight in dict.fromkeys(weights) if weight.sums]
        self._last_change: object = None

    def is_current(self, tensors: Sequence[torch.Tensor]) -> bool:
        if (last_change := _Weight.last_change) is not self._last_change:
            if any(weight.is_stale for weight in self._weights):
                return False
            self._last_change = last_change
        return (
            [*map(_version, compress(tensors, self._counted))] == self._versions
            and [*map(_is_marked, tensors)] == self._marks
            and all(map(bytes.startswith, self._copies, self._small))
            and all(map(_Weight.has_next_stripe, self._large))
        )


class Bindings:
    """One graph's models. Dynamo gives all modules of a class the same graph, so there is one for each."""

    def __init__(self, keys: Sequence[str], make: Callable[[Session, dict[str, Tensor]], Model]) -> None:
        self._keys, self._make = keys, make
        self._known: dict[tuple[Any, ...], _Binding] = {}

    def model(self, session: Session, tensors: Sequence[torch.Tensor]) -> tuple[Model, Sequence[str]]:
        """With the keys of the weights that had to be read for it."""
        place = (*map(_address, tensors), *map(_offset, tensors))
        binding = self._known.get(place)
        if binding is not None and binding.model._device._owner is session and binding.is_current(tensors):
            return binding.model, ()
        with _locks.setdefault(os.getpid(), threading.RLock()):
            weights = dict(zip(self._keys, map(_weight_of, tensors)))
            marks = [*map(_is_marked, tensors)]
            new = {key: x for key, x in weights.items() if x.shared is None or x.shared[0] is not session}
            for key, shared in hold(session, {key: x.values() for key, x in new.items()}).items() if new else ():
                new[key].shared = session, shared
            model = self._make(session, {key: x.shared[1] for key, x in weights.items() if x.shared})
            # When a storage goes, another may take its address, and the pool must not keep its weights.
            ends = [weakref.ref(x.untyped_storage(), lambda _: self._known.pop(place, None)) for x in tensors]
            self._known[place] = _Binding(model, [*weights.values()], marks, ends)
        return model, [*new]
