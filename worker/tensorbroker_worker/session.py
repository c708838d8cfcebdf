"""One client's state on the worker. Its ids mean nothing outside it, so no client can name another's."""

import mmap
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from tensorbroker_protocol import compute
from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.control import Terms
from tensorbroker_protocol.dtypes import Spec
from tensorbroker_protocol.errors import ProtocolError
from tensorbroker_protocol.shared_memory import SegmentRef, map_segment
from tensorbroker_worker.principals import Account, KeyQuota, KeyShare
from tensorbroker_worker.published import Published
from tensorbroker_worker.scheduler import Share
from tensorbroker_worker.scheduling.calls import Caller, Route
from tensorbroker_worker.scheduling.programs import Program
from tensorbroker_worker.serving.work import Message, Work
from tensorbroker_worker.store import Quota, Store, Value

_MAPPED_SEGMENTS = 128
_PARSED_NODES = 2**17

Send = Callable[[bytes, bytes, Any], bool]


class Slot:
    """A program, and what its last run found out about its inputs, which the next is likely to need."""

    route: Route

    def __init__(self, program: Program) -> None:
        self.program = program
        self.route_key: Any = None
        self.ids: Sequence[int] | None = None  # if `inputs` holds for any run that names these
        self.inputs: list[Any] = []
        self.digests: tuple[str | None, ...] = ()
        self.enclosed: list[int] = []
        self.shared: list[int] = []
        self.held: list[int] = []
        self.watched: list[int] = []


