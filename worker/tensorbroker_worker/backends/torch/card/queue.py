"""How CUDA tells that work has ended, and how long it took: by events, which end in order on each stream."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import torch

from tensorbroker_worker.backends.queue import LINGER_SECONDS, Queue, Ticket
from tensorbroker_worker.backends.torch.card.staging import Block, Staging
from tensorbroker_worker.backends.torch.card.streams import MODEL_STREAMS, Channel, Stream

_SPIN_SECONDS = 0.02


class _Tracked(NamedTuple):
    end: torch.Event
    start: torch.Event | None
    ticket: Ticket
    blocks: list[Block]  # that are free once it has ended


class CardQueue(Queue):
    def __init__(self, staging: Staging) -> None:
        super().__init__(_SPIN_SECONDS, LINGER_SECONDS, MODEL_STREAMS)
        self._staging = staging
        self._busy: dict[Stream, deque[_Tracked]] = {}

    def track(
        self,
        stream: Stream,
        ticket: Ticket | None = None,
        start: torch.Event | None = None,
        end: torch.Event | None = None,
        last: Channel | None = None,
    ) -> Ticket:
        """Follow all that the stream has been given, or what came before `end`. A slice is timed from `start`.

        `last` is another stream that has waited for this one, and ends the work.
        """
        self._follow(ticket := ticket or Ticket())
        blocks: list[Block] = []
        if end is None:
            end, blocks, stream.blocks_in_use = (
                (last or stream).mark(start is not None),
                stream.blocks_in_use,
                blocks,
            )
        self._busy.setdefault(stream, deque()).append(_Tracked(end, start, ticket, blocks))
        return ticket

    def is_busy(self, stream: Stream) -> bool:
        return stream in self._busy

    def _ended(self) -> Iterable[tuple[Ticket, float]]:
        """An error that has spoilt CUDA's context is raised here, and ends the worker."""
        ended = []
        for stream, tracked in list(self._busy.items()):
            while tracked and tracked[0].end.query():
                end, start, ticket, blocks = tracked.popleft()
                # Streams that are busy at once share the card's time, so the charges add up to no more than that.
                ended.append((ticket, start.elapsed_time(end) / 1000 / len(self._busy) if start else 0.0))
                stream.spare_events[start is not None] += (start, end) if start else (end,)
                for block in blocks:
                    self._staging.give_back(block)
            if not tracked:
                del self._busy[stream]
        return ended
