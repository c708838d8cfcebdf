"""The steps that open, allow and stop streams of tokens, and the decoders that serve them."""

from collections.abc import Awaitable, Hashable
from contextlib import AbstractAsyncContextManager
from time import perf_counter
from weakref import WeakValueDictionary

import numpy as np

from tensorbroker_protocol.errors import Failure, OutOfMemory, ProtocolError, Unsupported
from tensorbroker_protocol.messages import compute, control
from tensorbroker_protocol.symbolic.symbols import LEAST, MOST
from tensorbroker_worker.compiler.packing.builder import Unpackable
from tensorbroker_worker.compiler.packing.decoder import decoder_of
from tensorbroker_worker.loop.tasks import Signal
from tensorbroker_worker.scheduling.lanes import Job, Lanes
from tensorbroker_worker.scheduling.memory import Memory
from tensorbroker_worker.scheduling.meters import Meter
from tensorbroker_worker.scheduling.models import Model
from tensorbroker_worker.scheduling.sequences.decoder import Decoder
from tensorbroker_worker.scheduling.sequences.programs import DecoderPrograms
from tensorbroker_worker.scheduling.sequences.scheduler import Step
from tensorbroker_worker.scheduling.sequences.sequence import Sequence
from tensorbroker_worker.scheduling.sequences.steps import Drawn, Host
from tensorbroker_worker.serving.calls import Calls
from tensorbroker_worker.serving.residency import Residency
from tensorbroker_worker.serving.session import Session, Waiting


class Stream(Sequence):
    """Its prompt counts against quotas, since a stream holds no credit."""

    owner: Session
    decoder: Decoder | None = None  # until that has been made

    def __init__(self, request: compute.Generate, session: Session, memory: Memory, meter: Meter | None) -> None:
        key = b"" if session.account is None else session.account.principal.key
        super().__init__(request, session, key, perf_counter())
        self._quotas, self._bytes = (session.quota, memory.quota), len(request.tokens)
        # Pages and temporaries may fill a quota, and a new stream must then wait for them, and not fail.
        shared = session.quota if session.account is None else session.account.quota
        session.quota.admit(self._bytes - shared.temporary)
        memory.quota.admit(self._bytes - memory.quota.temporary)
        for quota in self._quotas:
            quota.used += self._bytes
        self._meter = meter
        if meter is not None:
            meter.open_stream(self, request.prompt_length, is_resumed=self.length > request.prompt_length)

    @property
    def is_active(self) -> bool:
        return len(self.tokens) < self.allowed

    def stop(self, failure: Failure | None = None) -> None:
        if self.decoder is not None:
            self.decoder.scheduler.end(self, failure)
            self.decoder.wake()
        elif not self.has_ended:
            self.has_ended = True
            self.end(failure)

    def end(self, failure: Failure | None) -> None:
        for quota in self._quotas:
            quota.used -= self._bytes
        if self._meter is not None:
            self._meter.end_stream(self, failure)
        if self.owner.streams.get(self.number) is self:
            del self.owner.streams[self.number]
            self.owner.replies.requests += 1
            self.owner.replies.stream(compute.Ended(self.number, failure))


