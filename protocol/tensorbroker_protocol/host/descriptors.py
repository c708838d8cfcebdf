"""How a process divides its limit on open files, so that running short refuses a newcomer and harms no one else.

libzmq aborts a process whose `ipc://` socket cannot accept for want of a descriptor. So a broker or a worker
never comes near its limit: the shares below leave over a third for files, the driver and a burst of connections.
"""

import errno
import os

from tensorbroker_protocol.errors import BackendUnavailable
from tensorbroker_protocol.host.linux import descriptor_limit

REMEDY = "Close some, or raise that limit with `ulimit -n` or systemd's LimitNOFILE."
_OF_A_LEASE = 20  # about
# Besides a new client's own, those that the process has need some to reconnect.
_SPARE_FOR_A_CLIENT = 64


def most_clients() -> int:
    """Each has a connection to the broker, one to the store, and two and a shortcut to its worker."""
    return descriptor_limit() // 6


def most_leases() -> int:
    """Of one client, which leaves most of its process's descriptors to the program."""
    return max(1, descriptor_limit() // 4 // _OF_A_LEASE)


def most_connections() -> int:
    """To the broker, and as many again to its store."""
    return descriptor_limit() // 4


def most_worker_connections() -> int:
    return descriptor_limit() * 3 // 8


def is_plentiful(descriptor: int) -> bool:
    """Of one that has just been opened. It has the lowest free number, which tells how many are in use."""
    return descriptor < descriptor_limit() // 2


def require_room_for_a_client() -> None:
    """Raises BackendUnavailable."""
    opened: list[int] = []
    try:
        while len(opened) < _SPARE_FOR_A_CLIENT:
            opened.append(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise BackendUnavailable(
                f"this process is too near its limit of {descriptor_limit()} open files for another client. "
                + REMEDY
            ) from None
        raise
    finally:
        for descriptor in opened:
            os.close(descriptor)
