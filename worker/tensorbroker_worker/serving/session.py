"""One client's state on the worker. Its ids mean nothing outside it, so no client can name another's."""

from collections import deque
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, NamedTuple

from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.messages.control import Terms
from tensorbroker_worker.loop.tracing import Trace
from tensorbroker_worker.scheduling.calls import Caller
from tensorbroker_worker.scheduling.memory import Memory, Quota, Value
from tensorbroker_worker.scheduling.shares import Share
from tensorbroker_worker.serving.handles import Handles
from tensorbroker_worker.serving.mappings import Mappings
from tensorbroker_worker.serving.order import Order
from tensorbroker_worker.serving.principals import Account, KeyQuota, KeyShare
from tensorbroker_worker.serving.published import Published
from tensorbroker_worker.serving.replies import Replies, Send
from tensorbroker_worker.serving.tensors import Tensors
from tensorbroker_worker.serving.work import Work

_READABLE_DIGESTS = 2**14

Waiting = Coroutine[Any, Any, None] | None  # a step that returns a coroutine holds up the steps after it


class Services(NamedTuple):
    """What all of a worker's sessions share."""

    memory: Memory
    published: Published
    traces: Mapping[Share, Trace]
    send: Send
    unsent: dict[Replies, None]
    wake: Callable[["Session"], None]  # has its steps and its work looked at again
    remote: bool


class Session(Caller):
    def __init__(self, token: bytes, terms: Terms, account: Account | None, services: Services) -> None:
        if account is None:
            super().__init__(Share(terms.weight), Quota(terms.memory_limit, "this client"))
        else:
            share = KeyShare(account, terms.weight, lambda: self.serving)
            super().__init__(share, KeyQuota(account, terms.memory_limit))
        memory, published, self._traces, send, unsent, self._wake, remote = services
        self.token, self.terms, self.account = token, terms, account
        self.peers: list[bytes] = []
        self.steps: deque[Any] = deque()  # that have come, and have not been taken
        self.closed = self.blocked = self.advancing = self.woken = False
        self.replies = Replies(send, unsent)
        self.readable: Cache[str, bool] = Cache(_READABLE_DIGESTS)  # the digests that the store has let its key use
        self.handles = Handles()
        self.stateless: dict[Work, None] = {}  # its unfinished calls that are not in its order
        self.streams: dict[int, Any] = {}  # that have not ended, by their numbers
        self.last_used = 0.0  # when its last message came
        self.mappings = Mappings(remote)
        self.order = Order(self.quota, memory.quota)
        self.tensors = Tensors(memory, published, self.quota, self.order, self.replies)

    @property
    def serving(self) -> bool:
        has_work = bool(self.steps or self.order.work or self.stateless or self.blocked)
        return has_work or any(stream.is_active for stream in self.streams.values())

    def warn(self, reason: str, remedy: str) -> None:
        self.replies.tell(compute.FellBack(reason, remedy))

    def add(self, work: Work) -> None:
        """Give a piece of work its place in the order."""
        for value in work.held:
            self.tensors.hold(value)
        self.order.add(work)

    def end(self, work: Work, results: Mapping[int, Value] | None = None) -> None:
        """Finish a piece of work. A run has `results`, and no answer of its own."""
        order = self.order
        if work.is_stateless:
            work.finished = True
            del self.stateless[work]
        else:
            self._end_in_order(work, results)
        if self._traces and work.name and (trace := self._traces.get(self.share)):
            trace.add("worker", work.name, work.arrival, request=work.request)
        if self.steps or order.unblocked or order.deferred or self.closed:
            self._wake(self)

    def _end_in_order(self, work: Work, results: Mapping[int, Value] | None) -> None:
        tensors = self.tensors
        if results is not None:
            for position, value in work.made.items():
                tensors.fill(value, results[position])
            self.replies.settle(work.debt)
        self.order.end(work)
        for value in work.held:
            tensors.release(value)

    def free_all(self) -> None:
        self.handles.clear()
        self.mappings.by_name.clear()
        for tensor in list(self.tensors.by_id):
            self.tensors.free(tensor)

    def inspect(self, request: int) -> compute.Inspected:
        counters = (self.fallbacks, self.exact_sizes, self.unpacked)
        fallbacks, exact, unpacked = (tuple(map(compute.Tally._make, counter.items())) for counter in counters)
        return compute.Inspected(
            request,
            self.tensors.usage(),
            self.dispatches,
            self.compiles,
            self.merged_calls,
            self.share.seconds,
            fallbacks,
            plans=self.plans,
            repeated_plans=self.repeated_plans,
            ready_calls=self.ready_calls,
            exact_sizes=exact,
            packed_calls=self.packed_calls,
            unpacked=unpacked,
            generated_tokens=self.generated_tokens,
            reused_tokens=self.reused_tokens,
            preemptions=self.preemptions,
            cache_bytes=self.cache_bytes,
        )
