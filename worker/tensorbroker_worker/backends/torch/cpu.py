"""PyTorch on the host's cores. Slices take the host's lane, as NumPy's do, so there is no queue to poll."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf
from time import perf_counter, thread_time
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from tensorbroker_protocol.host import linux
from tensorbroker_protocol.host.copying import copy_into
from tensorbroker_protocol.ops.dtypes import Array, Spec, raw_bytes
from tensorbroker_worker.backends.interface import JobControl, Lane, Results, Setup, Wanted
from tensorbroker_worker.backends.rows import Rows, placed
from tensorbroker_worker.backends.subgraph import SMALL_NODES, NodeError
from tensorbroker_worker.backends.torch.compiler.costs import is_cut
from tensorbroker_worker.backends.torch.compiler.steps import FLAGS, Code, Operand, Step, Traits
from tensorbroker_worker.backends.torch.engine import SLICE_SECONDS, Buffer, Call, Engine, Performer, Program
from tensorbroker_worker.backends.torch.kernels import onednn
from tensorbroker_worker.backends.torch.kernels.tensors import Function, as_bytes, from_bytes, part, reader
from tensorbroker_worker.backends.torch.pages import Pages
from tensorbroker_worker.backends.torch.team import Team, on_new_thread

T = TypeVar("T")

_INLINE_SECONDS = 0.0002
_LONG_SECONDS = 0.03
_COPIED_ON_LOOP_BYTES = 2**22


class Cpu(Engine):
    has_host_speed = True

    def __init__(self, setup: Setup) -> None:
        self.team = Team(cores := min(torch.get_num_threads(), linux.usable_cores()))
        flops = 6e10 * cores  # narrower factors are widened to float32
        traits = Traits(
            False, 5e9 * cores**0.5, flops, flops / 2, flops, flops, packs=onednn.is_usable(), threads=cores
        )
        super().__init__(
            setup, torch.device("cpu"), f"PyTorch {torch.__version__}", traits, linux.host_memory() // 2
        )

    async def build(self, job: JobControl, code: Code) -> "CpuProgram":
        if len(code.steps) <= SMALL_NODES:
            return CpuProgram(self, code)
        return await self.tasks.think(CpuProgram, self, code)

    async def do(self, job: JobControl, function: Callable[[], T], is_quick: bool = False) -> T:
        return await job.on_host(self.team.run, function)

    async def do_at_length(self, job: JobControl, name: str, function: Callable[[], T]) -> T:
        return await job.at_length(name, partial(on_new_thread, function))

    def is_long(self, step: Step) -> bool:
        return step.seconds > _LONG_SECONDS

    def kv_cache(self, page: Spec, precision: str) -> Pages:
        return Pages(self, page, precision)

    async def move(self, target: Tensor, source: Tensor) -> None:
        await self._copy(as_bytes(target).numpy(), as_bytes(source).numpy())

    async def upload(self, spec: Spec, array: Array) -> Buffer:
        return Buffer(self, await self.copy_of(spec, [raw_bytes(array)]))

    async def download(self, buffer: Buffer, into: Array, first: int) -> None:
        await self._copy(raw_bytes(into), as_bytes(part(buffer.tensor, first, into.size)).numpy())

    async def copy_of(self, spec: Spec, rows: Rows) -> Tensor:
        """The bytes may be a client's, which it can change or take back. Padding is zeros, which cost no copy."""
        is_padded = sum(map(len, rows)) < spec.nbytes
        own = torch.from_numpy(np.zeros(spec.nbytes, "uint8")) if is_padded else self.empty(spec.nbytes, "uint8")
        target = own.numpy()
        for start, row in placed(spec, rows, 0):
            await self._copy(target[start : start + len(row)], np.frombuffer(row, "uint8"))
        return from_bytes(own, spec.dtype)

    async def _copy(self, target: Array, source: Array) -> None:
        if target.nbytes <= _COPIED_ON_LOOP_BYTES:
            copy_into(target, source)
        else:
            await self.tasks.in_thread(copy_into, target, source)


class CpuProgram(Program):
    def __init__(self, cpu: Cpu, code: Code) -> None:
        super().__init__(cpu, code)
        self.lane = Lane.INLINE if self.estimate <= _INLINE_SECONDS else Lane.HOST
        self._cpu = cpu
        self._last_scalars: tuple[bytes | None, dict[int, Tensor]] = (None, {})

    def reader(self, x: Operand) -> Function:
        """A view takes about as long as a small kernel, and most values already have the shape that is wanted."""
        show, shape = reader(x), x.view.shape
        if x.dtype == "bfloat16" or not x.view.covers(x.view.size):
            return show
        return lambda base: base if base.shape == shape else show(base)

    def planned_seconds(self, step: Step) -> float:
        """Steps are cut into slices by the clock, since the estimates can be several times too high."""
        return inf if is_cut(step) else 0.0

    async def take_turns(self, job: JobControl, calls: Sequence[Call], perform: Performer) -> None:
        left = deque(calls)

        def advance() -> bool | None:
            self._cpu.team.run(partial(perform, _one_slice(left)))
            return None if left else True

        while left:
            await job.in_slices(advance)

    async def run(self, job: JobControl, inputs: Sequence[Any], scalars: bytes, wanted: Wanted) -> Results:
        code, cpu = self.code, self._cpu
        if scalars != self._last_scalars[0]:
            self._last_scalars = (
                scalars,
                self.scalars_in(torch.from_numpy(np.frombuffer(scalars, "uint8").copy())),
            )
        values = self._last_scalars[1] | await self.weights(job, inputs)
        if code.faults:
            values[FLAGS] = torch.zeros(len(code.faults), dtype=torch.bool)
        for (index, spec), given in zip(code.inputs.items(), inputs):
            if type(given) is Buffer:
                values[index] = given.tensor
            else:
                values[index] = await cpu.copy_of(spec, given)
        if self.lane is Lane.INLINE:
            await job.turn(Lane.INLINE)
            started = perf_counter()
            self.perform(self.calls, values, job if job.traces else None)
            job.charge(perf_counter() - started)
            job.dispatches += self.dispatches
        else:
            await self.compute(job, values)
        if code.faults and (flags := values[FLAGS].numpy()).any():
            raise NodeError(*code.faults[int(flags.argmax())])
        arrays = [
            spec.over(as_bytes(values[value]).numpy()) if node in wanted.fetch else None
            for node, value, spec in code.outputs
        ]
        return Results(arrays, self.buffers(inputs, [values[value] for _, value, _ in code.outputs]))


def _one_slice(left: deque[Call]) -> Iterator[Call]:
    """Takes the first call, and then each next one that should end in time. Waiting for a core does not count."""
    end = thread_time() + SLICE_SECONDS
    yield left.popleft()
    while left and thread_time() + left[0].step.seconds <= end:
        yield left.popleft()
