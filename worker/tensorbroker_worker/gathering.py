"""When a served model's waiting calls should go. It keeps no clock: the caller gives the time.

A batch costs the loop much the same at any size. If each went as soon as one call waited, a crowd would break
into many small batches. So while a crowd is about, its calls wait a moment for part of it. One or two
clients are no crowd, and never wait.
"""

from collections.abc import Hashable

_WINDOW_SECONDS = 0.002
_PARTS = 2
PATIENCE_SECONDS = 0.00015


class Gathering:
    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self._crowd = 0  # the callers of the window before this one
        self._window_end = 0.0

    def note(self, caller: Hashable, now: float) -> None:
        if now > self._window_end:
            self._crowd = len(self._seen) if now < self._window_end + _WINDOW_SECONDS else 0
            self._window_end = now + _WINDOW_SECONDS
            self._seen.clear()
        self._seen.add(caller)

    def is_due(self, waiting: int, first_arrival: float, now: float) -> bool:
        return waiting * _PARTS >= self._crowd or now - first_arrival >= PATIENCE_SECONDS
