"""A program on a card. Its first runs start each kernel, and later ones replay a graph."""

import logging
from array import array
from collections.abc import Hashable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

from torch import Event, Tensor, empty_like

from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.ops.dtypes import COMPLEX, Array
from tensorbroker_protocol.ops.routines import ROUTINES
from tensorbroker_worker.backends.interface import JobControl, Lane, Results, Setup, Wanted, cache_budget
from tensorbroker_worker.backends.rows import Inputs, joined, placed
from tensorbroker_worker.backends.subgraph import NodeError
from tensorbroker_worker.backends.torch.card import copies
from tensorbroker_worker.backends.torch.card.device import CardDevice
from tensorbroker_worker.backends.torch.card.errors import is_lack_of_memory
from tensorbroker_worker.backends.torch.card.graphs import (
    ENTRY_BYTES,
    EXIT_BYTES,
    READ_BYTES,
    Graph,
    Replays,
    aligned,
    starts_of,
)
from tensorbroker_worker.backends.torch.card.kernels import Module
from tensorbroker_worker.backends.torch.card.outputs import Outputs
from tensorbroker_worker.backends.torch.card.staging import Block
from tensorbroker_worker.backends.torch.card.streams import Channel, Stream
from tensorbroker_worker.backends.torch.compiler.steps import FLAGS, REDONE_ON_HOST, Code
from tensorbroker_worker.backends.torch.engine import Buffer, Program, Values
from tensorbroker_worker.backends.torch.kernels.tensors import HELD, as_bytes, from_bytes
from tensorbroker_worker.loop.tasks import Signal, finish_all

log = logging.getLogger(__name__)

Pieces = Sequence[tuple[int, Any]]  # buffers, each with its offset

_MODULE_BYTES = 2**17
_FEW_OUTPUTS = 4  # which are copied from the port one by one
# A smaller copy takes less time than the calls that would put it beside the kernels.
_RELAYED_BYTES = 2**18
# A graph cannot be cut into slices. A longer program gains little from one.
_GRAPH_SECONDS = 0.02
# A decoder's estimate adds its weights' time to its arithmetic's, which overlap, and its scheduler keeps it short.
_STEP_GRAPH_SECONDS = 0.04
# Timing would lengthen a short model's run by a few parts in a hundred. So only its first replays and a sample of
# the later ones are timed, and the others are taken to last as long.
_SHORT_SECONDS, _FIRST_TIMED, _REPLAYS_PER_TIMING = 0.001, 16, 8


