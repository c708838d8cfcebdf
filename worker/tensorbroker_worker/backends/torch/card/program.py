"""A program on a card. Its first runs start each kernel, and later ones replay a graph."""

import logging
from array import array
from collections.abc import Container, Hashable, Sequence
from functools import partial
from itertools import accumulate
from time import perf_counter
from typing import Any

from torch import Event, Tensor
from torch.cuda import CUDAGraph

from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.ops.dtypes import COMPLEX, Array, Spec, raw_bytes
from tensorbroker_protocol.ops.routines import ROUTINES
from tensorbroker_worker.backends.interface import JobControl, Lane, Results, Setup, Wanted, cache_budget
from tensorbroker_worker.backends.rows import Inputs, joined, placed
from tensorbroker_worker.backends.subgraph import NodeError
from tensorbroker_worker.backends.torch.card.device import CardDevice
from tensorbroker_worker.backends.torch.card.errors import is_lack_of_memory
from tensorbroker_worker.backends.torch.card.graphs import ENTRY_BYTES, EXIT_BYTES, READ_BYTES, Replays
from tensorbroker_worker.backends.torch.card.kernels import Module
from tensorbroker_worker.backends.torch.card.staging import Block
from tensorbroker_worker.backends.torch.card.streams import Channel, Stream
from tensorbroker_worker.backends.torch.compiler.steps import FLAGS, REDONE_ON_HOST, Code
from tensorbroker_worker.backends.torch.engine import Buffer, Program, Values
from tensorbroker_worker.backends.torch.kernels.tensors import HELD, as_bytes, from_bytes
from tensorbroker_worker.loop.tasks import Signal, finish_all

log = logging.getLogger(__name__)

Pieces = Sequence[tuple[int, Any]]  # buffers, each with its offset

_ALIGNMENT = 256
_MODULE_BYTES = 2**17
# A smaller copy takes less time than the calls that would put it beside the kernels.
_RELAYED_BYTES = 2**18
# A graph cannot be cut into slices. A longer program gains little from one.
_GRAPH_SECONDS = 0.02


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
        return program


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _starts(sizes: Sequence[int]) -> list[int]:
    """Where each piece begins, and where the last ends."""
    return [0, *accumulate(map(_aligned, sizes))]


def _weight_marks(inputs: Inputs) -> bytes:
    marks, changing = array("q", bytes(8 * len(inputs))), set(inputs.changing)
    for position, given in enumerate(inputs):
        if position not in changing:
            marks[position], given.is_weight = given.mark, True
    return marks.tobytes() + array("q", inputs.changing).tobytes()


