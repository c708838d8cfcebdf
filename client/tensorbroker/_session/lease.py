"""A client's lease on a worker, which it takes from the broker again whenever that worker is gone."""

import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import PurePath

from tensorbroker._session.fallbacks import warn_of_fallback
from tensorbroker._session.options import Options
from tensorbroker._transport.broker_link import FIRST_CONTACT_SECONDS, BrokerLink
from tensorbroker._transport.channel import Channel
from tensorbroker._transport.deadline import Deadline
from tensorbroker._transport.locks import if_free, when_free
from tensorbroker_protocol.errors import BackendUnavailable, WorkerLost
from tensorbroker_protocol.host import addresses, descriptors, linux, places
from tensorbroker_protocol.messages import control
from tensorbroker_protocol.version import VERSION

# How long a pool that has gone gets to come back.
RETURN_SECONDS = 15.0
_SHUNNED_SECONDS = 60.0  # a worker that could not be reached
_MOST_SHUNNED = 16


class Leases:
    def __init__(self, address: str | None, options: Options, home: "Leases | None") -> None:
        """With a `home`, these are further leases of that client's."""
        self.address = address
        self.broker: BrokerLink = options.broker_link(address) if home is None else home.broker.another()
        self.identity = os.urandom(16)
        self.last: control.Lease | None = None
        self.workers = 1  # that fit
        self._options = options
        self._home = home
        self._shunned: dict[str, float] = {} if home is None else home._shunned  # by address, until when
        self._lock = threading.Lock()  # for the link

    @property
    def current(self) -> control.Lease:
        assert self.last is not None
        return self.last

    def take(self, deadline: Deadline, join_store: Callable[[str, bytes], None]) -> Channel:
        """In place of the last one, if there was one. `join_store` gets the store's address and our identity."""
        options, previous, pid, home = self._options, self.last, os.getpid(), self._home
        wish = (options.backend, options.require, options.terms)
        hello = control.Hello(VERSION, self.identity, pid, linux.process_key(pid), *wish, _program())
        hello = hello.replace(takes_advice=True) if home is None else hello.replace(beside=home.identity)
        if previous is None:
            descriptors.require_room_for_a_client()
        give_up = time.monotonic() + RETURN_SECONDS
        blamed, patience = False, 0 if previous else FIRST_CONTACT_SECONDS
        while True:
            try:
                hello = hello.replace(unreachable=self._unreachable())
                lease: control.Lease = when_free(self._lock, deadline, self.broker.ask, hello, patience, deadline)
                blamed |= lease.blamed
                address, self.workers = lease.address, lease.workers
                self.last = lease = lease.replace(
                    address=addresses.reached_through(lease.address, self.broker.address),
                    store=addresses.reached_through(lease.store, self.broker.address),
                    blamed=blamed,
                )
                join_store(lease.store, self.identity)
                if lease.fallback is not None and (previous is None or previous.fallback is None):
                    warn_of_fallback(f'using a CPU worker. {lease.fallback} Pass backend="cpu" to silence this.')
                try:
                    return Channel(lease, self.broker.keys, deadline)
                except ConnectionError:
                    self._shunned[address] = time.monotonic() + _SHUNNED_SECONDS
                    raise
            except (BackendUnavailable, ConnectionError) as error:
                if previous is None and isinstance(error, BackendUnavailable):
                    raise
                # Time spent in a live broker's queue is not time that the pool was away.
                give_up = max(give_up, self.broker.left_waiting + RETURN_SECONDS)
                if time.monotonic() > give_up or self._closed_for_good():
                    raise WorkerLost(f"the worker is gone, and no other can be had: {error}") from None
            time.sleep(deadline.slice())

    def advice(self) -> list[control.Advice]:
        """What the broker has advised since the last call. It waits for nothing."""
        advice: list[control.Advice] = []

        def listen() -> None:
            advice.extend(self.broker.advice())
            if advice:
                self.workers = advice[-1].workers
                self._shunned.clear()  # a dead worker's successor may have its address

        if_free(self._lock, 0, listen)
        return advice

    def leave(self) -> None:
        if_free(self._lock, 1, self.broker.leave)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self.broker.abandon()
        self.identity = os.urandom(16)

    def _unreachable(self) -> tuple[str, ...]:
        for address, until in list(self._shunned.items()):
            if time.monotonic() > until:
                self._shunned.pop(address, None)
        return tuple(self._shunned)[-_MOST_SHUNNED:]

    def _closed_for_good(self) -> bool:
        """A private pool removes its folder."""
        return not (self.broker.remote or places.socket_path(self.broker.address).parent.exists())


def _program() -> str:
    """The script's or the module's name, for whoever watches the pool."""
    path = PurePath(sys.argv[0] if sys.argv and sys.argv[0] not in ("", "-", "-c") else "python")
    name = path.parent.name if path.name == "__main__.py" else path.name
    return name[:64].encode(errors="replace").decode()  # it may hold lone surrogates, which msgpack refuses
