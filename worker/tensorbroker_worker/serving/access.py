"""A session's use of published tensors: whether it may read them, and waiting until they are loaded."""

from collections.abc import Awaitable

from tensorbroker_protocol.errors import Error, Failure
from tensorbroker_protocol.messages import compute, objects
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_worker.scheduling.memory import Memory, Value
from tensorbroker_worker.serving.published import Published
from tensorbroker_worker.serving.residency import Residency
from tensorbroker_worker.serving.session import Session
from tensorbroker_worker.serving.work import CallWork, Work


class Access:
    def __init__(self, memory: Memory, published: Published, residency: Residency) -> None:
        self._memory = memory
        self._published = published
        self._residency = residency

    def start(self, work: Work) -> None:
        """Start work once the published tensors that it reads are on this worker."""
        model, moves = work.model if type(work) is CallWork else None, self._memory.weight_moves
        if model is None or model.loaded_at != moves:
            if (loading := self._residency.load(work)) is not None:
                return self._memory.tasks.begin(self._load_and_start(work, loading))
            if model is not None:
                model.loaded_at = moves
        work.start(work)

    async def _load_and_start(self, work: Work, loading: Awaitable[None]) -> None:
        try:
            await loading
        except Exception as error:
            work.fail(Failure.of(error))
        else:
            work.start(work)

    async def refusal(self, session: Session, digests: list[str]) -> Failure | None:
        """Why the session may not use these published tensors. Knowing a digest gives no right to its content."""
        unknown = [digest for digest in digests if not session.readable.get(digest)] if session.account else []
        if session.account is None or not unknown:
            return None
        try:
            withheld = await self._published.withheld(session.account.principal.key, unknown)
        except Error as error:
            return Failure.of(error)
        for digest in set(unknown).difference(withheld):
            session.readable.put(digest, True)
        return Failure.of(objects.absent(min(withheld))) if withheld else None

    async def attach(self, session: Session, step: compute.Attach) -> None:
        spec = Spec(step.dtype, step.shape).checked()
        failure = await self.refusal(session, [step.digest])
        if not session.closed:
            value = Value(spec, failure=failure) if failure else self._published.acquire(step.digest, spec)
            session.tensors.put(step.id, value)
