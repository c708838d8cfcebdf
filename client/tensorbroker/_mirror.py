"""What the current worker holds for a client, and the steps that give it whatever it lacks."""

from collections.abc import Iterable, Mapping
from operator import attrgetter

from tensorbroker._channel import Channel
from tensorbroker._host_data import HostData
from tensorbroker._lineage import Origin, Record
from tensorbroker._patience import Patience
from tensorbroker_protocol import compute
from tensorbroker_protocol.dtypes import raw_bytes
from tensorbroker_protocol.errors import WorkerLost
from tensorbroker_protocol.graph import pack_structure, parse_template

_IDS_PER_FREE = 2**16


class Mirror:
    """A step is queued before it is noted here, so an interrupt can repeat one but never skip it."""

    def __init__(self, channel: Channel, live: Mapping[int, Origin], recover: bool) -> None:
        self.channel = channel
        self.isolated = False
        # Each id on the worker, with the shared memory that the worker reads it from.
        self.resident: dict[int, HostData | None] = {}
        self.refused: set[int] = set()  # purged after a passing failure; made again only when needed
        self._live = live
        self._recover = recover
        self._slots: dict[bytes, int] = {}

    def free(self, ids: Iterable[int]) -> None:
        resident, channel = self.resident, self.channel
        freed = []
        for tensor in ids:
            if tensor in resident:
                freed.append(tensor)
                if (shared := resident.pop(tensor)) is not None:
                    channel.pins.append(shared)
            elif self.refused:
                self.refused.discard(tensor)
        for start in range(0, len(freed), _IDS_PER_FREE):
            channel.add(compute.Free(tuple(freed[start : start + _IDS_PER_FREE])))

    def isolate(self, on: bool) -> None:
        self.channel.add(compute.Isolate(on))
        self.isolated = on

    def slot(self, structure: bytes, sizes: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
        """Where the worker has a structure, and the sizes to run it at. A new one displaces the longest unused."""
        if sizes and not self.channel.unordered:
            # A pool that is still running the first release knows no symbols.
            graph = parse_template(structure).at(sizes)
            structure, sizes = pack_structure([node[:3] for node in graph.nodes], graph.outputs), ()
        slots = self._slots
        slot = slots.pop(structure, None)
        if slot is None:
            if len(slots) >= compute.PROGRAM_SLOTS:
                del slots[next(iter(slots))]
            slot = min(set(range(compute.PROGRAM_SLOTS)).difference(slots.values()))
            self.channel.add(compute.Define(slot, structure), len(structure))
        slots[structure] = slot
        return slot, sizes

    def run(self, record: Record, outputs: list[Origin], patience: Patience) -> None:
        """Queue a new run."""
        self.provide(record.inputs, patience)
        self._queue_run(record, record.outputs)
        if not self._recover:
            for origin in outputs:
                origin.record = None
        self.channel.flush_if_full(patience)

    def provide(self, origins: Iterable[Origin], patience: Patience) -> None:
        """See that the worker will have these tensors, replaying their history if need be."""
        computed = []
        for origin in origins:
            if origin.id not in self.resident:
                if origin.data is None and origin.blob is None:
                    computed.append(origin)
                else:
                    self._send(origin, patience)
        if computed:
            self._replay(computed, patience)

    def _replay(self, targets: list[Origin], patience: Patience) -> None:
        needed: dict[int, Origin] = {}
        records = set()
        unvisited = list(targets)
        while unvisited:
            origin = unvisited.pop()
            if origin.id in self.resident or origin.id in needed:
                continue
            needed[origin.id] = origin
            # The record is read first: a read on another thread sets the data and then drops the record.
            record = origin.record
            if origin.data is None and origin.blob is None:
                if origin.failure is not None:
                    raise origin.failure.exception()
                if record is None:
                    raise WorkerLost(
                        "this tensor was lost with its worker, left behind by a fork or cancelled, and it "
                        "cannot be rebuilt because the client was connected with recover=False"
                    )
                records.add(record)
                unvisited += record.inputs
        ordered = sorted(records, key=attrgetter("serial"))
        last_reader = {origin.id: record for record in ordered for origin in record.inputs}
        passing = needed.keys() - self._live.keys() - {origin.id for origin in targets}
        try:
            for record in ordered:
                for origin in record.inputs:
                    if origin.id not in self.resident:
                        self._send(origin, patience)
                self._queue_run(record, tuple(t if self._wants(t, needed) else 0 for t in record.outputs))
                self.free(o.id for o in record.inputs if o.id in passing and last_reader[o.id] is record)
                self.channel.flush_if_full(patience)
            for origin in targets:
                if origin.id not in self.resident:
                    self._send(origin, patience)
        finally:
            self.free(passing)

    def _wants(self, tensor: int, needed: Mapping[int, Origin]) -> bool:
        """A replayed run also makes its other live outputs, which would otherwise each replay it again."""
        origin = needed.get(tensor) or (None if tensor in self.refused else self._live.get(tensor))
        return origin is not None and origin.data is None and not origin.failure and tensor not in self.resident

    def _queue_run(self, record: Record, outputs: tuple[int, ...]) -> None:
        slot, sizes = self.slot(record.structure, record.sizes)
        inputs = tuple([origin.id for origin in record.inputs])
        self.channel.add(
            compute.Run(slot, record.scalars, inputs, outputs, record.merge, sizes), len(record.scalars)
        )
        for tensor in outputs:
            if tensor != compute.UNWANTED:
                self.resident[tensor] = None

    def _send(self, origin: Origin, patience: Patience) -> None:
        channel, data = self.channel, origin.data
        dtype, shape = origin.spec
        shared = None
        if origin.blob is not None:
            channel.add(compute.Attach(origin.id, dtype, shape, origin.blob.digest))
        elif data is None:
            raise WorkerLost("this tensor's data is gone")
        elif (size := data.array.nbytes) < compute.INLINE_BYTES:
            channel.add(compute.Upload(origin.id, dtype, shape, data.array.tobytes()), size)
        elif channel.shared_memory and (ref := data.ref()):
            channel.add(compute.Upload(origin.id, dtype, shape, None, ref), size)
            shared = data
        else:
            self._send_in_chunks(origin, data, patience)
        self.resident[origin.id] = shared
        if not (self._recover or origin.confirmed):
            origin.data = None
        channel.flush_if_full(patience)

    def _send_in_chunks(self, origin: Origin, data: HostData, patience: Patience) -> None:
        channel = self.channel
        content = raw_bytes(data.array)
        channel.add(compute.Upload(origin.id, *origin.spec, None))
        try:
            for start in range(0, content.size, compute.CHUNK_BYTES):
                piece = content[start : start + compute.CHUNK_BYTES]
                channel.wait_for_credit(patience)
                channel.send(compute.Wait(channel.sent + 1), compute.Chunk(origin.id), piece)
        except BaseException:
            channel.add(compute.Free((origin.id,)))
            raise
