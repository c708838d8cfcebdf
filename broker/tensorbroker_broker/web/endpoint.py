"""Where the HTTP server listens."""

from typing import NamedTuple
from urllib.parse import urlsplit


class Endpoint(NamedTuple):
    host: str = "127.0.0.1"
    port: int = 8642

    @staticmethod
    def parse(text: str) -> "Endpoint":
        """PORT, HOST or HOST:PORT, with or without http://."""
        place = text.removeprefix("http://").removesuffix("/")
        default = Endpoint()
        try:
            parts = urlsplit(f"//:{place}" if place.isdecimal() else f"//{place}")
            if not place or parts.netloc.removeprefix(":") != place.removeprefix(":") or "@" in place:
                raise ValueError
            return Endpoint(parts.hostname or default.host, default.port if parts.port is None else parts.port)
        except ValueError:
            raise ValueError(f"{text!r} is not PORT or HOST:PORT, such as 8642 or 0.0.0.0:8642") from None

    def __str__(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"
