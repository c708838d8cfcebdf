"""A client that holds little takes another worker when its broker advises that."""

from collections.abc import Callable

from tensorbroker._session import lineage
from tensorbroker._session.route import Route
from tensorbroker._transport.deadline import Deadline
from tensorbroker._transport.locks import if_free
from tensorbroker_protocol.messages.compute import Inspected
from tensorbroker_protocol.messages.control import MOVABLE_BYTES

_PATIENCE_SECONDS = 1.0  # for the lock, and then for the work in flight, while other threads' requests wait
_MOST_RUNS = 16  # that the next worker would have to replay


def move(home: Route, on_leaving: Callable[[Inspected], None]) -> None:
    """It stays if that would cost much. The broker asks again later, if the pool is still uneven."""
    connection = home.connection

    def once_settled() -> None:
        if (worker := connection.worker) is None or worker.isolated or connection.recorder is not None:
            return
        channel, patience = worker.channel, Deadline(_PATIENCE_SECONDS)
        connection.release(worker)
        if not _holds_little(home):
            return
        if channel.outbox:
            channel.flush(patience)
        channel.wait(lambda: not channel.unsettled, patience)
        report = home.reader.inspect()  # which sends what was kept back
        if _holds_little(home):
            on_leaving(report)
            connection.renew()

    if_free(connection.lock, _PATIENCE_SECONDS, once_settled)


def _holds_little(home: Route) -> bool:
    live = {tensor: origin for tensor, origin in list(home.connection.staging.live.items()) if origin.blob is None}
    if not home.connection.options.recover:
        return not live
    if sum([origin.spec.nbytes for origin in live.values()]) > MOVABLE_BYTES:
        return False
    history = lineage.measure(live)
    return history.runs <= _MOST_RUNS and history.nbytes <= MOVABLE_BYTES
