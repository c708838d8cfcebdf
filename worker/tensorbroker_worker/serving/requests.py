"""The requests that wait for tensors, and answer with what has become of them."""

from time import perf_counter

from tensorbroker_protocol.errors import Failure
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.ops.dtypes import raw_bytes
from tensorbroker_worker.scheduling.lanes import Lanes
from tensorbroker_worker.scheduling.memory import Memory
from tensorbroker_worker.serving.mappings import unmapped
from tensorbroker_worker.serving.session import Session
from tensorbroker_worker.serving.work import Work


class Requests:
    def __init__(self, lanes: Lanes, memory: Memory) -> None:
        self._lanes = lanes
        self._memory = memory

    async def read(self, session: Session, work: Work, step: compute.Read) -> None:
        (value,) = work.held
        failure = value.failure
        data = frame = None
        started = perf_counter()
        try:
            if failure is None and step.segment is not None:
                await self._memory.read_into(
                    value, value.spec.over(session.mappings.of(step.segment, value.spec.nbytes))
                )
            elif failure is None:
                array = value.host if value.host is not None else await self._memory.on_host(value)
                if array.nbytes < compute.INLINE_BYTES:
                    data = array.tobytes()
                else:
                    frame, value.borrowed = raw_bytes(array), True  # ZeroMQ sends it later, with no copy
        except MemoryError as error:
            failure = Failure.of(error)
        except OSError as error:
            failure = unmapped(error)
        if self._lanes.traces and (trace := self._lanes.traces.get(session.share)):
            trace.add("read", compute.label(value.spec), started)
        session.replies.answer(work.debt, compute.Done(step.request, data, failure), frame)
        self._memory.drop_spare_copy(value)

    async def wait(self, session: Session, work: Work, step: compute.Wait) -> None:
        if self._memory.device is not None and any(value.host is None for value in work.held):
            await self._memory.device.fence()
        failure = next((value.failure for value in work.held if value.failure), None)
        session.replies.answer(work.debt, compute.Done(step.request, None, failure))

    async def inspect(self, session: Session, work: Work, step: compute.Inspect) -> None:
        spans = await trace.take() if (trace := self._lanes.traces.get(session.share)) else ()
        session.replies.answer(work.debt, session.inspect(step.request).replace(spans=spans, clock=perf_counter()))
