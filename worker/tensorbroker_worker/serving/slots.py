"""The programs that one client has defined, by the numbers that it gave them."""

from typing import Any

from tensorbroker_protocol.cache import Cache
from tensorbroker_worker.scheduling.calls import Route
from tensorbroker_worker.scheduling.programs import Program

_PARSED_NODES = 2**17


class Slot:
    """A program, and what its last run found out about its inputs, which the next is likely to need."""

    route: Route

    def __init__(self, program: Program) -> None:
        self.program = program
        self.route_key: Any = None
        # If set, `inputs` holds for any run that names these. Both have None in the places that are `held`.
        self.ids: list[int | None] | None = None
        self.inputs: list[Any] = []
        self.digests: tuple[str | None, ...] = ()
        self.enclosed: list[int] = []
        self.shared: list[int] = []
        self.held: list[int] = []
        self.watched: list[int] = []


class Slots:
    """A parsed program is many times the size of its structure, so only the latest stay parsed."""

    def __init__(self) -> None:
        self.structures: dict[int, bytes] = {}
        self.parsed: Cache[int, Slot] = Cache(_PARSED_NODES)

    def define(self, number: int, structure: bytes, program: Program) -> None:
        self.structures[number] = structure
        self.parsed.put(number, Slot(program), len(program.nodes))

    def forget_inputs(self) -> None:
        for slot in self.parsed.values():
            slot.ids = None

    def clear(self) -> None:
        self.structures.clear()
        self.parsed.clear()
