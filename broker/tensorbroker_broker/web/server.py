"""The HTTP server. It runs on threads of its own, so no browser can hold up the broker's loop."""

import socket
import socketserver
import sys
import threading
import time
from collections.abc import Iterable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from tensorbroker_broker.web.pages import Pages, Response
from tensorbroker_protocol.host.http import Endpoint, HostNames

MAX_CONNECTIONS = 64
_SILENCE_SECONDS = 5
_HEADERS = {
    "Cache-Control": "no-store",
    # The browser itself then refuses anything from outside, and any string that is passed off as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class WebServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, endpoint: Endpoint, names: Iterable[str], pages: Pages) -> None:
        """`names` are further host names by which it may be reached. Raises OSError."""
        self.pages = pages
        self.names = HostNames([endpoint.host, *names])
        self._connections: dict[Any, None] = {}  # oldest first
        self.address_family = endpoint.family
        try:
            super().__init__(endpoint, _Handler)
        except OSError as error:
            raise OSError(f"cannot listen at {endpoint}: {error.strerror}. Choose another --http.") from None
        self.endpoint = endpoint._replace(port=self.socket.getsockname()[1])
        threading.Thread(target=self.serve_forever, args=(0.2,), name="http", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def process_request(self, request: Any, client_address: Any) -> None:
        # The oldest gives way, so that connections which dawdle cannot make a health check fail.
        self._connections[request] = None
        for oldest in list(self._connections)[:-MAX_CONNECTIONS]:
            self._connections.pop(oldest, None)
            try:
                oldest.shutdown(socket.SHUT_RDWR)
            except OSError:
                continue
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        self._connections.pop(request, None)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: WebServer
    timeout = _SILENCE_SECONDS
    error_content_type = "text/plain; charset=utf-8"
    error_message_format = "%(explain)s\n"

    def do_GET(self) -> None:
        if self.server.names.admit(self.headers.get("Host")):
            response = self.server.pages.answer(self.path.partition("?")[0], time.monotonic())
        else:
            response = Response(HTTPStatus.FORBIDDEN, b"unknown host name: allow it with --http-name\n")
        self.send_response(response.code)
        for name, value in {**_HEADERS, "Content-Type": response.content_type}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(response.body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(response.body)

    do_HEAD = do_GET

    def version_string(self) -> str:
        return "tensorbroker"

    def log_message(self, format: str, *args: Any) -> None:
        """An open dashboard would write a line each second."""
