"""Publishes the models of `serve --model`, through a client process that ends when it is done."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from tensorbroker_protocol.host import keys


def parse(text: str) -> str:
    name, _, path = text.partition("=")
    if not (name and path):
        raise ValueError(f"{text!r} is not NAME=MODEL")
    if path.startswith("hf://"):
        return text
    if not Path(path).expanduser().exists():
        raise ValueError(f"there is no file or folder {path}. A model on the hub is named hf://OWNER/REPO.")
    return f"{name}={Path(path).expanduser().absolute()}"


class Publisher:
    """It runs beside the broker's loop, which it needs. If it fails, it stops the pool."""

    def __init__(
        self, address: str, own: keys.Keys | None, models: Sequence[str], on_success: Callable[[], None]
    ) -> None:
        self.failed = self.succeeded = False
        self._ended = False
        # Options that are meant for the pool's clients could keep this one from connecting.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TENSORBROKER_")}
        if own is not None:
            environment["TENSORBROKER_KEY"] = keys.to_text(keys.SECRET, own.secret)
            environment["TENSORBROKER_SERVER_KEY"] = keys.to_text(keys.PUBLIC, own.server)
        command = [sys.executable, "-P", "-m", "tensorbroker", "publish", "--address", address, "--", *models]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, start_new_session=True)
        threading.Thread(target=self._watch, args=(on_success,), daemon=True).start()

    def _watch(self, on_success: Callable[[], None]) -> None:
        if self._process.wait() == 0:
            self.succeeded = True
            on_success()
        elif not self._ended:
            self.failed = True
            os.kill(os.getpid(), signal.SIGTERM)

    def close(self) -> None:
        self._ended = True
        self._process.kill()
