"""Keeps a client's lineage bounded: now and then, the live tensors' values replace their history."""

import contextlib
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from time import monotonic

from tensorbroker._graph.origins import HostData, Origin
from tensorbroker._session import lineage
from tensorbroker._session.connection import Connection
from tensorbroker._session.reader import Reader
from tensorbroker._session.retries import Request
from tensorbroker._transport.locks import if_free, when_free
from tensorbroker_protocol.errors import Error, Failure, Timeout

# A history shorter than this replays quickly, and is never worth a snapshot.
_MIN_RUNS = 64
_MIN_SECONDS = 0.25
# Past that, a snapshot is taken whenever it costs at most this part of the time since the last.
_TIME_SHARE = 0.02
# Past these, it is taken whatever it costs.
_MAX_RUNS = 50_000
_MAX_BYTES = 2**27
_BYTES_PER_SECOND = 1e9
_SECONDS_PER_TENSOR = 2e-4
_MAX_SLOWING = 4
_TENSORS_AT_ONCE, _BYTES_AT_ONCE = 32, 2**23


class Snapshots:
    def __init__(self, connection: Connection, reader: Reader, may_wait: Callable[[], bool]) -> None:
        self._may_wait = may_wait
        self._connection = connection
        self._staging = connection.staging
        self._reader = reader
        self._runs_between_looks = _MIN_RUNS
        self._last = monotonic()
        self._slowness = 1.0  # the last snapshot's time over its estimate
        self._busy = threading.Lock()

    def after_fork(self) -> None:
        self._busy = threading.Lock()

    def consider(self) -> None:
        if self._staging.new_runs < self._runs_between_looks and self._staging.new_bytes < _MAX_BYTES // 4:
            return
        if not self._may_wait():
            return  # the background thread takes it
        # The caller did not ask for a snapshot, so a slow worker only puts it off.
        with contextlib.suppress(Timeout):
            if self._staging.new_bytes < _MAX_BYTES:
                if_free(self._busy, 0, self._look)
            else:  # this thread is making history faster than another's snapshot ends
                when_free(self._busy, self._connection.deadline(), self._look)

    def _look(self) -> None:
        self._staging.new_runs = self._staging.new_bytes = 0
        # Other threads go on meanwhile. A tensor that they freed would leave its history to the one after it.
        kept = [value for x in list(self._staging.live.values()) if x.remote and (value := x.remote())]
        live = {value.origin.id: value.origin for value in kept}
        history = lineage.measure(live)
        # Measuring takes time in proportion to the history and the tensors, so it is done that much less often.
        self._runs_between_looks = max(_MIN_RUNS, (history.runs + len(live)) // 4)
        size = sum(origin.spec.nbytes for origin in history.computed)
        estimate = size / _BYTES_PER_SECOND + len(history.computed) * _SECONDS_PER_TENSOR
        affordable = monotonic() - self._last > max(_MIN_SECONDS, estimate * self._slowness / _TIME_SHARE)
        # A history no longer than the list of live tensors is not growing with time.
        long = history.runs > max(_MIN_RUNS, 2 * len(history.computed))
        if not (history.nbytes > _MAX_BYTES + size or (long and (affordable or history.runs > _MAX_RUNS))):
            return
        self._reader.inspect()  # which waits until the worker has taken every step so far
        started = monotonic()
        try:
            lineage.snapshot(self._values(history.computed))
        except Timeout:
            raise
        except OSError as error:
            warnings.warn(
                f"tensorbroker cannot write a snapshot ({error}), so the history kept for recovery goes on "
                "growing. Free some space in TMPDIR, or connect with recover=False.",
                RuntimeWarning,
                stacklevel=1,
            )
        self._last = monotonic()
        # One that waited out a crash would put the next off for minutes, and every replay would be that long.
        self._slowness = min((self._last - started) / estimate, _MAX_SLOWING * max(1, self._slowness))
        self._runs_between_looks = _MIN_RUNS

    def _values(self, origins: Sequence[Origin]) -> Iterator[tuple[Origin, HostData | None]]:
        """A model's state has hundreds of tensors, so several are asked for at a time."""
        left = deque(origins)
        while left:
            asked, size = deque[Request](), 0
            while left and len(asked) < _TENSORS_AT_ONCE and size < _BYTES_AT_ONCE:
                asked.append(Request((), self._connection.deadline(), origin := left.popleft()))
                size += origin.spec.nbytes
            values = []
            try:
                self._ask(asked)
                while asked:
                    values.append(self._fetch(asked.popleft()))
            finally:
                for request in asked:
                    self._reader.give_up(request)
            yield from values

    def _ask(self, requests: Sequence[Request]) -> None:
        try:
            self._reader.ask_all(requests, None)
        except Timeout:
            raise
        except (Error, LookupError, ValueError, NotImplementedError, MemoryError):
            pass  # the read of the tensor that is at fault meets it again

    def _fetch(self, request: Request) -> tuple[Origin, HostData | None]:
        reader, origin, deadline = self._reader, request.origin, self._connection.deadline()
        assert origin is not None
        try:
            data = reader.finish(request, reader.answer(request, deadline)) if request.number else None
            return origin, data or reader.read(origin, deadline)
        except (IndexError, KeyError, ValueError, NotImplementedError) as error:
            origin.failure, origin.run = Failure.of(error), None
        except Timeout:
            raise
        except (Error, MemoryError):
            pass  # the history stays, and the program meets the error when it reads
        return origin, None
