"""What a session has under way: messages that hold credit, and the calls and reads that they asked for."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorbroker_protocol import compute
from tensorbroker_protocol.errors import Failure
from tensorbroker_worker.scheduling.calls import Call
from tensorbroker_worker.store import Value

if TYPE_CHECKING:
    from tensorbroker_worker.session import Session


class Message:
    """It is settled, and its credit returns, once nothing of it is `open`."""

    __slots__ = ("cost", "farewell", "open")

    def __init__(self, cost: int) -> None:
        self.cost = cost
        self.open = 1  # its request, its runs, and its frees of tensors that are still in use
        self.farewell: Any = None  # what the client is told then


class Work:
    """It starts once the values that it holds are made, and ends with `Order.end`."""

    name = ""  # of its step, for profiles
    request = company = 0
    held: Sequence[Value] = ()
    made: Mapping[int, Value] = {}  # by position among a program's outputs
    followers: Sequence["Work"] = ()
    blockers = 0
    footprint = 0  # the memory that it is expected to take
    lead = 0  # that, if it was started ahead of earlier work
    patient = False  # must all earlier work end first?
    started = finished = False

    session: "Session"
    message: Message
    serial: int
    arrival: float
    start: Callable[[Any], None]
    end: Callable[[Any], None]

    @property
    def operands(self) -> Sequence[Any]:
        return self.held

    def fail(self, failure: Failure) -> None:
        self.session.answer(self.message, compute.Done(self.request, None, failure, self.message.open > 1))
        self.end(self)


class CallWork(Call, Work):
    @property
    def operands(self) -> Sequence[Any]:
        return self.inputs

    def finish(self, results: Mapping[int, Value]) -> None:
        for position, value in self.made.items():
            self.session.fill(value, results[position])
        self.session.settle(self.message)
        self.end(self)

    def answer(self, data: Any, failure: Failure | None = None) -> None:
        message = self.message
        self.session.answer(message, compute.Done(self.request, data, failure, message.open > 1))
        self.end(self)
