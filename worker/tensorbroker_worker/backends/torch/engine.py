"""What the CPU and a card have in common: buffers, and a program as calls that run in slices."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tensorbroker_protocol.errors import Timeout
from tensorbroker_protocol.messages.compute import label
from tensorbroker_protocol.messages.control import Capabilities, Limit
from tensorbroker_protocol.ops.dtypes import ALL, Spec
from tensorbroker_worker.backends.interface import Device, DeviceUsage, Executable, JobControl, Setup
from tensorbroker_worker.backends.subgraph import NodeError
from tensorbroker_worker.backends.torch.compiler import costs, segments
from tensorbroker_worker.backends.torch.compiler.compiler import Compiler
from tensorbroker_worker.backends.torch.compiler.steps import (
    CACHE,
    MOST_COPIED_BYTES,
    Code,
    Operand,
    Step,
    Traits,
    bytes_of,
)
from tensorbroker_worker.backends.torch.forms import Forms
from tensorbroker_worker.backends.torch.kernels.onednn import layout_of
from tensorbroker_worker.backends.torch.kernels.structural import blocks_of, function_of
from tensorbroker_worker.backends.torch.kernels.tensors import HELD, Function, from_bytes, part, reader

T = TypeVar("T")
Values = dict[int, Tensor]

SLICE_SECONDS = 0.004
_QUICK_CALLS = 8


class Buffer:
    """`mark` is the same for two only if a graph that was captured on one may run on the other."""

    __slots__ = ("_engine", "is_weight", "mark", "size", "tensor")

    def __init__(self, engine: "Engine", tensor: Tensor) -> None:
        self._engine, self.tensor, self.size, self.mark = engine, tensor, tensor.nbytes, tensor.data_ptr()
        self.is_weight = False  # set once a model's stream may read it
        engine.used_bytes += self.size

    def release(self) -> None:
        if self.is_weight:
            self._engine.wait_for_models()
        self._engine.used_bytes -= self.size
        self._engine.forms.forget(self)
        del self.tensor


class Engine(Device):
    def __init__(self, setup: Setup, device: torch.device, name: str, traits: Traits, default_limit: int) -> None:
        self.tasks, self.device, self.is_gpu = setup.tasks, device, traits.is_card
        self.memory_limit = setup.memory_limit or default_limit
        self.traits = traits._replace(memory_bytes=self.memory_limit)
        limits = (Limit("memory_bytes", self.memory_limit),)
        self.capabilities = Capabilities(name, tuple(sorted(ALL)), limits, "torch")
        self.relieve = lambda count: None
        self.used_bytes = 0
        self.forms = Forms()

    @abstractmethod
    async def do(self, job: JobControl, function: Callable[[], T], is_quick: bool = False) -> T:
        """One slice of computing, on the job's next turn. A quick one repeats a few calls."""

    @abstractmethod
    async def do_at_length(self, job: JobControl, name: str, function: Callable[[], T]) -> T:
        """One step that cannot be cut, beside other work."""

    @abstractmethod
    def is_long(self, step: Step) -> bool: ...

    def finish(self) -> None:
        """On a slice's thread, wait for what it has started."""

    def wait_for_models(self) -> None:
        """Before the memory of a weight, or of one of its forms, goes to other work."""

    def before_weights_move(self) -> None:
        """Their addresses are about to change, and their old memory to go to other work."""

    def adopt(self, result: Tensor | None) -> None:
        """A long step has made this, and slices will use it."""

    def empty(self, count: int, dtype: str) -> Tensor:
        return torch.empty(count, dtype=HELD[dtype], device=self.device)

    def buffer_to_fill(self, spec: Spec) -> Buffer:
        return Buffer(self, self.empty(spec.size, spec.dtype))

    def compiler(self) -> Compiler:
        return Compiler(self.traits)

    def copy(self, target: Tensor, first: int, source: Tensor, start: int, count: int) -> None:
        """So many elements, from number `start` of one contiguous tensor to number `first` of another."""
        part(target, first, count).copy_(part(source, start, count))

    async def move(self, target: Tensor, source: Tensor) -> None:
        """A copy of any length, between contiguous tensors."""
        self.copy(target, 0, source, 0, len(source))

    def stack(self, spec: Spec, rows: Sequence[tuple[Buffer, Spec]]) -> Buffer:
        whole, step = self.buffer_to_fill(spec), spec.size // len(rows)
        whole.tensor.zero_()
        for number, (row, own) in enumerate(rows):
            self.copy(whole.tensor, number * step, row.tensor, 0, own.size)
        return whole

    def split(self, whole: Buffer, rows: Sequence[tuple[int, Spec]]) -> list[Buffer]:
        parts = [self.empty(spec.size, spec.dtype) for _, spec in rows]
        for own, (start, spec) in zip(parts, rows):
            self.copy(own, 0, whole.tensor, start, spec.size)
        return [Buffer(self, own) for own in parts]

    def usage(self) -> DeviceUsage:
        return DeviceUsage(self.used_bytes, self.forms.size)

    def trim(self) -> None:
        self.forms.clear()


