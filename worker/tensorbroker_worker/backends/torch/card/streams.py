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
from tensorbroker_worker.backends.torch.card.graphs import Graphs
from tensorbroker_worker.backends.torch.card.staging import Block

# Each has a port, a workspace and temporaries of its own. Further busy models share them.
MODEL_STREAMS = 3
# A model that changes its stream has to capture its graphs again, so a short pause does not make it idle.
_IDLE_SECONDS = 1.0
_REMEMBERED_MODELS = 1024


class Stream:
    def __init__(self, stream: torch.cuda.Stream, lane: Lane, graphs: Graphs) -> None:
        self.stream, self.lane, self.graphs = stream, lane, graphs
        self.spare_events: list[torch.Event] = []
        self.blocks_in_use: list[Block] = []  # by copies that no ticket follows yet
        self.model: int | None = None  # that had it last
        self.last_used = -inf
        self._handle = driver.CUstream(stream.cuda_stream)

    def mark(self) -> torch.Event:
        """Any thread may call this."""
        try:
            event = self.spare_events.pop()
        except IndexError:
            event = torch.Event("cuda", enable_timing=True)
        event.record(self.stream)
        return event

    def copy(self, target: int, source: int, size: int) -> None:
        """Between addresses on the card or in locked memory. It spares the views and checks of `copy_`."""
        if size:
            checked(driver.cuMemcpyAsync(target, source, size, self._handle))

    def replay(self, graph: torch.cuda.CUDAGraph) -> None:
        """The graph's own `replay` takes the current stream, and changing that costs more than the launch."""
        checked(driver.cuGraphLaunch(graph.raw_cuda_graph_exec(), self._handle))

    def wait_for(self, other: "Stream") -> None:
        """What this stream is given next waits on the card for all that the other has been given."""
        if other is not self:
            self.stream.wait_stream(other.stream)


class Streams:
    def __init__(self, device: torch.device) -> None:
        self.main = Stream(torch.cuda.current_stream(), Lane.DEVICE, Graphs(device))
        # With a higher priority, a model's small kernels go between the thread blocks of a large one.
        self.for_models = [
            Stream(torch.cuda.Stream(device, priority=-1), Lane.MODELS, Graphs(device))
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

    def wait_for_models(self) -> None:
        """Have the main stream wait for them, before memory that they may be reading goes to other work."""
        for stream in self.for_models:
            if stream.model is not None:
                self.main.wait_for(stream)

    def clear_graphs(self) -> None:
        for stream in (self.main, *self.for_models):
            stream.graphs.clear()
