"""`tensorbroker status` and `top`: a pool's status as text."""

import contextlib
import io
import json
import time
from collections import Counter
from collections.abc import Callable, Sequence

from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from tensorbroker_protocol.errors import Error
from tensorbroker_protocol.host.sizes import format_size
from tensorbroker_protocol.messages.status import Status, as_json, printable

_NAME_COLUMNS = 32


def table(headings: str, rows: Sequence[Sequence[object]]) -> list[str]:
    columns = [
        Column(name, no_wrap=True, max_width=_NAME_COLUMNS if name == "program" else None)
        for name in headings.split()
    ]
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(file=(text := io.StringIO()), width=10**4, color_system=None, force_jupyter=False).print(grid)
    return [line.rstrip() for line in text.getvalue().splitlines()]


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
    return [_heading(address, status), *table("worker state pid clients memory restarts adapter", rows)]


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
            *(c.program or "-", c.key or "-", c.host or "-", c.pid, c.worker),
            *(_memory(c.bytes, c.memory_limit), f"{c.busy:.0%}", f"{c.requests_per_second:.0f}", f"{c.weight:g}"),
        )
        for c in sorted(status.clients, key=lambda c: (-round(c.busy, 2), -c.bytes, c.pid))
    ]
    return [
        _heading(address, status),
        *(printable(f"{row.name} is unavailable: {row.reason}") for row in status.backends if row.reason),
        *(printable(f"fell back {times} times: {reason}") for reason, times in fallbacks.most_common(3)),
        "",
        *table("worker state clients memory busy req/s queue batch restarts adapter", workers),
        "",
        *(table("program key host pid worker memory busy req/s weight", clients) if clients else ["no clients"]),
    ]


def screen(lines: Sequence[str], rows: int) -> Text:
    """It neither wraps nor scrolls."""
    if len(lines) > rows:
        lines = [*lines[: rows - 1], f"and {len(lines) - rows + 1} more"]
    return Text("\n".join(lines), no_wrap=True, overflow="ellipsis")


def top(ask: Callable[[], tuple[str, Status]], in_json: bool, interval: float | None) -> None:
    """A terminal is redrawn until Ctrl-C. Anything else gets one report, or with an interval, one each time."""
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        if (console := Console()).file.isatty() and not (console.is_dumb_terminal or in_json):
            _watch(console, ask, interval or 1.0)
        while True:
            address, status = ask()
            report = json.dumps({"address": address, **as_json(status)}) if in_json else None
            print(report or "\n".join(overview(address, status)), flush=True)
            if interval is None:
                return
            time.sleep(interval)


def _watch(console: Console, ask: Callable[[], tuple[str, Status]], interval: float) -> None:
    lines = overview(*ask())
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(screen(lines, console.height), refresh=True)
            time.sleep(interval)
            try:
                lines = overview(*ask())
            except Error as error:
                lines = [printable(line) for line in str(error).splitlines()]  # the pool may be restarting
