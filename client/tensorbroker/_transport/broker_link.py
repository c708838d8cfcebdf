"""The connection to a pool's broker. A lease lasts while it is open."""

import contextlib
import copy
import os
import threading
import time
from math import inf
from typing import Any

from tensorbroker._transport.deadline import UNLIMITED, Deadline
from tensorbroker._transport.launch import device_flags, engine_flags, start_broker
from tensorbroker_protocol.errors import BackendUnavailable, Timeout
from tensorbroker_protocol.host import addresses, keys, places, sockets
from tensorbroker_protocol.host.handshake import Diagnosis
from tensorbroker_protocol.messages import control
from tensorbroker_protocol.messages.notices import AddressTaken

# A pool that was started just before its client may not listen yet.
FIRST_CONTACT_SECONDS = 2.0
_DEFAULT_POOL_SECONDS = 60.0
# An operator's pool at the default address gets this long to come back, before a client starts one in its place.
_OPERATOR_SECONDS = 15.0
_SILENCE_SECONDS = 15.0
_CHECK_SECONDS = 2.0  # a broker tells those who wait each second that it is alive

# A file lock is per process, so threads need their own. Keyed by process, since a fork may inherit it held.
_starting: dict[int, threading.Lock] = {}


class BrokerLink:
    def __init__(
        self,
        address: str | None,
        may_start: bool = True,
        key: str | None = None,
        server_key: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """Without an address or TENSORBROKER_ADDRESS, this is the default pool, which is started on demand."""
        explicit = os.environ.get("TENSORBROKER_ADDRESS", "").strip() or None if address is None else address
        self.address = addresses.of_pool(places.default_address() if explicit is None else explicit)
        self.remote = addresses.is_tcp(self.address)
        # A pool on this host needs no keys, though the variables may name some for another.
        self.keys = keys.load_pair(key, server_key) if self.remote else None
        self._diagnosis = Diagnosis(self.address, self.keys)
        self._is_default = explicit is None
        self._starts = self._is_default and may_start
        self._start_after = 0.0  # infinite while an operator's pool serves
        self.left_waiting = 0.0  # when a wait in a broker's queue last ended with a lease, or with the broker
        self._timeout = timeout
        self._link: sockets.Link | None = None

    def ask(self, record: Any, wait_seconds: float, deadline: Deadline = UNLIMITED) -> Any:
        """The broker's answer. A pool that is not there gets `wait_seconds` to appear."""
        if self._is_default and self._link is None:
            places.prepare_home()
        give_up = time.monotonic() + (_DEFAULT_POOL_SECONDS if self._starts else wait_seconds)
        while True:
            try:
                answer = self._exchange(record, deadline)
            except ConnectionError as error:
                cause = "" if isinstance(error, sockets.Closed) else f": {error}"
            else:
                cause = ""
                if isinstance(answer, control.Refused):
                    raise answer.exception()
                if isinstance(answer, control.Lease):
                    self._start_after = inf if answer.by_operator else 0.0
                if not isinstance(answer, control.Exiting) or isinstance(record, control.Stop):
                    return answer
            self.close()
            if time.monotonic() >= give_up and not self._diagnosis.in_doubt:
                raise BackendUnavailable(
                    f"no pool answers at {self.address}{cause}. "
                    "Start one with `tensorbroker serve`, or check the address."
                )
            self._start_after = min(self._start_after, time.monotonic() + _OPERATOR_SECONDS)
            if not (self._starts and time.monotonic() >= self._start_after and self._start_default_pool()):
                time.sleep(deadline.slice())

    def another(self) -> "BrokerLink":
        """To the same pool, with the same keys."""
        other = copy.copy(self)
        other._link, other._diagnosis = None, Diagnosis(self.address, self.keys)
        return other

    def advice(self) -> list[control.Advice]:
        """What has come unasked. It waits for nothing."""
        records = []
        while self._link is not None and sockets.poll([(self._link.socket, sockets.POLLIN)], 0):
            records += control.FROM_BROKER.decode(self._link.socket.recv())
        return [record for record in records if isinstance(record, control.Advice)]

    def await_end(self, seconds: float) -> bool:
        """Wait for the broker to close the connection. False if it has not."""
        give_up = time.monotonic() + seconds
        with contextlib.suppress(ConnectionError):
            while self._link is not None and self._link.receive(give_up - time.monotonic()) is not None:
                pass
        return self._link is None or self._link.broken()

    def close(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.close()

    def leave(self) -> None:
        if self._link is not None:
            with contextlib.suppress(ConnectionError):
                self._link.send(control.TO_BROKER.encode([control.Goodbye()]))
            self._link.close(linger_ms=100)
            self._link = None

    def abandon(self) -> None:
        """In a forked child: forget the parent's socket without touching it."""
        self._link = None

    def _exchange(self, record: Any, deadline: Deadline) -> Any:
        if self._link is None:
            self._link = sockets.Link(self.address, keeps_answers=True, keys=self.keys)
        link, waiting = self._link, False
        try:
            link.send(control.TO_BROKER.encode([record]))
            silence = 0.0
            while silence < _SILENCE_SECONDS:
                seconds = deadline.slice()
                if (frames := link.receive(seconds)) is None:
                    silence += seconds
                    if self._timeout is not None and silence > max(self._timeout, _CHECK_SECONDS):
                        raise Timeout(f"the broker at {self.address} has not answered for {silence:.2g} s")
                elif isinstance(answer := control.FROM_BROKER.decode(frames[0])[0], control.Check):
                    silence, waiting = 0.0, True
                elif not isinstance(answer, control.Advice):  # which is about the lease that this one replaces
                    self._diagnosis.answered()
                    if waiting and isinstance(answer, control.Lease):
                        self.left_waiting = time.monotonic()
                    return answer
            raise BackendUnavailable(f"the broker at {self.address} has not answered for {_SILENCE_SECONDS:g} s")
        except BaseException:
            if waiting:
                self.left_waiting = time.monotonic()
            try:
                self._diagnosis.failed(link)
            finally:
                # Its late answer must not be taken for that of the next question.
                self.close()
            raise

    def _start_default_pool(self) -> bool:
        """False if another process is starting it, or the last pool has not finished exiting."""
        lock = places.FileLock(places.beside(self.address, "start"))
        with _starting.setdefault(os.getpid(), threading.Lock()):
            places.prepare_home()
            if not lock.acquire():
                return False
            try:
                running = places.FileLock(places.beside(self.address, "lock"))
                if not running.acquire():
                    return False
                running.release()
                start_broker(["--address", self.address, *device_flags(), *engine_flags()], detach=True)
            except AddressTaken:
                pass
            finally:
                lock.release()
        return True
