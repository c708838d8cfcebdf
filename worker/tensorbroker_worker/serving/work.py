"""The calls and reads that a session has under way."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from tensorbroker_protocol.errors import Failure
from tensorbroker_worker.scheduling.calls import Call
from tensorbroker_worker.scheduling.memory import Value
from tensorbroker_worker.serving.replies import Message, Replies


class Owner(Protocol):
    """What a piece of work needs of its session."""

    replies: Replies

    def end(self, work: "Work", results: Mapping[int, Value] | None = None) -> None: ...


class Work:
    """It starts once the values that it holds are made, and ends with its owner's `end`."""

    name = ""  # of its step, for profiles
    request = company = 0
    held: Sequence[Value] = ()
    made: Mapping[int, Value] = {}  # by position among a program's outputs
    followers: Sequence["Work"] = ()
    blockers = 0
    footprint = 0  # the memory that it is expected to take
    lead = 0  # that, if it was started ahead of earlier work
    waits_for_all = False  # must all earlier work end first?
    started = finished = False

    owner: Owner
    message: Message
    serial: int
    arrival: float
    start: Callable[[Any], None]

    @property
    def operands(self) -> Sequence[Any]:
        return self.held

    def fail(self, failure: Failure) -> None:
        self.owner.replies.done(self.message, self.request, None, failure)
        self.owner.end(self)


class CallWork(Call, Work):
    @property
    def operands(self) -> Sequence[Any]:
        return self.inputs

    def needs(self, position: int) -> bool:
        return self.made[position].references > 1

    def finish(self, results: Mapping[int, Value]) -> None:
        self.owner.end(self, results)

    def answer(self, data: Any, failure: Failure | None = None) -> None:
        self.owner.replies.done(self.message, self.request, data, failure)
        self.owner.end(self)
