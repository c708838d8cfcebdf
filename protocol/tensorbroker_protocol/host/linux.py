"""All that is particular to Linux. Elsewhere each function gives the answer that turns its feature off."""

import contextlib
import ctypes
import mmap
import os
import signal
import socket
import struct
import sys
from pathlib import Path

_LINUX = sys.platform == "linux"
_POSIX = os.name == "posix"
_PR_SET_PDEATHSIG = 1
_PF_EXITING, _PF_SIGNALED = 0x4, 0x400
# A Python that was built on an old glibc, as conda's are, lacks these names and `os.memfd_create`.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SHRINK, _F_SEAL_GROW = 2, 4
_MAP_FIXED = 0x10
_MACOS_DESCRIPTORS = 10_240  # it refuses more, whatever its hard limit says
_libc = ctypes.CDLL(None, use_errno=True) if _LINUX else None


def create_sealed_memory(name: str, size: int) -> int:
    """A descriptor of memory that no file system lists and no one can shrink. Raises OSError."""
    if _libc is None or not hasattr(_libc, "memfd_create"):
        raise OSError("shared memory needs Linux, with glibc 2.27 or later")
    import fcntl

    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    try:
        # Reserving the pages now turns a later SIGBUS into an error here.
        os.posix_fallocate(descriptor, 0, size)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def map_memory(descriptor: int, size: int) -> mmap.mmap:
    """A shared mapping that keeps no descriptor open. Raises OSError.

    Before Python 3.13, `mmap` keeps a copy of the descriptor. So the file is mapped over an anonymous mapping.
    """
    assert _libc is not None
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    place, access = (ctypes.c_void_p(address), ctypes.c_size_t(size)), mmap.PROT_READ | mmap.PROT_WRITE
    _libc.mmap.restype = ctypes.c_void_p
    if _libc.mmap(*place, access, mmap.MAP_SHARED | _MAP_FIXED, descriptor, ctypes.c_long(0)) != address:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return mapping


def is_memory(pid: int, descriptor: int, name: str) -> bool:
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}").split()[0].lstrip("/") == f"memfd:{name}"
    except OSError:
        return False


def open_sealed_memory(pid: int, descriptor: int, name: str) -> int:
    """Open another process's memory. Knowing its random name is the proof of owning it."""
    if not is_memory(pid, descriptor, name):
        raise OSError("no such shared memory")
    import fcntl

    opened = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        # The descriptor may have been swapped since the first check.
        sealed = fcntl.fcntl(opened, _F_GET_SEALS) & _F_SEAL_SHRINK
        if not (sealed and is_memory(os.getpid(), opened, name)):
            raise OSError("the shared memory is not sealed")
    except OSError:
        os.close(opened)
        raise
    return opened


def _packet_socket(name: str) -> tuple[socket.socket, str]:
    """Its name is in no file system, so it leaves nothing after a kill."""
    if not _LINUX:
        raise OSError("a socket without a path needs Linux")
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), f"\0{name}"


def listen_for_packets(name: str) -> socket.socket:
    """A local socket that keeps messages whole and never blocks. Raises OSError."""
    listener, address = _packet_socket(name)
    listener.setblocking(False)
    listener.bind(address)
    listener.listen(1024)
    return listener


def connect_for_packets(name: str) -> socket.socket:
    """Raises OSError unless a process of this user listens there."""
    connection, address = _packet_socket(name)
    connection.setblocking(False)
    if connection.connect_ex(address) or not is_same_user(connection):
        connection.close()
        raise OSError("no process of this user listens there")
    return connection


def is_same_user(connection: socket.socket) -> bool:
    user: int = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
    return user == os.geteuid()


def _witness(name: str) -> tuple[socket.socket, bytes]:
    if not _LINUX:
        raise OSError("a socket without a path needs Linux")
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM), f"\0tensorbroker-witness-{name}".encode()


def create_witness(name: str) -> socket.socket:
    """A name that exists while this process, or any that is forked from it, keeps it. Raises OSError."""
    witness, address = _witness(name)
    witness.bind(address)
    return witness


def close_witness(witness: socket.socket, name: str) -> None:
    """A forked child may have closed the descriptor, and its number may be another file's by now."""
    with contextlib.suppress(OSError):
        if isinstance(address := witness.getsockname(), bytes) and address.endswith(name.encode()):
            witness.close()
    witness.detach()


def is_witnessed(name: str) -> bool:
    """False too for a witness on another host, or in another network namespace. Raises OSError."""
    if not _LINUX:
        return False
    asker, address = _witness(name)
    with asker:
        return asker.connect_ex(address) == 0


def is_running(pid: int, key: str) -> bool:
    """Is the process with this `process_key` alive? Where there are no keys, its id may be another's by now."""
    if process_key(os.getpid()):
        return bool(key) and process_key(pid) == key
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _status(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []


def process_key(pid: int) -> str:
    """A text that no other process has had or will have. Empty if the process is dead or out of sight."""
    fields = _status(pid)
    if len(fields) < 20 or (fields[0] in (b"Z", b"X") and int(fields[17]) <= 1):
        return ""
    return f"{pid}:{int(fields[19])}"


def is_stopped(pid: int) -> bool:
    """Has a signal or a debugger stopped the process?"""
    return _status(pid)[:1] in ([b"T"], [b"t"])


def is_dying(pid: int) -> bool:
    """Has it had a fatal signal, or begun to exit? A large process takes a while to end."""
    if len(fields := _status(pid)) < 29:
        return False
    flags, pending = int(fields[6]), int(fields[28])
    return bool(flags & (_PF_EXITING | _PF_SIGNALED) or pending & 1 << (signal.SIGKILL - 1))


def out_of_memory_kills() -> int:
    """How many processes the kernel has killed for lack of memory."""
    try:
        return int(Path("/proc/vmstat").read_text().partition("\noom_kill ")[2].split()[0])
    except (OSError, IndexError):
        return 0


def die_with_parent() -> None:
    """Have the kernel kill this process, even a stopped one, when its parent ends."""
    if _libc is not None:
        _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def descriptor_limit() -> int:
    if not _POSIX:
        return 256
    import resource

    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_descriptor_limit() -> None:
    """Servers hold a few descriptors for each client."""
    if _POSIX:
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = min(hard, 2**17 if _LINUX else _MACOS_DESCRIPTORS)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def host_memory() -> int:
    """The bytes of RAM that this process may use, which a container can set below the machine's."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path(path).read_text()))
    return total


def thread_limits(count: int) -> dict[str, str]:
    """The variables that hold a new process's BLAS and OpenMP to this many threads."""
    return dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"), str(count))


def thread_limit() -> int:
    """How many threads this process may compute on."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return min(usable_cores(), int(given) or 1) if given.isdecimal() else usable_cores()


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may keep busy, which its affinity or a container can set below the machine's."""
    if not _LINUX:
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # "max" is no limit, and so is -1
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in names).split())
            if quota > 0:
                cores = min(cores, max(1, quota // period))
    return cores
