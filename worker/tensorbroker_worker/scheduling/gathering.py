"""When a served model's waiting calls should go. It keeps no clock: the caller gives the time.

A batch costs the loop much the same at any size. If each went as soon as one call waited, a crowd would break
into many small batches. So while a crowd is about, its calls wait for the rest of it, for as long as more keep
coming. One or two callers are no crowd, and never wait.
"""

from collections.abc import Hashable

_WINDOW_SECONDS = 0.005
_BATCHES_AVERAGED = 8
LULL_SECONDS = 0.00025
MAX_WAIT_SECONDS = 0.001


class Gathering:
    def __init__(self) -> None:
        self.crowd = 0  # the callers of the window before this one
        self._length = 0.0  # the whole crowd's time on the device, over the time from which halves pay
        self._return = 0.0  # of the last batch's callers, if the rest wait for them
        self._seen: dict[Hashable, int] = {}
        self._window_end = self._last_arrival = 0.0

    def note(self, client: Hashable, now: float, company: int = 0) -> None:
        """`company` counts the client's other reads under way, each of which is one more of the crowd."""
        if now > self._window_end:
            self.crowd = sum(self._seen.values()) if now < self._window_end + _WINDOW_SECONDS else 0
            self._window_end = now + _WINDOW_SECONDS
            self._seen.clear()
        if company >= self._seen.get(client, 0):
            self._seen[client] = company + 1
            self.crowd = max(self.crowd, company + 1)
        self._last_arrival = now

    def went(self, now: float, seconds: float, crowd_seconds: float, loop_seconds: float) -> None:
        """A batch has gone, which takes so long. `crowd_seconds` is what the whole crowd would take.

        If that is more than a second batch costs the loop, the crowd goes in halves: one is answered while the
        other is computed.
        """
        length = min(crowd_seconds / loop_seconds, _BATCHES_AVERAGED)
        self._length += (length - self._length) / _BATCHES_AVERAGED
        # Parts that have fallen out of step would otherwise never meet again.
        self._return = now + 2 * seconds if self._length <= 1 else 0.0

    def came_back(self, now: float) -> None:
        self._return = now if self._return else 0.0

    def is_due(self, waiting: int, first_arrival: float, now: float) -> bool:
        parts = 2 if self.crowd <= 2 or self._length > 1 else 1
        return (
            waiting * parts >= self.crowd
            or now - max(self._last_arrival, self._return) >= LULL_SECONDS
            or now - max(first_arrival, self._return) >= MAX_WAIT_SECONDS
        )
