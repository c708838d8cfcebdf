"""Starts brokers: the user's default pool, and private ones."""

import contextlib
import importlib.util
import os
import selectors
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, Self

from tensorbroker_protocol import places
from tensorbroker_protocol.errors import BackendUnavailable
from tensorbroker_protocol.notices import AddressTaken, Notice
from tensorbroker_protocol.sizes import parse_size
from tensorbroker_protocol.values import named, parse_count

_START_SECONDS = 60
_GRACEFUL_SECONDS = 3
_RESTART_DELAYS = (0, 0.5, 1, 2, 4)
_PACKAGES = ("tensorbroker_protocol", "tensorbroker_broker", "tensorbroker_worker")


def broker_command(module: str = "tensorbroker_broker") -> tuple[list[str], dict[str, str]]:
    """The command and environment of a broker that finds our packages from any folder."""
    places.require_posix()
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        if spec is not None and spec.origin is not None:
            paths.append(str(Path(spec.origin).absolute().parents[1]))
    paths = [path for path in dict.fromkeys(paths) if path != sysconfig.get_path("purelib")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    if environment.get("TENSORBROKER_HOME"):
        environment["TENSORBROKER_HOME"] = os.path.abspath(os.path.expanduser(environment["TENSORBROKER_HOME"]))
    return [sys.executable, "-P", "-m", module], environment


def device_flags(devices: Iterable[str] | None = None) -> list[str]:
    """For a pool that a program starts. Without `devices`, TENSORBROKER_DEVICE has them."""
    if devices is None:
        return [f"--device={device}" for device in os.environ.get("TENSORBROKER_DEVICE", "").split()]
    listed = [devices] if isinstance(devices, str | int) else devices
    return [f"--device={device}" for device in listed] or ["--device=cpu"]


def start_with_notices(command: list[str], **options: Any) -> "tuple[subprocess.Popen[Any], BinaryIO]":
    """A process of `serve` or `worker`, and the pipe that its notices come on."""
    reader, writer = os.pipe()
    with open(writer, "wb"), contextlib.ExitStack() as on_failure:
        notices = on_failure.enter_context(open(reader, "rb", buffering=0))
        process = subprocess.Popen([*command, "--notify", str(writer)], pass_fds=[writer], **options)
        on_failure.pop_all()
    return process, notices


def start_broker(arguments: list[str], detach: bool) -> "subprocess.Popen[bytes]":
    """Return once it listens. It gets none of this process's descriptors, and no signal meant for it."""
    command, environment = broker_command()
    process, notices = start_with_notices(
        [*command, *arguments, *(["--detach"] if detach else ["--owner", str(os.getpid())])],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT if detach else None,
        env=environment,
        cwd="/",
        start_new_session=True,
    )
    assert process.stdout is not None
    notice, output = b"", b""
    with notices, process.stdout, selectors.DefaultSelector() as pipes:
        for pipe in (notices, process.stdout):
            pipes.register(pipe, selectors.EVENT_READ)
        while notice != Notice.SERVING and pipes.get_map() and (ready := pipes.select(_START_SECONDS)):
            for key, _ in ready:
                if not (data := os.read(key.fd, 4096)):
                    pipes.unregister(key.fileobj)
                elif key.fileobj is notices:
                    notice = data
                else:
                    output += data
    if notice != Notice.SERVING:
        process.kill()
        process.wait()
        lines = output.decode(errors="replace").strip().splitlines() or ["its broker gave no reason"]
        kind = AddressTaken if notice == Notice.ADDRESS_TAKEN else BackendUnavailable
        raise kind(f"the pool did not start: {lines[-1]}")
    if detach:
        process.wait()
    return process


class Keeper:
    """Keeps a private broker running until `stop`."""

    def __init__(self, arguments: list[str], folder: Path) -> None:
        self._arguments = arguments
        self._folder = folder
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._stopped = False
        self._process = start_broker(arguments, detach=False)
        threading.Thread(target=self._watch, name="tensorbroker pool", daemon=True).start()

    def _watch(self) -> None:
        # A broker that was asked to stop exits with 0.
        while self._process.wait() != 0:
            for delay in _RESTART_DELAYS:
                time.sleep(delay)
                with self._lock, contextlib.suppress(BackendUnavailable):
                    if self._stopped:
                        return
                    self._process = start_broker(self._arguments, detach=False)
                    break
            else:
                return

    def stop(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._stopped = True
        # The first signal lets the workers finish, and the second has the broker kill them.
        for end in (self._process.terminate, self._process.terminate, self._process.kill):
            end()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACEFUL_SECONDS)
                break
        shutil.rmtree(self._folder, ignore_errors=True)


class LocalPool:
    """A private pool that ends with `close()`, or with this process. Connect to `pool.address`.

    It has a worker for each GPU, or for each of `devices`, which are UUIDs, and `cpu_workers` on the CPU.
    `memory_limit` is for each worker.
    """

    def __init__(
        self, *, cpu_workers: int = 1, memory_limit: int | str | None = None, devices: Iterable[str] | None = None
    ) -> None:
        arguments = ["--cpu-workers", str(named("cpu_workers", parse_count, cpu_workers)), *device_flags(devices)]
        if memory_limit is not None:
            arguments += ["--memory-limit", str(parse_size(memory_limit))]
        # A socket's path is short, and TMPDIR may not be.
        parent = places.SHORT_FOLDER if len(os.fsencode(tempfile.gettempdir())) > 60 else None
        folder = Path(tempfile.mkdtemp(prefix="tensorbroker-", dir=parent))
        self.address = f"ipc://{folder / 'pool'}"
        try:
            keeper = Keeper([*arguments, "--address", self.address], folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        # Tied to the keeper, which its thread keeps alive, so dropping this object does not stop the pool.
        self._stop = weakref.finalize(keeper, keeper.stop)

    def close(self) -> None:
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LocalPool {self.address}>"
