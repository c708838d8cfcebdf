"""Starts, kills and reaps the probe and the workers, and puts each death into words."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from tensorbroker_broker import events
from tensorbroker_protocol import codec, places
from tensorbroker_protocol.control import Obstacle, Survey
from tensorbroker_protocol.errors import ProtocolError

_TAIL_BYTES = 2000


class Child:
    """A process whose error output is passed on, and whose last line is kept as a cause of death."""

    def __init__(self, arguments: list[str], secret: str = "", capture: bool = False) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tensorbroker_worker", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if capture else subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=os.environ | {"TENSORBROKER_WORKER_SECRET": secret},
            # Ctrl-C at the broker's terminal must reach the broker alone, which then drains its workers.
            start_new_session=True,
        )
        assert self.process.stderr is not None
        self.errors: int | None = self.process.stderr.fileno()
        os.set_blocking(self.errors, False)
        self.secret = secret
        self._tail = b""
        self._killed_for: str | None = None

    def relay_errors(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self.errors is not None:
                text = os.read(self.errors, 2**16)
                self._tail = (self._tail + text)[-_TAIL_BYTES:]
                if not text:
                    self.errors = None
                with contextlib.suppress(OSError):
                    os.write(2, text)

    def kill(self, why: str) -> None:
        self._killed_for = self._killed_for or why
        self.process.kill()

    def ending(self) -> str:
        """How the process ended, as the rest of a sentence about it."""
        self.relay_errors()
        for pipe in (self.process.stdout, self.process.stderr):
            if pipe is not None:
                pipe.close()
        code = self.process.returncode
        if self._killed_for is not None:
            return self._killed_for
        how = f"exited with code {code}" if code >= 0 else f"crashed ({signal.strsignal(-code)})"
        lines = self._tail.decode(errors="replace").strip().splitlines()
        return f"{how}: {lines[-1].strip().rstrip('.')}" if lines else how


class Supervisor:
    def __init__(self, address: str, memory_limit: int | None, probe_timeout: float) -> None:
        self.workers: dict[str, Child] = {}
        self._address = address
        self._memory_limit = memory_limit
        self._sockets: dict[str, Path] = {}
        self._probe: Child | None = Child(["probe"], capture=True)
        self._probe_timeout = probe_timeout
        self._probe_ticks = 0

    def children(self) -> list[Child]:
        return [*self.workers.values(), *([self._probe] if self._probe else [])]

    def start(self, name: str, adapter: int | None) -> None:
        # Each life has its own address, so nothing meant for a dead worker reaches its successor.
        self._sockets[name] = places.beside(self._address, os.urandom(4).hex())
        arguments = ["serve", "--broker", self._address, "--address", f"ipc://{self._sockets[name]}"]
        if adapter is not None:
            arguments += ["--adapter", str(adapter)]
        if self._memory_limit is not None:
            arguments += ["--memory-limit", str(self._memory_limit)]
        self.workers[name] = Child(arguments, os.urandom(16).hex())

    def tick(self) -> None:
        self._probe_ticks += 1
        if self._probe is not None and self._probe_ticks > self._probe_timeout:
            self._probe.kill(f"hung for {self._probe_timeout:g} s")

    def reap(self) -> Iterator[events.Event]:
        if self._probe is not None and self._probe.process.poll() is not None:
            probe, self._probe = self._probe, None
            yield events.Surveyed(_survey(probe))
        for name, child in list(self.workers.items()):
            if child.process.poll() is not None:
                del self.workers[name]
                socket = self._sockets.pop(name)
                blame_file = Path(f"{socket}.running")
                running = blame_file.read_bytes() if blame_file.exists() else None
                blame_file.unlink(missing_ok=True)
                socket.unlink(missing_ok=True)
                yield events.WorkerExited(name, child.ending(), running)

    def close(self) -> None:
        for child in self.children():
            child.kill("was stopped with the pool")
            child.process.wait()
        list(self.reap())


def _survey(probe: Child) -> Survey:
    assert probe.process.stdout is not None
    os.set_blocking(probe.process.stdout.fileno(), False)
    output = probe.process.stdout.read() or b""
    how = probe.ending()
    try:
        survey: Survey = codec.checker(Survey)(codec.unpack(output))
    except ProtocolError:
        remedy = "The graphics driver is the likely cause: run vulkaninfo, and update the driver."
        return Survey((), Obstacle(f"the adapter probe {how}", remedy))
    return survey
