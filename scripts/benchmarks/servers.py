"""A peer's server, in a process of its own."""

import os
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Self

from benchmarks.measure import PROCESSES


class Server:
    def __init__(self, serve: Callable[[str], None]) -> None:
        """It starts in the background. `serve` takes a ZeroMQ address, and binds it once it is ready."""
        self._folder = TemporaryDirectory()
        self._path = f"{self._folder.name}/server"
        self.address = f"ipc://{self._path}"
        self._process = PROCESSES.Process(target=serve, args=(self.address,), daemon=True)
        self._process.start()

    def ready(self) -> None:
        """Its clients would wait for ever if it had failed."""
        while not os.path.exists(self._path):
            self._process.join(0.05)
            if self._process.exitcode is not None:
                raise AssertionError(f"the peer's server ended with code {self._process.exitcode}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.join()
        self._folder.cleanup()
