"""`tensorbroker status` and `top`: a pool's status as text."""

import contextlib
import itertools
import json
import shutil
import sys
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

from tensorbroker_protocol.errors import Error
from tensorbroker_protocol.sizes import format_size
from tensorbroker_protocol.status import Status, as_json, printable

_NAME_COLUMNS = 32
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l"  # a screen of its own, without a cursor
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _cut(text: str, columns: int) -> str:
    if _width(text) <= columns:
        return text
    widths = itertools.accumulate(map(_width, text))
    return text[: sum(width < columns for width in widths)] + "~"


def _table(headings: str, rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [headings.split(), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(_width, column)) for column in zip(*cells)]
    return ["  ".join(c + " " * (width - _width(c)) for c, width in zip(row, widths)).rstrip() for row in cells]


def _memory(used: int, limit: int | None) -> str:
    return f"{format_size(used)} of {format_size(limit)}" if limit else format_size(used)


def _heading(address: str, status: Status) -> str:
    return f"pool at {address}, broker pid {status.pid}{', stopping' * status.stopping}"


def summary(address: str, status: Status) -> list[str]:
    rows = [
        (
            w.name,
            w.state,
            w.pid or "-",
            w.clients,
            _memory(w.usage.bytes, w.usage.memory_limit),
            w.restarts,
            w.adapter,
        )
        for w in status.workers
    ]
    return [_heading(address, status), *_table("worker state pid clients memory restarts adapter", rows)]


def overview(address: str, status: Status) -> list[str]:
    """The busiest clients come first, and the clients last, so a short screen loses the least."""
    workers = [
        (
            *(w.name, w.state, w.clients, _memory(w.usage.bytes, w.usage.memory_limit), f"{w.load.busy:.0%}"),
            *(f"{w.load.requests_per_second:.0f}", f"{w.load.queue_seconds_per_request * 1000:.2f} ms"),
            *(f"{w.load.batch_size:.1f}" if w.load.batch_size else "-", w.restarts, w.adapter),
        )
        for w in status.workers
    ]
    fallbacks: Counter[str] = Counter()
    for worker in status.workers:
        fallbacks.update(dict(worker.usage.fallbacks))
    clients = [
        (
            *(_cut(printable(c.program), _NAME_COLUMNS) or "-", c.key or "-", c.host or "-", c.pid, c.worker),
            *(_memory(c.bytes, c.memory_limit), f"{c.busy:.0%}", f"{c.requests_per_second:.0f}", f"{c.weight:g}"),
        )
        for c in sorted(status.clients, key=lambda c: (-round(c.busy, 2), -c.bytes, c.pid))
    ]
    return [
        _heading(address, status),
        *(printable(f"{row.name} is unavailable: {row.reason}") for row in status.backends if row.reason),
        *(printable(f"fell back {times} times: {reason}") for reason, times in fallbacks.most_common(3)),
        "",
        *_table("worker state clients memory busy req/s queue batch restarts adapter", workers),
        "",
        *(_table("program key host pid worker memory busy req/s weight", clients) if clients else ["no clients"]),
    ]


def screen(lines: Sequence[str], columns: int, rows: int) -> str:
    """What redraws a terminal of this size in place, without scrolling or flicker."""
    if len(lines) > rows:
        lines = [*lines[: rows - 1], f"and {len(lines) - rows + 1} more"]
    return _HOME + f"{_CLEAR_LINE}\n".join(_cut(line, columns - 1) for line in lines) + _CLEAR_BELOW


def top(ask: Callable[[], tuple[str, Status]], in_json: bool, interval: float | None) -> None:
    """A terminal is redrawn until Ctrl-C. Anything else gets one report, or with an interval, one each time."""
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        if sys.stdout.isatty() and not in_json:
            _watch(ask, interval or 1.0)
        while True:
            address, status = ask()
            report = json.dumps({"address": address, **as_json(status)}) if in_json else None
            print(report or "\n".join(overview(address, status)), flush=True)
            if interval is None:
                return
            time.sleep(interval)


def _watch(ask: Callable[[], tuple[str, Status]], interval: float) -> None:
    lines = overview(*ask())
    try:
        print(_ENTER, end="")
        while True:
            print(screen(lines, *shutil.get_terminal_size()), end="", flush=True)
            time.sleep(interval)
            try:
                lines = overview(*ask())
            except Error as error:
                lines = [printable(line) for line in str(error).splitlines()]  # the pool may be restarting
    finally:
        print(_LEAVE, end="", flush=True)
