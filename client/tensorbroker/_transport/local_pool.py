"""A private pool, whose broker this process keeps running."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from tensorbroker._transport.launch import device_flags, engine_flags, start_broker
from tensorbroker_protocol.errors import BackendUnavailable
from tensorbroker_protocol.host import places
from tensorbroker_protocol.host.sizes import parse_size
from tensorbroker_protocol.host.values import named, parse_count

_GRACEFUL_SECONDS = 3
_RESTART_DELAYS = (0, 0.5, 1, 2, 4)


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
    `memory_limit` is for each worker. `engine` is "auto", "wgpu" or "torch"; by default, TENSORBROKER_ENGINE.
    """

    def __init__(
        self,
        *,
        cpu_workers: int = 1,
        memory_limit: int | str | None = None,
        devices: Iterable[str] | None = None,
        engine: str | None = None,
    ) -> None:
        arguments = ["--cpu-workers", str(named("cpu_workers", parse_count, cpu_workers)), *device_flags(devices)]
        arguments += engine_flags(engine)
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
