"""Where one client's time goes on the worker, while it runs under `tb.profile`."""

from time import perf_counter

from tensorbroker_protocol.messages.compute import MAX_SPANS, Span
from tensorbroker_worker.loop.tasks import Signal


class Trace:
    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.pending: list[Signal[None]] = []  # each will add the times of kernels that are still running

    def add(self, stage: str, name: str, start: float, end: float | None = None, request: int = 0) -> None:
        if len(self.spans) < MAX_SPANS:
            self.spans.append(Span(stage, name, start, perf_counter() if end is None else end, request))

    def expect(self, signal: Signal[None]) -> None:
        self.pending = [*(earlier for earlier in self.pending if not earlier.done), signal]

    async def take(self) -> tuple[Span, ...]:
        while self.pending:
            await self.pending.pop()
        spans, self.spans = self.spans, []
        return tuple(spans)
