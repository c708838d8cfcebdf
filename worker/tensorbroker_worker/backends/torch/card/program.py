"""A program on a card. Its first runs start each kernel, and later ones replay a graph."""

import logging
from collections.abc import Callable, Container, Hashable, Sequence
from functools import partial
from itertools import accumulate
from time import perf_counter
from typing import Any

from torch import Tensor

from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.ops.dtypes import COMPLEX, Array, Spec, raw_bytes
from tensorbroker_protocol.ops.routines import ROUTINES
from tensorbroker_worker.backends.interface import JobControl, Lane, Results, Setup, Wanted, cache_budget
from tensorbroker_worker.backends.rows import joined
from tensorbroker_worker.backends.torch.card.device import CardDevice
from tensorbroker_worker.backends.torch.card.errors import is_lack_of_memory
from tensorbroker_worker.backends.torch.card.graphs import PORT_BYTES, Replays
from tensorbroker_worker.backends.torch.card.kernels import Module
from tensorbroker_worker.backends.torch.compiler.steps import FLAGS, REDONE_ON_HOST, Code
from tensorbroker_worker.backends.torch.engine import Buffer, Program, Values
from tensorbroker_worker.backends.torch.kernels.tensors import as_bytes, from_bytes
from tensorbroker_worker.loop.tasks import Signal, finish_all

log = logging.getLogger(__name__)

_ALIGNMENT = 256
_MODULE_BYTES = 2**17
_PACKED_BYTES = PORT_BYTES // 2  # of the inputs that go up in one copy
_READ_BYTES = 2**23  # of the outputs that come back with the run
# A graph cannot be cut into slices. A longer program gains little from one.
_GRAPH_SECONDS = 0.02
_REPLAY_SECONDS = 0.0006


