"""Keeps the pool's copies of a graph's weights in step with this process's tensors.

A tensor's address and its version counter show that it was replaced, or written to in the ordinary way. Writes
through `.data`, NumPy or DLPack, and to tensors of inference mode, move no counter. So a large tensor is marked, if
it can be, and each call compares any other with a copy.
"""

import ctypes
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np
import torch

from tensorbroker._models.model import Model
from tensorbroker._programs.publishing import hold
from tensorbroker._session.session import Session
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.torch._backend.marks import Marker, address_of, is_alone, is_marked
from tensorbroker_protocol.host.sizes import format_size
from tensorbroker_protocol.ops.dtypes import Array

_SMALL_BYTES = 2**14
_SLOW_BYTES = 2**24  # comparing so many takes about as long as a small model's call
_SLOW = (
    "each call of this compiled code compares {} of weights with a copy, since a write to them would leave no "
    "other trace. To spare that, make each a torch.nn.Parameter with memory of its own, which no array, view or "
    "state_dict shares."
)

_offset, _version = torch.Tensor.storage_offset, attrgetter("_version")
_locks: dict[int, threading.RLock] = {}  # by process, so that a forked child waits for no thread that it lacks


class _Weight:
    """One tensor's values at one time. It does not keep the tensor alive, and is read only while that is."""

    last_change: ClassVar[object] = object()  # a new one whenever any is found to be stale

    def __init__(self, tensor: torch.Tensor) -> None:
        size, self._shape, self._dtype = tensor.element_size(), tuple(tensor.shape), tensor.dtype
        self._strides = [stride * size for stride in tensor.stride()]
        span = (
            size + sum([(n - 1) * stride for n, stride in zip(self._shape, self._strides)]) if tensor.numel() else 0
        )
        start = address_of(tensor) + _offset(tensor) * size
        self.memory = memoryview((ctypes.c_char * span).from_address(start) if span else b"").cast("B")
        self.version = None if tensor.is_inference() else tensor._version
        self.is_stale = False
        self.shared: tuple[Session, Tensor] | None = None
        self.copy = None if is_marked(tensor) else bytes(self.memory)

    def values(self) -> Array:
        """As the pool keeps them, with bfloat16 as its bits."""
        dtype = "uint16" if self._dtype == torch.bfloat16 else str(self._dtype).removeprefix("torch.")
        return np.ndarray(self._shape, dtype, self.memory, strides=self._strides)

    def is_unchanged(self, tensor: torch.Tensor) -> bool:
        if self.is_stale or self.version != (None if tensor.is_inference() else tensor._version):
            return False
        return self.copy is None or self.copy.startswith(self.memory)

    def expire(self) -> None:
        self.is_stale, _Weight.last_change = True, object()


def _is_large(tensor: torch.Tensor) -> bool:
    return bool(tensor.nbytes > _SMALL_BYTES)


def _may_be_marked(tensor: torch.Tensor) -> bool:
    return _is_large(tensor) and is_alone(tensor)


class _Storage:
    """The weights that lie in one storage, by their layouts. They share its mark."""

    def __init__(self, tensor: torch.Tensor, former: torch.UntypedStorage) -> None:
        # If the tensor has just moved, someone may still be reading its former memory.
        self._former = None if former is tensor.untyped_storage() else former
        self._address, self._is_marked = address_of(tensor), is_marked(tensor)
        self._was_tried = self._is_marked or _may_be_marked(tensor)
        self.weights: dict[tuple[Any, ...], _Weight] = {}

    def is_current(self, tensor: torch.Tensor) -> bool:
        """Not if its last alias has gone, since it need then be compared no longer."""
        if (self._address, self._is_marked) != (address_of(tensor), is_marked(tensor)):
            return False
        return self._was_tried or not _may_be_marked(tensor)


_storages: weakref.WeakKeyDictionary[Any, _Storage] = weakref.WeakKeyDictionary()


