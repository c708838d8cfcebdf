"""The requests that wait for tensors, and answer with what has become of them."""

from time import perf_counter

from tensorbroker_protocol import compute
from tensorbroker_protocol.dtypes import raw_bytes
from tensorbroker_protocol.errors import Failure
from tensorbroker_worker.lanes import Lanes
from tensorbroker_worker.serving.work import Work
from tensorbroker_worker.store import Store


def unmapped(error: OSError) -> Failure:
    return Failure("Unmapped", f"the worker cannot map the client's shared memory: {error}")


class Requests:
    def __init__(self, lanes: Lanes, store: Store) -> None:
        self._lanes = lanes
        self._store = store

    async def read(self, work: Work, step: compute.Read) -> None:
        session, (value,) = work.session, work.held
        failure = value.failure
        data = frame = None
        started = perf_counter()
        try:
            if failure is None and step.segment is not None:
                await self._store.read_into(
                    value, value.spec.over(session.segment(step.segment, value.spec.nbytes))
                )
            elif failure is None:
                array = value.host if value.host is not None else await self._store.on_host(value)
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
        session.answer(work.message, compute.Done(step.request, data, failure, work.message.open > 1), frame)
        self._store.drop_spare_copy(value)

    async def wait(self, work: Work, step: compute.Wait) -> None:
        if self._store.device is not None and any(value.host is None for value in work.held):
            await self._store.device.queue.fence()
        failure = next((value.failure for value in work.held if value.failure), None)
        work.session.answer(work.message, compute.Done(step.request, None, failure, work.message.open > 1))

    async def inspect(self, work: Work, step: compute.Inspect) -> None:
        session = work.session
        spans = await trace.take() if (trace := self._lanes.traces.get(session.share)) else ()
        session.answer(work.message, session.inspect(step.request).replace(spans=spans, clock=perf_counter()))
