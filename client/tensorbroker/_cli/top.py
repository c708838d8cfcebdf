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
from tensorbroker_protocol.messages.figures import ModelStatus
from tensorbroker_protocol.messages.status import Status, as_json, printable

_NAME_COLUMNS = 32
_MOST_MODELS = 12
_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))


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


def duration(seconds: float) -> str:
    length, unit = next(((length, unit) for length, unit in _UNITS if seconds >= 2 * length), (1, "s"))
    return f"{max(0, int(seconds // length))} {unit}"


def _delay(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def _shortened(name: str) -> str:
    """Long names most often differ at their ends."""
    return (
        name
        if len(name) <= _NAME_COLUMNS
        else f"{name[: _NAME_COLUMNS // 3]}…{name[-2 * _NAME_COLUMNS // 3 + 1 :]}"
    )


def _models(models: Sequence[ModelStatus]) -> list[str]:
    rows = [
        (
            *(_shortened(m.name), m.counts.latency.count, sum(m.counts.errors), f"{load.calls_per_second:.1f}"),
            *map(_delay, (load.latency_p50_seconds, load.latency_p99_seconds, load.queue_seconds_per_call)),
            f"{load.batch_size:.1f}" if load.batch_size else "-",
            f"{load.tokens_per_second:.1f}" if m.counts.generated_tokens else "-",
            *(_delay(load.first_token_p50_seconds), format_size(m.weight_bytes)),
            format_size(m.cache_bytes) if m.cache_bytes else "-",
        )
        for m in sorted(models, key=lambda m: (not m.load.batch_size, -m.counts.latency.count))[:_MOST_MODELS]
        for load in [m.load]
    ]
    lines = table("model calls errors calls/s p50 p99 queue batch tokens/s first-token weights KV", rows)
    rest = [f"and {len(models) - len(rows)} more, which --json lists"] if len(models) > len(rows) else []
    return [*lines, *rest, ""] if rows else []


def _exits(status: Status) -> list[str]:
    return [
        printable(f"{w.name} last ended {duration(w.seconds_since_exit)} ago: it {w.last_exit}")
        for w in status.workers
        if w.seconds_since_exit is not None
    ]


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
    return [
        _heading(address, status),
        *table("worker state pid clients memory restarts adapter", rows),
        *_exits(status),
    ]


def overview(address: str, status: Status) -> list[str]:
    """The busiest clients come first, and the clients last, so a short screen loses the least."""
    workers = [
        (
            *(w.name, w.state, w.pid or "-", w.clients),
            *(_memory(w.usage.bytes, w.usage.memory_limit), f"{w.load.busy:.0%}"),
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
            *(c.program or "-", c.key or "-", c.host or "-", c.pid, c.worker or "-"),
            *(_memory(c.bytes, c.memory_limit), f"{c.busy:.0%}", f"{c.requests_per_second:.0f}", f"{c.weight:g}"),
        )
        for c in sorted(status.clients, key=lambda c: (-round(c.busy, 2), -c.bytes, c.pid))
    ]
    return [
        _heading(address, status),
        *(printable(f"{row.name} is unavailable: {row.reason}") for row in status.backends if row.reason),
        *(printable(f"fell back {times} times: {reason}") for reason, times in fallbacks.most_common(3)),
        *_exits(status),
        "",
        *table("worker state pid clients memory busy req/s queue batch restarts adapter", workers),
        "",
        *_models(status.models),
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
