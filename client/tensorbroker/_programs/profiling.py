"""`profile`: where a client's time goes, as a file for Perfetto."""

import contextlib
import json
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from tensorbroker._client import Device, session_for
from tensorbroker._session.recorder import Recorder
from tensorbroker_protocol.errors import Error
from tensorbroker_protocol.messages.compute import MAX_SPANS, Span

_CLIENT, _WORKER = 1, 2
# The worker's tracks, in the order in which a request passes them.
_TRACKS = ("worker", "queue", "planner", "upload", "dispatch", "kernel", "read")


@contextlib.contextmanager
def profile(
    path: str | os.PathLike[str] = "tensorbroker-trace.json", *, device: Device | None = None
) -> Iterator[dict[str, float]]:
    """Record one client's work during a `with` block, and write a trace that Perfetto opens.

    The block's value is a dict, which then holds the seconds of each stage: client, socket, queue, planner,
    upload, dispatch, kernel and read. Stages overlap. Work that the block records but does not read or
    evaluate has not run yet, and is not in the trace.
    """
    session = session_for(device)
    if session.connection.recorder is not None:
        raise RuntimeError("this client is already being profiled")
    seconds: dict[str, float] = {}
    # Opened first, so that a bad path is known before the work is done.
    with open(path, "w", encoding="utf-8") as file:
        recorder = Recorder()
        session.profile(recorder)
        started, owner = perf_counter(), os.getpid()
        try:
            yield seconds
        finally:
            # The client's own spans are still worth having when its worker is gone.
            with contextlib.suppress(Error):
                session.profile(None)
            seconds.update(_totals(recorder))
            if os.getpid() == owner:
                json.dump({"traceEvents": list(_events(recorder, started)), "displayTimeUnit": "ms"}, file)
            if recorder.full:
                warnings.warn(f"the profile is cut short at {MAX_SPANS} spans", RuntimeWarning, stacklevel=3)


def _totals(recorder: Recorder) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for span in [*(span for _, span in recorder.own), *recorder.worker]:
        totals[span.stage] += span.end - span.start  # type: ignore[assignment]
    return {stage: float(totals[stage]) for stage in ("client", "socket", *_TRACKS[1:])}


def _events(recorder: Recorder, origin: float) -> Iterator[dict[str, Any]]:
    """In the Trace Event format, whose times are microseconds."""

    def event(process: int, track: int, span: Span) -> dict[str, Any]:
        start, length = round((span.start - origin) * 1e6, 2), round((span.end - span.start) * 1e6, 2)
        return {
            "ph": "X",
            "pid": process,
            "tid": track,
            "cat": span.stage,
            "name": span.name,
            "ts": start,
            "dur": length,
        }

    for process, name in ((_CLIENT, "client"), (_WORKER, "worker")):
        yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": name}}
    for track, name in enumerate(_TRACKS, 10):
        yield {"ph": "M", "pid": _WORKER, "tid": track, "name": "thread_name", "args": {"name": name}}
    for thread, span in recorder.own:
        yield event(_CLIENT, thread, span)
    for span in recorder.worker:
        yield event(_WORKER, 10 + _TRACKS.index(span.stage), span)
