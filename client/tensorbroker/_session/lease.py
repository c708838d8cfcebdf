"""A client's lease on a worker, which it takes from the broker again whenever that worker is gone."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import PurePath

from tensorbroker._session.fallbacks import warn_of_fallback
from tensorbroker._session.options import Options
from tensorbroker._transport.broker_link import FIRST_CONTACT_SECONDS
from tensorbroker._transport.channel import Channel
from tensorbroker._transport.deadline import Deadline
from tensorbroker_protocol.errors import BackendUnavailable, WorkerLost
from tensorbroker_protocol.host import addresses, descriptors, linux, places
from tensorbroker_protocol.messages import control
from tensorbroker_protocol.version import VERSION

# How long a pool that has gone gets to come back.
RETURN_SECONDS = 15.0


class Leases:
    def __init__(self, address: str | None, options: Options) -> None:
        self.address = address
        self.broker = options.broker_link(address)
        self.identity = os.urandom(16)
        self.last: control.Lease | None = None
        self._options = options

    @property
    def current(self) -> control.Lease:
        assert self.last is not None
        return self.last

    def take(self, deadline: Deadline, join_store: Callable[[str, bytes], None]) -> Channel:
        """In place of the last one, if there was one. `join_store` gets the store's address and our identity."""
        options, previous, pid = self._options, self.last, os.getpid()
        wish = (options.backend, options.require, options.terms)
        hello = control.Hello(VERSION, self.identity, pid, linux.process_key(pid), *wish, _program())
        if previous is None:
            descriptors.require_room_for_a_client()
        give_up = time.monotonic() + RETURN_SECONDS
        blamed = False
        while True:
            try:
                lease: control.Lease = self.broker.ask(hello, 0 if previous else FIRST_CONTACT_SECONDS, deadline)
                blamed |= lease.blamed
                self.last = lease = lease.replace(
                    address=addresses.reached_through(lease.address, self.broker.address),
                    store=addresses.reached_through(lease.store, self.broker.address),
                    blamed=blamed,
                )
                join_store(lease.store, self.identity)
                if lease.fallback is not None and (previous is None or previous.fallback is None):
                    warn_of_fallback(f'using a CPU worker. {lease.fallback} Pass backend="cpu" to silence this.')
                return Channel(lease, self.broker.keys, deadline)
            except (BackendUnavailable, ConnectionError) as error:
                if previous is None and isinstance(error, BackendUnavailable):
                    raise
                # Time spent in a live broker's queue is not time that the pool was away.
                give_up = max(give_up, self.broker.left_waiting + RETURN_SECONDS)
                if time.monotonic() > give_up or self._closed_for_good():
                    raise WorkerLost(f"the worker is gone, and no other can be had: {error}") from None
            time.sleep(deadline.slice())

    def after_fork(self) -> None:
        self.broker.abandon()
        self.identity = os.urandom(16)

    def _closed_for_good(self) -> bool:
        """A private pool removes its folder."""
        return not (self.broker.remote or places.socket_path(self.broker.address).parent.exists())


def _program() -> str:
    """The script's or the module's name, for whoever watches the pool."""
    path = PurePath(sys.argv[0] if sys.argv and sys.argv[0] not in ("", "-", "-c") else "python")
    name = path.parent.name if path.name == "__main__.py" else path.name
    return name[:64].encode(errors="replace").decode()  # it may hold lone surrogates, which msgpack refuses
