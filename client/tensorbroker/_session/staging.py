"""Turns nodes into tensors on the worker: it gives them ids and lineage, and queues their runs and frees."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate, count

from tensorbroker._graph.nodes import Call, Node, are_small, pending
from tensorbroker._graph.origins import Blob, Handle, HostData, Origin, Run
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


class Staging:
    """Every method is called under the connection's lock."""

    def __init__(self, on_drop: Callable[[], None]) -> None:
        self._on_drop = on_drop
        self.live: dict[int, Origin] = {}
        self.dropped: deque[int] = deque()
        self.new_runs = self.new_bytes = 0  # since the history was last measured
        self._ids = count(1)

    def published(self, spec: Spec, blob: Blob) -> Handle:
        return self._handle(Origin(next(self._ids), spec, blob=blob))

    def stage(
        self, worker: WorkerState, targets: Sequence[Node], deadline: Deadline, room: int = 0
    ) -> list[Origin]:
        """Queue the pending work behind the targets. If they are a run's, it may enclose `room` bytes."""
        for start in range(0, len(targets), _NODES_PER_RUN):
            while unsent := [node for node in targets[start : start + _NODES_PER_RUN] if node.serial]:
                call, outputs = self.bundle(unsent)
                self.queue(worker, call, deadline, outputs)
        origins = []
        for node in targets:
            if type(node.payload) is Call:
                self.queue(worker, node.payload, deadline, [node])
            if isinstance(data := node.payload, HostData):
                self.new_bytes += data.array.nbytes
                if data.array.nbytes < room and _is_passing(node):
                    room -= data.array.nbytes
                    origins.append(Origin(next(self._ids), node.spec, data, is_enclosed=True))
                    continue
                node.become(self._handle(Origin(next(self._ids), node.spec, data, confirmed=data.fetched)))
            assert type(node.payload) is Handle
            origins.append(node.payload.origin)
        return origins

    def bundle(self, targets: Sequence[Node]) -> tuple[Call, list[Node]]:
        """Make one call of the pending work, or of its start. Its outputs are what the program can still reach."""
        nodes = pending(targets)
        del nodes[_NODES_PER_RUN:]
        if len(nodes) > _NARROW_NODES:
            del nodes[bisect_right([*accumulate([len(node.operands) for node in nodes])], _OPERANDS_PER_RUN) :]
        description = describe(nodes)
        wanted = {nodes[-1], *targets}
        kept = [node for node in nodes if node.tensors or node.readers > 0 or node in wanted]
        specs = [node.spec for node in kept]
        structure = description.structure(kept)
        call = Call(structure, description.scalars, description.sources, specs, False, are_small(specs))
        for position, node in enumerate(kept):
            node.become(call, position)
        return call, kept

    def queue(self, worker: WorkerState, call: Call, deadline: Deadline, outputs: Sequence[Node] = ()) -> None:
        """Queue a call's run unless it has been made, and have these of its outputs stand for their results."""
        run = None
        if call.results is None:
            inputs = self.stage(worker, call.inputs, deadline, compute.INLINE_BYTES if call.merge else 0)
            origins = [Origin(next(self._ids), spec) for spec in call.specs]
            ids = tuple([origin.id for origin in origins])
            run = Run(call.structure, call.scalars, inputs, ids, call.merge, call.sizes, call.explain)
            for origin in origins:
                origin.run = run
            self.new_runs += 1
            call.finish(list(map(self._handle, origins)))
        for node in outputs:
            call.hand_over(node)
        if run is not None:
            worker.start(run, origins, deadline)

    def fetch(self, worker: WorkerState, call: Call, target: HostData | None, deadline: Deadline) -> int:
        """Ask for a call's values in one message. Host arrays that nothing else reads go along, and get no id."""
        weights, inputs, pins = [], list[int | bytes | compute.SegmentRef](), []
        room = SHARED_BYTES
        resident, channel = worker.resident, worker.channel
        for position, node in enumerate(call.inputs):
            if type(payload := node.payload) is Handle and payload.origin.blob is not None:
                weights.append((position, payload.origin))
                continue
            passing = payload if isinstance(payload, HostData) and _is_passing(node) else None
            if type(payload) is Handle and payload.origin.id in resident:
                inputs.append(payload.origin.id)
            elif passing and passing.array.nbytes <= room:
                inputs.append(passing.array.tobytes())
                room -= passing.array.nbytes
            elif passing and channel.shared_memory and (ref := passing.ref()):
                inputs.append(ref)
                pins.append(passing)
            else:
                origins = self.stage(worker, [node], deadline)
                worker.provide(origins, deadline)
                inputs.append(origins[0].id)
        channel.wait_for_credit(deadline)
        bound, own = (call.scalars, b"") if call.merge else (b"", call.scalars)
        handle = worker.programs.handle(call.structure, weights, bound, call.merge)
        if pins or target:
            channel.pins += [*pins, target]
        where = target.ref() if target else None
        return channel.ask(compute.Call(channel.sent + 1, handle, tuple(inputs), call.sizes, where, None, own))

    def release(self, worker: WorkerState) -> None:
        ids: list[int] = []
        while self.dropped and len(ids) < _FREES_AT_ONCE:
            ids.append(self.dropped.popleft())
            self.live.pop(ids[-1], None)
        worker.free(ids)

    def drop(self, tensor: int) -> None:
        """This can run on any thread, in the middle of anything, so it only leaves a note."""
        self.dropped.append(tensor)
        self._on_drop()

    def _handle(self, origin: Origin) -> Handle:
        handle = Handle(origin, self.drop)
        self.live[origin.id] = origin
        return handle


def _is_passing(node: Node) -> bool:
    """Does nothing hold or read it, but the call that is being sent?"""
    return not node.tensors and node.readers <= 0
