"""Gives an `ipc://` address to one broker. ZeroMQ would let a second one steal it."""

import contextlib
import os
import re
import time
from pathlib import Path

from tensorbroker_protocol.errors import BackendUnavailable
from tensorbroker_protocol.host import places, sockets
from tensorbroker_protocol.messages import control
from tensorbroker_protocol.messages.notices import AddressTaken

# A client may be starting the default pool, and a pool that gives way first lets its workers finish.
_WAIT_SECONDS = 60.0
_ANSWER_SECONDS = 5.0
_RETRY_SECONDS = 0.02


def claim(address: str, by_operator: bool, stack: contextlib.ExitStack) -> places.FileLock:
    """An operator's pool takes the place of one that a client has started."""
    path, is_default = places.socket_path(address), address == places.default_address()
    if is_default:
        places.prepare_home()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = places.FileLock(places.beside(address, "lock"))
    if not (_take_over(address, lock) if is_default and by_operator else lock.acquire()):
        raise AddressTaken(f"a pool is already running at {address}. Stop it, or choose another --address.")
    stack.callback(lock.release)
    _remove_sockets(path)
    for socket in (path, places.beside(address, "store")):
        if os.path.lexists(socket):
            raise BackendUnavailable(f"{socket} exists and is not a socket. Choose another --address.")
    stack.callback(lambda: _remove_sockets(path) if lock.held() else None)
    return lock


def _take_over(address: str, lock: places.FileLock) -> bool:
    # While this is held, no client starts a pool.
    starting = places.FileLock(places.beside(address, "start"))
    try:
        return _acquire(starting) and (lock.acquire() or (_gives_way(address) and _acquire(lock)))
    finally:
        starting.release()


def _acquire(lock: places.FileLock) -> bool:
    give_up = time.monotonic() + _WAIT_SECONDS
    while not lock.acquire():
        if time.monotonic() > give_up:
            return False
        time.sleep(_RETRY_SECONDS)
    return True


def _gives_way(address: str) -> bool:
    with contextlib.closing(sockets.Link(address, keeps_answers=True)) as link:
        try:
            link.send(control.TO_BROKER.encode([control.GiveWay()]))
            frames = link.receive(_ANSWER_SECONDS)
        except ConnectionError:
            return True  # it has closed its socket, and is about to end
    return frames is not None and isinstance(control.FROM_BROKER.decode(frames[0])[0], control.Exiting)


def _remove_sockets(path: Path) -> None:
    """Those of this pool's broker, store and workers, which a kill leaves behind."""
    own = re.compile(re.escape(path.name) + r"(\.store|\.[0-9a-f]{8}(\.running)?)?")
    with contextlib.suppress(FileNotFoundError):
        for file in path.parent.iterdir():
            if own.fullmatch(file.name) and (file.is_socket() or file.suffix == ".running"):
                file.unlink(missing_ok=True)
