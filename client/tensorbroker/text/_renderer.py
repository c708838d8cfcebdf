"""The program of the process that renders chat templates. It imports nothing of tensorbroker, so it starts quickly.

A template comes from a stranger's repository. Jinja's sandbox keeps it from Python's objects, but one expression
can still take any time or memory, inside a call that nothing interrupts. Only the kernel can limit those.
"""

import contextlib
import json
import resource
import signal
import sys
from datetime import datetime
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _Refused(Exception):
    """By the template itself."""


class _Generation(Extension):
    """`{% generation %}` marks an assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: object) -> NoReturn:
    raise _Refused(message)


def _tojson(
    x: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own would escape HTML and sort the keys."""
    return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(64)
def _compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(
        raise_exception=_raise_exception,
        strftime_now=lambda format: datetime.now().strftime(format),
        dict=lambda *pairs, **named: dict(*pairs, **named),  # the class itself has methods that change a dict
    )
    return environment.from_string(source)


def _replaced(value: Any, replacements: dict[str, str]) -> Any:
    """In every string of a JSON value."""
    if isinstance(value, dict):
        return {_replaced(key, replacements): _replaced(item, replacements) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, replacements) for item in value]
    if isinstance(value, str):
        for old, new in replacements.items():
            while old in value:  # since occurrences may overlap
                value = value.replace(old, new)
    return value


def _answer(request: bytes, memory: int) -> dict[str, Any]:
    try:
        (source, usual, given, most), breaks = json.loads(request)
        text = _compiled(source).render(usual | _replaced(given, breaks))
        return {"text": text} if len(text) <= most else {"length": len(text)}
    except _Refused as error:
        return {"problem": f"refuses these messages: {error!s:.1000}"}
    except MemoryError:
        return {"problem": f"needs more than {memory >> 20} MiB for these messages"}
    except jinja2.TemplateSyntaxError as error:
        return {"problem": f"is not valid Jinja, at line {error.lineno}: {error!s:.1000}"}
    except Exception as error:
        return {"problem": f"fails on these messages: {type(error).__name__}: {error!s:.1000}"}


def main(seconds: float, memory: int) -> None:
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    parent = Connection(0)
    with contextlib.suppress(EOFError, OSError):
        while True:
            request = parent.recv_bytes()
            # This counts the processor's time, so a busy host makes no template fail. Its signal ends the process.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            parent.send_bytes(json.dumps(_answer(request, memory)).encode())


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