class Session(Caller):
    def __init__(
        self,
        token: bytes,
        terms: Terms,
        store: Store,
        published: Published,
        send: Send,
        account: Account | None,
        remote: bool,
    ) -> None:
        if account is None:
            super().__init__(Share(terms.weight), Quota(terms.memory_limit, "this client"))
        else:
            super().__init__(
                KeyShare(account, terms.weight, lambda: self.serving), KeyQuota(account, terms.memory_limit)
            )
        self.token = token
        self.terms = terms
        self.account = account
        self.remote = remote
        self.tensors: dict[int, Value] = {}
        self.slots: dict[int, Slot] = {}
        self.structures: dict[int, bytes] = {}  # by slot
        self.arriving: dict[int, int] = {}  # uploads in chunks: the bytes still to come
        self.stored = 0  # the bytes of its tensors

        self.steps: deque[Any] = deque()
        self.messages: deque[Message] = deque()  # that those steps came in
        self.debt = 0  # the credit that unsettled messages hold
        self.unordered = self.closed = self.blocked = self.advancing = self.woken = False

        self.work: dict[Work, None] = {}  # all that is unfinished, the earliest first
        self.unblocked: deque[Work] = deque()
        self.deferred: dict[Work, None] = {}  # it lacks only the memory to go ahead
        self.started = self.lead = self.last_serial = 0
        self.stored_before = 0  # when the earliest work became that
        self.lent: deque[tuple[int, Value]] = deque()  # freed published tensors, which work up to a serial reads

        self.peers: list[bytes] = []
        self.listener: bytes | None = None
        self.shortcut: socket.socket | None = None
        self.by_shortcut = False  # did the last message come that way?
        self.requests = 0

        self._store = store
        self._published = published
        self._send = send
        self._parsed: Cache[int, int] = Cache(_PARSED_NODES, self.slots.__delitem__)
        self._segments: Cache[str, mmap.mmap] = Cache(_MAPPED_SEGMENTS)

    @property
    def serving(self) -> bool:
        return bool(self.steps or self.work or self.blocked)

    def has_company(self) -> bool:
        """Had the client other reads under way when it sent its last?"""
        return bool(self.work and next(reversed(self.work)).company)

    def tell(self, record: Any, frame: Any = None) -> None:
        if self.listener is None:
            return
        message = compute.FROM_WORKER.encode([record])
        if self.by_shortcut and self.shortcut and frame is None and len(message) <= compute.ANSWER_PACKET_BYTES:
            try:
                self.shortcut.send(message)
                return
            except OSError:
                self.by_shortcut = False
        self._send(self.listener, message, frame)

    def answer(self, message: Message, record: Any, frame: Any = None) -> None:
        self.tell(record, frame)
        self.requests += 1
        message.open -= 1
        if message.open:
            message.farewell = compute.Settled(record.request)
        else:
            self.debt -= message.cost

    def settle(self, message: Message) -> None:
        """One more part of the message is done."""
        message.open -= 1
        if not message.open:
            self.debt -= message.cost
            self.tell(message.farewell)

    def warn(self, reason: str) -> None:
        self.tell(compute.FellBack(reason))

    def define(self, number: int, structure: bytes, program: Program) -> None:
        """A parsed program is many times the size of its structure, so only the latest stay parsed."""
        self.structures[number], self.slots[number] = structure, Slot(program)
        self._parsed.put(number, number, len(program.nodes))

    def get(self, tensor: int) -> Value:
        value = self.tensors.get(tensor)
        if value is None or tensor in self.arriving:
            raise ProtocolError(f"this client has no tensor {tensor}")
        return value

    def admit(self, count: int) -> None:
        """Raise OutOfMemory unless both quotas have room for this many bytes."""
        self.quota.admit(count)
        self._store.quota.admit(count)

    def put(self, tensor: int, value: Value) -> None:
        if tensor in self.tensors:
            self.free(tensor)
        if value.failure is None and value.digest is None and value.producer is None:
            self._charge(value)
        self.tensors[tensor] = value

    def promise(self, tensor: int, spec: Spec, producer: Work) -> Value:
        """A tensor that later steps can name at once."""
        value = Value(spec)
        value.producer, value.holders = producer, 2
        self.put(tensor, value)
        return value

    def fill(self, promised: Value, result: Value) -> None:
        promised.host, promised.buffer, promised.failure = result.host, result.buffer, result.failure
        promised.borrowed, promised.producer = result.borrowed, None
        if result.failure is None:
            self._charge(promised)
        self.release(promised)

    def free(self, tensor: int) -> None:
        value = self.tensors.pop(tensor, None)
        if value is None:
            return
        self.arriving.pop(tensor, None)
        if value.digest is not None:
            for slot in self.slots.values():
                slot.ids = None
            self.lent.append((self.last_serial, value))
            self.return_published()
            return
        if value.holders > 1:
            # The client reuses the tensor's shared memory once this message is settled.
            value.freed_by = self.messages[0]
            value.freed_by.open += 1
        self.release(value)

    def release(self, value: Value) -> None:
        if value.digest is not None:
            return
        value.holders -= 1
        if not value.holders:
            self._add_bytes(-value.nbytes)
            self._store.discard(value)
            if value.freed_by is not None:
                self.settle(value.freed_by)

    def return_published(self) -> None:
        while self.lent and not (self.work and next(iter(self.work)).serial <= self.lent[0][0]):
            self._published.release(self.lent.popleft()[1])

    def free_all(self) -> None:
        self.slots.clear()
        self.structures.clear()
        for tensor in list(self.tensors):
            self.free(tensor)

    def _charge(self, value: Value) -> None:
        value.nbytes = value.spec.nbytes
        self._add_bytes(value.nbytes)

    def _add_bytes(self, count: int) -> None:
        self.stored += count
        self.quota.used += count
        self._store.quota.used += count

    def segment(self, ref: SegmentRef, size: int) -> mmap.mmap:
        """Raises OSError if the memory cannot be mapped."""
        memory = self._segments.get(ref.name)
        if memory is None:
            if self.remote:
                raise OSError("a client that comes over the network has none here")
            memory = self._segments.put(ref.name, map_segment(ref))
        if len(memory) < size:
            raise ProtocolError(f"a segment of {len(memory)} bytes cannot hold {size}")
        return memory

    def unmap(self, name: str) -> None:
        self._segments.discard(name)

    def inspect(self, request: int) -> compute.Inspected:
        own = [value for value in self.tensors.values() if value.digest is None and value.failure is None]
        buffers = [value.buffer for value in own if value.buffer is not None]
        device = self._store.device
        memory = compute.Memory(
            tensors=len(own),
            bytes=sum(value.nbytes for value in own),
            device_bytes=sum(buffer.size for buffer in buffers),
            used_buffers=len(buffers),
            free_buffers=device.pool.free_count if device else 0,
        )
        fallbacks, exact = (tuple(map(compute.Tally._make, c.items())) for c in (self.fallbacks, self.exact_sizes))
        return compute.Inspected(
            request,
            memory,
            self.dispatches,
            self.compiles,
            self.merged_calls,
            self.share.seconds,
            fallbacks,
            plans=self.plans,
            repeated_plans=self.repeated_plans,
            ready_calls=self.ready_calls,
            exact_sizes=exact,
        )
