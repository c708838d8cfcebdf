"""Keeps a client's lineage bounded: now and then, the live tensors' values replace their history."""

import contextlib
import threading
import warnings
from collections.abc import Callable
from time import monotonic

from tensorbroker import _lineage as lineage
from tensorbroker._host_data import HostData
from tensorbroker._ledger import Ledger
from tensorbroker._lineage import Origin
from tensorbroker._session.locks import if_free
from tensorbroker_protocol.errors import Timeout

# A history shorter than this replays quickly, and is never worth a snapshot.
_MIN_RECORDS = 64
_MIN_SECONDS = 0.25
# Past that, a snapshot is taken whenever it costs at most this part of the time since the last.
_TIME_SHARE = 0.02
# Past these, it is taken whatever it costs.
_MAX_RECORDS = 50_000
_MAX_BYTES = 2**27
_BYTES_PER_SECOND = 1e9
_SECONDS_PER_TENSOR = 2e-4
_MAX_SLOWING = 4


class Snapshots:
    def __init__(
        self, ledger: Ledger, confirm: Callable[[], None], fetch: Callable[[Origin], HostData | None]
    ) -> None:
        self._ledger = ledger
        self._confirm = confirm
        self._fetch = fetch
        self._records_between_looks = _MIN_RECORDS
        self._last = monotonic()
        self._slowness = 1.0  # the last snapshot's time over its estimate
        self._busy = threading.Lock()

    def after_fork(self) -> None:
        self._busy = threading.Lock()

    def consider(self) -> None:
        if self._ledger.new_records < self._records_between_looks and self._ledger.new_bytes < _MAX_BYTES // 4:
            return
        # The caller did not ask for a snapshot, so a slow worker only puts it off.
        with contextlib.suppress(Timeout):
            if_free(self._busy, 0, self._look)

    def _look(self) -> None:
        self._ledger.new_records = self._ledger.new_bytes = 0
        live = dict(self._ledger.live)
        history = lineage.measure(live)
        # Measuring takes time in proportion to the history and the tensors, so it is done that much less often.
        self._records_between_looks = max(_MIN_RECORDS, (history.records + len(live)) // 4)
        size = sum(origin.spec.nbytes for origin in history.computed)
        estimate = size / _BYTES_PER_SECOND + len(history.computed) * _SECONDS_PER_TENSOR
        affordable = monotonic() - self._last > max(_MIN_SECONDS, estimate * self._slowness / _TIME_SHARE)
        # A history no longer than the list of live tensors is not growing with time.
        long = history.records > max(_MIN_RECORDS, 2 * len(history.computed))
        if not (history.nbytes > _MAX_BYTES + size or (long and (affordable or history.records > _MAX_RECORDS))):
            return
        self._confirm()
        started = monotonic()
        try:
            lineage.snapshot(history.computed, self._fetch)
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
        self._records_between_looks = _MIN_RECORDS
