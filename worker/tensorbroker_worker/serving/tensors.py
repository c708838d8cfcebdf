"""One client's tensors, by the ids that it gave them, and the bytes that it is charged for them."""

from tensorbroker_protocol.errors import ProtocolError
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_worker.scheduling.memory import Memory, Quota, Value
from tensorbroker_worker.serving.order import Order
from tensorbroker_worker.serving.published import Published
from tensorbroker_worker.serving.replies import Replies
from tensorbroker_worker.serving.work import Work


class Tensors:
    def __init__(self, memory: Memory, published: Published, quota: Quota, order: Order, replies: Replies) -> None:
        self.by_id: dict[int, Value] = {}
        self.arriving: dict[int, int] = {}  # uploads in chunks: the bytes still to come
        self._memory, self._published, self._quota = memory, published, quota
        self._order, self._replies = order, replies

    def get(self, tensor: int) -> Value:
        value = self.by_id.get(tensor)
        if value is None or tensor in self.arriving:
            raise ProtocolError(f"this client has no tensor {tensor}")
        return value

    def admit(self, count: int) -> None:
        """Raise OutOfMemory unless both quotas have room for this many bytes."""
        self._quota.admit(count)
        self._memory.quota.admit(count)

    def put(self, tensor: int, value: Value) -> None:
        if tensor in self.by_id:
            self.free(tensor)
        if value.failure is None and value.digest is None and value.producer is None:
            self._charge(value)
        self.by_id[tensor] = value

    def promise(self, tensor: int, spec: Spec, producer: Work) -> Value:
        """A tensor that later steps can name at once."""
        value = Value(spec)
        value.producer, value.references = producer, 2
        self.put(tensor, value)
        return value

    def fill(self, promised: Value, result: Value) -> None:
        promised.host, promised.buffer, promised.failure = result.host, result.buffer, result.failure
        promised.borrowed, promised.producer = result.borrowed, None
        if result.failure is None:
            self._charge(promised)
        self.release(promised)

    def free(self, tensor: int) -> None:
        value = self.by_id.pop(tensor, None)
        if value is None:
            return
        self.arriving.pop(tensor, None)
        if value.digest is None and value.references > 1:
            # The client reuses the tensor's shared memory once this message is settled.
            value.freed_by = self._replies.debts[0]
            value.freed_by.open += 1
        self.release(value)

    def hold(self, value: Value) -> None:
        """Keep a tensor until `release`, even if it is freed. All sessions share a published one, and its count."""
        if value.digest is not None:
            self._published.acquire(value.digest, value.spec)
        else:
            value.references += 1

    def release(self, value: Value) -> None:
        if value.digest is not None:
            self._published.release(value)
            return
        value.references -= 1
        if not value.references:
            self._add_bytes(-value.nbytes)
            self._memory.discard(value)
            if value.freed_by is not None:
                self._replies.settle(value.freed_by)

    def usage(self) -> compute.Memory:
        own = [value for value in self.by_id.values() if value.digest is None and value.failure is None]
        buffers = {value.buffer for value in own if value.buffer is not None}
        return compute.Memory(
            tensors=len(own),
            bytes=sum(value.nbytes for value in own),
            device_bytes=sum(buffer.size for buffer in buffers),
            used_buffers=len(buffers),
            free_buffers=self._memory.device_usage().free_buffers,
        )

    def _charge(self, value: Value) -> None:
        value.nbytes = value.spec.nbytes
        self._add_bytes(value.nbytes)

    def _add_bytes(self, count: int) -> None:
        self._order.stored += count
        self._quota.used += count
        self._memory.quota.used += count
