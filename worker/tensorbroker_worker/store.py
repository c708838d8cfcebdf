"""Tensors on the worker: where each one's data is, and the count of bytes that quotas are held to."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbroker_protocol.copying import copy_into
from tensorbroker_protocol.dtypes import Array, Spec
from tensorbroker_protocol.errors import Failure, OutOfMemory
from tensorbroker_protocol.sizes import format_size
from tensorbroker_worker.tasks import Signal, Tasks

if TYPE_CHECKING:
    from tensorbroker_worker.backends.wgpu.buffers import Buffer
    from tensorbroker_worker.backends.wgpu.device import Device

# A tensor up to this size keeps its host copy once it is on the device too.
KEEP_HOST_BYTES = 2**16
_INLINE_COPY_BYTES = 2**20


@lru_cache(4096)
def canonical(spec: Spec) -> Spec:
    """One object for equal specs, which makes a model's hundreds of inputs quick to check."""
    return spec


class Value:
    """A tensor's data, on the host, the device or both; or else the reason why it has none."""

    __slots__ = (
        "borrowed",
        "buffer",
        "digest",
        "failure",
        "freed_by",
        "holders",
        "host",
        "moving",
        "nbytes",
        "producer",
        "spec",
    )

    def __init__(
        self,
        spec: Spec,
        host: Array | None = None,
        buffer: "Buffer | None" = None,
        failure: Failure | None = None,
    ) -> None:
        self.spec = spec
        self.host = host
        self.buffer = buffer
        self.failure = failure
        self.nbytes = 0  # what its owner, or for a published one the worker, is charged
        self.digest: str | None = None  # set on a published tensor, which many clients share
        self.moving: Signal[None] | None = None
        self.borrowed = False  # is `host` the client's memory?
        self.holders = 1  # its id, and the unfinished work that reads or makes it
        self.producer: Any = None  # the work that has yet to make it
        self.freed_by: Any = None  # the message that took its id away, while work still holds it


class Quota:
    def __init__(self, limit: int | None, owner: str) -> None:
        self.limit = limit
        self.used = 0
        self.relieve: Callable[[int], None] = lambda count: None
        self._owner = owner

    def has_room(self, count: int) -> bool:
        return self.limit is None or self.used + count <= self.limit

    def take(self, count: int) -> None:
        if self.limit is not None and self.used + count > self.limit:
            self.relieve(self.used + count - self.limit)
            if self.used + count > self.limit:
                raise OutOfMemory(
                    f"the work needs {format_size(count)}, but {self._owner} has {format_size(self.used)} "
                    f"in use of a memory_limit of {format_size(self.limit)}. "
                    "Drop some tensors, work in smaller pieces, or raise the limit."
                )
        self.used += count

    def admit(self, count: int) -> None:
        """Raise OutOfMemory unless there is room."""
        self.take(count)
        self.used -= count


class Store:
    """Moves values between host and device."""

    def __init__(self, tasks: Tasks, device: "Device | None", limit: int) -> None:
        self.tasks = tasks
        self.device = device
        self.quota = Quota(limit, "the worker")

    def discard(self, value: Value) -> None:
        if value.buffer is not None:
            value.buffer.release()
        value.host = value.buffer = None

    def drop_spare_copy(self, value: Value) -> None:
        if value.buffer is not None and value.host is not None and value.host.nbytes > KEEP_HOST_BYTES:
            value.host = None

    async def on_device(self, value: Value) -> "Buffer":
        while value.moving is not None:
            await value.moving
        if value.buffer is None:
            assert self.device is not None and value.host is not None
            # Another client's run may want the same published tensor meanwhile.
            moving: Signal[None] = Signal()
            value.moving = moving
            try:
                value.buffer = await self.device.transfers.upload(value.spec, value.host)
            finally:
                value.moving = None
                moving.set()
            self.drop_spare_copy(value)
        return value.buffer

    async def on_host(self, value: Value) -> Array:
        if value.host is not None:
            return value.host
        array = np.empty(value.spec.shape, value.spec.dtype)
        await self.read_into(value, array)
        if array.nbytes <= KEEP_HOST_BYTES:
            value.host = array
        return array

    async def read_into(self, value: Value, target: Array) -> None:
        if value.host is None:
            assert self.device is not None and value.buffer is not None
            await self.device.transfers.download(value.buffer, value.spec.dtype, target)
        elif target.base is not None and target.base is value.host.base:
            pass  # it was computed there
        elif target.nbytes <= _INLINE_COPY_BYTES:
            np.copyto(target, value.host)
        else:
            await self.tasks.in_thread(copy_into, target, value.host)