class CardProgram(Program):
    lane = Lane.DEVICE

    def __init__(self, card: Card, code: Code, modules: dict[str, Module]) -> None:
        super().__init__(card, code, lambda step: partial(modules[step.attrs.text].launch, step))
        self._card, self._inputs = card, list(code.inputs.items())
        self._input_bytes = [spec.nbytes for _, spec in self._inputs]
        self._output_bytes = [spec.nbytes for _, _, spec in code.outputs]
        self._seconds = self.estimate
        self._clear_flags = bytes(_aligned(len(code.faults)))
        self._flags = Spec("bool", (len(code.faults),))
        # A write in place stays where it is.
        *starts, self._exit_bytes = _starts(
            [spec.nbytes * (n not in code.overwrites) for n, _, spec in code.outputs]
        )
        # Where a graph leaves each output and then the flags, counted from the port's entry.
        self._exits = [*(start - self._exit_bytes for start in starts), 0]
        self._takes_graphs = not (
            self._exit_bytes > EXIT_BYTES
            or self.estimate > _GRAPH_SECONDS
            or any(step.op in ROUTINES for step in code.steps)
            or any(step.op in REDONE_ON_HOST and step.spec.dtype in COMPLEX for step in code.steps)
        )
        is_read = self._exit_bytes + len(code.faults) <= READ_BYTES
        self._may_leave_main = self._takes_graphs and is_read and not code.overwrites
        self._replays: dict[Stream, Replays] = {}

    @property
    def seconds(self) -> float:
        return self._seconds

    async def run(self, job: JobControl, inputs: Inputs, scalars: bytes, wanted: Wanted) -> Results:
        card, uploaded, head = self._card, list[Buffer](), self._clear_flags + scalars
        brought = [position for position in inputs.changing if type(inputs[position]) is list]
        starts = _starts([len(head), *map(self._input_bytes.__getitem__, brought)])
        try:
            if starts[-1] > ENTRY_BYTES:
                starts = _starts([len(head)])
                while brought:
                    spec = self._inputs[position := brought.pop()][1]
                    uploaded.append(await card.upload(spec, spec.over(joined(spec, inputs[position]))))
                    inputs[position] = uploaded[-1]
            pieces = [(0, head)]
            for position, start in zip(brought, starts[1:]):
                pieces += placed(self._inputs[position][1], inputs[position], start)
            is_stateless = len(brought) == len(inputs.changing) and wanted.keep == ()
            is_beside = job.model is not None and is_stateless and self._may_leave_main
            stream = card.streams.of(job.model) if is_beside else card.main
            # A write in place may have been done in part, so it cannot be tried again.
            for _ in range(1 if self.code.overwrites else 2):
                try:
                    if not job.traces and self._graph(stream, inputs) is not None:
                        await job.turn(stream.lane)
                        # It may have gone meanwhile, with its weights' forms.
                        if (graph := self._graph(stream, inputs)) is not None:
                            return await self._replay(job, stream, graph, inputs, pieces, starts[-1], wanted)
                    return await self._launch(job, stream, inputs, pieces, starts, wanted)
                except RuntimeError as error:
                    if not is_lack_of_memory(error):
                        raise
                    card.make_room(self.peak_bytes)
            raise card.lack_of_memory(self.peak_bytes)
        finally:
            for buffer in uploaded:
                buffer.release()

    def _graph(self, stream: Stream, inputs: Inputs) -> CUDAGraph | None:
        replays = self._replays.get(stream)
        return None if replays is None else replays.graphs.get(self._key(stream, replays, inputs))

    def _key(self, stream: Stream, replays: Replays, inputs: Inputs) -> Hashable:
        if (weights := replays.weight_marks.get(inputs.weights)) is None:
            weights = replays.weight_marks[inputs.weights] = _weight_marks(inputs)
            # New weights may lie where a graph's old ones did, and their upload may still be under way.
            stream.wait_for(self._card.main)
        return weights, *[None if type(given := inputs[at]) is list else given.mark for at in inputs.changing]

    async def _replay(
        self,
        job: JobControl,
        stream: Stream,
        graph: CUDAGraph,
        inputs: Inputs,
        pieces: Pieces,
        size: int,
        wanted: Wanted,
    ) -> Results:
        card, entry = self._card, stream.graphs.entry
        is_beside = stream is not card.main
        overlaps = is_beside and card.queue.is_busy(stream)
        if overlaps and size >= _RELAYED_BYTES:
            relay = card.streams.relay(stream)
            card.send(relay.up, relay.inbox, pieces)
            relay.take_in(size)
            must_wait = True
        else:
            must_wait = card.send(stream, entry, pieces) or is_beside
        began = stream.mark()
        stream.replay(graph)
        self._replays[stream].note_replay()
        self.lane = stream.lane
        job.dispatches += self.dispatches
        reader: Channel = stream
        if overlaps and self._exit_bytes >= _RELAYED_BYTES:
            relay = card.streams.relay(stream)
            outbox = relay.put_out(entry - self._exit_bytes, self._exit_bytes + len(self.code.faults))
            reader, entry = relay.down, outbox + self._exit_bytes
        addresses = [entry + start for start in self._exits]
        tensors: list[Tensor | None] = [None] * len(addresses)
        for number, (node, _, _) in enumerate(self.code.outputs if self.code.overwrites else ()):
            if (position := self.code.overwrites.get(node)) is not None:
                tensors[number] = tensor = inputs[position].tensor
                addresses[number] = tensor.data_ptr()
        return await self._finish(job, stream, reader, inputs, addresses, tensors, wanted, must_wait, began)

    async def _launch(
        self, job: JobControl, stream: Stream, inputs: Inputs, pieces: Pieces, starts: Sequence[int], wanted: Wanted
    ) -> Results:
        """Start each kernel on the main stream. A graph that falls due is for `stream`."""
        card, started, weights = self._card, perf_counter(), await self.weights(job, inputs)
        self.lane = Lane.DEVICE
        must_wait = card.send(card.main, (packed := card.empty(starts[-1], "uint8")).data_ptr(), pieces)
        resident = [None if type(given) is list else given.tensor for given in inputs]
        await self.compute(job, values := self._values(resident, packed, starts) | weights)
        if job.traces:
            job.note("dispatch", f"{self.dispatches} kernels", started)
        elif self._takes_graphs and (forms := self.kept_forms(inputs, weights)) is not None:
            if (replays := self._replays.get(stream)) is None:
                replays = self._replays[stream] = Replays(len(self.code.steps), stream is not card.main)
                stream.graphs.programs.add(replays)
            replays.weight_marks.pop(inputs.weights, None)  # a weight's first form changes its mark
            if replays.is_due(key := self._key(stream, replays, inputs)):
                replays.is_open = False
                card.tasks.start(self._capture(stream, key, resident, forms, starts))
        outputs = self._outputs(values)
        addresses = [output.data_ptr() for output in outputs]
        return await self._finish(job, card.main, card.main, inputs, addresses, outputs, wanted, must_wait, None)

    async def _finish(
        self,
        job: JobControl,
        stream: Stream,
        reader: Channel,
        inputs: Inputs,
        addresses: Sequence[int],
        tensors: Sequence[Tensor | None],
        wanted: Wanted,
        must_wait: bool,
        began: Event | None,
    ) -> Results:
        """The outputs and then the flags lie at `addresses`. One that has no tensor is in the stream's port."""
        card = self._card
        arrays, block = self._read(reader, addresses, wanted, began is not None and not self.code.overwrites)
        try:
            kept = self._kept(addresses, tensors, arrays, wanted)
        except BaseException:
            stream.blocks_in_use.append(block)
            raise
        begun = None if began is None else card.queue.begin(job, stream.lane, partial(self._charge, job))
        done, release = card.queue.track(stream, begun, began, None, reader), partial(card.staging.give_back, block)
        job.submitted()
        if arrays or must_wait:
            await done
        if self.code.faults:
            try:
                self.raise_fault(arrays[len(addresses) - 1])
            except NodeError:
                release()
                raise
        return Results(list(map(arrays.get, range(len(kept)))), self.buffers(inputs, kept), release)

    def _charge(self, job: JobControl, seconds: float) -> None:
        job.charge(seconds)
        self._seconds += (seconds - self._seconds) / 4

    def _read(
        self, reader: Channel, addresses: Sequence[int], wanted: Wanted, is_port: bool
    ) -> tuple[dict[int, Array], Block]:
        """Start copying the outputs that come back with the run. Returns their arrays by number, and the block.

        If all lie in the port, neighbours come in one copy.
        """
        card, arrays, staged, room, end = self._card, {}, [], READ_BYTES, 0
        for number, (node, _, spec) in enumerate(self.code.outputs):
            size = self._output_bytes[number]
            if node in wanted.into and (address := card.locks.address(raw_bytes(wanted.into[node]))):
                reader.copy(address, addresses[number], size)
                arrays[number] = wanted.into[node]
            elif node in wanted.fetch and size <= room:
                staged.append((number, spec, end, size))
                room, end = room - size, end + _aligned(size)
        if flags := len(self.code.faults):
            staged.append((len(addresses) - 1, self._flags, end, flags))
        block, copies = card.staging.take(end + flags), list[list[int]]()
        for number, spec, start, size in staged:
            arrays[number] = spec.over(block.data[start:])
            if is_port and copies and copies[-1][1] - copies[-1][0] == addresses[number] - start:
                copies[-1][2] = start + size - copies[-1][0]
            else:
                copies.append([start, addresses[number], size])
        for start, address, size in copies:
            reader.copy(block.address + start, address, size)
        return arrays, block

    def _kept(
        self, addresses: Sequence[int], tensors: Sequence[Tensor | None], read: Container[int], wanted: Wanted
    ) -> list[Tensor | None]:
        """A run on a model's stream keeps nothing, so any copy is on the main one."""
        card, kept = self._card, list[Tensor | None]()
        for number, (node, _, spec) in enumerate(self.code.outputs):
            if wanted.keep is not None and node not in wanted.keep and (number in read or node not in wanted.fetch):
                kept.append(None)
            elif tensors[number] is None:
                kept.append(own := card.empty(spec.size, spec.dtype))
                card.main.copy(own.data_ptr(), addresses[number], spec.nbytes)
            else:
                kept.append(tensors[number])
        return kept

    def _values(self, resident: Sequence[Tensor | None], packed: Tensor, starts: Sequence[int]) -> Values:
        """`packed` has the flags, the scalars, and the inputs that are not resident."""
        values, places = self.scalars_in(packed[len(self._clear_flags) :]), iter(starts[1:])
        values[FLAGS] = packed[: len(self.code.faults)].view(HELD["bool"])
        for (index, spec), tensor in zip(self._inputs, resident):
            values[index] = (
                from_bytes(packed[next(places) :][: spec.nbytes], spec.dtype) if tensor is None else tensor
            )
        return values

    def _outputs(self, values: Values) -> list[Tensor]:
        tensors = [values[value] for _, value, _ in self.code.outputs]
        return [*tensors, values[FLAGS]] if self.code.faults else tensors

    async def _capture(
        self,
        stream: Stream,
        key: Hashable,
        resident: Sequence[Tensor | None],
        weights: Values,
        starts: Sequence[int],
    ) -> None:
        def work() -> None:
            port, entry = stream.graphs.port, stream.graphs.exit_bytes
            exits = [
                (value, port[entry + start :][: spec.nbytes].view(HELD[spec.dtype]))
                for (node, value, spec), start in zip(self.code.outputs, self._exits)
                if spec.size and node not in self.code.overwrites
            ]
            # A fused kernel stores its result where it finds a tensor, and any other step puts its own there.
            values = dict(exits) | self._values(resident, port[entry:], starts) | weights
            self.make_missing_forms(values)
            self.perform(self.calls, values)
            for value, place in exits:
                if values[value] is not place:
                    as_bytes(place).copy_(as_bytes(values[value]))

        card, replays = self._card, self._replays[stream]
        try:
            replays.graphs.put(key, await card.command(stream.graphs.capture, work))
        except Exception as error:
            if not is_lack_of_memory(error):  # it may fit later
                log.exception("a graph could not be captured")
                return
        finally:
            # A new port is memory that earlier work on the main stream may still be using.
            stream.wait_for(card.main)
        replays.is_open = True
