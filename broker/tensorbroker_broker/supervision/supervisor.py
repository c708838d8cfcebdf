"""Starts, kills and reaps the probe and the workers, and puts each death into words."""

import contextlib
import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tensorbroker_broker.pool import events
from tensorbroker_protocol import codec
from tensorbroker_protocol.errors import ProtocolError
from tensorbroker_protocol.host import linux
from tensorbroker_protocol.host.addresses import Tcp
from tensorbroker_protocol.host.keys import Keys
from tensorbroker_protocol.messages.control import Adapter, Obstacle, Survey

_TAIL_BYTES = 2000
_PROBES = 3
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_DYING_TICKS = 10  # a process that has filled the host's memory is slow to end


class Network(NamedTuple):
    """How workers listen on TCP. `keys` are those with which they reach the broker and the store."""

    listen: Tcp
    advertise: Tcp
    ports: range | None
    keys: Keys | None


class Site(NamedTuple):
    """What workers connect to, and what the names of their files start with."""

    broker: str
    store: str
    files: Path
    network: Network | None
    store_folder: Path | None = None  # if it is on this host


def how_it_ended(code: int) -> str:
    return f"exited with code {code}" if code >= 0 else f"crashed ({signal.strsignal(-code)})"


class Child:
    """A process whose error output is passed on, and whose last line is kept as a cause of death."""

    def __init__(self, arguments: list[str], variables: Mapping[str, str], capture: bool = False) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tensorbroker_worker", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if capture else subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=os.environ | dict(variables),
            # Ctrl-C at the broker's terminal must reach the broker alone, which then drains its workers.
            start_new_session=True,
        )
        assert self.process.stderr is not None
        self.errors: int | None = self.process.stderr.fileno()
        os.set_blocking(self.errors, False)
        self._tail = b""
        self._killed_for: str | None = None
        self._was_stopped = False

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
        """One that is dying already keeps its own cause of death."""
        is_stopped = linux.is_stopped(self.process.pid)
        if self._killed_for is None and (is_stopped or not linux.is_dying(self.process.pid)):
            self._killed_for, self._was_stopped = why, is_stopped
        self.process.kill()

    @property
    def killed_from_outside(self) -> bool:
        return self._was_stopped or (self._killed_for is None and -self.process.returncode in _OUTSIDE_SIGNALS)

    def ending(self) -> str:
        """How the process ended, as the rest of a sentence about it."""
        self.relay_errors()
        for pipe in (self.process.stdout, self.process.stderr):
            if pipe is not None:
                pipe.close()
        if self._killed_for is not None:
            return self._killed_for
        how = how_it_ended(self.process.returncode)
        lines = self._tail.decode(errors="replace").strip().splitlines()
        return f"{how}: {lines[-1].strip().rstrip('.')}" if lines else how


