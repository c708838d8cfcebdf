"""Sends each stateless call, and each new stream, by the route with the least work outstanding.

A call that leaves home is copied, with nodes of the other route's, and the value that is read there becomes its
own node's. The call itself stays as it was, so the home can still run it: if the other fails, or an op needs it.
"""

from collections.abc import Coroutine, Sequence
from typing import Any, NamedTuple

from tensorbroker._graph.nodes import SOURCE, Call, Node
from tensorbroker._graph.origins import HostData, Program
from tensorbroker._session.reader import known_value
from tensorbroker._session.routes import Load, Routes
from tensorbroker._session.streams import Stream
from tensorbroker._transport.deadline import Deadline
from tensorbroker_protocol.errors import Timeout
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.ops.dtypes import Array

# A result that no one has asked for yet may be meant for ops at home, and a larger one would be slow to bring.
_AHEAD_BYTES = 2**24
_TAIL_BYTES = 256  # by which a prompt is known again
_PREFIX_STREAMS = 2  # a chat goes back to the worker that has its prefix, unless that has this many streams more


class _Copy(NamedTuple):
    load: Load
    nodes: list[Node | None]  # by position, until they have been read


class SpreadCalls:
    """It stands in for a route's `Reader` and `AsyncReads`."""

    def __init__(self, routes: Routes) -> None:
        self._routes = routes
        self._home = routes.home.route

    def before(self, call: Call) -> bool:
        """For a new call. True if it may go to any worker, so that it is to wait for its read or the next call."""
        self._send_ahead(call.inputs, self._home.connection.deadline())
        return _host_inputs(call) is not None

    def read(self, node: Node, deadline: Deadline) -> HostData:
        self.bring([node], deadline, node)
        return self._read(node, deadline)

    def bring(self, nodes: Sequence[Node], deadline: Deadline, but: Node | None = None) -> None:
        """Before a wait for these nodes, fetch the results that they need from the further routes."""
        self._send_ahead(nodes, deadline)
        if not any(load.kept for load in self._routes.loads):
            return
        unvisited, seen = list(nodes), set(nodes)
        while unvisited:
            node = unvisited.pop()
            sources = node.operands
            if type(call := node.payload) is Call:
                sources = call.inputs
                if call.copy is not None and node is not but:
                    self._read(node, deadline)
            unvisited += (new := set(sources) - seen)
            seen |= new

    def start(self, node: Node, seconds: float | None, writeable: bool) -> Coroutine[Any, Any, Array]:
        deadline = Deadline(seconds)
        self._send_ahead([node], deadline)
        load, there, call = self._place(node)
        started = _Started(load.route.async_reads.start(there, seconds, writeable))
        if load.route is not self._home:
            load.route.background.nudge()

        async def result() -> Array:
            try:
                array = await started.read
            except Exception as error:
                if call is None or not self._leaves_to_home(load, call, error):
                    raise
                try:
                    return await self._home.async_reads.start(node, deadline.left(), writeable)
                except Timeout:
                    raise deadline.timeout() from None
            finally:
                load.reads.discard(node)
            if call is not None and (data := known_value(there)) is not None:
                self._adopt(node, call, data)
            return array

        return result()

    def _read(self, node: Node, deadline: Deadline) -> HostData:
        load, there, call = self._place(node)
        try:
            if call is not None:
                try:
                    return self._adopt(node, call, load.route.reader.read(there, deadline))
                except Exception as error:
                    if not self._leaves_to_home(load, call, error):
                        raise
            return self._home.reader.read(node, deadline)
        finally:
            load.reads.discard(node)

    def _place(self, node: Node) -> tuple[Load, Node, Call | None]:
        """Begin a read. Returns its route, the node to read there, and the call if that is not at home."""
        load, there, call = self._routes.home, node, None
        if type(payload := node.payload) is Call:
            copy: _Copy | None = payload.copy or self._choose(payload)
            if copy is not None and (twin := copy.nodes[node.attrs]) is not None:
                load, there, call = copy.load, twin, payload
        load.reads.add(node)
        load.ahead.discard(node)
        return load, there, call

    def _choose(self, call: Call) -> _Copy | None:
        """None if it stays at home."""
        routes = self._routes
        # One that is awaited already is on its way, and a profile shows one worker.
        if call.awaited or self._home.connection.recorder is not None or (inputs := _host_inputs(call)) is None:
            return None
        if (load := routes.least(call.program, _work_for_call)) is routes.home:
            return None
        nodes = [Node(SOURCE, spec, load.route, data) for spec, data in inputs]
        twin = Call(call.program, call.scalars, nodes, call.specs, call.small, call.sizes, call.explain)
        call.copy = copy = _Copy(load, [*load.route.outputs(twin)])
        call.awaited = True  # so that the home does not send it
        return copy

    def _send_ahead(self, needed: Sequence[Node], deadline: Deadline) -> None:
        """Start this thread's last call, unless what it does next reads that."""
        nodes = self._home.sender.kept_back()
        if not nodes or type(call := nodes[0].payload) is not Call or any(node.readers > 0 for node in nodes):
            return
        if any(node.payload is call for node in needed) or sum([x.nbytes for x in call.specs]) > _AHEAD_BYTES:
            return
        load, sent = self._routes.home, nodes
        if (copy := self._choose(call)) is not None:
            load, sent = copy.load, [twin for twin in copy.nodes if twin is not None]
            load.kept.update(nodes)
        elif _host_inputs(call) is None:
            return
        load.ahead.add(nodes[0])
        load.route.sender.send_early(sent, deadline)
        load.route.background.nudge()

    def _adopt(self, node: Node, call: Call, data: HostData) -> HostData:
        data.fetched = True
        with self._home.connection.staging.graph_lock:
            if node.payload is call:
                node.become(data, node.attrs)
        if (copy := call.copy) is not None:
            copy.nodes[node.attrs] = None
            copy.load.kept.discard(node)
            copy.load.route.background.nudge()
        return data

    def _leaves_to_home(self, load: Load, call: Call, error: Exception) -> bool:
        if leaves := self._routes.leaves_to_home(load, call.program, error):
            call.copy = None
        return leaves


