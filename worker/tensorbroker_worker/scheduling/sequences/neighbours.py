"""How a decoder shares the worker's loop with other models' short batches.

Starting a step holds the loop for longer than such a batch takes on the card. Left alone, the decoder would take
half of the loop, and each call would wait for a whole step. So while calls keep coming, steps are spaced out, and
each starts just after a batch has gone to the card, when the loop has nothing else to do.
"""

from time import perf_counter

from tensorbroker_worker.backends.interface import Device
from tensorbroker_worker.scheduling.lanes import Lanes

# Steps are this many times as far apart as one takes to start. With its answers, that is about 0.3 of the loop.
_SPACING = 7
# They are never held further apart than this, and a batch that takes longer is not waited for.
_LONGEST_SECONDS = 0.0018
# Callers that have more to ask are answered, and are back in a new batch, within this time of the last one's end.
_AWAY_SECONDS = 0.0005


class Neighbours:
    def __init__(self, lanes: Lanes, device: Device | None) -> None:
        self._lanes, self._device = lanes, device
        self._due = 0.0  # when the next step may start, however busy they are

    @property
    def are_busy(self) -> bool:
        return self._device is not None and perf_counter() < self._device.last_batch_time() + _LONGEST_SECONDS

    async def let_go_first(self) -> None:
        """Wait until the next step should start."""
        device = self._device
        while device is not None and (now := perf_counter()) < self._due + _LONGEST_SECONDS:
            if batches := device.short_batches(_LONGEST_SECONDS):
                if now >= self._due:
                    return
                await batches[0]
            elif now > device.last_batch_time() + _AWAY_SECONDS:
                return
            await self._lanes.next_round()

    def note_start(self, began: float) -> None:
        """A step that `began` then has now been started. If it was late, the next may make up for that."""
        period = min(_SPACING * (perf_counter() - began), _LONGEST_SECONDS)
        self._due = min(max(self._due, began - period), began) + period
        if self.are_busy:
            self._lanes.loop_shared_until = self._due + 2 * _LONGEST_SECONDS