class Card(CardDevice):
    def __init__(self, setup: Setup, index: int) -> None:
        super().__init__(setup, index)
        self._modules: Cache[str, Signal[Module]] = Cache(cache_budget(self.memory_limit, True) // _MODULE_BYTES)

    async def build(self, job: JobControl, code: Code) -> "CardProgram":
        texts = list({step.attrs.text for step in code.steps if step.op == "fused"})
        job.compiles += (compiles := sum([text not in self._modules for text in texts]))
        modules = dict(zip(texts, await finish_all([self.module(text) for text in texts])))
        program = await self.tasks.think(CardProgram, self, code, modules)
        program.code_bytes = _MODULE_BYTES * compiles
        return program

    def module(self, text: str) -> Signal[Module]:
        if (module := self._modules.get(text)) is None:
            module = self._modules.put(text, self.tasks.compile(Module, text, self.capability))
        return module


def _weight_marks(inputs: Inputs) -> bytes:
    marks, changing = array("q", bytes(8 * len(inputs))), set(inputs.changing)
    for position, given in enumerate(inputs):
        if position not in changing:
            marks[position], given.is_weight = given.mark, True
    return marks.tobytes() + array("q", inputs.changing).tobytes()


def _resident(inputs: Inputs) -> list[Tensor | None]:
    """Where they lie now. Another run's join may move a weight."""
    return [None if type(given) is list else given.tensor for given in inputs]


class CardProgram(Program):
    lane = Lane.DEVICE

    def __init__(self, card: Card, code: Code, modules: dict[str, Module]) -> None:
        super().__init__(card, code, lambda step: partial(modules[step.attrs.text].launch, step))
        self._card, self._inputs = card, list(code.inputs.items())
        self._input_bytes = [spec.nbytes for _, spec in self._inputs]
        self._outputs, self._clear_flags = Outputs(card, code), bytes(aligned(len(code.faults)))
        self._seconds, self._read_runs = self.estimate, 0
        self._copied_bytes, size = copies.affordable_bytes(code, card.traits), self._outputs.port_bytes
        self._may_copy_out = (len(code.outputs) > _FEW_OUTPUTS or size > EXIT_BYTES) and size < self._copied_bytes
        self._entry_bytes = ENTRY_BYTES - copies.ADDRESS_BYTES * (len(code.inputs) + len(code.outputs))
        self._copier: Module | None = None  # which its graphs need to stay loaded
        self._takes_graphs = not (
            (size > EXIT_BYTES and not self._may_copy_out)
            or self.estimate > (_STEP_GRAPH_SECONDS if code.has_state else _GRAPH_SECONDS)
            or any(step.op in ROUTINES for step in code.steps)
            or any(step.op in REDONE_ON_HOST and step.spec.dtype in COMPLEX for step in code.steps)
        )
        self._is_read_whole = self._outputs.port_bytes <= READ_BYTES and not code.overwrites
        self._may_leave_main = self._takes_graphs and self._is_read_whole and not code.has_state
        self._replays: dict[Stream, Replays] = {}

    @property
    def seconds(self) -> float:
        return self._seconds

    async def run(self, job: JobControl, inputs: Inputs, scalars: bytes, wanted: Wanted) -> Results:
        uploaded: list[Buffer] = []
        card, head = self._card, self._clear_flags + scalars
        brought = [position for position in inputs.changing if type(inputs[position]) is list]
        starts = starts_of([len(head), *map(self._input_bytes.__getitem__, brought)])
        try:
            if starts[-1] > self._entry_bytes:
                starts = starts_of([len(head)])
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
            is_read = self._is_read_whole and wanted.keep == ()
            copies_out = self._may_copy_out and not is_read
            # A write in place may have been done in part, so it cannot be tried again.
            for _ in range(1 if self.code.overwrites else 2):
                try:
                    if not job.traces and (graph := self._graph(stream, inputs, copies_out)) is not None:
                        clearings = stream.graphs.clearings
                        await job.turn(stream.lane)
                        # It may have gone meanwhile, with its weights' forms.
                        if stream.graphs.clearings == clearings:
                            made = self._outputs.new_tensors() if copies_out else ()
                            sent = pieces
                            if made or graph.copied_in:
                                listed = [*[inputs[at].tensor for at in graph.copied_in], *made]
                                sent = [*pieces, (starts[-1], copies.table_of(listed))]
                            if is_read:
                                return await self._replay_and_read(job, stream, graph, sent, starts[-1], wanted)
                            return await self._replay(job, graph, inputs, sent, made, wanted)
                    return await self._launch(job, stream, inputs, pieces, starts, wanted, copies_out)
                except RuntimeError as error:
                    if not is_lack_of_memory(error):
                        raise
                    card.make_room(self.peak_bytes)
            raise card.lack_of_memory(self.peak_bytes)
        finally:
            for buffer in uploaded:
                buffer.release()

    def _graph(self, stream: Stream, inputs: Inputs, copies_out: bool) -> Graph | None:
        replays = self._replays.get(stream)
        return None if replays is None else replays.graphs.get(self._key(stream, replays, inputs, copies_out))

    def _key(self, stream: Stream, replays: Replays, inputs: Inputs, copies_out: bool) -> Hashable:
        if (weights := replays.weight_marks.get(inputs.weights)) is None:
            weights = replays.weight_marks[inputs.weights] = _weight_marks(inputs)
            # New weights may lie where a graph's old ones did, and their upload may still be under way.
            stream.wait_for(self._card.main)
        moving = replays.moving
        marks = [
            None if type(x := inputs[at]) is list else -1 if at in moving else x.mark for at in inputs.changing
        ]
        return weights, copies_out, *marks

    def _note_moves(self, replays: Replays, inputs: Inputs) -> None:
        """Later graphs copy the inputs that have ever moved, as long as those are few enough bytes."""
        written = set(self.code.overwrites.values())
        marks = {at: x.mark for at in inputs.changing if type(x := inputs[at]) is not list and at not in written}
        moving = replays.moving | {at for at, mark in marks.items() if replays.marks.get(at, mark) != mark}
        replays.marks = marks
        if sum(map(self._input_bytes.__getitem__, moving)) < self._copied_bytes:
            replays.moving = moving

    def _start(self, job: JobControl, stream: Stream, graph: Graph) -> None:
        stream.replay(graph.captured)
        self._replays[stream].note_replay()
        self.lane = stream.lane
        job.dispatches += self.dispatches

    async def _replay_and_read(
        self, job: JobControl, stream: Stream, graph: Graph, pieces: Pieces, size: int, wanted: Wanted
    ) -> Results:
        """All outputs come back with the run and none stays, as is always so on a model's stream."""
        card, outputs, entry = self._card, self._outputs, stream.graphs.entry
        is_beside = stream is not card.main
        overlaps = is_beside and max(size, outputs.port_bytes) >= _RELAYED_BYTES and card.queue.is_busy(stream)
        relay = card.streams.relay(stream) if overlaps else None
        if relay is not None and size >= _RELAYED_BYTES:
            card.send(relay.up, relay.inbox, pieces)
            relay.take_in(size)
        else:
            card.send(stream, entry, pieces)
        runs = self._read_runs = self._read_runs + 1
        is_timed = runs <= _FIRST_TIMED or not runs % _REPLAYS_PER_TIMING or self._seconds > _SHORT_SECONDS
        began = stream.mark(True) if is_timed else None
        self._start(job, stream, graph)
        reader: Channel = stream
        address = entry + outputs.exits[0]
        if relay is not None and outputs.port_bytes >= _RELAYED_BYTES:
            reader, address = relay.down, relay.put_out(address, outputs.port_bytes)
        arrays, block = outputs.read_port(reader, address, wanted)
        begun = card.queue.begin(job, stream.lane, partial(self._charge, job, is_timed))
        if is_beside:
            begun.expected_seconds = self._seconds
        done = card.queue.track(stream, begun, began, None, reader)
        job.submitted()
        await done
        return Results(
            self._unless_faulty(arrays, block),
            [None] * len(self.code.outputs),
            partial(card.staging.give_back, block),
        )

    async def _replay(
        self,
        job: JobControl,
        graph: Graph,
        inputs: Inputs,
        pieces: Pieces,
        made: Sequence[Tensor | None],
        wanted: Wanted,
    ) -> Results:
        """The graph copies its outputs to the tensors that have been `made`, if there are any."""
        card, entry = self._card, self._card.main.graphs.entry
        must_wait, began = card.send(card.main, entry, pieces), card.main.mark(True)
        self._start(job, card.main, graph)
        tensors: list[Tensor | None] = [*(made or [None] * len(self.code.outputs)), None]
        addresses = [entry + start if x is None else x.data_ptr() for x, start in zip(tensors, self._outputs.exits)]
        for number, (node, _, _) in enumerate(self.code.outputs if self.code.overwrites else ()):
            if (position := self.code.overwrites.get(node)) is not None:
                tensors[number] = tensor = inputs[position].tensor
                addresses[number] = tensor.data_ptr()
        return await self._finish(job, inputs, addresses, tensors, wanted, must_wait, began, bool(made))

    async def _launch(
        self,
        job: JobControl,
        stream: Stream,
        inputs: Inputs,
        pieces: Pieces,
        starts: Sequence[int],
        wanted: Wanted,
        copies_out: bool,
    ) -> Results:
        """Start each kernel on the main stream. A graph that falls due is for `stream`."""
        card, started, weights = self._card, perf_counter(), await self.weights(job, inputs)
        self.lane = Lane.DEVICE
        must_wait = card.send(card.main, (packed := card.empty(starts[-1], "uint8")).data_ptr(), pieces)
        await self.compute(job, values := self._values(_resident(inputs), packed, starts) | weights)
        if job.traces:
            job.note("dispatch", f"{self.dispatches} kernels", started)
        elif self._takes_graphs and (forms := self.kept_forms(inputs, weights)) is not None:
            if (replays := self._replays.get(stream)) is None:
                is_model = stream is not card.main or self.code.has_state
                replays = self._replays[stream] = Replays(len(self.code.steps), is_model)
                stream.graphs.programs.add(replays)
            replays.weight_marks.pop(inputs.weights, None)  # a weight's first form changes its mark
            self._note_moves(replays, inputs)
            if replays.is_due(key := self._key(stream, replays, inputs, copies_out)):
                replays.is_open = False
                moving = [at for at in sorted(replays.moving) if type(inputs[at]) is not list]
                card.tasks.start(self._capture(stream, key, _resident(inputs), forms, starts, moving, copies_out))
        outputs = [*(values[value] for _, value, _ in self.code.outputs), values[FLAGS]]
        addresses = [output.data_ptr() for output in outputs]
        return await self._finish(job, inputs, addresses, outputs, wanted, must_wait, None)

    async def _finish(
        self,
        job: JobControl,
        inputs: Inputs,
        addresses: Sequence[int],
        tensors: Sequence[Tensor | None],
        wanted: Wanted,
        must_wait: bool,
        began: Event | None,
        are_spares: bool = False,
    ) -> Results:
        """On the main stream. The outputs and then the flags lie at `addresses`."""
        card = self._card
        arrays, block = self._outputs.read(card.main, addresses, wanted)
        try:
            kept = self._outputs.kept(addresses, tensors, arrays, wanted)
        except BaseException:
            card.main.blocks_in_use.append(block)
            raise
        begun = None if began is None else card.queue.begin(job, Lane.DEVICE, partial(self._charge, job, True))
        done = card.queue.track(card.main, begun, began)
        job.submitted()
        buffers = (self._outputs.lent if are_spares else self.buffers)(inputs, kept)  # while the card computes
        try:
            if must_wait or any(array is not None for array in arrays):
                await done
            arrays = self._unless_faulty(arrays, block)
        except BaseException:
            self._outputs.release(buffers)
            raise
        return Results(arrays, buffers, partial(card.staging.give_back, block))

    def _unless_faulty(self, arrays: list[Array | None], block: Block) -> list[Array | None]:
        """The arrays without the last, which is the flags."""
        if (flags := arrays.pop()) is not None and (number := flags.tobytes().find(1)) >= 0:
            self._card.staging.give_back(block)
            raise NodeError(*self.code.faults[number])
        return arrays

    def _charge(self, job: JobControl, is_timed: bool, seconds: float) -> None:
        job.charge(seconds if is_timed else self._seconds)
        self._seconds += is_timed * (seconds - self._seconds) / 4

    def _values(self, resident: Sequence[Tensor | None], packed: Tensor, starts: Sequence[int]) -> Values:
        """`packed` has the flags, the scalars, and the inputs that are not resident."""
        values, places = self.scalars_in(packed[len(self._clear_flags) :]), iter(starts[1:])
        values[FLAGS] = packed[: len(self.code.faults)].view(HELD["bool"])
        for (index, spec), tensor in zip(self._inputs, resident):
            values[index] = (
                from_bytes(packed[next(places) :][: spec.nbytes], spec.dtype) if tensor is None else tensor
            )
        return values

    async def _capture(
        self,
        stream: Stream,
        key: Hashable,
        resident: Sequence[Tensor | None],
        weights: Values,
        starts: Sequence[int],
        copied_in: Sequence[int],
        copies_out: bool,
    ) -> None:
        def work() -> None:
            port, entry = stream.graphs.port, stream.graphs.exit_bytes
            table, given = port[entry + starts[-1] :], list(resident)
            outputs = [
                (value, spec, entry + start)
                for (node, value, spec), start in zip(self.code.outputs, self._outputs.exits)
                if node not in self.code.overwrites
            ]
            exits = [
                (value, port[start:][: spec.nbytes].view(HELD[spec.dtype]))
                for value, spec, start in outputs
                if spec.size and not copies_out
            ]
            for at in copied_in:
                given[at] = empty_like(given[at])
            if self._copier is not None:
                table = copies.start(self._copier, table, [given[at] for at in copied_in], is_from_table=True)
            # A fused kernel stores its result where it finds a tensor, and any other step puts its own there.
            values = dict(exits) | self._values(given, port[entry:], starts) | weights
            given.clear()
            self.make_missing_forms(values)
            self.perform(self.calls, values)
            for value, place in exits:
                if values[value] is not place:
                    as_bytes(place).copy_(as_bytes(values[value]))
            if self._copier is not None and copies_out:
                copies.start(self._copier, table, [values[value] for value, _, _ in outputs], is_from_table=False)

        card, replays = self._card, self._replays[stream]
        try:
            if self._copier is None and (copied_in or copies_out):
                copier = await card.module(copies.NOTHING.attrs.text)
                await card.command(copier.launch, copies.NOTHING, card.empty(1, "uint8"))  # which loads it
                self._copier = copier
            replays.graphs.put(key, Graph(await card.command(stream.graphs.capture, work), copied_in))
        except Exception as error:
            if not is_lack_of_memory(error):  # it may fit later
                log.exception("a graph could not be captured")
                return
        finally:
            # A new port is memory that earlier work on the main stream may still be using.
            stream.wait_for(card.main)
        replays.is_open = True
