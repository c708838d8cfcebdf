"""How a decoder shares the worker's loop with other models' short batches.

Starting a step holds the loop for longer than such a batch takes on the card. Left alone, the decoder would take
half of the loop, and each call would wait for a whole step. So while calls keep coming, steps are spaced out, and
each starts just after a batch has gone to the card, when the loop has nothing else to do.
"""

from time import perf_counter

from tensorbroker_worker.backends.interface import Device
from tensorbroker_worker.scheduling.lanes import Lanes

# Steps are this many times as far apart as one takes to start. With its answers, that is about 0.3 of the loop.
_SPACING = 5
# They are never held further apart than this, and a batch that takes longer is not waited for.
_LONGEST_SECONDS = 0.002
# A caller that has been answered and has more to ask is back within this time.
_AWAY_SECONDS = 0.0002


class Neighbours:
    def __init__(self, lanes: Lanes, device: Device | None) -> None:
        self._lanes, self._device = lanes, device
        self._batches = 0 if device is None else device.batches_begun()
        self._due = 0.0  # when the next step may start, however busy they are
        self.are_busy = False

    async def let_go_first(self) -> None:
        """Wait until the next step should start."""
        if (device := self._device) is None:
            return
        self.are_busy = self._batches != device.batches_begun()
        gone_at = perf_counter() + _AWAY_SECONDS
        while self.are_busy and (now := perf_counter()) < self._due + _LONGEST_SECONDS:
            if batches := device.short_batches(_LONGEST_SECONDS):
                if now >= self._due:
                    break
                await batches[0]
                gone_at = perf_counter() + _AWAY_SECONDS
            elif now > gone_at:
                break
            await self._lanes.next_round()
        self._batches = device.batches_begun()

    def note_start(self, began: float) -> None:
        """A step that `began` then has now been started. If it was late, the next may make up for that."""
        period = min(_SPACING * (perf_counter() - began), _LONGEST_SECONDS)
        self._due = min(max(self._due, began - period), began) + period
