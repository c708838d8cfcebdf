"""The clients that `serve` runs itself: one that publishes and warms each --model, and after it the API.

Another warms those models on a worker that starts later.
"""

import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from tensorbroker_broker.supervision.supervisor import how_it_ended
from tensorbroker_protocol.host import api, keys, linux
from tensorbroker_protocol.host.api import ApiSettings
from tensorbroker_protocol.host.http import Endpoint, is_loopback
from tensorbroker_protocol.messages.notices import Notice

log = logging.getLogger(__name__)

_API_PACKAGES = ("jinja2", "starlette", "tokenizers", "uvicorn")
_LONGEST_DELAY = 10.0  # before a restart. A life of that length also starts the delays afresh
_EXIT_SECONDS = 2  # that the API may take beyond its time for open requests


class Api(NamedTuple):
    """The broker keeps its socket, so callers wait through a restart of the API, and are not refused."""

    listener: socket.socket
    endpoint: Endpoint
    settings: ApiSettings

    @staticmethod
    def bind(endpoint: Endpoint, settings: ApiSettings) -> "Api":
        """It is the API's process that listens, once it can answer."""
        if absent := [name for name in _API_PACKAGES if find_spec(name) is None]:
            raise ValueError(f'--api needs {", ".join(absent)}: pip install "tensorbroker[api]"')
        listener = socket.socket(endpoint.family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(endpoint)
        except OSError as error:
            raise OSError(f"cannot listen at {endpoint}: {error.strerror}. Choose another --api.") from None
        address, port = listener.getsockname()[:2]
        if not (is_loopback(address) or settings.keys or settings.insecure):
            raise ValueError(
                f"other hosts can reach {endpoint}, so the API needs --api-key. "
                "Or pass --insecure, and whoever reaches it can use every shared model."
            )
        names = (*settings.host_names, endpoint.host)
        return Api(listener, endpoint._replace(port=port), settings._replace(host_names=names))


class Contact(NamedTuple):
    """How they reach their pool. The API's key is a client's, so it sees no private name."""

    address: str
    publisher_keys: keys.Keys | None
    api_keys: keys.Keys | None


class OwnClients:
    """The broker's loop calls `advance` whenever it wakes, as it does for a child's end and for `descriptors`."""

    def __init__(
        self, contact: Contact, models: Sequence[str], store: Path, api: Api | None, on_ready: Callable[[], None]
    ) -> None:
        """`models` are NAME=MODEL. `on_ready` is called once, when they are warm and the API listens."""
        self.failed = self.stopping = False
        self._contact, self._models, self._api, self._on_ready = contact, models, api, on_ready
        self._was_ready = False
        self._publisher: subprocess.Popen[bytes] | None = None
        self._warmer: subprocess.Popen[bytes] | None = None
        self._cold: set[str] = set()  # the workers that wait for it
        self._spared: set[str] = set()  # those that died while it ran, perhaps of its work
        self._server: subprocess.Popen[bytes] | None = None
        self._notices: int | None = None  # until the API's process has said that it listens
        self._started = self._next_start = self._delay = 0.0
        self._kill_at = inf
        self._delayed_stops = 0
        if models:
            arguments = ["publish", "--warm", "--sources", str(store / "sources.json"), "--", *models]
            self._publisher = self._start(["tensorbroker", *arguments], contact.publisher_keys, {})

    @property
    def awaited(self) -> str | None:
        """Why the pool is not ready."""
        if self._publisher is not None:
            return "the pool's models are being loaded and warmed"
        is_starting = self._api is not None and (self._server is None or self._notices is not None)
        return "the API is starting" if is_starting else None

    def descriptors(self) -> list[int]:
        return [] if self._notices is None else [self._notices]

    def worker_ready(self, name: str) -> None:
        if name in self._spared:
            self._spared.remove(name)
        elif self._models and self._publisher is None:
            self._cold.add(name)

    def worker_exited(self, name: str) -> None:
        """A warming that kills workers must not be repeated for each that it kills."""
        self._cold.discard(name)
        if self._warmer is not None:
            self._warmer.kill()
            self._spared.add(name)

    def advance(self, now: float) -> int:
        """Returns how many requests to stop the pool is to get."""
        if self._publisher is not None and (code := self._publisher.poll()) is not None:
            self._publisher = None
            if code and not self.stopping:
                if code < 0:
                    log.error("the process that loads the models %s", how_it_ended(code))
                self._fail()
        if self._server is not None:
            self._watch_server(self._server, now)
        if self.stopping:
            if self._server is not None:
                return 0
            stops, self._delayed_stops = self._delayed_stops, 0
            return stops
        if self._publisher is None and self._api and self._server is None and now >= self._next_start:
            self._start_server(self._api, now)
        if self._warmer is not None and self._warmer.poll() is not None:
            self._warmer = None
        if self._cold and self._warmer is None:
            self._start_warmer()
        if not (self._was_ready or self.awaited or self.stopping):
            self._was_ready = True
            self._on_ready()
        return 0

    def delays_stop(self, now: float) -> bool:
        """The API's open requests need the workers, so a stop waits for them. A second one does not."""
        is_first, self.stopping = not self.stopping, True
        for process in filter(None, (self._publisher, self._warmer)):
            process.kill()
        if self._api is not None:
            self._api.listener.close()
        if self._server is None:
            return False
        self._delayed_stops += 1
        if is_first and self._notices is None:
            self._server.terminate()
            self._kill_at = now + api.STOP_SECONDS + _EXIT_SECONDS
        else:
            self._server.kill()
        return True

    def close(self) -> None:
        for process in filter(None, (self._publisher, self._warmer, self._server)):
            process.kill()
            process.wait()

    def _fail(self) -> None:
        self.failed = self.stopping = True
        self._delayed_stops = 1

    def _start_warmer(self) -> None:
        flags, self._cold = [f"--only-warm={name}" for name in self._cold], set()
        arguments = ["tensorbroker", "publish", *flags, "--", *self._models]
        try:
            self._warmer = self._start(arguments, self._contact.publisher_keys, {})
        except OSError as error:
            log.warning("the process that warms a new worker cannot be started: %s", error.strerror)

    def _start_server(self, api: Api, now: float) -> None:
        self._started = now
        names = [model.partition("=")[0] for model in self._models]
        try:
            self._notices, theirs = os.pipe()
            os.set_blocking(self._notices, False)
            with open(theirs, "wb"):
                descriptors = (api.listener.fileno(), theirs)
                arguments = ["tensorbroker.api", *map(str, descriptors), *names]
                # Its standard input ends when the broker does, however that comes about.
                options = {"stdin": subprocess.PIPE, "pass_fds": descriptors}
                self._server = self._start(arguments, self._contact.api_keys, api.settings.variables(), **options)
        except OSError as error:
            self._lose_server(f"cannot be started: {error.strerror}", now)

    def _watch_server(self, server: "subprocess.Popen[bytes]", now: float) -> None:
        if now >= self._kill_at:
            server.kill()
        if self._notices is not None:
            try:
                if os.read(self._notices, 1) != Notice.SERVING:
                    server.wait()  # only its end closes the pipe
                self._close_notices()
            except BlockingIOError:
                pass
        if (code := server.poll()) is not None:
            assert server.stdin is not None
            server.stdin.close()
            self._lose_server(how_it_ended(code), now)

    def _lose_server(self, how: str, now: float) -> None:
        self._server = None
        self._close_notices()
        if self.stopping:
            return
        log.warning("the API's process %s", how)
        if not self._was_ready:
            self._fail()
        if now - self._started > _LONGEST_DELAY:
            self._delay = 0.0
        self._next_start, self._delay = now + self._delay, min(2 * self._delay or 1.0, _LONGEST_DELAY)

    def _close_notices(self) -> None:
        if self._notices is not None:
            os.close(self._notices)
            self._notices = None

    def _start(
        self, arguments: list[str], own: keys.Keys | None, variables: dict[str, str], **options: Any
    ) -> "subprocess.Popen[bytes]":
        # Options that are meant for the pool's clients could keep this one from connecting.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("TENSORBROKER_") or name == "TENSORBROKER_SPIN"
        }
        environment |= variables | {"TENSORBROKER_ADDRESS": self._contact.address}
        if own is not None:
            environment["TENSORBROKER_KEY"] = keys.to_text(keys.SECRET, own.secret)
            environment["TENSORBROKER_SERVER_KEY"] = keys.to_text(keys.PUBLIC, own.server)
        command = [sys.executable, "-P", "-m", *arguments]
        # Ctrl-C at the broker's terminal must reach the broker alone.
        options = {"stdin": subprocess.DEVNULL, "start_new_session": True} | options
        # It is tied to the broker before its imports, during which it could keep the port from the next broker.
        options["preexec_fn"] = linux.die_with_parent
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment, **options)
