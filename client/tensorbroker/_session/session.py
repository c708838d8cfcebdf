"""One client, as the owner of its nodes. It joins the parts of this folder, and says when each one acts."""

import contextlib
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from contextvars import copy_context
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tensorbroker._graph import ops
from tensorbroker._graph.local_work import LocalWork
from tensorbroker._graph.nodes import PUBLISHED, SOURCE, Call, Node
from tensorbroker._graph.origins import Blob, HostData, private_copy
from tensorbroker._session.options import Options
from tensorbroker._session.recent import Recent
from tensorbroker._session.recorder import Recorder
from tensorbroker._session.route import Route
from tensorbroker._session.routes import Routes
from tensorbroker._session.shared_memory import SHARED_BYTES
from tensorbroker._session.snapshots import Snapshots
from tensorbroker._session.spread import SpreadCalls, SpreadStreams
from tensorbroker._session.streams import Streams
from tensorbroker._transport.deadline import UNLIMITED, Deadline
from tensorbroker_protocol.host.copying import copy_into
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.ops.dtypes import ITEMSIZE, MAX_RANK, Array, Spec

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

T = TypeVar("T")
_MAX_DEPTH = 256


class Session(Route):
    infer = staticmethod(ops.infer)

    def __init__(self, address: str | None, options: Options) -> None:
        self.held: set[Node] = set()
        self.max_depth: float = 0 if options.eager else _MAX_DEPTH
        # NumPy computes this many elements in less time than it takes to record an op and run it elsewhere.
        self.local = LocalWork(4 * options.host_threshold, lambda: self.connection.leases.current.backend == "cpu")
        self.exact_sizes: Counter[str] = Counter()
        super().__init__(address, options, lambda: self.recent.clear())
        self.recent: Recent = Recent(self.background.nudge)
        self.routes = Routes(self, self.recent.clear)
        self._eager = options.eager
        self._threads: ThreadPoolExecutor | None = None
        self._snapshots = Snapshots(self.connection, self.reader, self.sender.may_wait)
        self._spread_calls, self._spread_streams = SpreadCalls(self.routes), SpreadStreams(self.routes)

    def __str__(self) -> str:
        leases = self.connection.leases
        return f"the {leases.last.backend if leases.last else 'new'} client {leases.identity.hex()[:6]}"

    def upload(self, array: Array, spec: Spec) -> Node:
        # Only its rank could be at fault in a spec that is so small.
        if 0 < array.size * ITEMSIZE[spec.dtype] < SHARED_BYTES and array.ndim <= MAX_RANK and not self._eager:
            return Node(SOURCE, spec, self, private_copy(array, spec))
        started = perf_counter()
        node = self.host_copy(array, spec.checked())
        if (recorder := self.connection.recorder) is not None:
            recorder.add("client", f"copy {compute.label(spec)}", started)
        if spec.nbytes or self._eager:
            self.sender.send_early(self.sender.backlog.uploaded(spec.nbytes, self.held))
            self.settle(node, flush=False)
        return node

    def host_copy(self, array: Array, spec: Spec) -> Node:
        """It stays here until work that needs it is sent."""
        if spec.nbytes < SHARED_BYTES:
            return Node(SOURCE, spec, self, private_copy(array, spec))
        data = self.connection.segments.shared(spec) or HostData(np.empty(spec.shape, spec.dtype))
        copy_into(data.array, array)
        return Node(SOURCE, spec, self, data)

    def published(self, spec: Spec, blob: Blob) -> Node:
        return Node(PUBLISHED, spec, self, self.connection.published(spec, blob))

    def settle(self, node: Node, flush: bool = True) -> None:
        """Send a node's work without waiting for it, unless the client is eager."""
        if self._eager:
            self.wait([node])
        else:
            self.sender.send([node], flush)
            self.background.nudge()
            self._snapshots.consider()

    def note_large(self, node: Node) -> None:
        if nodes := self.sender.backlog.add(node):
            self.sender.send_early(nodes)
            self.background.nudge()

    def call(self, call: Call) -> list[Node]:
        """Start a run of a compiled program."""
        nodes = self.outputs(call)
        if self._eager:
            self.wait(nodes)
            return nodes
        if self.sender.start(call, nodes, self.routes.is_spreading and self._spread_calls.before(call)):
            self._snapshots.consider()
        if not self.background.nudged:
            self.background.nudge()
        return nodes

    def read(self, node: Node, timeout: float | None, writeable: bool) -> Array:
        reader = self._spread_calls if self.routes.is_spreading else self.reader
        data = reader.read(node, self.connection.deadline(timeout))
        if not data.fetched:
            self._snapshots.consider()
        if not self.background.nudged:
            self.background.nudge()  # to hear the broker's advice
        return self._as_array(data, writeable)

    def read_async(self, node: Node, timeout: float | None, writeable: bool) -> Coroutine[Any, Any, Array]:
        seconds = self.connection.options.timeout if timeout is None else timeout
        self.background.nudge()  # in case the loop leaves the read unsent, and for a snapshot
        reads = self._spread_calls if self.routes.is_spreading else self.async_reads
        return reads.start(node, seconds, writeable)

    def streams_for_one(self) -> Streams | SpreadStreams:
        """What a new stream is to be made and read with."""
        self.routes.listen()
        self.background.nudge()
        return self._spread_streams if self.routes.is_spreading else self.streams

    async def on_thread(self, work: Callable[[], T], limit: Deadline = UNLIMITED) -> T:
        """For work that waits for the pool. The loop's own executor stays free, however long the pool is away.

        At the `limit` the caller gets its Timeout, though the work may go on.
        """
        import asyncio  # it is slow to import, and whoever awaits this has it already
        from concurrent.futures import ThreadPoolExecutor

        def in_time() -> T:
            deadline.slice()  # which raises if the timeout has passed in the queue
            return context.run(work)

        deadline, context = self.connection.deadline(limit.seconds), copy_context()
        self._threads = self._threads or ThreadPoolExecutor(thread_name_prefix="tensorbroker")
        try:
            async with asyncio.timeout(limit.left()) as timer:
                return await asyncio.get_running_loop().run_in_executor(self._threads, in_time)
        except TimeoutError:
            if timer.expired():
                raise limit.timeout() from None
            raise

    def wait(self, nodes: Sequence[Node], timeout: float | None = None) -> None:
        deadline = self.connection.deadline(timeout)
        if self.routes.is_spreading:
            self._spread_calls.bring(nodes, deadline)
        self.reader.wait(nodes, deadline)
        self._snapshots.consider()

    def profile(self, recorder: Recorder | None) -> None:
        """Start a profile, or finish one."""
        connection = self.connection
        try:
            if recorder is None:
                self.reader.inspect()
        finally:
            connection.recorder, step = None, compute.Trace(recorder is not None)
            connection.locked(connection.deadline(), lambda worker: worker.channel.add(step))
            connection.recorder = recorder

    def close(self) -> None:
        self.connection.interrupt()
        self.routes.close()
        self._threads = None  # whose threads end once it is dropped
        self.recent.clear()
        super().close()

    def after_fork(self) -> None:
        super().after_fork()
        self.routes.after_fork()
        self._threads = None
        self._snapshots.after_fork()
        self.exact_sizes.clear()

    def _chores(self) -> bool:
        keeping, store = self.recent.tidy(), self.connection.store
        is_sending = super()._chores()
        if store.released and (worker := self.connection.worker) is not None and not worker.channel.broken:
            with contextlib.suppress(ConnectionError):
                store.transact(store.hold)
        return self.routes.tidy() or is_sending or keeping

    def _after_sending(self) -> None:
        self._snapshots.consider()