class Call(NamedTuple):
    step: Step
    function: Function
    viewers: Sequence[tuple[int, Function]]


Performer = Callable[[Iterable[Call]], None]


class _Form(NamedTuple):
    step: Step
    positions: Sequence[int]  # of its weights among the inputs
    key: Hashable


class Program(Executable):
    def __init__(self, engine: Engine, code: Code, fused: Callable[[Step], Function] | None = None) -> None:
        self.code, self.peak_bytes, self.dispatches = code, code.peak_bytes, len(code.steps)
        self.estimate = sum(step.seconds for step in code.steps)
        self.calls: list[Call] = []
        self._engine, self._fused = engine, fused
        self._slices: list[list[Call]] = []
        self._has_run = False
        positions = {index: n for n, index in enumerate(code.inputs)}
        opaque = {x.value for x in code.forms if x.op == "pack"}
        opaque |= {x.operands[CACHE].base for x in code.steps if x.op == "paged_attention"}
        self._forms = [
            _Form(
                step, [positions[x.base] for x in given], (step.op, step.attrs, step.spec, *(x.view for x in given))
            )
            for step in code.forms
            for given in [step.operands]
        ]
        filled = float("inf")
        for step in code.steps:
            if fused is not None and step.op == "fused":
                call = Call(step, fused(step), [(x.base, _itself) for x in step.operands])
            else:
                viewers = [(x.base, _itself if x.base in opaque else self.reader(x)) for x in step.operands]
                call = Call(step, function_of(step, engine.device), viewers)
            seconds = float("inf") if engine.is_long(step) else self.planned_seconds(step)
            filled += seconds
            if filled > SLICE_SECONDS:
                self._slices.append([])
                filled = seconds
            self._slices[-1].append(call)
            self.calls.append(call)

    def reader(self, x: Operand) -> Function:
        return reader(x)

    def planned_seconds(self, step: Step) -> float:
        """How much of a slice is set aside for a step."""
        return step.seconds

    async def weights(self, job: JobControl, inputs: Sequence[Any]) -> Values:
        """The other forms of its steady inputs. They are kept if there is room."""
        engine, values = self._engine, Values()
        for number, (step, positions, key) in enumerate(self._forms):
            if (form := engine.forms.get(buffers := tuple([inputs[at] for at in positions]), key)) is None:
                form = await engine.do(job, partial(_formed, step, [buffer.tensor for buffer in buffers]))
                if step.op == "pack" and step.attrs is not None:
                    # A convolution's layout depends on its images' size, and many sizes share each one.
                    key = (step.operands[0].view, await engine.do(job, partial(layout_of, form)))
                    self._forms[number] = _Form(step, positions, key)
                size = 0 if (holds_them := self._holds_its_weights(step)) else bytes_of(*step.spec)
                if engine.used_bytes + engine.forms.size + size <= engine.memory_limit:
                    form = engine.forms.keep(buffers, key, form, size)
                    if holds_them:
                        engine.before_weights_move()
                        engine.forms.move_into(form, buffers, step.attrs.starts)
            values[step.value] = form
        return values

    def _holds_its_weights(self, form: Step) -> bool:
        """Has a form all of their bytes, in their order?"""
        return form.op == "join" and all(
            x.dtype == form.spec.dtype and x.view.covers(self.code.inputs[x.base].size) for x in form.operands
        )

    def kept_forms(self, inputs: Sequence[Any], values: Values) -> Values | None:
        """Those of a run's forms that last. None if the others are too large for a graph to make in each run."""
        forms, kept, others = self._engine.forms, Values(), 0
        for step, positions, key in self._forms:
            if forms.get(tuple([inputs[at] for at in positions]), key) is values[step.value]:
                kept[step.value] = values[step.value]
            else:
                others += bytes_of(*step.spec)
        return kept if others <= MOST_COPIED_BYTES else None

    def make_missing_forms(self, values: Values) -> None:
        for step in self.code.forms:
            if step.value not in values:
                values[step.value] = _formed(step, [values[x.base] for x in step.operands])

    async def compute(self, job: JobControl, values: Values) -> None:
        """Add the outputs to `values`."""
        engine, traced = self._engine, job if job.traces else None
        for calls in self._slices:
            step, started = calls[0].step, perf_counter()
            if costs.is_cut(step):
                await self._in_blocks(job, calls[0], values)
                job.note("kernel", _name(step), started)
            elif engine.is_long(step):
                # The step may still be reading its operands when it lets go of them.
                held = [values[operand.base] for operand in step.operands]
                await engine.do_at_length(job, step.op, partial(self.perform, calls, values, traced))
                held.clear()
                engine.adopt(values.get(step.value))
            else:
                await self.take_turns(job, calls, partial(self.perform, values=values, traced=traced))
            job.dispatches += len(calls)
        self._has_run = True

    async def take_turns(self, job: JobControl, calls: Sequence[Call], perform: Performer) -> None:
        """For the calls that were planned as one slice."""
        await self._engine.do(job, partial(perform, calls), self._has_run and len(calls) <= _QUICK_CALLS)

    def perform(self, calls: Iterable[Call], values: Values, traced: JobControl | None = None) -> None:
        for step, function, viewers in calls:
            started = perf_counter()
            operands = [view(values[base]) for base, view in viewers]
            try:
                result = function(*operands, values=values) if step.op == "fused" else function(*operands)
            except ValueError as error:
                raise NodeError(step.value, error) from None
            values[step.value] = result.contiguous()
            for value in step.dead:
                del values[value]
            if traced is not None:
                self._engine.finish()
                traced.note("kernel", _name(step), started)

    def scalars_in(self, data: Tensor) -> Values:
        return {value: from_bytes(data[place], dtype) for value, (dtype, place) in self.code.scalars.items()}

    def buffers(self, inputs: Sequence[Any], tensors: Sequence[Tensor | None]) -> list[Buffer | None]:
        overwrites = self.code.overwrites
        return [
            inputs[overwrites[node]] if node in overwrites else None if own is None else Buffer(self._engine, own)
            for (node, _, _), own in zip(self.code.outputs, tensors)
        ]

    async def _in_blocks(self, job: JobControl, call: Call, values: Values) -> None:
        step, seconds_before = call.step, job.seconds
        operands = await self._engine.do(job, lambda: [view(values[base]) for base, view in call.viewers])
        if self._fused is not None and step.op == "fused":
            name, blocks = step.attrs.name, _launches(self._fused, step, operands)
        else:
            name, blocks = step.op, blocks_of(step, self._engine.device)(*operands)
        try:
            while (result := await self._engine.do(job, blocks.__next__)) is None:
                job.check_op_time(name, job.seconds - seconds_before)
        except Timeout as error:
            if step.value >= self.code.nodes:
                raise
            raise NodeError(step.value, error) from None
        values[step.value] = result
        for value in step.dead:
            del values[value]


def _launches(fused: Callable[[Step], Function], step: Step, bases: Sequence[Tensor]) -> Generator[Tensor | None]:
    """Yields None after each part of a long kernel, and at last the result."""
    values = Values()
    for own in segments.parts(step):
        fused(own)(*bases, values=values)
        yield None
    yield values[step.value]


def _formed(step: Step, weights: Sequence[Tensor]) -> Tensor:
    form = function_of(step, weights[0].device)(*[reader(x)(own) for x, own in zip(step.operands, weights)])
    return form if form.is_mkldnn else form.contiguous()


def _itself(x: Tensor) -> Tensor:
    return x


def _name(step: Step) -> str:
    return f"{step.attrs.name if step.op == 'fused' else step.op}: {label(step.spec)}"
