"""Where a pool keeps its files, and the lock that gives an address to one broker."""

import contextlib
import hashlib
import os
import stat
import sys
import tempfile
from pathlib import Path

from tensorbroker_protocol.errors import BackendUnavailable

# A socket's path holds 107 bytes, or 103 on macOS, and workers add a suffix to the broker's.
_MAX_PATH_BYTES = (107 if sys.platform == "linux" else 103) - len(".0123abcd")
SHORT_FOLDER = "/tmp"


def require_posix() -> None:
    if os.name != "posix":
        raise BackendUnavailable(
            "a pool cannot run on this system. Start one on Linux or under WSL, and connect to its tcp:// address."
        )


def home() -> Path:
    """The folder of the sockets of this user's default pool. One that the user has chosen has its store too."""
    chosen = os.environ.get("TENSORBROKER_HOME")
    return Path(chosen).expanduser().absolute() if chosen else _own_folder(tempfile.gettempdir())


def home_is_chosen() -> bool:
    return bool(os.environ.get("TENSORBROKER_HOME"))


def _own_folder(parent: str) -> Path:
    require_posix()
    return Path(parent, f"tensorbroker-{os.getuid()}")


def default_address() -> str:
    """Where the home's path is too long for a socket, it is in a folder that is named after that path."""
    require_posix()
    # It is the same for every protocol version, so a mismatch is refused and starts no second pool on the card.
    path = home() / "v1" / "pool"
    if len(os.fsencode(path)) > _MAX_PATH_BYTES:
        path = _own_folder(SHORT_FOLDER) / hashlib.sha256(os.fsencode(path)).hexdigest()[:16] / "pool"
    return f"ipc://{path}"


def prepare_home() -> None:
    """Create the default pool's folders, or refuse one through which another user could listen in."""
    root = home()
    folder = socket_path(default_address()).parent
    for path in dict.fromkeys([root, folder.parent, folder]):
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise BackendUnavailable(
                f"cannot create the pool's folder {path}: {error.strerror}. "
                "Set TENSORBROKER_HOME to a folder that you can write to."
            ) from None
        if path == root and home_is_chosen():
            continue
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
    if home_is_chosen():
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
            f"the socket path {path} is longer than {_MAX_PATH_BYTES} bytes. Choose a shorter address."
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


def commit_file(partial: Path, path: Path, permissions: int | None = None) -> None:
    """Put a finished file in its place, durably."""
    _sync(partial, os.O_RDWR)
    if permissions is not None:
        partial.chmod(permissions)
    partial.replace(path)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make the names of its files durable."""
    if os.name == "posix":  # Windows cannot open a folder
        _sync(folder, os.O_RDONLY)


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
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
            self._descriptor = descriptor
            if self.held():
                return True
            self.release()

    def held(self) -> bool:
        """False too once its file has been deleted, since another process can then take the lock."""
        try:
            return self._descriptor is not None and os.path.samestat(os.fstat(self._descriptor), self._path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def release(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):  # the folder may have become read-only
                if self.held():
                    self._path.unlink()
            os.close(self._descriptor)
            self._descriptor = None
