"""Puts tensors in the pool's store, and makes handles to what is there. The store keeps what a handle holds."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from tensorbroker import _dtypes as dtypes
from tensorbroker._client import Device, default_runtime
from tensorbroker._holder import node_of
from tensorbroker._runtime import Runtime
from tensorbroker._tenancy import RETURN_SECONDS
from tensorbroker._tensor import Tensor
from tensorbroker_protocol import objects
from tensorbroker_protocol.dtypes import Array, Spec
from tensorbroker_protocol.errors import WorkerLost

T = TypeVar("T")
Path = tuple[str, ...]

_RETRY_SECONDS = 0.02


def runtime_for(device: Device | None) -> Runtime:
    owner = default_runtime() if device is None else getattr(device, "_owner", None)
    if not isinstance(owner, Runtime):
        raise ValueError(f"device must be a client's .device, not {device!r}")
    return owner


def hold(runtime: Runtime, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
    """Share arrays without naming them."""
    return {
        path[0]: tensor for path, tensor in store(runtime, [((key,), a) for key, a in arrays.items()], None).items()
    }


def store(runtime: Runtime, leaves: Iterable[tuple[Path, Any]], name: str | None) -> dict[Path, Tensor]:
    entries, blobs = [], []
    # One tensor at a time, so that a large model is never in this process twice.
    for path, leaf in leaves:
        entries.append(entry(path, leaf))
        blobs.append((runtime.tenancy.blob(entries[-1].digest), leaf))

    def put_and_name(link: objects.StoreLink) -> None:
        missing = set(runtime.tenancy.hold(link))
        if missing and name is not None:
            link.ask(objects.MayName(name, tuple(entries)))
        for blob, leaf in blobs:
            if blob.digest in missing:
                missing.remove(blob.digest)
                link.put(blob.digest, *_contiguous(leaf))
        if name is not None:
            link.ask(objects.Name(name, tuple(entries)))

    with_store(runtime, put_and_name)
    return handles(runtime, entries)


def handles(runtime: Runtime, entries: Iterable[objects.Entry]) -> dict[Path, Tensor]:
    return {
        path: Tensor(runtime.published(Spec(dtype, shape), runtime.tenancy.blob(digest)), "a published tensor")
        for path, dtype, shape, digest in entries
    }


def with_store(runtime: Runtime, business: Callable[[objects.StoreLink], T]) -> T:
    """Do business with the store, and again if the pool restarts under it."""
    give_up = None
    while True:
        runtime.connected()
        try:
            return runtime.tenancy.with_store(business)
        except ConnectionError as error:
            give_up = give_up or time.monotonic() + RETURN_SECONDS
            if isinstance(error, WorkerLost):
                raise
            if time.monotonic() > give_up:
                assert runtime.tenancy.lease is not None
                address = runtime.tenancy.lease.store
                raise WorkerLost(f"the pool's store at {address} cannot be reached: {error}") from None
            time.sleep(_RETRY_SECONDS)


def entry(path: Path, leaf: Any) -> objects.Entry:
    """A tensor that is in a store already need not be read."""
    node = node_of(leaf) if isinstance(leaf, Tensor) else None
    if node is not None and node.op == "stored" and node.payload.origin.blob is not None:
        return objects.Entry(path, *node.spec, node.payload.origin.blob.digest)
    spec, array = _contiguous(leaf)
    return objects.Entry(path, *spec, objects.digest_of(spec, array))


def _contiguous(leaf: Any) -> tuple[Spec, Array]:
    source, dtype = dtypes.host_array(leaf)
    return Spec(dtype, source.shape).checked(), np.asarray(source, dtype, order="C")
