"""What the current worker holds for a client, and the steps that give it whatever it lacks."""

from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter

from tensorbroker._graph.origins import HostData, Origin, Run
from tensorbroker._session.bound import BoundPrograms
from tensorbroker._transport.channel import Channel
from tensorbroker._transport.deadline import Deadline
from tensorbroker_protocol.errors import Blamed, WorkerLost
from tensorbroker_protocol.messages import compute

_IDS_PER_FREE = 2**16
_PIECES, _LEAST_PIECE_BYTES = 32, 2**19


def _pieces(size: int) -> list[slice]:
    """CURVE takes each frame whole. With several, one is encrypted while an earlier one is decrypted."""
    count = max(1, min(_PIECES, size // _LEAST_PIECE_BYTES))
    step = min(-(-size // count), compute.CHUNK_BYTES)
    return [slice(start, start + step) for start in range(0, size, step)]


class WorkerState:
    """A step is queued before it is noted here, so an interrupt can repeat one but never skip it."""

    def __init__(
        self, channel: Channel, live: Mapping[int, Origin], drop: Callable[[int], None], recover: bool
    ) -> None:
        self.channel = channel
        self.isolated = False
        self.blamed: Blamed | None = None  # it died of this client's work, and no async read has been told yet
        # Each id on the worker, with the shared memory that the worker reads it from.
        self.resident: dict[int, HostData | None] = {}
        self.refused: set[int] = set()  # purged after a passing failure; made again only when needed
        self.programs = BoundPrograms(channel, drop)
        self._live = live
        self._recover = recover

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

    def start(self, run: Run, outputs: list[Origin], deadline: Deadline) -> None:
        """Queue a new run, whose inputs have been provided."""
        self._queue_run(run, run.outputs)
        if not self._recover:
            for origin in outputs:
                origin.run = None
        self.channel.flush_if_full(deadline)

    def provide(self, origins: Iterable[Origin], deadline: Deadline) -> None:
        """See that the worker will have these tensors, replaying their history if need be."""
        computed = []
        for origin in origins:
            if origin.id not in self.resident:
                if origin.data is None and origin.blob is None:
                    computed.append(origin)
                else:
                    self._send(origin, deadline)
        if computed:
            self._replay(computed, deadline)

    def _replay(self, targets: list[Origin], deadline: Deadline) -> None:
        deadline.slice()  # an event loop, which has no time to give, leaves this to a thread
        needed: dict[int, Origin] = {}
        runs = set()
        unvisited = list(targets)
        while unvisited:
            origin = unvisited.pop()
            if origin.id in self.resident or origin.id in needed:
                continue
            needed[origin.id] = origin
            # The run is read first: a read on another thread sets the data and then drops the run.
            run = origin.run
            if origin.data is None and origin.blob is None:
                if origin.failure is not None:
                    raise origin.failure.exception()
                if run is None:
                    raise WorkerLost(
                        "this tensor was lost with its worker, left behind by a fork or cancelled, and it "
                        "cannot be rebuilt because the client was connected with recover=False"
                    )
                runs.add(run)
                unvisited += run.inputs
        ordered = sorted(runs, key=attrgetter("serial"))
        last_reader = {origin.id: run for run in ordered for origin in run.inputs}
        passing = needed.keys() - self._live.keys() - {origin.id for origin in targets}
        try:
            for run in ordered:
                for origin in run.inputs:
                    if origin.id not in self.resident:
                        self._send(origin, deadline)
                self._queue_run(run, tuple(t if self._wants(t, needed) else 0 for t in run.outputs))
                self.free(o.id for o in run.inputs if o.id in passing and last_reader[o.id] is run)
                self.channel.flush_if_full(deadline)
            for origin in targets:
                if origin.id not in self.resident:
                    self._send(origin, deadline)
        finally:
            self.free(passing)

    def _wants(self, tensor: int, needed: Mapping[int, Origin]) -> bool:
        """A replayed run also makes its other live outputs, which would otherwise each replay it again."""
        origin = needed.get(tensor) or (None if tensor in self.refused else self._live.get(tensor))
        return origin is not None and origin.data is None and not origin.failure and tensor not in self.resident

    def _queue_run(self, run: Run, outputs: tuple[int, ...]) -> None:
        inputs, size = list[int | bytes](), len(run.scalars)
        for origin in run.inputs:
            if origin.is_enclosed and origin.data is not None:
                inputs.append(origin.data.array.tobytes())
                size += origin.data.array.nbytes
            else:
                inputs.append(origin.id)
        handle = self.programs.handle(run.program)
        self.channel.add(compute.Run(handle, tuple(inputs), outputs, run.sizes, run.scalars), size)
        for tensor in outputs:
            if tensor != compute.UNWANTED:
                self.resident[tensor] = None

    def _send(self, origin: Origin, deadline: Deadline) -> None:
        channel, data = self.channel, origin.data
        if origin.is_enclosed:
            return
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
            self._send_in_chunks(origin, data, deadline)
        self.resident[origin.id] = shared
        if not (self._recover or origin.confirmed):
            origin.data = None
        channel.flush_if_full(deadline)

    def _send_in_chunks(self, origin: Origin, data: HostData, deadline: Deadline) -> None:
        deadline.slice()  # as for a replay
        channel = self.channel
        channel.add(compute.Upload(origin.id, *origin.spec, None))
        try:
            for span in _pieces(data.array.nbytes):
                piece = data.piece(span)
                channel.wait_for_credit(deadline)
                channel.send(compute.Wait(channel.sent + 1), compute.Chunk(origin.id), piece)
        except BaseException:
            channel.add(compute.Free((origin.id,)))
            raise
