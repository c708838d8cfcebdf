"""The process behind `serve --api`. It is given its socket, a pipe for its notice, and the models to prepare."""

import contextlib
import gc
import os
import socket
import sys
import threading
import warnings

import uvicorn

from tensorbroker.api._app import create_app
from tensorbroker_protocol.errors import FallbackWarning
from tensorbroker_protocol.host.api import STOP_SECONDS, ApiSettings
from tensorbroker_protocol.messages.notices import Notice

# Clients drop an idle connection after 5 s, and proxies after 60. The server must not be first, or a request that
# is sent at that moment fails.
_KEEP_ALIVE_SECONDS = 75


class _Server(uvicorn.Server):
    notices: int

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        gc.freeze()  # or each full collection would visit all the models' graphs, while every stream waits
        Notice.SERVING.send(self.notices)


def _end_with_the_broker() -> None:
    with contextlib.suppress(OSError):
        os.read(0, 1)
    os._exit(1)


def main() -> None:
    listener, notices, *names = sys.argv[1:]
    sys.argv[0] = "api"  # the name under which the pool shows this client
    # A request's start passes through several threads, and each would wait 5 ms for a loop that is busy.
    sys.setswitchinterval(0.0005)
    warnings.filterwarnings("ignore", "using a CPU worker", FallbackWarning)
    threading.Thread(target=_end_with_the_broker, daemon=True).start()
    config = uvicorn.Config(
        create_app(ApiSettings.of(os.environ), names),
        lifespan="on",
        ws="none",
        workers=1,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=STOP_SECONDS,
    )
    (server := _Server(config)).notices = int(notices)
    server.run([socket.socket(fileno=int(listener))])


if __name__ == "__main__":
    main()
