"""How long a caller will wait."""

from math import inf
from time import monotonic

from msgspec import Struct

from tensorbroker_protocol.errors import Cancelled, Timeout

# Every wait wakes this often, to look at its deadline and its peer.
SLICE_SECONDS = 0.02


class Deadline(Struct, eq=False, gc=False):
    seconds: float | None = None
    cancelled: bool = False
    end: float = inf

    def __post_init__(self) -> None:
        if self.seconds is not None:
            self.end = monotonic() + self.seconds

    def slice(self) -> float:
        """How long the next wait may be. Raises Timeout or Cancelled."""
        if self.cancelled:
            raise Cancelled("the read was cancelled")
        if self.seconds is None:
            return SLICE_SECONDS
        left = self.end - monotonic()
        if left <= 0:
            raise self.timeout()
        return min(left, SLICE_SECONDS)

    def left(self) -> float | None:
        return None if self.seconds is None else max(0.0, self.end - monotonic())

    def is_half_over(self) -> bool:
        return self.seconds is not None and 2 * (self.end - monotonic()) < self.seconds

    def timeout(self) -> Timeout:
        return Timeout(f"no result within {self.seconds:g} s. The tensor is unharmed: allow a longer timeout.")


UNLIMITED = Deadline()
NO_WAITING = Deadline(0)
