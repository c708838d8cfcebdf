"""One lease, with the parts that send work on it and take the answers."""

from collections.abc import Callable
from time import perf_counter
from weakref import ref

import numpy as np

from tensorbroker._graph.nodes import SOURCE, Call, Node
from tensorbroker._graph.origins import HostData
from tensorbroker._session.async_reads import AsyncReads
from tensorbroker._session.background import BackgroundThread
from tensorbroker._session.connection import Connection
from tensorbroker._session.options import Options
from tensorbroker._session.reader import Reader
from tensorbroker._session.retries import Retries
from tensorbroker._session.sender import Sender
from tensorbroker._session.streams import Streams
from tensorbroker_protocol.ops.dtypes import Array


class Route:
    """A session is its client's first route, or home, where its tensors are. `spread.py` opens further ones."""

    def __init__(
        self,
        address: str | None,
        options: Options,
        spare_memory: Callable[[], object],
        home: Connection | None = None,
    ) -> None:
        self.background = BackgroundThread(self._chores)
        self.connection = connection = Connection(address, options, self.background.nudge, home)
        connection.on_lease.append(self.background.start)
        self.sender = Sender(connection, self._catch_up_soon)
        retries = Retries(connection, spare_memory)
        self.reader = Reader(connection, self.sender, retries)
        self.streams = Streams(connection, retries)
        self.async_reads = AsyncReads(connection, self.sender, self.reader, self._as_array)

    def outputs(self, call: Call) -> list[Node]:
        """Give a new call its nodes."""
        if len(call.specs) == 1:
            nodes = [Node(SOURCE, call.specs[0], self, call, 0)]
            call.outputs = (ref(nodes[0]),)
            call.fetchable = call.small or (self.connection.segments.enabled and call.is_stateless())
        else:
            nodes = [Node(SOURCE, spec, self, call, position) for position, spec in enumerate(call.specs)]
            call.outputs, call.fetchable = list(map(ref, nodes)), call.small
        return nodes

    def close(self) -> None:
        self.connection.interrupt()
        self.async_reads.stop()
        self.streams.stop()
        self.background.stop()
        self.connection.close()

    def after_fork(self) -> None:
        """Start afresh in a forked child, which has none of the parent's threads."""
        self.background.after_fork()
        self.connection.after_fork()
        self.sender.after_fork()
        self.async_reads.after_fork()
        self.streams.after_fork()
        self.reader.round_trips = 0

    def _as_array(self, data: HostData, writeable: bool) -> Array:
        if not writeable:
            return np.asarray(data)
        if (recorder := self.connection.recorder) is None:
            return data.copy()
        started = perf_counter()
        array = data.copy()
        recorder.add("client", "copy the result", started)
        return array

    def _catch_up_soon(self) -> None:
        self.background.start()  # which a route without a lease has yet to do
        self.background.nudge()

    def _chores(self) -> bool:
        """What the background thread does at a quiet moment. True while there is more to do."""
        self.async_reads.take_over()
        while self.sender.send_next_deferred():
            self._after_sending()
        if (worker := self.connection.worker) is None or worker.channel.broken:
            return False
        self._after_sending()
        return self.sender.send_leftovers(worker)

    def _after_sending(self) -> None:
        """For a session, whose history has then grown."""
