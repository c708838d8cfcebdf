"""How large an array may be for NumPy to compute it in this process.

Small work always stays here. Larger work stays once its results keep coming back, and for as long as it takes less
time than the round trips that it saves. Work is counted, not timed, so that a program runs the same way each time.
"""

from collections.abc import Callable

# A round trip is worth this many small ops. Waiting for a CPU worker takes longer, and it computes no faster.
_SMALL_OPS_PER_TRIP, _SMALL_OPS_PER_CPU_TRIP = 128, 512
_TRIPS_BEFORE_KEEPING = 8


class LocalWork:
    """An account, in elements of plain arithmetic. Reads earn and work spends, wherever that work has run.

    Larger work is kept here from when the account is full until it is empty, so that arrays seldom change sides.
    """

    __slots__ = ("_has_cpu_worker", "_trips_when_full", "credit", "is_keeping", "limit", "small")

    def __init__(self, small: int, has_cpu_worker: Callable[[], bool] = lambda: False) -> None:
        self.small = self.limit = small  # an op on fewer elements than `limit` runs here, if they are here
        self.credit, self._trips_when_full = 0.0, _TRIPS_BEFORE_KEEPING
        self.is_keeping, self._has_cpu_worker = False, has_cpu_worker

    @property
    def trip(self) -> int:
        """What NumPy computes in the time of a round trip."""
        return self.small * (_SMALL_OPS_PER_CPU_TRIP if self._has_cpu_worker() else _SMALL_OPS_PER_TRIP)

    def earn(self) -> None:
        """The program has read a result, which takes a round trip if the worker computes it."""
        self.credit += (trip := self.trip)
        if self.credit > (full := self._trips_when_full * trip):
            self.credit, self.limit, self.is_keeping = full, trip, True

    def spend_on_fetch(self, size: int) -> None:
        """If fetches empty the account, the loop may have more arrays than it can pay for, so it grows."""
        self.spend(self.trip + size)
        if not self.is_keeping:
            self._trips_when_full *= 2

    def spend(self, work: float) -> None:
        if work >= self.small:
            self.credit -= work
            if self.credit <= 0:
                self.credit, self.limit, self.is_keeping = 0.0, self.small, False
