"""How long a program's kernels take, as learned from its runs, and so where to cut it into slices."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from tensorbroker_worker.backends.wgpu.codegen.shader import Dispatch
from tensorbroker_worker.backends.wgpu.runtime.native import MAX_TIMED_LAUNCHES

# Another client waits for at most two slices.
_SLICE_SECONDS = 0.001
_FIRST_SLICE_SECONDS = 0.0001
# wgpu spends a tenth of this or more on every submission, for each buffer that the device has ever had at once.
# Among very many tensors a slice must grow with that cost, or there is room in it for nothing else.
_SLICE_SECONDS_PER_BUFFER = 1e-7
_MANY_DISPATCHES = 32
_MEASURABLE_SECONDS = 3e-4  # a shorter time is mostly the loop's own delay


@dataclass
class DevicePace:
    ratio: float  # of real to estimated time, in recent runs. A new program starts from it


class Pace:
    def __init__(self, dispatches: Sequence[Dispatch], device: DevicePace) -> None:
        self.ends = [0.0, *accumulate(dispatch.seconds for dispatch in dispatches)]  # as estimated
        self._device = device
        self._ratio = device.ratio

    @property
    def seconds(self) -> float:
        return self.ends[-1] * self._ratio

    def learn(self, seconds: float, estimated: float) -> None:
        if seconds >= _MEASURABLE_SECONDS or estimated * self._ratio >= _MEASURABLE_SECONDS:
            seen = min(seconds / estimated, 4 * self._ratio)
            self._device.ratio += (seen - self._device.ratio) / 16
            self._ratio += (seen - self._ratio) / 4

    def cuts(self, most_buffers: int, early_start: bool) -> list[int]:
        """Where the slices begin and end. With `early_start`, the device works while most is still encoded."""
        ends, seconds, count = self.ends, self.seconds, len(self.ends) - 1
        length = longest = max(_SLICE_SECONDS, most_buffers * _SLICE_SECONDS_PER_BUFFER)
        if seconds <= longest and count <= _MANY_DISPATCHES:
            return [0, count]
        if early_start:
            # A short program's many kernels take longer to encode than to run.
            length = _FIRST_SLICE_SECONDS if seconds > longest else 0.7 * seconds
        cuts = [0]
        while (start := cuts[-1]) < count:
            furthest = min(count, start + MAX_TIMED_LAUNCHES)
            cuts.append(bisect_right(ends, ends[start] + length / self._ratio, start + 2, furthest + 1) - 1)
            length = min(4 * length, longest)
        return cuts
