"""The calls and reads that a session has under way."""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from types import MappingProxyType
from typing import Any, Protocol

from msgspec import Struct

from tensorbroker_protocol.errors import Failure
from tensorbroker_protocol.messages.compute import Done
from tensorbroker_protocol.ops.dtypes import Array
from tensorbroker_worker.scheduling.calls import Call, Caller
from tensorbroker_worker.scheduling.memory import Value
from tensorbroker_worker.scheduling.models import Model
from tensorbroker_worker.scheduling.programs import SizedProgram
from tensorbroker_worker.serving.replies import Debt, Replies


class Owner(Protocol):
    """What a piece of work needs of its session."""

    replies: Replies

    def end(self, work: "Work", results: Mapping[int, Value] | None = None) -> None: ...


class Work:
    """It starts once the values that it holds are made, and ends with its owner's `end`."""

    name = ""  # the name of its step, for profiles
    is_stateless = False  # it reads none of its session's tensors and makes none, so it has no place in their order
    request = 0
    held: Sequence[Value] = ()
    made: Mapping[int, Value] = {}  # by position among a program's outputs
    followers: Sequence["Work"] = ()
    blockers = 0
    ahead_bytes = 0  # its footprint, if it was started ahead of earlier work
    waits_for_all = False  # must all earlier work end first?
    started = finished = False

    owner: Owner
    debt: Debt
    arrival: float
    start: Callable[[Any], None]

    @property
    def footprint(self) -> int:
        """The memory that it is expected to take."""
        return 0

    def fail(self, failure: Failure) -> None:
        self.owner.replies.answer(self.debt, Done(self.request, None, failure))
        self.owner.end(self)


class CallWork(Call, Work, Struct, eq=False, dict=True):
    """What every call needs is in the fields of a struct, which is the quickest to make and to read."""

    caller: Caller
    owner: Owner
    model: Model
    sized: SizedProgram
    inputs: dict[int, Any]
    is_enclosed: bool  # did all of its inputs come as bytes?
    wanted: tuple[int, ...]
    scalars: bytes
    debt: Debt
    arrival: float
    request: int
    fetch: tuple[int, ...]
    held: Sequence[Value] = ()
    into: Mapping[int, Array] = MappingProxyType({})
    deadline: float = inf
    keeps: bool = False
    is_stateless: bool = True  # and so started at once, unless it is given a place in its session's order
    started: bool = True
    finished: bool = False
    name: str = "Call"

    @property
    def footprint(self) -> int:
        return self.sized.footprint + self.shared_bytes

    def needs(self, position: int) -> bool:
        return self.made[position].references > 1

    def finish(self, results: Mapping[int, Value]) -> None:
        self.owner.end(self, results)

    def answer(self, data: Any, failure: Failure | None = None) -> None:
        self.owner.replies.answer(self.debt, Done(self.request, data, failure))
        self.owner.end(self)
