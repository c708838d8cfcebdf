"""Where a tensor's value is, and how it can be had again: from the host, from the pool's store, or by a run."""

from collections.abc import Callable, Sequence
from itertools import count

import numpy as np

from tensorbroker_protocol.dtypes import Array, Spec
from tensorbroker_protocol.errors import Failure
from tensorbroker_protocol.shared_memory import SegmentRef

# From a run's inputs, those that are known on the host, to the cause of its IndexError.
Explain = Callable[[Sequence[Array | None]], str | None]
_serials = count()


class HostData:
    """A contiguous array that never changes once it is filled. It is `fetched` if the worker computed it."""

    __slots__ = ("__weakref__", "array", "fetched")

    def __init__(self, array: Array, fetched: bool = False) -> None:
        self.array = array
        self.fetched = fetched

    def ref(self) -> SegmentRef | None:
        """How the worker can map it, if it can."""
        return None


def private_copy(array: Array, spec: Spec) -> HostData:
    return HostData(np.array(array, spec.dtype, order="C"))


class Blob:
    """Published content. The pool keeps it for as long as the client has this object."""

    __slots__ = ("__weakref__", "digest")

    def __init__(self, digest: str) -> None:
        self.digest = digest


class Origin:
    """One tensor, by its id on the worker. It comes from `data`, else `blob`, else `run`."""

    __slots__ = ("blob", "confirmed", "data", "failure", "id", "run", "spec")

    def __init__(self, tensor: int, spec: Spec, data: HostData | None = None, blob: Blob | None = None) -> None:
        self.id = tensor
        self.spec = spec
        self.data = data
        self.blob = blob
        self.run: Run | None = None
        self.confirmed = data is not None and data.fetched  # a read has succeeded, so `data` can answer the next
        self.failure: Failure | None = None  # it must not be tried again


class Run:
    """A call that has been sent. It names its outputs by id alone, so that it does not keep them alive."""

    __slots__ = ("explain", "inputs", "merge", "outputs", "scalars", "serial", "sizes", "structure")

    def __init__(
        self,
        structure: bytes,
        scalars: bytes,
        inputs: list[Origin],
        outputs: tuple[int, ...],
        merge: bool,
        sizes: tuple[int, ...],
    ) -> None:
        self.serial = next(_serials)
        self.structure = structure
        self.scalars = scalars
        self.inputs = inputs
        self.outputs = outputs
        self.merge = merge
        self.sizes = sizes
        self.explain: Explain | None = None


class Handle:
    """Keeps a tensor on the worker for as long as a node stands for it."""

    __slots__ = ("_on_drop", "origin")

    def __init__(self, origin: Origin, on_drop: Callable[[int], None]) -> None:
        """`on_drop` gets the id, on any thread and in the middle of anything."""
        self.origin = origin
        self._on_drop = on_drop

    def __del__(self) -> None:
        self._on_drop(self.origin.id)
