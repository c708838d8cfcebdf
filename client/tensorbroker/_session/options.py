"""The options of `connect`, from arguments or the environment."""

import difflib
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tensorbroker._transport.broker_link import BrokerLink
from tensorbroker_protocol.host.sizes import parse_size
from tensorbroker_protocol.host.values import named, parse_count, parse_positive, parse_truth
from tensorbroker_protocol.messages.control import BACKENDS, Terms


class Options(NamedTuple):
    backend: str = "auto"
    require: tuple[str, ...] = ()
    op_fallback: bool = True
    host_threshold: int = 1000
    eager: bool = False
    memory_limit: int | None = None
    weight: float = 1.0
    timeout: float | None = None
    recover: bool = True
    key: str | None = None
    server_key: str | None = None

    @property
    def terms(self) -> Terms:
        return Terms(self.op_fallback, self.host_threshold, self.memory_limit, self.weight)

    def broker_link(self, address: str | None, may_start: bool = True) -> BrokerLink:
        return BrokerLink(address, may_start, self.key, self.server_key, self.timeout)


def _backend(value: Any) -> str:
    names = ("auto", *BACKENDS)
    name = str(value).strip().lower()
    if name not in names:
        near = "".join(f' Did you mean "{match}"?' for match in difflib.get_close_matches(name, names, 1))
        raise ValueError(f"{value!r} is not one of {', '.join(names)}.{near}")
    return name


def _features(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        return tuple(value.replace(",", " ").split())
    return tuple(map(str, value)) if isinstance(value, Iterable) else (str(value),)


def _key(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"give a key's file or its text, not {type(value).__name__}")
    return os.fsdecode(value)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "backend": _backend,
    "require": _features,
    "op_fallback": parse_truth,
    "host_threshold": parse_count,
    "eager": parse_truth,
    "memory_limit": parse_size,
    "weight": parse_positive,
    "timeout": parse_positive,
    "recover": parse_truth,
    "key": _key,
    "server_key": _key,
}


def resolve(**given: Any) -> Options:
    """An argument that is None takes its variable, such as TENSORBROKER_BACKEND, and else its default."""
    values = {}
    for name, value in given.items():
        source = name
        if value is None:
            source = f"TENSORBROKER_{name.upper()}"
            value = os.environ.get(source, "").strip() or None
        if value is not None:
            values[name] = named(source, _PARSERS[name], value)
    return Options(**values)
