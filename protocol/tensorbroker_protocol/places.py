"""Where a pool keeps its files, and the lock that gives an address to one broker."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

from tensorbroker_protocol import VERSION
from tensorbroker_protocol.errors import BackendUnavailable

# A socket's path holds 107 bytes, and workers add a suffix to the broker's.
_MAX_PATH_BYTES = 107 - len(".0123abcd")


def home() -> Path:
    """The folder of this user's default pool."""
    chosen = os.environ.get("TENSORBROKER_HOME")
    if chosen:
        return Path(chosen).expanduser().absolute()
    return Path(tempfile.gettempdir()) / f"tensorbroker-{os.getuid()}"


def default_address() -> str:
    return f"ipc://{home() / f'v{VERSION}' / 'pool'}"


def prepare_home() -> None:
    """Create the default pool's folder, or refuse one through which another user could listen in."""
    root = home()
    folder = socket_path(default_address()).parent
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise BackendUnavailable(
            f"cannot create the pool's folder {folder}: {error.strerror}. "
            "Set TENSORBROKER_HOME to a folder that you can write to."
        ) from None
    guarded = [folder] if os.environ.get("TENSORBROKER_HOME") else [root, folder]
    for path in guarded:
        status = path.lstat()
        if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
            raise BackendUnavailable(
                f"{path} must be a folder that only you can open, since it guards the pool's sockets. "
                "Remove it, or set TENSORBROKER_HOME to another place."
            )


def network_files() -> Path:
    """What the names of its files start with, for a pool or a host that has no socket path to keep them beside."""
    prepare_home()
    return socket_path(default_address()).with_name("tcp")


def cache_folder() -> Path:
    """For what can be measured again, such as kernel tuning."""
    if os.environ.get("TENSORBROKER_HOME"):
        return home() / "cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "tensorbroker"


def socket_path(address: str) -> Path:
    if not isinstance(address, str) or not address.startswith("ipc://") or address[6:7] in ("", "@", "*"):
        raise ValueError(
            f'{address!r} is not a pool\'s address: give one like "ipc:///run/pool" or "tcp://rack7:7600"'
        )
    path = Path(address.removeprefix("ipc://")).absolute()
    if len(os.fsencode(path)) > _MAX_PATH_BYTES:
        raise ValueError(
            f"the socket path {path} is longer than {_MAX_PATH_BYTES} bytes. "
            "Choose a shorter address, or a shorter TENSORBROKER_HOME."
        )
    return path


def beside(address: str, suffix: str) -> Path:
    """A file that belongs to the pool at this address."""
    return Path(f"{socket_path(address)}.{suffix}")


def write_atomically(path: Path, data: bytes) -> None:
    """After a crash the file holds its old content or the new, whole."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(data)
        commit_file(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def commit_file(partial: Path, path: Path) -> None:
    """Put a finished file in its place, durably."""
    _sync(partial)
    partial.replace(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class FileLock:
    """A lock that ends with its process, and whose file is removed on release."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        """False if another process holds the lock."""
        import fcntl

        while True:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                # Unlike flock, this kind of lock does not pass to a forked child.
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                os.close(descriptor)
                return False
            # The last holder may have removed the file between our open and our lock.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), self._path.stat()):
                    self._descriptor = descriptor
                    return True
            os.close(descriptor)

    def release(self) -> None:
        if self._descriptor is not None:
            self._path.unlink(missing_ok=True)
            os.close(self._descriptor)
            self._descriptor = None
