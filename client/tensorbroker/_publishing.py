"""Named, read-only tensors that all of a pool's clients share."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from tensorbroker import _dtypes as dtypes
from tensorbroker._client import Device, default_runtime
from tensorbroker._runtime import Runtime
from tensorbroker._tenancy import RETURN_SECONDS
from tensorbroker._tensor import Tensor
from tensorbroker_protocol import objects
from tensorbroker_protocol.dtypes import Array, Spec
from tensorbroker_protocol.errors import WorkerLost

T = TypeVar("T")

_MAX_NAME_LENGTH = 256
_RETRY_SECONDS = 0.02


def publish(name: str, value: Any, *, device: Device | None = None) -> Any:
    """Store a tensor, or a dict of tensors, under a name, and return what `lookup` would.

    Host arrays are taken too, and dicts may nest. The object outlives this process. Publishing a name again
    replaces it at once for later lookups, and those who looked it up before keep the version that they have.
    """
    _check(name)
    runtime = _runtime(device)
    entries, blobs = [], []
    # One tensor at a time, so that a large model is never in this process twice.
    for path, leaf in _leaves(value, ()):
        source, dtype = dtypes.host_array(leaf)
        array = np.asarray(source, dtype, order="C")
        spec = Spec(dtype, array.shape).checked()
        entries.append(objects.Entry(path, *spec, objects.digest_of(spec, array)))
        blobs.append((runtime.tenancy.blob(entries[-1].digest), leaf, spec))

    def store_and_name(store: objects.StoreLink) -> None:
        missing = set(runtime.tenancy.hold(store))
        for blob, leaf, spec in blobs:
            if blob.digest in missing:
                missing.remove(blob.digest)
                store.put(blob.digest, spec, _contiguous(leaf, spec))
        store.ask(objects.Name(name, tuple(entries)))

    _with_store(runtime, store_and_name)
    return _assemble(runtime, tuple(entries))


def lookup(name: str, *, device: Device | None = None) -> Any:
    """The tensor or dict that is published under a name now. Raises KeyError if there is none."""
    _check(name)
    runtime = _runtime(device)

    def find(store: objects.StoreLink) -> tuple[tuple[objects.Entry, ...], list[object]]:
        entries = store.ask(objects.Lookup(runtime.tenancy.identity, name)).entries
        return entries, [runtime.tenancy.blob(entry.digest) for entry in entries]

    entries, _held = _with_store(runtime, find)
    return _assemble(runtime, entries)


def published(*, device: Device | None = None) -> list[str]:
    """The pool's published names, in order."""
    return list(_with_store(_runtime(device), lambda store: store.ask(objects.ListNames()).names))


def unpublish(name: str, *, device: Device | None = None) -> None:
    """Remove a name. Its content is deleted once no client uses it. Raises KeyError if there is none."""
    _check(name)
    _with_store(_runtime(device), lambda store: store.ask(objects.Unname(name)))


def _check(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a published name is a string, not {type(name).__name__}")
    if not 0 < len(name) <= _MAX_NAME_LENGTH or not name.isprintable():
        raise ValueError(f"a published name is 1 to {_MAX_NAME_LENGTH} printable characters, not {name!r:.80}")


def _runtime(device: Device | None) -> Runtime:
    owner = default_runtime() if device is None else getattr(device, "_owner", None)
    if not isinstance(owner, Runtime):
        raise ValueError(f"device must be a client's .device, not {device!r}")
    return owner


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not isinstance(value, Mapping):
        yield path, value
        return
    if path and not value:
        raise ValueError(f"cannot publish the empty dict at {'/'.join(path)!r}")
    for key, item in value.items():
        if not isinstance(key, str):
            raise TypeError(f"the keys of a published dict are strings, not {type(key).__name__}")
        yield from _leaves(item, (*path, key))


def _contiguous(leaf: Any, spec: Spec) -> Array:
    return np.asarray(dtypes.host_array(leaf)[0], spec.dtype, order="C")


def _assemble(runtime: Runtime, entries: tuple[objects.Entry, ...]) -> Any:
    root: dict[str, Any] = {}
    for path, dtype, shape, digest in entries:
        tensor = Tensor(runtime.published(Spec(dtype, shape), runtime.tenancy.blob(digest)), "a published tensor")
        if not path:
            return tensor
        branch = root
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch[path[-1]] = tensor
    return root


def _with_store(runtime: Runtime, business: Callable[[objects.StoreLink], T]) -> T:
    """Do business with the store, and again if the pool restarts under it."""
    give_up = None
    while True:
        runtime.connected()
        try:
            with runtime.tenancy.store() as store:
                return business(store)
        except ConnectionError as error:
            give_up = give_up or time.monotonic() + RETURN_SECONDS
            if isinstance(error, WorkerLost):
                raise
            if time.monotonic() > give_up:
                raise WorkerLost(f"the pool's store cannot be reached: {error}") from None
            time.sleep(_RETRY_SECONDS)
