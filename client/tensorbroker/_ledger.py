"""Turns nodes into tensors on the worker: it gives them ids and lineage, and queues their runs and frees."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate, count

from tensorbroker import _graph as graph
from tensorbroker._graph import Call, Node
from tensorbroker._host_data import SHARED_BYTES, HostData
from tensorbroker._lineage import Blob, Origin, Record
from tensorbroker._mirror import Mirror
from tensorbroker._patience import Patience
from tensorbroker_protocol import compute
from tensorbroker_protocol.dtypes import Spec

_NODES_PER_RUN = 4096
_OPERANDS_PER_RUN = 2**14
_NARROW_NODES = 16  # too few to have that many
_FREES_AT_ONCE = 2**19  # well within what one message holds


class Handle:
    """Keeps a tensor on the worker for as long as a node stands for it."""

    __slots__ = ("ledger", "origin")

    def __init__(self, origin: Origin, ledger: "Ledger") -> None:
        self.origin = origin
        self.ledger = ledger
        ledger.live[origin.id] = origin

    def __del__(self) -> None:
        # This can run on any thread, in the middle of anything, so it only leaves a note.
        self.ledger.dropped.append(self.origin.id)
        self.ledger.on_drop()


class Ledger:
    """Every method is called under the runtime's lock."""

    def __init__(self, on_drop: Callable[[], None]) -> None:
        self.on_drop = on_drop
        self.live: dict[int, Origin] = {}
        self.dropped: deque[int] = deque()
        self.new_records = self.new_bytes = 0  # since the history was last measured
        self._ids = count(1)

    def published(self, spec: Spec, blob: Blob) -> Handle:
        return Handle(Origin(next(self._ids), spec, blob=blob), self)

    def stage(self, mirror: Mirror, targets: Sequence[Node], patience: Patience) -> list[Origin]:
        """Queue the pending work behind the targets."""
        for start in range(0, len(targets), _NODES_PER_RUN):
            while unsent := [node for node in targets[start : start + _NODES_PER_RUN] if node.serial]:
                call, outputs = self.bundle(unsent)
                self.queue(mirror, call, patience, outputs)
        for node in targets:
            if node.op == "call":
                self.queue(mirror, node.payload, patience, [node])
            if node.op != "stored":
                origin = Origin(next(self._ids), node.spec, node.payload)
                origin.confirmed = node.op == "fetched"
                self.new_bytes += node.payload.array.nbytes
                node.become("stored", Handle(origin, self))
        return [node.payload.origin for node in targets]

    def bundle(self, targets: Sequence[Node]) -> tuple[Call, list[Node]]:
        """Make one call of the pending work, or of its start. Its outputs are what the program can still reach."""
        nodes = graph.pending(targets)
        del nodes[_NODES_PER_RUN:]
        if len(nodes) > _NARROW_NODES:
            del nodes[bisect_right([*accumulate([len(node.operands) for node in nodes])], _OPERANDS_PER_RUN) :]
        description = graph.describe(nodes)
        wanted = {nodes[-1], *targets}
        kept = [node for node in nodes if node.holders or node.readers > 0 or node in wanted]
        specs = [node.spec for node in kept]
        structure = description.structure(kept)
        call = Call(structure, description.scalars, description.sources, specs, False, graph.are_small(specs))
        for position, node in enumerate(kept):
            node.become("call", call, position)
        return call, kept

    def queue(self, mirror: Mirror, call: Call, patience: Patience, outputs: Sequence[Node] = ()) -> None:
        """Queue a call's run unless it has been made, and have these of its outputs stand for their results."""
        record = None
        if call.results is None:
            inputs = self.stage(mirror, call.inputs, patience)
            origins = [Origin(next(self._ids), spec) for spec in call.specs]
            record = Record(
                call.structure, call.scalars, inputs, tuple([o.id for o in origins]), call.merge, call.sizes
            )
            record.explain = call.explain
            for origin in origins:
                origin.record = record
            self.new_records += 1
            call.finish("stored", [Handle(origin, self) for origin in origins])
        for node in outputs:
            call.hand_over(node)
        if record is not None:
            mirror.run(record, origins, patience)

    def fetch(self, mirror: Mirror, call: Call, target: HostData | None, patience: Patience) -> int:
        """Ask for a call's values in one message. Host arrays that nothing else reads go along, and get no id."""
        ids, data, shared, pins = [], [], [], []
        room = SHARED_BYTES
        resident, channel = mirror.resident, mirror.channel
        for node in call.inputs:
            if node.op == "stored" and (tensor := node.payload.origin.id) in resident:
                ids.append(tensor)
                continue
            passing = node.op in graph.ON_HOST and not node.holders and node.readers <= 0
            if passing and node.payload.array.nbytes <= room:
                ids.append(compute.ENCLOSED)
                data.append(node.payload.array.tobytes())
                room -= len(data[-1])
            elif passing and channel.shared_memory and (ref := node.payload.ref()):
                ids.append(compute.SHARED)
                shared.append(ref)
                pins.append(node.payload)
            else:
                origins = self.stage(mirror, [node], patience)
                mirror.provide(origins, patience)
                ids.append(origins[0].id)
        channel.wait_for_credit(patience)
        slot, sizes = mirror.slot(call.structure, call.sizes)
        if shared or target:
            channel.pins += [*pins, target]
        where = target.ref() if target else None
        fields = (
            slot,
            call.scalars,
            tuple(ids),
            tuple(data),
            call.merge,
            tuple(shared),
            where,
            sizes,
            channel.reads,
        )
        return channel.ask(compute.Fetch(channel.sent + 1, *fields))

    def release(self, mirror: Mirror) -> None:
        ids: list[int] = []
        while self.dropped and len(ids) < _FREES_AT_ONCE:
            ids.append(self.dropped.popleft())
            self.live.pop(ids[-1], None)
        mirror.free(ids)
