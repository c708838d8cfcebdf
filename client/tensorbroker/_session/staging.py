"""Turns nodes into tensors on the worker: it gives them ids and lineage, and queues their runs and frees."""

import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate, count
from operator import attrgetter
from weakref import ref

from tensorbroker._graph.nodes import Call, Node, are_small, bind_published, pending
from tensorbroker._graph.origins import Blob, HostData, Origin, RemoteValue, Run, program_of
from tensorbroker._graph.structure import describe
from tensorbroker._session.shared_memory import SHARED_BYTES
from tensorbroker._session.worker_state import WorkerState
from tensorbroker._transport.deadline import Deadline
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.ops.dtypes import Spec

_NODES_PER_RUN = 4096
_OPERANDS_PER_RUN = 2**14
_NARROW_NODES = 16  # too few to have that many
_FREES_AT_ONCE = 2**19  # well within what one message holds
_spec_of = attrgetter("spec")


class Staging:
    """A method that takes a worker is called under the connection's lock. Any thread may call the others."""

    def __init__(self, on_drop: Callable[[], None]) -> None:
        self._on_drop = on_drop
        self.live: dict[int, Origin] = {}
        self.dropped: deque[int] = deque()
        self.new_runs = self.new_bytes = 0  # since the history was last measured
        # For turning nodes into calls, and calls into results. No one waits for the pool while holding it.
        self.graph_lock = threading.RLock()
        self.ids = count(1)

    def published(self, spec: Spec, blob: Blob, drop: Callable[[int], None]) -> RemoteValue:
        remote = RemoteValue(origin := Origin(next(self.ids), spec, blob=blob), drop)
        self.live[origin.id] = origin
        return remote

    def bundle(self, targets: Sequence[Node]) -> list[Call]:
        """Make calls of the pending work behind the targets. Their outputs are what can still be reached."""
        calls = []
        with self.graph_lock:
            if len(targets) == 1 and targets[0].depth == 1:
                return [_call_of([*targets], targets)]  # one op alone, as a small read often has
            for start in range(0, len(targets), _NODES_PER_RUN):
                some = targets[start : start + _NODES_PER_RUN]
                while nodes := pending(some):
                    calls.append(_call_of(nodes, some))
        return calls

    def finish(self, call: Call, results: Sequence[RemoteValue | HostData]) -> bool:
        """Have a call's outputs stand for its results. False if it had results already, which it keeps."""
        with self.graph_lock:
            if is_first := call.results is None:
                call.results, call.inputs = results, ()
            assert call.results is not None
            for output, result in zip(call.outputs, call.results):
                if (node := output()) is not None and node.payload is call:
                    node.become(result, node.attrs)
        return is_first

    def stage(
        self, worker: WorkerState, targets: Sequence[Node], deadline: Deadline, room: int = 0
    ) -> list[Origin]:
        """Queue the work behind the targets. If they are a run's inputs, it may enclose `room` bytes of them."""
        unbundled = [node for node in targets if node.serial]
        for call in self.bundle(unbundled) if unbundled else ():
            self._queue(worker, call, deadline)
        origins = []
        for node in targets:
            if type(payload := node.payload) is RemoteValue:
                origins.append(payload.origin)
                continue
            if type(payload) is Call:
                self._queue(worker, payload, deadline)
            if isinstance(data := node.payload, HostData):
                self.new_bytes += data.array.nbytes
                if data.array.nbytes < room and not node.tensors and node.readers <= 0:
                    room -= data.array.nbytes
                    origins.append(Origin(next(self.ids), node.spec, data, is_enclosed=True))
                    continue
                remote = self._remote(Origin(next(self.ids), node.spec, data, confirmed=data.fetched))
                node.become(remote, node.attrs)
            assert type(node.payload) is RemoteValue
            origins.append(node.payload.origin)
        return origins

    def fetch(
        self, worker: WorkerState, call: Call, target: HostData | None, patience: Deadline, deadline: Deadline
    ) -> int:
        """Ask for a call's values in one request, and return its number, or 0 if the call has results by now.

        Host arrays that no tensor holds and nothing else reads go along, and get no id.
        """
        nodes = call.inputs
        if call.results is not None:
            return 0
        inputs: list[int | bytes | compute.SegmentRef] = []
        pins = [] if target is None else [target]
        room = SHARED_BYTES
        channel = worker.channel
        for node in nodes:
            payload = node.payload
            if isinstance(payload, HostData) and not node.tensors and node.readers <= 0:
                if (size := payload.array.nbytes) <= room:
                    room -= size
                    inputs.append(payload.array.tobytes())
                    continue
                if channel.shared_memory and (segment := payload.ref()):
                    inputs.append(segment)
                    pins.append(payload)
                    continue
            if type(payload) is not RemoteValue or (origin := payload.origin).id not in worker.resident:
                (origin,) = self.stage(worker, [node], patience)
                worker.provide([origin], patience)
            inputs.append(origin.id)
        channel.wait_for_credit(patience)
        handle = worker.programs.handle(call.program)
        if pins:
            channel.pins += pins
        where = None if target is None else target.ref()
        timeout = None if deadline.seconds is None else deadline.left()
        request = compute.Call(channel.sent + 1, handle, tuple(inputs), call.sizes, where, timeout, call.scalars)
        size = SHARED_BYTES - room + len(call.scalars)
        if target is not None:
            size += min(target.array.nbytes, compute.REQUEST_COST)  # which bounds the segments that are in flight
        return channel.ask(request, size)

    def release(self, worker: WorkerState) -> None:
        ids: list[int] = []
        while self.dropped and len(ids) < _FREES_AT_ONCE:
            ids.append(self.dropped.popleft())
            self.live.pop(ids[-1], None)
        worker.free(ids)
        worker.programs.forget(ids)

    def drop(self, tensor: int) -> None:
        """This can run on any thread, in the middle of anything, so it only leaves a note."""
        self.dropped.append(tensor)
        self._on_drop()

    def _queue(self, worker: WorkerState, last: Call, deadline: Deadline) -> None:
        """Queue a call's run, after those of the unsent calls that it reads. There may be any number in a chain."""
        calls = [last]
        while calls:
            call = calls[-1]
            nodes = call.inputs  # before `results`, since another thread's answer sets those and then drops these
            if (results := call.results) is not None:
                self.finish(calls.pop(), results)  # an interrupt may have left some of its outputs without theirs
            elif earlier := [payload for node in nodes if type(payload := node.payload) is Call]:
                deadline.slice()  # an event loop, which has no time to give, leaves a chain to a thread
                calls += reversed(dict.fromkeys(earlier))  # once each, for all of their outputs
            else:
                self._queue_run(worker, calls.pop(), nodes, deadline)

    def _queue_run(self, worker: WorkerState, call: Call, nodes: Sequence[Node], deadline: Deadline) -> None:
        inputs = self.stage(worker, nodes, deadline, compute.INLINE_BYTES if call.program.merge else 0)
        # While the call is unsent it keeps its inputs, so it can be tried again if this has to give up.
        worker.provide(inputs, deadline)
        origins = [Origin(next(self.ids), spec) for spec in call.specs]
        ids = tuple([origin.id for origin in origins])
        run = Run(call.program, call.scalars, inputs, ids, call.sizes, call.explain)
        for origin in origins:
            origin.run = run
        self.new_runs += 1
        if self.finish(call, list(map(self._remote, origins))):
            worker.start(run, origins, deadline)

    def _remote(self, origin: Origin) -> RemoteValue:
        remote = RemoteValue(origin, self.drop)
        self.live[origin.id] = origin
        return remote


def _call_of(nodes: list[Node], targets: Sequence[Node]) -> Call:
    """One call of these pending nodes, or of as many as a run holds."""
    if len(nodes) > _NARROW_NODES:
        del nodes[_NODES_PER_RUN:]
        del nodes[bisect_right([*accumulate([len(node.operands) for node in nodes])], _OPERANDS_PER_RUN) :]
    description = describe(nodes)
    if len(nodes) > 1:
        wanted = {nodes[-1], *targets}
        nodes = [node for node in nodes if node.tensors or node.readers > 0 or node in wanted]
    specs = [*map(_spec_of, nodes)]
    program, inputs = bind_published(program_of(description.structure(nodes)), description.sources)
    call = Call(program, description.scalars, inputs, specs, are_small(specs), (), None, list(map(ref, nodes)))
    for position, node in enumerate(nodes):
        node.become(call, position)
    return call
