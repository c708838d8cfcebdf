"""Addresses on the network. `places` has those of a pool that lives on one host."""

import re
import socket
from typing import NamedTuple

from tensorbroker_protocol.host import places

# Where a server listens, this host means every interface. In a lease it means the broker's own host.
ANY_HOST = "*"
_TCP = re.compile(r"(?:tcp://)?(?:\[([0-9a-f:.]+(?:%\w+)?)\]|(\*|[\w.-]+))(?::(\*|[0-9]{1,5}))?/?", re.IGNORECASE)
_MAX_HOST_LENGTH = 253


class Tcp(NamedTuple):
    """Port 0 is any that is free."""

    host: str
    port: int = 0

    def __str__(self) -> str:
        return f"tcp://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port or '*'}"

    @property
    def wildcard(self) -> bool:
        return self.host in (ANY_HOST, "0.0.0.0", "::")

    def numeric(self) -> "Tcp":
        """libzmq would look a name up on its one I/O thread, and keep a failure to itself."""
        if self.wildcard:
            return self
        try:
            found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise ConnectionError(f"the host name {self.host} is not known") from None
        # IPv4 first, since that is all that a server on "*" listens to.
        return self._replace(host=str(min(found, key=lambda row: row[0] != socket.AF_INET)[4][0]))

    def from_here(self) -> "Tcp":
        """How a process on the same host reaches a server that listens here."""
        return self._replace(host="::1" if ":" in self.host else "127.0.0.1") if self.wildcard else self


def is_tcp(address: object) -> bool:
    return isinstance(address, str) and address[:6].lower() == "tcp://"


def parse_tcp(text: str, needs_port: bool = True) -> Tcp:
    match = _TCP.fullmatch(text.strip()) if len(text) <= _MAX_HOST_LENGTH + len("tcp://:65535") else None
    if match is None or (needs_port and match[3] is None):
        example = '"tcp://rack7:7600"' if needs_port else '"rack7" or "10.0.0.7:7601"'
        raise ValueError(f"{text!r:.100} is not an address: give one like {example}")
    port = 0 if match[3] in (None, "*") else int(match[3])
    if port > 65535:
        raise ValueError(f"{text!r} is not an address: ports end at 65535")
    return Tcp(match[1] or match[2], port)


def parse_ports(text: str) -> range:
    match = re.fullmatch(r"\s*([0-9]{1,5})\s*(?:-\s*([0-9]{1,5})\s*)?", text)
    if match is None or not 0 < int(match[1]) <= int(match[2] or match[1]) <= 65535:
        raise ValueError(f"{text!r} is not a range of ports: give one like 7601-7620")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def of_pool(address: str) -> str:
    """A pool's address as a user gave it, checked and in the form to connect to."""
    if not is_tcp(address):
        return f"ipc://{places.socket_path(address)}"
    tcp = parse_tcp(address)
    if not tcp.port:
        raise ValueError(f"{address!r} names no port: give the one that `tensorbroker serve` printed")
    return str(tcp.from_here())


def reached_through(address: str, broker: str) -> str:
    """Only the one who connects knows by which name or interface the broker's host can be reached."""
    if not is_tcp(address) or (tcp := parse_tcp(address)).host != ANY_HOST:
        return address
    return str(tcp._replace(host=parse_tcp(broker).host))


def host_facing(peer: Tcp) -> str:
    """This host's address on the route to a peer. Nothing is sent. Raises OSError."""
    peer = peer.numeric()
    with socket.socket(socket.AF_INET6 if ":" in peer.host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect(peer)
        return str(probe.getsockname()[0])
