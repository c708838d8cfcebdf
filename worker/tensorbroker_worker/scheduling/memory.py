"""Tensors on the worker: where each one's data is, and the count of bytes that quotas are held to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbroker_protocol.errors import Failure, OutOfMemory
from tensorbroker_protocol.host.copying import copy_into
from tensorbroker_protocol.host.sizes import format_size
from tensorbroker_protocol.ops.dtypes import Array, Spec
from tensorbroker_worker.backends.interface import Backend, Buffer, Device, DeviceUsage
from tensorbroker_worker.loop.tasks import Signal, Tasks

# A tensor up to this size keeps its host copy once it is on the device too.
KEEP_HOST_BYTES = 2**16
_COPIED_ON_LOOP_BYTES = 2**23


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """A tensor's data, on the host, the device or both; or else the reason why it has none."""

    spec: Spec
    host: Array | None = None
    buffer: Buffer | None = None
    failure: Failure | None = None
    nbytes: int = 0  # what its owner, or for a published one the worker, is charged
    digest: str | None = None  # set on a published tensor, which many clients share
    moving: Signal[None] | None = None
    borrowed: bool = False  # is `host` the client's memory?
    references: int = 1  # its id, and the unfinished work that reads or makes it
    producer: Any = None  # the work that has yet to make it
    freed_by: Any = None  # the message that took its id away, while work still holds it


class Quota:
    def __init__(self, limit: int | None, owner: str) -> None:
        self.limit = limit
        self.used = 0
        self.temporary = 0  # the part of that which running work will give back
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

    def may_gain_room(self, count: int) -> bool:
        """Is it worth waiting for running work to end?"""
        return self.temporary > 0 and self.limit is not None and count <= self.limit

    def admit(self, count: int) -> None:
        """Raise OutOfMemory unless there is room."""
        self.take(count)
        self.used -= count


Amounts = Sequence[tuple[Quota, int]]


class Memory:
    """A worker's backends, and the moves of values between them."""

    def __init__(self, tasks: Tasks, host: Backend, device: Device | None, limit: int) -> None:
        self.tasks = tasks
        self.host = host
        self.device = device
        self.quota = Quota(limit, "the worker")
        self.idle_bytes = 0  # of the published tensors that nothing has used lately
        self.weight_moves = 0  # how often a published tensor has gained or lost a copy
        self.on_weight_move: Callable[[], None] = lambda: None
        # Asks busy decoders to make room for so many bytes, which may be for one client's work. True if any will.
        self.ask_decoders: Callable[[int, bool], bool] = lambda count, is_for_client: False
        self._given_back: Signal[None] | None = None

    async def reserve(self, amounts: Amounts, may_wait: Callable[[], bool]) -> None:
        """Take bytes for the time of a run. If they fit once other runs have ended, it waits for that."""
        while not self._took(amounts, may_wait):
            await self.given_back()

    async def wait_for_room(self, amounts: Amounts, may_wait: Callable[[], bool] = lambda: True) -> None:
        """Like `reserve`, for a tensor that will stay. The caller then takes the bytes, before it waits again."""
        await self.reserve(amounts, may_wait)
        self.give_back(amounts)

    def give_back(self, amounts: Amounts) -> None:
        for quota, count in amounts:
            quota.used -= count
            quota.temporary -= count
        self.wake_waiting()

    def wake_waiting(self) -> None:
        if (signal := self._given_back) is not None:
            self._given_back = None
            signal.set()

    def given_back(self) -> Signal[None]:
        """It is set when there may be more room."""
        self._given_back = self._given_back or Signal()
        return self._given_back

    def _took(self, amounts: Amounts, may_wait: Callable[[], bool]) -> bool:
        for number, (quota, count) in enumerate(amounts):
            try:
                quota.take(count)
            except OutOfMemory:
                for earlier, taken in amounts[:number]:
                    earlier.used -= taken
                is_coming = quota is self.quota and self.ask_decoders(count, len(amounts) > 1)
                if (is_coming or quota.may_gain_room(count)) and may_wait():
                    return False
                raise
        for quota, count in amounts:
            quota.temporary += count
        return True

    def note_move(self, value: Value) -> None:
        if value.digest is not None:
            self.weight_moves += 1
            self.on_weight_move()

    def device_usage(self) -> DeviceUsage:
        return DeviceUsage() if self.device is None else self.device.usage()

    def discard(self, value: Value) -> None:
        if value.buffer is not None:
            value.buffer.release()
        value.host = value.buffer = None
        self.note_move(value)

    def drop_spare_copy(self, value: Value) -> None:
        if value.buffer is not None and value.host is not None and value.host.nbytes > KEEP_HOST_BYTES:
            value.host = None
            self.note_move(value)

    async def on_device(self, value: Value) -> Buffer:
        while value.moving is not None:
            await value.moving
        if value.buffer is None:
            assert self.device is not None and value.host is not None
            # Another client's run may want the same published tensor meanwhile.
            moving: Signal[None] = Signal()
            value.moving = moving
            try:
                upload = self.device.upload if value.digest is None else self.device.upload_published
                value.buffer = await upload(value.spec, value.host)
            finally:
                value.moving = None
                moving.set()
            self.note_move(value)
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

    async def read_into(self, value: Value, target: Array, first: int = 0) -> None:
        """Fill a contiguous array, from the value's element number `first` on."""
        if value.host is None:
            assert self.device is not None
            await self.device.download(value.buffer, target, first)
            return
        flat, source = target.reshape(-1), value.host.reshape(-1)[first : first + target.size]
        if np.may_share_memory(flat, source) and flat.ctypes.data == source.ctypes.data:
            return  # it was computed there
        if target.nbytes <= _COPIED_ON_LOOP_BYTES:
            copy_into(flat, source)
        else:
            await self.tasks.in_thread(copy_into, flat, source)

    async def stack(self, spec: Spec, rows: Sequence[Value]) -> Value:
        """Copy values into one on the device. Each lies at the start of its equal part of the whole."""
        pieces = [(await self.on_device(row), row.spec) for row in rows]
        assert self.device is not None
        return Value(spec, buffer=self.device.stack(spec, pieces))

    def split(self, whole: Value, rows: Sequence[tuple[int, Spec]]) -> list[Value]:
        """Copies of parts, each given by the number of its first element and its spec."""
        if whole.host is not None:
            flat = whole.host.reshape(-1)
            return [Value(spec, flat[at : at + spec.size].reshape(spec.shape).copy()) for at, spec in rows]
        assert self.device is not None
        return [Value(spec, buffer=part) for (_, spec), part in zip(rows, self.device.split(whole.buffer, rows))]
