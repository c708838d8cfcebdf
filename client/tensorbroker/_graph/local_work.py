"""How large an array may be for NumPy to compute it in this process.

Small work always stays here. Larger work stays once its results keep coming back, and for as long as it takes less
time than the round trips that it saves. Work is counted, not timed, so that a program runs the same way each time.
"""

_SMALL_OPS_PER_TRIP = 128
_TRIPS_BEFORE_KEEPING = 8


class LocalWork:
    """An account, in elements of plain arithmetic. Reads earn and work spends, wherever that work has run.

    Larger work is kept here from when the account is full until it is empty, so that arrays seldom change sides.
    """

    __slots__ = ("_full", "credit", "is_keeping", "limit", "small", "trip")

    def __init__(self, small: int) -> None:
        self.small = self.limit = small  # an op on fewer elements than `limit` runs here, if they are here
        self.trip = _SMALL_OPS_PER_TRIP * small  # what NumPy computes in the time of a round trip
        self.credit, self._full = 0.0, _TRIPS_BEFORE_KEEPING * self.trip
        self.is_keeping = False

    def earn(self) -> None:
        """The program has read a result, which takes a round trip if the worker computes it."""
        self.credit += self.trip
        if self.credit > self._full:
            self.credit, self.limit, self.is_keeping = self._full, self.trip, True

    def spend_on_fetch(self, size: int) -> None:
        """If fetches empty the account, the loop may have more arrays than it can pay for, so it grows."""
        self.spend(self.trip + size)
        if not self.is_keeping:
            self._full *= 2

    def spend(self, work: float) -> None:
        if work >= self.small:
            self.credit -= work
            if self.credit <= 0:
                self.credit, self.limit, self.is_keeping = 0.0, self.small, False
