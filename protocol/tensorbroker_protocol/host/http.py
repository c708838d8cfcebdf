"""What the dashboard and the API have in common: where each listens, and the host names that it answers to."""

import ipaddress
import socket
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import urlsplit


class Endpoint(NamedTuple):
    host: str = "127.0.0.1"
    port: int = 8642

    @staticmethod
    def parse(text: str, default: "Endpoint | None" = None) -> "Endpoint":
        """PORT, HOST or HOST:PORT, with or without http://."""
        place = text.removeprefix("http://").removesuffix("/")
        host, port = default or Endpoint()
        try:
            parts = urlsplit(f"//:{place}" if place.isdecimal() else f"//{place}")
            if not place or parts.netloc.removeprefix(":") != place.removeprefix(":") or "@" in place:
                raise ValueError
            return Endpoint(parts.hostname or host, port if parts.port is None else parts.port)
        except ValueError:
            raise ValueError(f"{text!r} is not PORT or HOST:PORT, such as {port} or 0.0.0.0:{port}") from None

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    def __str__(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"


class HostNames:
    """The guard against DNS rebinding.

    A web page can point a name of its own at this host, and so reach it. It cannot fake the name in its requests.
    """

    def __init__(self, further: Iterable[str]) -> None:
        self._names = {name.lower().rstrip(".") for name in ("localhost", socket.gethostname(), *further)}

    def admit(self, header: str | None) -> bool:
        """`header` is a request's Host. Every browser sends one, and some health checkers do not."""
        if header is None:
            return True
        try:
            name = (urlsplit(f"//{header}").hostname or "").rstrip(".")
            return name in self._names or ipaddress.ip_address(name) is not None
        except ValueError:
            return False


def is_loopback(address: str) -> bool:
    """Can only this host reach a socket with this IP address? Raises ValueError for anything but an address."""
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback
