"""Puts tensors in the pool's store, and makes handles to what is there. The store keeps what a handle holds."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tensorbroker._graph import dtypes
from tensorbroker._graph.origins import FileData
from tensorbroker._programs.progress import progress
from tensorbroker._session.lease import RETURN_SECONDS
from tensorbroker._session.session import Session
from tensorbroker._tensor.storage import node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.errors import WorkerLost
from tensorbroker_protocol.host.copying import do_all
from tensorbroker_protocol.host.mapped import drop_pages
from tensorbroker_protocol.messages import objects
from tensorbroker_protocol.ops.dtypes import NAMES, Array, Spec

T = TypeVar("T")
Path = tuple[str, ...]

_RETRY_SECONDS = 0.02
_SMALL_BYTES = 2**20


def hold(session: Session, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
    """Share arrays without naming them."""
    return {
        path[0]: tensor for path, tensor in put(session, [((key,), a) for key, a in arrays.items()], None).items()
    }


def put(
    session: Session, leaves: Iterable[tuple[Path, Any]], name: str | None, shared: bool = False
) -> dict[Path, Tensor]:
    store, leaves = session.connection.store, list(leaves)
    with progress(f"reading {name or 'weights'}", sum(getattr(leaf, "nbytes", 0) for _, leaf in leaves)) as advance:
        entries = _entries(leaves, advance)
    sizes = {item.digest: Spec(item.dtype, item.shape).nbytes for item in entries}
    distinct = {item.digest: leaf for item, (_, leaf) in zip(entries, leaves)}

    def put_and_name(link: objects.StoreLink) -> None:
        missing = set(store.hold(link))
        # The store deletes what it finds damaged, which is then sent like the rest.
        missing |= link.doubt({digest: size for digest, size in sizes.items() if digest not in missing})
        if unsent := [digest for digest in sizes if digest in missing]:
            if name is not None:
                link.ask(objects.MayName(name, tuple(entries), shared))
            with progress(f"publishing {name or 'weights'}", sum(map(sizes.__getitem__, unsent))) as advance:
                _send(link, {digest: distinct[digest] for digest in unsent}, sizes, advance)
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


def stored_value(tensor: Tensor) -> Array:
    """The value of a published tensor, straight from the store, so that no worker has to load it."""
    node = node_of(tensor)
    if node.origin is None or (blob := node.origin.blob) is None:
        return tensor.numpy()
    array = np.empty(node.spec.shape, node.spec.dtype)
    with_store(node.owner, lambda link: link.get(blob.digest, node.spec, array))
    return array


def with_store(session: Session, business: Callable[[objects.StoreLink], T]) -> T:
    """Do business with the store, and again if the pool restarts under it."""
    give_up = None
    while True:
        began = time.monotonic()
        session.connection.check()
        if give_up:
            give_up += time.monotonic() - began  # waiting for a worker has a limit of its own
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


def _entries(leaves: Sequence[tuple[Path, Any]], advance: Callable[[int], None]) -> list[objects.Entry]:
    """Leaves that must be copied go one at a time, so that a large model is never in this process twice."""
    entries: dict[int, objects.Entry] = {}

    def read(position: int, path: Path, leaf: Any) -> None:
        entries[position] = entry(path, leaf)
        advance(getattr(leaf, "nbytes", 0))

    jobs, total = [], 0
    for position, (path, leaf) in enumerate(leaves):
        # Threads would only wait for one another over small arrays.
        if (array := _in_place(leaf)) is None or array.nbytes < _SMALL_BYTES:
            read(position, path, leaf)
        else:
            jobs.append(partial(read, position, path, array))
            total += array.nbytes
    do_all(jobs, total)
    return [entries[position] for position in range(len(leaves))]


def _send(
    link: objects.StoreLink, leaves: Mapping[str, Any], sizes: Mapping[str, int], advance: Callable[[int], None]
) -> None:
    """`leaves` and `sizes` are by digest. Here too, a large leaf that must be copied goes alone."""
    alone = {digest for digest, leaf in leaves.items() if sizes[digest] >= _SMALL_BYTES and _in_place(leaf) is None}
    for digests in ([digest for digest in leaves if digest not in alone], *([digest] for digest in alone)):
        link.put((objects.Content(digest, *_contiguous(leaves[digest])) for digest in digests), advance)


def _in_place(leaf: Any) -> Array | None:
    """The leaf as a contiguous array, if that takes neither a copy nor a request."""
    if isinstance(leaf, Tensor):
        node = node_of(leaf)
        data = node.payload if node.origin is None else node.origin.data
        return data.array if isinstance(data, FileData) else None
    if getattr(leaf, "is_cpu", False):  # a tensor of PyTorch
        leaf = dtypes.host_array(leaf)[0]
    return (
        leaf if type(leaf) in (np.ndarray, np.memmap) and leaf.flags.c_contiguous and leaf.dtype in NAMES else None
    )


def _contiguous(leaf: Any) -> tuple[Spec, Array]:
    in_place = _in_place(leaf)
    source, dtype = dtypes.host_array(leaf if in_place is None else in_place)
    array = np.asarray(source, dtype, order="C")
    if in_place is None:
        drop_pages(leaf)
    return Spec(dtype, source.shape).checked(), array
