"""A progress bar on the terminal, for work that turns out to be long."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from itertools import count

from tensorbroker_protocol.messages.status import printable

QUIET_SECONDS = 2.0
_FRAME_SECONDS = 0.1
_drawing: set[threading.Thread] = set()


@contextlib.contextmanager
def progress(doing: str, total_bytes: int | None = None, to_log: bool = False) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts finished bytes. With `to_log`, what is not a terminal gets lines instead."""
    finished: list[int] = []
    on_terminal = sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()
    # A terminal has room for one bar, which is the outermost.
    if total_bytes == 0 or not (on_terminal or to_log) or any(thread.is_alive() for thread in list(_drawing)):
        yield finished.append
        return
    ended = threading.Event()
    show = _draw if on_terminal else _log
    thread = threading.Thread(target=show, args=(printable(doing), total_bytes, finished, ended), daemon=True)
    try:
        _drawing.add(thread)
        thread.start()
        yield finished.append
    finally:
        ended.set()
        _drawing.discard(thread)
        if thread.is_alive():
            thread.join()


def _log(doing: str, total_bytes: int | None, finished: list[int], ended: threading.Event) -> None:
    for lines in count(1):
        if ended.wait(QUIET_SECONDS):
            return
        print(f"{doing} ... {lines * QUIET_SECONDS:.0f} s", file=sys.stderr, flush=True)


def _draw(doing: str, total_bytes: int | None, finished: list[int], ended: threading.Event) -> None:
    if ended.wait(QUIET_SECONDS):
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeElapsedColumn

    amount = DownloadColumn(binary_units=True) if total_bytes else TimeElapsedColumn()
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), amount)
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task(doing, total=total_bytes)
        while not ended.wait(_FRAME_SECONDS):
            bar.update(task, completed=sum(finished))
