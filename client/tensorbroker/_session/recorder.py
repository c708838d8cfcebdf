"""The spans of one profile: the client's own, the worker's, and the socket's between them."""

import threading
from time import perf_counter

from tensorbroker_protocol.messages.compute import MAX_SPANS, Inspected, Span


class Recorder:
    def __init__(self) -> None:
        self.own: list[tuple[int, Span]] = []  # each with its thread
        self.worker: list[Span] = []  # on this process's clock
        self.full = False
        self._waits: dict[int, tuple[int, float, float]] = {}  # by request

    def add(self, stage: str, name: str, start: float) -> None:
        self._keep(threading.get_native_id(), Span(stage, name, start, perf_counter()))

    def waited(self, request: int, start: float) -> None:
        if len(self._waits) < MAX_SPANS:
            self._waits[request] = (threading.get_native_id(), start, perf_counter())

    def take(self, report: Inspected, asked: float) -> None:
        """Add the worker's spans, from a report that has just come."""
        # On one machine the clocks are the same. Another's is taken to have been read halfway.
        now = perf_counter()
        shift = 0.0 if asked <= report.clock <= now else (asked + now) / 2 - report.clock
        self.full |= len(report.spans) >= MAX_SPANS
        arrival = None
        for span in report.spans:
            span = span.replace(start=span.start + shift, end=span.end + shift)
            self.worker.append(span)
            if span.stage == "worker":
                arrival = arrival or span.start
                if (wait := self._waits.pop(span.request, None)) is not None:
                    thread, sent, answered = wait
                    there = min(max(sent, arrival), answered)
                    self._keep(thread, Span("socket", "to the worker", sent, there))
                    self._keep(
                        thread, Span("socket", "from the worker", min(max(there, span.end), answered), answered)
                    )
                arrival = None if span.request else arrival

    def _keep(self, thread: int, span: Span) -> None:
        if len(self.own) < MAX_SPANS:
            self.own.append((thread, span))
        else:
            self.full = True
