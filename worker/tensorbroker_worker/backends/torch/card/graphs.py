"""CUDA graphs. All of a stream's share one pool for their temporaries and one port for what goes in and out.

That is safe since they run one after another, and each run's copies go right before and after it. Graphs of
different streams run at once, so they share neither, nor the cuBLAS workspace of the stream that captured them.

A port has the outputs, then the flags, then the inputs. So one copy brings the inputs and clears the flags, and one
takes the outputs and the flags back.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch

from tensorbroker_protocol.cache import Cache
from tensorbroker_worker.backends.rows import WeightsToken

ENTRY_BYTES = 2**25  # of what goes up for a run
EXIT_BYTES = 2**25  # of a graph's outputs
READ_BYTES = 2**23  # of the outputs that come back with their run, as all do on a model's stream
_ALIGNMENT = 256
_PER_PROGRAM = 16
_FREE_CAPTURES = 4
_REPLAYS_PER_CAPTURE = 8
_REMEMBERED = 64
# A long program's capture holds up every client, so it must have come more often.
_STEPS_PER_WAIT, _MODEL_STEPS_PER_WAIT = 128, 512


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def starts_of(sizes: Iterable[int]) -> list[int]:
    """Where each piece of a port begins, and where the last ends."""
    return [0, *accumulate(map(aligned, sizes))]


class Graph(NamedTuple):
    captured: torch.cuda.CUDAGraph
    copied_in: Sequence[int]  # the positions of the inputs that it copies from wherever they lie. See `copies.py`


class Replays:
    """One program's graphs on one stream, by the addresses of the inputs that they read in place."""

    def __init__(self, steps: int, is_model: bool) -> None:
        """A model's inputs never move, and its plans are made for sizes that keep coming."""
        self._patience = 1 + steps // _MODEL_STEPS_PER_WAIT if is_model else 2 + steps // _STEPS_PER_WAIT
        self.graphs: Cache[Hashable, Graph] = Cache(_PER_PROGRAM)
        # The part of a key that stands for the weights. Bytes remember their hash, so their length costs nothing.
        self.weight_marks: WeakKeyDictionary[WeightsToken, bytes] = WeakKeyDictionary()
        self.marks: dict[int, int] = {}  # by position, of the inputs of the last run without a graph
        self.moving: frozenset[int] = frozenset()  # the positions of those that graphs copy
        self.is_open = True  # false during a capture, and for good if one has failed
        self._seen: Cache[Hashable, int] = Cache(_REMEMBERED)
        self._captures = 0.0  # that replays have not yet paid for

    def note_replay(self) -> None:
        self._captures = max(0.0, self._captures - 1 / _REPLAYS_PER_CAPTURE)

    def is_due(self, key: Hashable) -> bool:
        """Count a run without a graph. A program whose inputs keep moving waits ever longer."""
        if key in self.graphs:  # it was captured during the run
            return False
        runs = self._seen.put(key, (self._seen.get(key) or 0) + 1)
        if runs < self._patience << int(self._captures) // _FREE_CAPTURES:
            return False
        self._seen.discard(key)
        self._captures += self.is_open
        return self.is_open


class Graphs:
    launching = 0  # the stream that fused kernels are started on, since asking PyTorch takes as long as a launch

    def __init__(self, device: torch.device, exit_bytes: int) -> None:
        self._device, self.exit_bytes = device, exit_bytes
        # A stream that is in use cannot be captured. PyTorch hands out the same 32 for each priority, in turn.
        self.stream = torch.cuda.Stream(device, priority=-1)
        self.clearings = 0
        self.programs: WeakSet[Replays] = WeakSet()
        self._first: torch.cuda.CUDAGraph | None = None  # a pool lasts only while some graph has it

    @cached_property
    def port(self) -> torch.Tensor:
        return torch.empty(self.exit_bytes + ENTRY_BYTES, dtype=torch.uint8, device=self._device)

    @cached_property
    def entry(self) -> int:
        """The address at which the outputs end and the flags begin."""
        return int(self.port.data_ptr()) + self.exit_bytes

    def capture(self, function: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """On the thread that starts kernels. Other threads go on using the card."""
        first = self._first = self._first or self._start_pool()
        return self._captured(function, first.pool())

    def clear(self) -> None:
        self._first = None
        self.forget_weights()
        for replays in self.programs:
            replays.graphs.clear()

    def forget_weights(self) -> None:
        """Each run then looks again at where its weights lie, even one that has chosen its graph."""
        self.clearings += 1
        for replays in self.programs:
            replays.weight_marks.clear()

    def _start_pool(self) -> torch.cuda.CUDAGraph:
        """A graph keeps the address of the stream's cuBLAS workspace, which must so last as long as the graph does.

        Newer PyTorch frees that workspace whenever any graph is dropped (pytorch/pytorch#193402). Dropping one now
        makes the next capture take a new one from this pool, where freed memory serves only as other graphs'
        temporaries. Older PyTorch never frees it.
        """
        self._captured(self.port[:1].zero_, None).reset()
        return self._captured(self.port[:1].zero_, None)

    def _captured(self, function: Callable[[], object], pool: object) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            graph.capture_begin(pool=pool, capture_error_mode="relaxed")
            main, Graphs.launching = Graphs.launching, self.stream.cuda_stream
            try:
                function()
            finally:
                Graphs.launching = main
                graph.capture_end()
        return graph