class Supervisor:
    def __init__(
        self, memory_limit: int | None, probe_timeout: float, op_timeout: float | None, engine: str
    ) -> None:
        if engine == "torch" and find_spec("torch") is None:
            raise ValueError('the torch engine needs PyTorch: pip install "tensorbroker[torch]"')
        self.site: Site | None = None
        self._memory_limit = memory_limit
        self._op_timeout = op_timeout
        self._engine = engine
        self._workers: dict[str, tuple[Child, Path]] = {}
        self._failures: list[events.Event] = []
        self._probe: Child | None = None
        self._probe_timeout = probe_timeout
        self._probe_ticks = self._probes = 0
        self._adapters: dict[int, Adapter] = {}
        self._out_of_memory_kills = deque([linux.out_of_memory_kills()], _DYING_TICKS)  # at each tick

    def error_pipes(self) -> dict[int, Child]:
        return {child.errors: child for child in self._children() if child.errors is not None}

    def probe(self) -> None:
        arguments = ["probe", "--engine", self._engine, "--timeout", str(self._probe_timeout)]
        self._probe = Child(arguments, {}, capture=True)
        self._probe_ticks, self._probes = 0, self._probes + 1

    def await_survey(self) -> Survey:
        while self._probe is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._probe.process.wait(1)
            self._probe.relay_errors()
            self.tick()
            for event in self.reap():
                if isinstance(event, events.Surveyed):
                    return event.survey
        raise RuntimeError("no probe is running")

    def start(self, name: str, adapter: int | None, secret: str, cpu_workers: int) -> None:
        """The `cpu_workers` that this process starts divide its cores among them."""
        assert self.site is not None
        broker, store, files, network, store_folder = self.site
        # Each life has its own address, so nothing meant for a dead worker reaches its successor.
        own = Path(f"{files}.{os.urandom(4).hex()}")
        arguments = ["serve", "--broker", broker, "--store", store, "--blame-file", f"{own}.running"]
        if store_folder is not None:
            arguments += ["--store-folder", str(store_folder)]
        # Any user can read a command line, but not an environment.
        secrets = {"TENSORBROKER_WORKER_SECRET": secret, "TENSORBROKER_WORKER_KEYS": ""}
        if network is None:
            arguments += ["--address", f"ipc://{own}"]
        else:
            arguments += ["--address", str(network.listen), "--advertise", str(network.advertise)]
            if network.ports is not None:
                arguments += ["--ports", f"{network.ports[0]}-{network.ports[-1]}"]
            if network.keys is not None:
                secrets["TENSORBROKER_WORKER_KEYS"] = f"{network.keys.secret.hex()} {network.keys.server.hex()}"
        if adapter is not None:
            arguments += ["--engine", self._adapters[adapter].engine, "--adapter", self._adapters[adapter].identity]
        elif self._engine == "torch":
            arguments += ["--engine", "torch"]
        if self._memory_limit is not None:
            arguments += ["--memory-limit", str(self._memory_limit)]
        if self._op_timeout is not None:
            arguments += ["--op-timeout", str(self._op_timeout)]
        threads = linux.thread_limits(max(1, linux.usable_cores() // max(1, cpu_workers)))
        if adapter is not None or cpu_workers < 2 or threads.keys() & os.environ.keys():
            threads = {}
        # After a product, OpenBLAS's threads spin for 2 to this power of cycles. By default that is tens of
        # milliseconds, in which they take the cores of the worker's other threads.
        threads["OPENBLAS_THREAD_TIMEOUT"] = os.environ.get("OPENBLAS_THREAD_TIMEOUT", "20")
        try:
            self._workers[name] = (Child(arguments, secrets | threads), own)
        except OSError as error:
            self._failures.append(events.WorkerExited(name, f"cannot be started: {error.strerror}"))

    def kill(self, name: str, why: str) -> None:
        if name in self._workers:
            self._workers[name][0].kill(why)

    def tick(self) -> None:
        self._out_of_memory_kills.append(linux.out_of_memory_kills())
        self._probe_ticks += 1
        if self._probe is not None and self._probe_ticks > self._probe_timeout:
            self._probe.kill(f"hung for {self._probe_timeout:g} s")

    def reap(self) -> Iterator[events.Event]:
        while self._failures:
            yield self._failures.pop()
        if self._probe is not None and self._probe.process.poll() is not None:
            probe, self._probe = self._probe, None
            survey = _survey(probe)
            if probe.killed_from_outside and self._probes < _PROBES:
                self.probe()
            else:
                self._adapters = {adapter.position: adapter for adapter in survey.adapters}
                yield events.Surveyed(survey)
        for name, (child, own) in list(self._workers.items()):
            if child.process.poll() is not None:
                del self._workers[name]
                blame_file = Path(f"{own}.running")
                running = blame_file.read_bytes() if blame_file.exists() and self._died_of_work(child) else None
                blame_file.unlink(missing_ok=True)
                own.unlink(missing_ok=True)
                yield events.WorkerExited(name, child.ending(), running)

    def close(self) -> None:
        """End every process. More may be started afterwards."""
        for child in self._children():
            child.kill("was stopped with the pool")
            child.process.wait()
        list(self.reap())

    def _died_of_work(self, child: Child) -> bool:
        """A crash, a hang or the kernel's lack of memory may be its work's doing. Someone's signal is not."""
        return not child.killed_from_outside or linux.out_of_memory_kills() > self._out_of_memory_kills[0]

    def _children(self) -> list[Child]:
        return [*(child for child, _ in self._workers.values()), *([self._probe] if self._probe else [])]


def _survey(probe: Child) -> Survey:
    assert probe.process.stdout is not None
    os.set_blocking(probe.process.stdout.fileno(), False)
    output = probe.process.stdout.read() or b""
    how = probe.ending()
    try:
        return codec.read(output, Survey)
    except ProtocolError:
        remedy = "The graphics driver is the likely cause: run vulkaninfo, and update the driver."
        return Survey((), Obstacle(f"the adapter probe {how}", remedy))
