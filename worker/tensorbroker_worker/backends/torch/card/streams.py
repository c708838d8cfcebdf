"""A card's main stream, and the few on which models replay their graphs beside it.

Every tensor is made, changed and freed on the main stream. A model's stream reads only weights, which never change,
and memory of its own. So the two must meet in just two places: the model's stream waits for the main one before it
first reads some weights, and the main one waits for the models' before the memory of a weight can be reused.
"""

from collections.abc import Hashable
from math import inf
from operator import attrgetter
from time import perf_counter

import torch
from cuda.bindings import driver

from tensorbroker_protocol.cache import Cache
from tensorbroker_worker.backends.interface import Lane
from tensorbroker_worker.backends.torch.card.errors import checked
from tensorbroker_worker.backends.torch.card.graphs import ENTRY_BYTES, EXIT_BYTES, READ_BYTES, Graphs
from tensorbroker_worker.backends.torch.card.staging import Block

# Each has a port, a workspace and temporaries of its own. Further busy models share them.
MODEL_STREAMS = 3
# A model that changes its stream has to capture its graphs again, so a short pause does not make it idle.
_IDLE_SECONDS = 1.0
_REMEMBERED_MODELS = 1024


class Channel:
    """One of CUDA's streams."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream = stream
        self.spare_events: dict[bool, list[torch.Event]] = {False: [], True: []}  # by whether they are timed
        self.blocks_in_use: list[Block] = []  # by copies that no ticket follows yet
        self._handle = driver.CUstream(stream.cuda_stream)

    def mark(self, is_timed: bool) -> torch.Event:
        """Any thread may call this. A timed event holds the stream up for about as long as a small copy."""
        try:
            event = self.spare_events[is_timed].pop()
        except IndexError:
            event = torch.Event("cuda", enable_timing=is_timed)
        event.record(self.stream)
        return event

    def copy(self, target: int, source: int, size: int) -> None:
        """Between addresses on the card or in locked memory. It spares the views and checks of `copy_`."""
        if size:
            checked(driver.cuMemcpyAsync(target, source, size, self._handle))

    def wait_for(self, other: "Channel") -> None:
        """What this stream is given next waits on the card for all that the other has been given."""
        if other is not self:
            self.stream.wait_stream(other.stream)


class Stream(Channel):
    def __init__(self, stream: torch.cuda.Stream, lane: Lane, graphs: Graphs) -> None:
        super().__init__(stream)
        self.lane, self.graphs = lane, graphs
        self.model: int | None = None  # that had it last
        self.last_used = -inf
        self.relay: Relay | None = None

    def replay(self, graph: torch.cuda.CUDAGraph) -> None:
        """The graph's own `replay` takes the current stream, and changing that costs more than the launch."""
        checked(driver.cuGraphLaunch(graph.raw_cuda_graph_exec(), self._handle))


class Relay:
    """Two more streams for a model's large copies, so that these overlap the kernels of the runs before and after.

    The port is in use meanwhile. So they stop in an inbox and an outbox, from which the way is far quicker.
    """

    def __init__(self, stream: Stream, main: Stream, device: torch.device) -> None:
        self._stream, self._memory = stream, torch.empty(ENTRY_BYTES + READ_BYTES, dtype=torch.uint8, device=device)
        self.inbox: int = self._memory.data_ptr()
        self.up, self.down = (Channel(torch.cuda.Stream(device, priority=-1)) for _ in range(2))
        self.down.spare_events = stream.spare_events  # to which the queue gives them back
        # Earlier work on the main stream may still be using the new memory.
        for channel in (stream, self.up):
            channel.wait_for(main)

    def take_in(self, size: int) -> None:
        """Move what `up` is bringing to the port."""
        stream, up = self._stream, self.up
        stream.blocks_in_use += up.blocks_in_use
        up.blocks_in_use = []
        stream.wait_for(up)
        stream.copy(stream.graphs.entry, self.inbox, size)
        up.wait_for(stream)

    def put_out(self, address: int, size: int) -> int:
        """Move bytes from the port to where `down` can read them. Returns that address."""
        self._stream.wait_for(self.down)
        self._stream.copy(outbox := self.inbox + ENTRY_BYTES, address, size)
        self.down.wait_for(self._stream)
        return outbox


class Streams:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.main = Stream(torch.cuda.current_stream(), Lane.DEVICE, Graphs(device, EXIT_BYTES))
        # With a higher priority, a model's small kernels go between the thread blocks of a large one.
        self.for_models = [
            Stream(torch.cuda.Stream(device, priority=-1), Lane.MODELS, Graphs(device, READ_BYTES))
            for _ in range(MODEL_STREAMS)
        ]
        # By the models' hashes, so that none is kept alive. Two with one hash would only take turns.
        self._last: Cache[int, Stream] = Cache(_REMEMBERED_MODELS)

    def of(self, model: Hashable) -> Stream:
        """A model stays where its graphs are, unless another is busy there and some stream is idle."""
        stream, now = self._last.get(identity := hash(model)), perf_counter()
        if stream is None or (stream.model != identity and now - stream.last_used < _IDLE_SECONDS):
            # Always the first idle one, so that the others take no memory until they are needed.
            idle = next((other for other in self.for_models if now - other.last_used >= _IDLE_SECONDS), None)
            stream = self._last.put(identity, idle or stream or min(self.for_models, key=attrgetter("last_used")))
        stream.model, stream.last_used = identity, now
        return stream

    def relay(self, stream: Stream) -> Relay:
        if stream.relay is None:
            stream.relay = Relay(stream, self.main, self._device)
        return stream.relay

    def wait_for_models(self) -> None:
        """Have the main stream wait for them, before memory that they may be reading goes to other work."""
        for stream in self.for_models:
            if stream.model is not None:
                self.main.wait_for(stream)
            if stream.relay is not None:
                self.main.wait_for(stream.relay.down)

    def clear_graphs(self) -> None:
        for stream in (self.main, *self.for_models):
            stream.graphs.clear()
