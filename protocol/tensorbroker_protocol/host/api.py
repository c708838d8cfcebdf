"""The settings of the HTTP API. `serve` hands them to its process in the variables that anyone else would set."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tensorbroker_protocol.host.http import Endpoint
from tensorbroker_protocol.host.sizes import parse_size
from tensorbroker_protocol.host.values import named, parse_count, parse_truth

ENDPOINT = Endpoint(port=8000)
STOP_SECONDS = 25  # that open requests get to finish


def parse_key(text: str) -> str:
    """The message never quotes it, since it may end up in a log."""
    if not re.fullmatch(r"[\w.~+/=:@-]+", text, re.ASCII):
        raise ValueError("an API key is made of ASCII letters, digits and .~+/=:@-_")
    return text


def parse_queue(text: str) -> int:
    if not (count := parse_count(text)):
        raise ValueError("a queue of 0 would refuse every request")
    return count


class ApiSettings(NamedTuple):
    keys: tuple[str, ...] = ()
    host_names: tuple[str, ...] = ()
    queue: int = 1024
    body_limit: int = 2**24
    insecure: bool = False

    @staticmethod
    def of(environment: Mapping[str, str]) -> "ApiSettings":
        given = {field: environment.get(variable, "").strip() for field, (variable, _) in _VARIABLES.items()}
        return ApiSettings(**{field: named(*_VARIABLES[field], text) for field, text in given.items() if text})

    def variables(self) -> dict[str, str]:
        return {
            _VARIABLES[field][0]: " ".join(value) if isinstance(value, tuple) else str(value)
            for field, value in self._asdict().items()
        }


_VARIABLES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "keys": ("TENSORBROKER_API_KEY", lambda text: tuple(map(parse_key, text.split()))),
    "host_names": ("TENSORBROKER_HTTP_NAME", lambda text: tuple(text.split())),
    "queue": ("TENSORBROKER_API_QUEUE", parse_queue),
    "body_limit": ("TENSORBROKER_API_BODY_LIMIT", parse_size),
    "insecure": ("TENSORBROKER_API_INSECURE", parse_truth),
}
