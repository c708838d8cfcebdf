"""One client, as the owner of its nodes. It joins the parts of this folder, and says when each one acts."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from time import perf_counter

import numpy as np

from tensorbroker._graph import ops
from tensorbroker._graph.nodes import SOURCE, Call, Node
from tensorbroker._graph.origins import Blob, private_copy
from tensorbroker._session.background import BackgroundThread
from tensorbroker._session.collector import Collector
from tensorbroker._session.connection import Connection
from tensorbroker._session.options import Options
from tensorbroker._session.reader import Asked, Reader
from tensorbroker._session.recent import Recent
from tensorbroker._session.recorder import Recorder
from tensorbroker._session.retries import Retries
from tensorbroker._session.sender import Sender
from tensorbroker._session.shared_memory import SHARED_BYTES
from tensorbroker._session.snapshots import Snapshots
from tensorbroker._transport.deadline import Deadline
from tensorbroker._transport.locks import when_free
from tensorbroker_protocol.host.copying import copy_into
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.ops.dtypes import Array, Spec

_MAX_DEPTH = 256


class Session:
    infer = staticmethod(ops.infer)

    def __init__(self, address: str | None, options: Options) -> None:
        self.held: set[Node] = set()
        self.max_depth: float = 0 if options.eager else _MAX_DEPTH
        # NumPy computes this many elements in less time than it takes to record an op and run it elsewhere.
        self.local_limit = 4 * options.host_threshold
        self.exact_sizes: Counter[str] = Counter()
        self.background = BackgroundThread(self._chores)
        self.collector = Collector()
        self.recent = Recent(self.background.nudge)
        self.connection = connection = Connection(address, options, self.background.nudge)
        connection.on_lease = self.background.start
        self._eager = options.eager
        self._sender = Sender(connection)
        self.reader = Reader(connection, self._sender, Retries(connection, self.recent.clear))
        self._snapshots = Snapshots(connection, self.reader)

    def __str__(self) -> str:
        leases = self.connection.leases
        return f"the {leases.last.backend if leases.last else 'new'} client {leases.identity.hex()[:6]}"

    def upload(self, array: Array, spec: Spec) -> Node:
        started = perf_counter()
        node = self.host_copy(array, spec.checked())
        if spec.nbytes >= SHARED_BYTES or self._eager:
            if (recorder := self.connection.recorder) is not None:
                recorder.add("client", f"copy {compute.label(spec)}", started)
            self._sender.send_early(self._sender.backlog.uploaded(spec.nbytes, self.held))
            self.settle(node, at_once=False)
        return node

    def host_copy(self, array: Array, spec: Spec) -> Node:
        """It stays here until work that needs it is sent."""
        connection = self.connection
        if spec.nbytes >= SHARED_BYTES and (
            data := connection.locked(lambda worker: connection.segments.shared(spec), connection.deadline())
        ):
            copy_into(data.array, array)
            return Node(SOURCE, spec, self, data)
        return Node(SOURCE, spec, self, private_copy(array, spec))

    def published(self, spec: Spec, blob: Blob) -> Node:
        connection = self.connection
        handle = when_free(connection.lock, connection.deadline(), connection.staging.published, spec, blob)
        return Node(SOURCE, spec, self, handle)

    def settle(self, node: Node, at_once: bool = True) -> None:
        """Send a node's work without waiting for it, unless the client is eager.

        If it goes `at_once`, the worker computes while the program records what follows.
        """
        if self._eager:
            self.wait([node])
        else:
            self._sender.queue(node, at_once)
            self.background.nudge()
            self._snapshots.consider()

    def note_large(self, node: Node) -> None:
        self._sender.send_early(self._sender.backlog.add(node))

    def call(self, call: Call) -> list[Node]:
        """Start a run of a compiled program."""
        nodes = [Node(SOURCE, spec, self, call, position) for position, spec in enumerate(call.specs)]
        self._sender.start(call, nodes)
        self.background.nudge()
        if self._eager:
            self.wait(nodes)
        self._snapshots.consider()
        return nodes

    def read(self, node: Node, deadline: Deadline, asked: Asked | None = None, writeable: bool = True) -> Array:
        data = self.reader.read(node, deadline, asked)
        if not data.fetched:
            self._snapshots.consider()
        if not writeable:
            return np.asarray(data)
        if (recorder := self.connection.recorder) is None:
            return data.copy()
        started = perf_counter()
        array = data.copy()
        recorder.add("client", "copy the result", started)
        return array

    def wait(self, nodes: Sequence[Node], timeout: float | None = None) -> None:
        self.reader.wait(nodes, self.connection.deadline(timeout))
        self._snapshots.consider()

    def profile(self, recorder: Recorder | None) -> None:
        """Start a profile, or finish one."""
        connection = self.connection
        try:
            if recorder is None:
                self.reader.inspect()
        finally:
            connection.recorder, step = None, compute.Trace(recorder is not None)
            connection.locked(lambda worker: worker.channel.add(step), connection.deadline())
            connection.recorder = recorder

    def close(self) -> None:
        self.connection.interrupt()
        self.collector.stop()
        self.background.stop()
        self.recent.clear()
        self.connection.close()

    def after_fork(self) -> None:
        """Start afresh in a forked child, which has none of the parent's threads."""
        self.background.after_fork()
        self.collector = Collector()
        self.connection.after_fork()
        self._snapshots.after_fork()
        self._sender.held_back = {}
        self.exact_sizes.clear()
        self.reader.round_trips = 0

    def _chores(self) -> bool:
        """What the background thread does at a quiet moment. True while there is more to do."""
        worker, store, keeping = self.connection.worker, self.connection.store, self.recent.tidy()
        if worker is None or worker.channel.broken:
            return keeping
        if store.released:
            with contextlib.suppress(ConnectionError):
                store.transact(store.hold)
        return self._sender.send_leftovers(worker) or keeping
