"""How long a caller will wait."""

from time import monotonic

from tensorbroker_protocol.errors import Cancelled, Timeout

# Every wait wakes this often, to look at its deadline and its peer.
SLICE_SECONDS = 0.02


class Deadline:
    __slots__ = ("_deadline", "cancelled", "seconds")

    def __init__(self, seconds: float | None = None) -> None:
        self.seconds = seconds
        self.cancelled = False
        self._deadline = None if seconds is None else monotonic() + seconds

    def slice(self) -> float:
        """How long the next wait may be. Raises Timeout or Cancelled."""
        if self.cancelled:
            raise Cancelled("the read was cancelled")
        if self._deadline is None:
            return SLICE_SECONDS
        left = self._deadline - monotonic()
        if left <= 0:
            raise self.timeout()
        return min(left, SLICE_SECONDS)

    def left(self) -> float | None:
        return None if self._deadline is None else max(0.0, self._deadline - monotonic())

    def is_half_over(self) -> bool:
        return self._deadline is not None and 2 * (self._deadline - monotonic()) < (self.seconds or 0)

    def timeout(self) -> Timeout:
        return Timeout(f"no result within {self.seconds:g} s. The tensor is unharmed: allow a longer timeout.")


UNLIMITED = Deadline()
NO_WAITING = Deadline(0)
