"""One choice of buffers for a program, with all that follows from it. A model's next batch finds it ready."""

from typing import Any

from tensorbroker_worker.backends.rows import Inputs
from tensorbroker_worker.backends.wgpu.runtime import native
from tensorbroker_worker.backends.wgpu.runtime.buffers import Buffer
from tensorbroker_worker.backends.wgpu.runtime.intake import Intake
from tensorbroker_worker.backends.wgpu.runtime.launches import Launches
from tensorbroker_worker.backends.wgpu.runtime.readback import Readback

_WORKS = 16


class Binding:
    def __init__(
        self,
        launches: Launches,
        inputs: Inputs,
        intake: Intake,
        own: list[Buffer],
        fault: int | None,
        last: "Binding | None",
    ) -> None:
        """`own` are the intake's buffers and then the program's. `fault` is the position of the fault word's."""
        self.intake, self.own = intake, own
        self.buffers: list[Any] = [*inputs, *own[len(intake.sizes) :]]
        for position, buffer in intake.placed(own):
            self.buffers[position] = buffer
        self._launches = launches.on(self.buffers)
        self._flag = None if fault is None else self.buffers[fault].allocation
        self._works: dict[tuple[Readback, native.Allocation | None], native.Work] = {}
        if last is not None and last._launches is self._launches:
            self._works = last._works

    def work(self, readback: Readback, staging: native.Allocation | None) -> native.Work:
        """The same object for the same arguments, so that commands which were encoded ahead are found."""
        if (work := self._works.get((readback, staging))) is None:
            if len(self._works) >= _WORKS:
                self._works.clear()
            copies = readback.copies(self.buffers, staging) if staging else ()
            work = self._works[readback, staging] = native.Work(self._launches, copies, self._flag)
        return work
