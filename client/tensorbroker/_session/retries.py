"""A request that a caller waits for, what its failure means, and whether it is sent again."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from tensorbroker._graph.nodes import Call, Node
from tensorbroker._graph.origins import HostData, Origin
from tensorbroker._session.connection import MAX_ATTEMPTS, Connection
from tensorbroker._session.lineage import cause_of_index_error
from tensorbroker._session.worker_state import WorkerState
from tensorbroker._transport.deadline import Deadline
from tensorbroker_protocol.errors import Blamed, Error, Failure, WorkerLost
from tensorbroker_protocol.messages import compute


class Request(Struct, eq=False):
    """It lasts from the first attempt to the outcome. The fields from `worker` on describe the latest attempt."""

    nodes: Sequence[Node]  # that it needs computed
    deadline: Deadline
    origin: Origin | None = None  # what it reads, once that has an id
    failures: int = 0
    was_out_of_memory: bool = False
    patience: Deadline | None = None  # for a purge, if not `deadline`. One that is given up costs the lease
    worker: WorkerState | None = None
    number: int = 0
    call: Call | None = None  # if it is a fetch
    data: HostData | None = None  # where its result will be, if not in the answer
    sent_at: float = 0.0  # only in a profile

    def condemn(self, error: Blamed) -> None:
        """See that the work which killed a worker is never replayed."""
        for node in self.nodes:
            if (origin := node.origin) is not None and origin.run is not None:
                origin.failure = Failure.of(error)


class Retries:
    def __init__(self, connection: Connection, spare_memory: Callable[[], object]) -> None:
        self._connection = connection
        self._recover = connection.options.recover
        self._spare_memory = spare_memory

    def after_loss(self, request: Request, needs_tensors: bool = True) -> None:
        """For a request whose worker went away. Raises unless it can be sent to the next one."""
        if request.worker is not None and request.worker.channel.refusal is not None:
            raise request.worker.channel.refusal
        if needs_tensors and not (self._recover or self._connection.closed):
            raise WorkerLost("the worker died, and the client was connected with recover=False")
        request.failures += 1
        if request.failures >= MAX_ATTEMPTS:
            raise WorkerLost(f"{MAX_ATTEMPTS} workers in a row died")

    def has_succeeded(self, request: Request, failure: Failure | None) -> bool:
        """For an answered request. False if it is to be sent again. Raises a failure that is final."""
        connection, worker = self._connection, request.worker
        assert worker is not None
        if worker.isolated:
            with connection.lock:
                worker.isolate(False)
        if failure is None:
            return True
        if failure.kind == "Unmapped":
            connection.segments.enabled = worker.channel.shared_memory = False
        if out_of_memory := failure.kind == "OutOfMemory":
            self._spare_memory()
        if failure.passing and self._recover:
            patience = request.patience or request.deadline
            connection.locked(patience, self._purge, patience)
            request.failures += 1
            # A tensor can fail for want of memory that only its neighbours in the run needed.
            if not (out_of_memory and request.was_out_of_memory) and request.failures < MAX_ATTEMPTS:
                request.was_out_of_memory = out_of_memory
                return False
        elif failure.kind == "Cancelled":
            raise Error(
                "this tensor's work was dropped when a read gave up, and recover=False keeps no way to redo it"
            )
        origins = filter(None, [node.origin for node in request.nodes])
        if failure.kind == "IndexError" and (cause := cause_of_index_error(origins)):
            raise IndexError(f"{failure.message}: {cause}")
        raise failure.exception()

    def _purge(self, worker: WorkerState, deadline: Deadline) -> None:
        # The lock is kept throughout, so that no other thread names a tensor that the worker has forgotten.
        channel = worker.channel
        self._connection.release(worker)
        channel.wait_for_credit(deadline)
        try:
            purged = channel.receive(channel.ask(compute.Purge(channel.sent + 1)), deadline)[0].ids
        except BaseException:
            channel.broken = True
            raise
        worker.free(purged)
        worker.refused.update(purged)
