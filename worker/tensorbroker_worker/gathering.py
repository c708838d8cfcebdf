"""When a served model's waiting calls should go. It keeps no clock: the caller gives the time.

A batch costs the loop much the same at any size. If each went as soon as one call waited, a crowd would break
into many small batches. So while a crowd is about, its calls wait for the rest of it, for as long as more keep
coming. One or two callers are no crowd, and never wait.
"""

from collections.abc import Hashable

_WINDOW_SECONDS = 0.005
# Past this much of the device's time, a crowd goes in halves: one is answered while the other is computed.
_LONG_BATCH_SECONDS = 0.0006
LULL_SECONDS = 0.00025
PATIENCE_SECONDS = 0.001


class Gathering:
    def __init__(self) -> None:
        self.batch_seconds = 0.0  # what the last batch took on the device
        self._seen: dict[Hashable, int] = {}
        self._crowd = 0  # the callers of the window before this one
        self._window_end = self._last_arrival = 0.0

    def note(self, client: Hashable, now: float, company: int = 0) -> None:
        """`company` counts the client's other reads under way, each of which is one more of the crowd."""
        if now > self._window_end:
            self._crowd = sum(self._seen.values()) if now < self._window_end + _WINDOW_SECONDS else 0
            self._window_end = now + _WINDOW_SECONDS
            self._seen.clear()
        if company >= self._seen.get(client, 0):
            self._seen[client] = company + 1
            self._crowd = max(self._crowd, company + 1)
        self._last_arrival = now

    def is_due(self, waiting: int, first_arrival: float, now: float) -> bool:
        parts = 2 if self._crowd <= 2 or self.batch_seconds > _LONG_BATCH_SECONDS else 1
        return (
            waiting * parts >= self._crowd
            or now - self._last_arrival >= LULL_SECONDS
            or now - first_arrival >= PATIENCE_SECONDS
        )