class Streams:
    def __init__(self, lanes: Lanes, memory: Memory, residency: Residency, calls: Calls) -> None:
        self.host = Host(lanes, memory, calls.batcher.plans, calls.batcher.runner)
        self._tasks, self._memory, self._residency, self._calls = lanes.tasks, memory, residency, calls
        self._decoders = residency.decoders
        self._programs: WeakValueDictionary[Hashable, DecoderPrograms] = WeakValueDictionary()
        self._making: dict[Hashable, Signal[DecoderPrograms]] = {}

    def generate(self, session: Session, step: compute.Generate) -> Waiting:
        if step.stream in session.streams or len(session.streams) >= compute.MAX_STREAMS:
            raise ProtocolError(f"each stream needs a new number, and a client has at most {compute.MAX_STREAMS}")
        if (model := session.handles.models.get(step.handle)) is None:
            return self._bind_and_open(session, step)
        self._open(session, step, model)
        return None

    def allow(self, session: Session, step: compute.Allow) -> None:
        if (stream := session.streams.get(step.stream)) is not None:
            stream.allowed = max(stream.allowed, step.allowed)
            if stream.decoder is not None:
                stream.decoder.scheduler.resume(stream)
                stream.decoder.wake()

    def stop(self, session: Session, step: compute.Stop) -> None:
        if (stream := session.streams.pop(step.stream, None)) is not None:
            stream.stop()
            self._memory.wake_waiting()

    def tick(self) -> None:
        now = perf_counter()
        for key in [key for key, decoder in self._decoders.items() if not decoder.tick(now)]:
            del self._decoders[key]

    def load(self, decoder: Decoder) -> Awaitable[None] | None:
        return self._residency.load(decoder)

    def fits_alone(self, decoder: Decoder) -> bool:
        return self._residency.fits_alone(decoder)

    def alone(self, sequence: Sequence) -> AbstractAsyncContextManager[None]:
        assert isinstance(sequence, Stream)
        running = control.running_stream(sequence.owner.token, sequence.number)
        return Job(self.host.lanes, [sequence.owner.share]).alone(self._calls.blame_file, running)

    def tell(self, step: Step, drawn: Drawn, numbers: list[int]) -> None:
        by_owner: dict[Session, list[int]] = {}
        draws: list[Stream] = step.draws  # type: ignore[assignment]
        for number in numbers:
            by_owner.setdefault(draws[number].owner, []).append(number)
        for owner, own in by_owner.items():
            owner.generated_tokens += len(own)
            logprobs = tuple([drawn.logprobs[n] for n in own]) if drawn.logprobs else ()
            streams, tokens = tuple([draws[n].number for n in own]), tuple([drawn.tokens[n] for n in own])
            owner.replies.stream(compute.Tokens(streams, tokens, logprobs))

    async def _bind_and_open(self, session: Session, step: compute.Generate) -> None:
        model = await self._calls.model_of(session, step.handle)
        if isinstance(model, Failure):
            session.replies.stream(compute.Ended(step.stream, model))
        elif not session.closed:
            self._open(session, step, model)

    def _open(self, session: Session, step: compute.Generate, model: Model) -> None:
        _check(step, model)
        try:
            step.sampling.check()
            stream = session.streams[step.stream] = Stream(step, session, self._memory, model.meter)
        except (ValueError, OutOfMemory) as error:
            if model.meter is not None:
                model.meter.count_end(perf_counter(), Failure.of(error))
            return session.replies.stream(compute.Ended(step.stream, Failure.of(error)))
        return self._tasks.begin(self._start(stream, step, model))

    async def _start(self, stream: Stream, step: compute.Generate, model: Model) -> None:
        try:
            if (key := (model, step.inputs)) not in self._decoders:
                programs = await self._programs_of(model, step)
                constants = _constants(step, model)
                self._decoders[key] = self._decoders.get(key) or Decoder(self, model, programs, constants)
            decoder = self._decoders[key]
            _check_tokens(stream, decoder.vocabulary)
        except Unpackable as reason:
            return stream.stop(Failure.of(Unsupported(f"this model cannot generate through a KV cache: {reason}")))
        except Exception as error:
            return stream.stop(Failure.of(error))
        if len(stream.tokens) >= stream.most:
            stream.stop()
        elif not stream.has_ended:
            stream.decoder = decoder
            decoder.scheduler.add(stream)
            decoder.wake()
        return None

    async def _programs_of(self, model: Model, step: compute.Generate) -> DecoderPrograms:
        """Models that differ only in their weights share them."""
        program, ids = model.program, model.unbound[step.inputs.index(compute.IDS)]

        async def make() -> DecoderPrograms:
            try:
                arguments = (program.source, step.sizes, model.scalars, ids)
                form = await self._calls.programs.work_out(len(program.nodes), decoder_of, *arguments)
                made = self._programs[key] = await self._tasks.think(DecoderPrograms, form, program.speed)
                return made
            finally:
                del self._making[key]

        if (known := self._programs.get(key := (program, model.scalars, ids))) is not None:
            return known
        if key not in self._making:
            self._making[key] = self._tasks.start(make())
        return await self._making[key]


def _check(step: compute.Generate, model: Model) -> None:
    program, count = model.program, len(step.tokens) // 4
    if len(step.tokens) % 4 or not 0 < step.prompt_length <= count or max(count, step.most) > compute.MAX_CONTEXT:
        raise ProtocolError(f"a stream has a prompt of int32, and at most {compute.MAX_CONTEXT} tokens in all")
    has_sizes = len(step.sizes) == program.symbols > 0 and all(LEAST <= size <= MOST for size in step.sizes)
    if not (model.merge and has_sizes):
        raise ProtocolError("a decoder is bound with `merge`, and its stream gives each of its sizes, from 2 up")
    constants, wanted = _constants(step, model), [(position, compute.IDS) for position in program.varying]
    varying = [(position, x) for position, x in zip(model.unbound, step.inputs) if position not in constants]
    if len(step.inputs) != len(model.unbound) or len(varying) != 1 or varying != wanted:
        raise ProtocolError("a decoder's only input whose size varies is its ids, and the others are constants")
    if len(model.scalars) != program.scalar_bytes:
        raise ProtocolError("a decoder is bound with all of its scalars")
    for position, data in constants.items():
        if len(data) != program.nodes[program.inputs[position]].attrs.checked().nbytes:
            raise ProtocolError(f"a decoder's input {position} does not come with all of its bytes")


def _constants(step: compute.Generate, model: Model) -> dict[int, bytes]:
    return {position: x for position, x in zip(model.unbound, step.inputs) if isinstance(x, bytes)}


def _check_tokens(stream: Stream, vocabulary: int) -> None:
    tokens, biased = np.frombuffer(stream.tokens, "int32"), [token for token, _ in stream.sampling.logit_bias]
    for name, extremes in (("the prompt", (tokens.min(), tokens.max())), ("logit_bias", biased)):
        for token in extremes:
            if not 0 <= token < vocabulary:
                raise IndexError(f"{name} holds {token}, but the model's ids are from 0 to {vocabulary - 1}")
