"""What a request's failure means, and whether it is tried again."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from tensorbroker._graph.nodes import Node
from tensorbroker._session.connection import MAX_ATTEMPTS, Connection
from tensorbroker._session.lineage import cause_of_index_error
from tensorbroker._session.worker_state import WorkerState
from tensorbroker._transport.deadline import Deadline
from tensorbroker_protocol.errors import Blamed, Error, Failure, WorkerLost
from tensorbroker_protocol.messages import compute

T = TypeVar("T")


class _Retry(Exception):
    """The worker forgot a tensor for a passing reason. If `last`, running out of memory again is final."""

    def __init__(self, last: bool) -> None:
        self.last = last


class Retries:
    def __init__(self, connection: Connection, spare_memory: Callable[[], object]) -> None:
        self._connection = connection
        self._recover = connection.options.recover
        self._spare_memory = spare_memory

    def persist(self, attempt: Callable[[bool], T], nodes: Sequence[Node], lossless: bool = False) -> T:
        """Repeat a request until a worker lives to answer it. `attempt` is told when not to ask for a retry."""
        last = False
        for _ in range(MAX_ATTEMPTS):
            try:
                return attempt(last or not self._recover)
            except _Retry as retry:
                last = retry.last
            except IndexError as error:
                if cause := cause_of_index_error(filter(None, [node.origin for node in nodes])):
                    error.args = (f"{error}: {cause}",)
                raise
            except Blamed as error:
                condemn(nodes, error)
                raise
            except WorkerLost:
                raise
            except ConnectionError:
                if not lossless:
                    self.require_recovery()
        raise WorkerLost(f"{MAX_ATTEMPTS} workers in a row died")

    def require_recovery(self) -> None:
        """Raise WorkerLost unless the client can rebuild what a dead worker held."""
        if not (self._recover or self._connection.closed):
            raise WorkerLost("the worker died, and the client was connected with recover=False") from None

    def conclude(self, worker: WorkerState, failure: Failure | None, deadline: Deadline, last: bool) -> None:
        """Within `persist`, once a worker has answered. Raises the failure, or has the request repeated."""
        connection = self._connection
        if worker.isolated:
            with connection.lock:
                worker.isolate(False)
        if failure is None:
            return
        if failure.kind == "Unmapped":
            connection.segments.enabled = worker.channel.shared_memory = False
        if out_of_memory := failure.kind == "OutOfMemory":
            self._spare_memory()
        if failure.passing and self._recover:
            connection.locked(lambda current: self._purge(current, deadline), deadline)
            # A tensor can fail for want of memory that only its neighbours in the run needed.
            if not (last and out_of_memory):
                raise _Retry(out_of_memory)
        elif failure.kind == "Cancelled":
            raise Error(
                "this tensor's work was dropped when a read gave up, and recover=False keeps no way to redo it"
            )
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


def condemn(nodes: Sequence[Node], error: Blamed) -> None:
    for node in nodes:
        if (origin := node.origin) is not None and origin.run is not None:
            origin.failure = Failure.of(error)
