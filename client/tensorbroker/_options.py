"""The options of `connect`, from arguments or the environment."""

import difflib
import os
from collections.abc import Callable, Iterable
from math import isfinite
from numbers import Integral, Real
from typing import Any, NamedTuple

from tensorbroker_protocol.control import BACKENDS, Terms
from tensorbroker_protocol.sizes import parse_size

_TRUTH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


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


def _truth(value: Any) -> bool:
    if str(value).strip().lower() not in _TRUTH:
        raise ValueError(f"{value!r} is neither true nor false")
    return _TRUTH[str(value).strip().lower()]


def _count(value: Any) -> int:
    if not (isinstance(value, Integral | str) and str(value).strip().isdecimal()):
        raise ValueError(f"{value!r} is not a whole number from 0 up")
    return min(int(value), 2**62)


def positive(value: Any) -> float:
    try:
        number = float(value) if isinstance(value, Real | str) else 0.0
    except ValueError:
        number = 0.0
    if not (isfinite(number) and number > 0):
        raise ValueError(f"{value!r} is not a positive number")
    return number


def _key(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"give a key's file or its text, not {type(value).__name__}")
    return os.fsdecode(value)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "backend": _backend,
    "require": _features,
    "op_fallback": _truth,
    "host_threshold": _count,
    "eager": _truth,
    "memory_limit": parse_size,
    "weight": positive,
    "timeout": positive,
    "recover": _truth,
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
            try:
                values[name] = _PARSERS[name](value)
            except ValueError as error:
                raise ValueError(f"{source}: {error}") from None
    return Options(**values)
