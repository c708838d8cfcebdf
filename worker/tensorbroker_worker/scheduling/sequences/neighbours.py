"""How a decoder's steps take turns with other models' short batches.

Starting a step holds the worker's loop for longer than such a batch takes. If one ends meanwhile, its callers wait
for nothing. So a step starts just after those batches have been answered, while their callers are away.
"""

from tensorbroker_worker.backends.interface import Device

# The callers may all be away at any one step, so they count as gone only after this many.
_REMEMBERED_STEPS = 8


class Neighbours:
    def __init__(self, device: Device | None) -> None:
        self._device = device
        self._steps_alone = _REMEMBERED_STEPS

    @property
    def are_busy(self) -> bool:
        """If so, the next step should wait for the last, or it would not start at the right moment."""
        return self._steps_alone < _REMEMBERED_STEPS

    async def let_finish(self, step_seconds: float) -> None:
        """Wait for the batches that are running now. One that is longer than a step would starve the decoder."""
        batches = () if self._device is None else self._device.short_batches(step_seconds)
        self._steps_alone = 0 if batches else self._steps_alone + 1
        for batch in batches:
            await batch