def _weight_of(tensor: torch.Tensor, marker: Marker) -> _Weight:
    """All graphs share one for each tensor, so it is read and sent once."""
    storage = _storages.get(former := tensor.untyped_storage())
    if storage is None or not storage.is_current(tensor):
        for stale in storage.weights.values() if storage else ():
            stale.expire()
        _storages.pop(former, None)
        if _is_large(tensor):
            marker.mark(tensor)
        storage = _storages[tensor.untyped_storage()] = _Storage(tensor, former)
    layout = (_offset(tensor), tensor.shape, tensor.stride(), tensor.dtype)
    if (weight := storage.weights.get(layout)) is None or not weight.is_unchanged(tensor):
        if weight is not None:
            weight.expire()
        weight = storage.weights[layout] = _Weight(tensor)
    return weight


def _place(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    return (*map(address_of, tensors), *map(_offset, tensors))


class _Binding:
    """A model, and what shows quickly that its weights are still these tensors' values."""

    def __init__(
        self, model: Model, weights: Sequence[_Weight], tensors: Sequence[torch.Tensor], ends: Sequence[Any]
    ) -> None:
        self.model, self._weights, self._ends = model, weights, ends
        self._marks = [weight.copy is None for weight in weights]
        self._counted = [weight.version is not None for weight in weights]
        self._versions = [weight.version for weight in compress(weights, self._counted)]
        self._copies = [weight.copy for weight in weights if weight.copy is not None]
        self._compared = [weight.memory for weight in weights if weight.copy is not None]
        self._aliased = [not mark and _is_large(x) and not is_alone(x) for x, mark in zip(tensors, self._marks)]
        self.compared_bytes = sum(map(len, self._copies))
        self._last_change: object = None

    def is_stale(self) -> bool:
        return any(weight.is_stale for weight in self._weights)

    def is_current(self, tensors: Sequence[torch.Tensor]) -> bool:
        if (last_change := _Weight.last_change) is not self._last_change:
            if self.is_stale():
                return False
            self._last_change = last_change
        return (
            [*map(_version, compress(tensors, self._counted))] == self._versions
            and [*map(is_marked, tensors)] == self._marks
            and all(map(bytes.startswith, self._copies, self._compared))
            and not any(map(is_alone, compress(tensors, self._aliased)))
        )


class Bindings:
    """One graph's models. Dynamo gives all modules of a class the same graph, so there is one for each."""

    def __init__(self, keys: Sequence[str], make: Callable[[Session, dict[str, Tensor]], Model]) -> None:
        self._keys, self._make = keys, make
        self._known: dict[tuple[Any, ...], _Binding] = {}
        self._last: weakref.ref[Model] | None = None
        self._repeats = False  # did the last two calls have the same model?

    def likely(self, session: Session) -> Model | None:
        """One that is safe to try: a model that runs op by op might fail on weights that are out of date."""
        model = self._last() if self._last and self._repeats else None
        return model if model and model._device._owner is session and model._blueprint.traceable else None

    def model(self, session: Session, tensors: Sequence[torch.Tensor]) -> tuple[Model, Sequence[str]]:
        """With the keys of the weights that had to be read for it."""
        model, uploaded = self._current(session, tensors)
        self._repeats, self._last = self._last is not None and self._last() is model, weakref.ref(model)
        return model, uploaded

    def _current(self, session: Session, tensors: Sequence[torch.Tensor]) -> tuple[Model, Sequence[str]]:
        binding = self._known.get(_place(tensors))
        if binding is not None and binding.model._device._owner is session and binding.is_current(tensors):
            return binding.model, ()
        with _locks.setdefault(os.getpid(), threading.RLock()):
            marker = Marker()
            weights = {key: _weight_of(tensor, marker) for key, tensor in zip(self._keys, tensors)}
            place = _place(tensors)
            new = {key: x for key, x in weights.items() if x.shared is None or x.shared[0] is not session}
            for key, shared in hold(session, {key: x.values() for key, x in new.items()}).items() if new else ():
                new[key].shared = session, shared
            model = self._make(session, {key: x.shared[1] for key, x in weights.items() if x.shared})
            self._known = {other: known for other, known in self._known.copy().items() if not known.is_stale()}
            # When a storage goes, another may take its address, and the pool must not keep its weights.
            ends = [weakref.ref(x.untyped_storage(), lambda _: self._known.pop(place, None)) for x in tensors]
            binding = self._known[place] = _Binding(model, [*weights.values()], tensors, ends)
        if binding.compared_bytes > _SLOW_BYTES:
            warnings.warn(_SLOW.format(format_size(binding.compared_bytes)), RuntimeWarning, stacklevel=2)
        return model, [*new]
