"""Puts tensors in the pool's store, and makes handles to what is there. The store keeps what a handle holds."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from tensorbroker._graph import dtypes
from tensorbroker._programs.progress import progress
from tensorbroker._session.lease import RETURN_SECONDS
from tensorbroker._session.session import Session
from tensorbroker._tensor.storage import node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.errors import WorkerLost
from tensorbroker_protocol.host.mapped import drop_pages
from tensorbroker_protocol.messages import objects
from tensorbroker_protocol.ops.dtypes import Array, Spec

T = TypeVar("T")
Path = tuple[str, ...]

GRAPH_PATH = ("tensorbroker.onnx",)  # of a published model's graph, which is JSON in a uint8 tensor
_RETRY_SECONDS = 0.02


def hold(session: Session, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
    """Share arrays without naming them."""
    return {
        path[0]: tensor for path, tensor in put(session, [((key,), a) for key, a in arrays.items()], None).items()
    }


def put(
    session: Session, leaves: Iterable[tuple[Path, Any]], name: str | None, shared: bool = False
) -> dict[Path, Tensor]:
    store, entries, leaves = session.connection.store, [], list(leaves)
    # One tensor at a time, so that a large model is never in this process twice.
    with progress(f"reading {name or 'weights'}", sum(getattr(leaf, "nbytes", 0) for _, leaf in leaves)) as advance:
        for path, leaf in leaves:
            entries.append(entry(path, leaf))
            drop_pages(leaf)
            advance(getattr(leaf, "nbytes", 0))

    def put_and_name(link: objects.StoreLink) -> None:
        missing = set(store.hold(link))
        # The store deletes what it finds damaged, which is then sent like the rest.
        if present := {item.digest for item in entries} - missing:
            for digest in present:
                link.ask(objects.Doubt(digest))
            missing = set(store.hold(link))
        if missing and name is not None:
            link.ask(objects.MayName(name, tuple(entries), shared))
        sizes = {e.digest: Spec(e.dtype, e.shape).nbytes for e in entries if e.digest in missing}
        with progress(f"publishing {name or 'weights'}", sum(sizes.values())) as advance:
            for item, (_, leaf) in zip(entries, leaves):
                if item.digest in sizes:
                    link.put(item.digest, *_contiguous(leaf))
                    drop_pages(leaf)
                    advance(sizes.pop(item.digest))
        if name is not None:
            link.ask(objects.Name(name, tuple(entries), shared))

    blobs = [store.blob(item.digest) for item in entries]
    try:
        with_store(session, put_and_name)
        return handles(session, entries)
    finally:
        # A traceback keeps this frame, and must not keep half of a model in the store.
        blobs.clear()


def handles(session: Session, entries: Iterable[objects.Entry]) -> dict[Path, Tensor]:
    return {
        path: Tensor(
            session.published(Spec(dtype, shape), session.connection.store.blob(digest)), "a published tensor"
        )
        for path, dtype, shape, digest in entries
    }


def with_store(session: Session, business: Callable[[objects.StoreLink], T]) -> T:
    """Do business with the store, and again if the pool restarts under it."""
    give_up = None
    while True:
        session.connection.check()
        try:
            return session.connection.store.transact(business)
        except ConnectionError as error:
            give_up = give_up or time.monotonic() + RETURN_SECONDS
            if isinstance(error, WorkerLost):
                raise
            if time.monotonic() > give_up:
                address = session.connection.store.address
                raise WorkerLost(f"the pool's store at {address} cannot be reached: {error}") from None
            time.sleep(_RETRY_SECONDS)


def entry(path: Path, leaf: Any) -> objects.Entry:
    """A tensor that is in a store already need not be read."""
    node = node_of(leaf) if isinstance(leaf, Tensor) else None
    if node is not None and node.origin is not None and node.origin.blob is not None:
        return objects.Entry(path, *node.spec, node.origin.blob.digest)
    spec, array = _contiguous(leaf)
    return objects.Entry(path, *spec, objects.digest_of(spec, array))


def _contiguous(leaf: Any) -> tuple[Spec, Array]:
    source, dtype = dtypes.host_array(leaf)
    return Spec(dtype, source.shape).checked(), np.asarray(source, dtype, order="C")