class Card(CardDevice):
    def __init__(self, setup: Setup, index: int) -> None:
        super().__init__(setup, index)
        self._modules: Cache[str, Signal[Module]] = Cache(cache_budget(self.memory_limit, True) // _MODULE_BYTES)

    async def build(self, job: JobControl, code: Code) -> "CardProgram":
        texts = list({step.attrs.text for step in code.steps if step.op == "fused"})
        compiling, before = [], job.compiles
        for text in texts:
            if (module := self._modules.get(text)) is None:
                module = self._modules.put(text, self.tasks.compile(Module, text, self.capability))
                job.compiles += 1
            compiling.append(module)
        program = await self.tasks.think(CardProgram, self, code, dict(zip(texts, await finish_all(compiling))))
        program.code_bytes = _MODULE_BYTES * (job.compiles - before)
        self.graphs.programs.add(program.replays)
        return program


def _key(inputs: Sequence[Any]) -> Hashable:
    return tuple([None if type(given) is list else given.mark for given in inputs])


def _starts(sizes: Sequence[int]) -> list[int]:
    """Where each piece begins, and where the last ends."""
    return [0, *accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]


class CardProgram(Program):
    lane = Lane.DEVICE

    def __init__(self, card: Card, code: Code, modules: dict[str, Module]) -> None:
        super().__init__(card, code, lambda step: partial(modules[step.attrs.text].launch, card.graphs, step))
        self._card, self._inputs = card, list(code.inputs.items())
        self._seconds = self.estimate
        sizes = [*(spec.nbytes * (node not in code.overwrites) for node, _, spec in code.outputs), len(code.faults)]
        *starts, end = _starts(sizes)
        self.replays = Replays(len(code.steps))
        self.replays.is_open = not (
            end > PORT_BYTES - _PACKED_BYTES
            or self.estimate > _GRAPH_SECONDS
            or any(step.op in ROUTINES for step in code.steps)
            or any(step.op in REDONE_ON_HOST and step.spec.dtype in COMPLEX for step in code.steps)
        )
        # Where a graph leaves the outputs, and then the flags. A write in place stays where it is.
        self._exits = [card.graphs.port[_PACKED_BYTES + start :][:size] for start, size in zip(starts, sizes)]

    @property
    def seconds(self) -> float:
        return self._seconds

    @property
    def loop_seconds(self) -> float:
        return _REPLAY_SECONDS if self.replays.graphs else super().loop_seconds

    async def run(self, job: JobControl, inputs: Sequence[Any], scalars: bytes, wanted: Wanted) -> Results:
        card, uploaded = self._card, list[Buffer]()
        brought = [position for position, given in enumerate(inputs) if type(given) is list]
        try:
            if _starts([len(scalars), *(self._inputs[p][1].nbytes for p in brought)])[-1] > _PACKED_BYTES:
                inputs = list(inputs)
                while brought:
                    spec = self._inputs[position := brought.pop()][1]
                    uploaded.append(await card.upload(spec, spec.over(joined(spec, inputs[position]))))
                    inputs[position] = uploaded[-1]
            # A write in place may have been done in part, so it cannot be tried again.
            for _ in range(1 if self.code.overwrites else 2):
                try:
                    return await self._run(job, inputs, brought, scalars, wanted)
                except RuntimeError as error:
                    if not is_lack_of_memory(error):
                        raise
                    card.make_room(self.peak_bytes)
            raise card.lack_of_memory(self.peak_bytes)
        finally:
            for buffer in uploaded:
                buffer.release()

    async def _run(
        self, job: JobControl, inputs: Sequence[Any], brought: list[int], scalars: bytes, wanted: Wanted
    ) -> Results:
        card, started, graph = self._card, perf_counter(), None
        pieces = [scalars, *[joined(self._inputs[position][1], inputs[position]) for position in brought]]
        starts = _starts(list(map(len, pieces)))
        if not job.traces and (graph := self.replays.graphs.get(key := _key(inputs))) is not None:
            await job.turn(Lane.DEVICE)
            graph = self.replays.graphs.get(key)  # it goes when its weights' forms do
        if graph is not None:
            borrows, began = card.send(card.graphs.port.data_ptr(), pieces, starts), card.queue.mark()
            graph.replay()
            self.replays.note_replay()
            job.dispatches += self.dispatches
            outputs = list(self._exits)
            for number, (node, _, _) in enumerate(self.code.outputs if self.code.overwrites else ()):
                if (position := self.code.overwrites.get(node)) is not None:
                    outputs[number] = inputs[position].tensor
        else:
            began, weights = None, await self.weights(job, inputs)
            borrows = card.send((packed := card.empty(starts[-1], "uint8")).data_ptr(), pieces, starts)
            resident = [None if type(given) is list else given.tensor for given in inputs]
            await self.compute(job, values := self._values(resident, packed, starts) | weights)
            outputs = self._outputs(values)
            if not job.traces and self.keeps_weights(inputs, weights) and self.replays.is_due(key := _key(inputs)):
                self.replays.is_open = False
                card.tasks.start(self._capture(key, resident, weights, starts))
        arrays, release = self._read(outputs, wanted)
        try:
            kept = self._kept(outputs, arrays, wanted)
            done = card.queue.track(None, began, partial(self._charge, job))
            job.submitted()
            if job.traces:
                job.note("dispatch", f"{self.dispatches} kernels", started)
            if arrays or borrows:
                await done
            if self.code.faults:
                self.raise_fault(arrays[len(outputs) - 1])
        except BaseException:
            release()
            raise
        return Results(list(map(arrays.get, range(len(kept)))), self.buffers(inputs, kept), release)

    def _charge(self, job: JobControl, seconds: float) -> None:
        job.charge(seconds)
        self._seconds += (seconds - self._seconds) / 4

    def _read(self, outputs: Sequence[Tensor], wanted: Wanted) -> tuple[dict[int, Array], Callable[[], None]]:
        """Start copying those that come back with the run. Returns their arrays by number, and what frees them."""
        card, arrays, room = self._card, {}, _READ_BYTES
        staged = [(len(outputs) - 1, Spec("bool", (len(self.code.faults),)))] if self.code.faults else []
        for number, (node, _, spec) in enumerate(self.code.outputs):
            if node in wanted.into and (address := card.locks.address(raw_bytes(wanted.into[node]))):
                card.queue.copy(address, outputs[number].data_ptr(), spec.nbytes)
                arrays[number] = wanted.into[node]
            elif node in wanted.fetch and spec.nbytes <= room:
                staged.append((number, spec))
                room -= spec.nbytes
        starts = _starts(sizes := [spec.nbytes for _, spec in staged])
        block = card.staging.take(starts[-1])
        for (number, spec), start, size in zip(staged, starts, sizes):
            card.queue.copy(block.address + start, outputs[number].data_ptr(), size)
            arrays[number] = spec.over(block.array[start:])
        return arrays, partial(card.staging.give_back, block)

    def _kept(self, outputs: Sequence[Tensor], read: Container[int], wanted: Wanted) -> list[Tensor | None]:
        card, kept = self._card, list[Tensor | None]()
        for number, (node, _, spec) in enumerate(self.code.outputs):
            if wanted.keep is not None and node not in wanted.keep and (number in read or node not in wanted.fetch):
                kept.append(None)
            elif outputs[number] is self._exits[number]:
                own = card.empty(spec.size, spec.dtype)
                card.queue.copy(own.data_ptr(), outputs[number].data_ptr(), spec.nbytes)
                kept.append(own)
            else:
                kept.append(outputs[number])
        return kept

    def _values(self, resident: Sequence[Tensor | None], packed: Tensor, starts: Sequence[int]) -> Values:
        """The inputs that are not resident follow the scalars in `packed`."""
        values, places = self.scalars_in(packed) | self.new_flags(), iter(starts[1:])
        for (index, spec), tensor in zip(self._inputs, resident):
            values[index] = (
                from_bytes(packed[next(places) :][: spec.nbytes], spec.dtype) if tensor is None else tensor
            )
        return values

    def _outputs(self, values: Values) -> list[Tensor]:
        tensors = [values[value] for _, value, _ in self.code.outputs]
        return [*tensors, values[FLAGS]] if self.code.faults else tensors

    async def _capture(
        self, key: Hashable, resident: Sequence[Tensor | None], weights: Values, starts: Sequence[int]
    ) -> None:
        def work() -> None:
            values = self._values(resident, graphs.port, starts) | weights
            self.perform(self.calls, values)
            for target, output in zip(self._exits, self._outputs(values)):
                if len(target):
                    target.copy_(as_bytes(output))

        graphs = self._card.graphs
        try:
            self.replays.graphs.put(key, await self._card.command(graphs.capture, work))
        except Exception as error:
            if not is_lack_of_memory(error):  # it may fit later
                log.exception("a graph could not be captured")
                return
        self.replays.is_open = True