class _Started:
    """A read that may never be awaited, if its caller's task is cancelled before it runs."""

    def __init__(self, read: Coroutine[Any, Any, Array]) -> None:
        self.read = read

    def __del__(self) -> None:
        self.read.close()


class SpreadStreams:
    """It stands in for a route's `Streams`."""

    def __init__(self, routes: Routes) -> None:
        self._routes = routes
        self._loads: dict[Stream, Load] = {}

    def new(self, program: Program, opening: compute.Generate, deadline: Deadline) -> Stream:
        prompt, routes = opening.tokens, self._routes

        def work(load: Load) -> tuple[int, int]:
            has_prefix = any(
                end < len(prompt) and prompt.endswith(tail, 0, end) for end, tail in list(load.prompts)
            )
            return len(load.streams) - _PREFIX_STREAMS * has_prefix, load.calls

        load = routes.home if routes.home.route.connection.recorder is not None else routes.least(program, work)
        load.prompts.append((len(prompt), prompt[-_TAIL_BYTES:]))
        stream = load.route.streams.new(program, opening, deadline)
        self._loads[stream] = load
        load.streams.add(stream)
        return stream

    def take(self, stream: Stream) -> int:
        return self._loads[stream].route.streams.take(stream)

    def wait(self, stream: Stream) -> bool:
        try:
            return self._loads[stream].route.streams.wait(stream)
        except Exception as error:
            if not self._goes_home(stream, error):
                raise
        return self.wait(stream)

    async def wait_async(self, stream: Stream) -> bool:
        try:
            return await self._loads[stream].route.streams.wait_async(stream)
        except Exception as error:
            if not self._goes_home(stream, error):
                raise
        return await self.wait_async(stream)

    def close(self, stream: Stream) -> None:
        """A finaliser may call it."""
        load = self._loads.pop(stream)
        load.streams.discard(stream)
        load.route.streams.close(stream)
        if load.is_retired:
            self._routes.home.route.background.nudge()

    def _goes_home(self, stream: Stream, error: Exception) -> bool:
        load, home = self._loads[stream], self._routes.home
        is_free = stream.error is not None or load.route.connection.closed
        if leaves := is_free and self._routes.leaves_to_home(load, stream.program, error):
            load.streams.discard(stream)
            load.route.streams.release(stream)
            self._loads[stream] = home
            home.streams.add(stream)
        return leaves


def _work_for_call(load: Load) -> tuple[int, int]:
    return load.calls + len(load.streams), 0


def _host_inputs(call: Call) -> list[tuple[Any, HostData]] | None:
    """A stateless call's inputs, with their specs. None if it reads a tensor that the program holds."""
    inputs = []
    for node in call.inputs:
        data = node.payload
        # A function's small constant has been given an id, once a run at home has read it.
        if (origin := node.origin) is not None and node.spec.nbytes < compute.INLINE_BYTES:
            data = origin.data
        if node.tensors or not isinstance(data, HostData):
            return None
        inputs.append((node.spec, data))
    return inputs if call.results is None else None  # which another thread sets before it drops the inputs
