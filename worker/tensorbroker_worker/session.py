"""One client's state on the worker. Its ids mean nothing outside it, so no client can name another's."""

import mmap
import socket
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from tensorbroker_protocol import compute
from tensorbroker_protocol.control import Terms
from tensorbroker_protocol.errors import ProtocolError
from tensorbroker_protocol.shared_memory import SegmentRef, map_segment
from tensorbroker_worker.cache import Cache
from tensorbroker_worker.engine import Program
from tensorbroker_worker.lanes import Job
from tensorbroker_worker.principals import Account, KeyQuota, KeyShare
from tensorbroker_worker.published import Published
from tensorbroker_worker.scheduler import Share
from tensorbroker_worker.store import Quota, Store, Value

_MAPPED_SEGMENTS = 64

Send = Callable[[bytes, bytes, Any], bool]


class Session:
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
        self.token = token
        self.terms = terms
        self.account = account
        self.remote = remote
        if account is None:
            self.share = Share(terms.weight)
            self.quota = Quota(terms.memory_limit, "this client")
        else:
            self.share = KeyShare(account, terms.weight, lambda: self.serving)
            self.quota = KeyQuota(account, terms.memory_limit)
        self.tensors: dict[int, Value] = {}
        self.programs: dict[int, Program] = {}
        self.routes: dict[tuple[int, bytes, tuple[int, ...]], Any] = {}  # by a fetch's slot, scalars and inputs
        self.arriving: dict[int, int] = {}  # uploads in chunks: the bytes still to come

        self.steps: deque[Any] = deque()
        self.step: Any = None  # the one in progress
        self.job: Job | None = None
        self.serving = False
        self.isolated = False
        self.closed = False
        self.debts: deque[int] = deque()  # the credit that each unanswered message holds
        self.debt = 0

        self.peers: list[bytes] = []
        self.listener: bytes | None = None
        self.shortcut: socket.socket | None = None
        self.by_shortcut = False  # did the last message come that way?
        self.requests = self.dispatches = self.compiles = self.merged_calls = 0
        self.fallbacks: Counter[str] = Counter()

        self._store = store
        self._published = published
        self._send = send
        self._segments: Cache[str, mmap.mmap] = Cache(_MAPPED_SEGMENTS)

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

    def answer(self, record: Any, frame: Any = None) -> None:
        self.requests += 1
        if self.debts:
            self.debt -= self.debts.popleft()
        self.tell(record, frame)

    def get(self, tensor: int) -> Value:
        value = self.tensors.get(tensor)
        if value is None or tensor in self.arriving:
            raise ProtocolError(f"this client has no tensor {tensor}")
        return value

    def admit(self, count: int) -> None:
        """Raise OutOfMemory unless both quotas have room for this many bytes."""
        for quota in (self.quota, self._store.quota):
            quota.take(count)
            quota.used -= count

    def charge(self, count: int) -> None:
        self.quota.used += count
        self._store.quota.used += count

    def put(self, tensor: int, value: Value) -> None:
        if tensor in self.tensors:
            self.free(tensor)
        if value.failure is None and value.digest is None:
            value.nbytes = value.spec.nbytes
            self.charge(value.nbytes)
        self.tensors[tensor] = value

    def free(self, tensor: int) -> None:
        value = self.tensors.pop(tensor, None)
        if value is None:
            return
        self.arriving.pop(tensor, None)
        if value.digest is not None:
            self.routes.clear()
            self._published.release(value.digest)
        else:
            self.charge(-value.nbytes)
            self._store.discard(value)

    def free_all(self) -> None:
        for tensor in list(self.tensors):
            self.free(tensor)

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

    def record(self, job: Job) -> None:
        self.dispatches += job.dispatches
        self.compiles += job.compiles
        for reason in job.fallbacks:
            if reason not in self.fallbacks:
                self.tell(compute.FellBack(reason))
            self.fallbacks[reason] += 1
            job.lanes.counters.fallbacks[reason] += 1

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
        tallies = tuple(compute.Tally(*item) for item in self.fallbacks.items())
        return compute.Inspected(
            request, memory, self.dispatches, self.compiles, self.merged_calls, self.share.seconds, tallies
        )
