"""The programs that a client has bound on its worker."""

from collections.abc import Callable, Iterable
from itertools import count

from tensorbroker._graph.origins import Program
from tensorbroker._transport.channel import Channel
from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.messages import compute

_WEIGHT_BYTES = 160  # at most, in a message


class BoundPrograms:
    """A handle lasts until one of its weights is freed, or until it is the longest unused of too many.

    This alone keeps a program between its calls, so the store may delete its weights once it is unbound.
    """

    def __init__(self, channel: Channel, drop: Callable[[int], None]) -> None:
        """`drop` has a tensor freed before the next message."""
        self._channel = channel
        self._drop = drop
        self._handles: Cache[Program, int] = Cache(compute.MAX_HANDLES)
        self._users: dict[int, set[Program]] = {}  # of each weight, by its id
        self._numbers = count(1)

    def handle(self, program: Program) -> int:
        return self._handles.get(program) or self._bind(program)

    def forget(self, freed: Iterable[int]) -> None:
        """Unbind the programs that have any of these tensors as a weight."""
        if self._users:
            for tensor in self._users.keys() & freed:
                for program in list(self._users.get(tensor, ())):
                    self._unbind(program)

    def _bind(self, program: Program) -> int:
        if len(self._handles) >= compute.MAX_HANDLES:
            self._unbind(next(iter(self._handles)))
        weights = [compute.Weight(n, *x.spec, x.blob.digest) for n, x in sorted(program.weights.items()) if x.blob]
        step = compute.Bind(next(self._numbers), program.structure, tuple(weights), program.scalars, program.merge)
        try:
            self._channel.add(step, len(step.structure) + len(step.scalars) + _WEIGHT_BYTES * len(weights))
            self._handles.put(program, step.handle)
            for origin in program.weights.values():
                self._users.setdefault(origin.id, set()).add(program)
                if origin.remote is None or origin.remote() is None:
                    self._drop(origin.id)  # a replay, or a call that has waited, may outlive its weights
        except BaseException:
            # After an interrupt here, the two sides might disagree on the handles. A new lease starts clean.
            self._channel.broken = True
            raise
        return step.handle

    def _unbind(self, program: Program) -> None:
        handle = self._handles.get(program)
        assert handle is not None
        try:
            self._channel.add(compute.Unbind((handle,)))
            self._channel.pins.append(program)  # the store must keep the weights for the runs that are on their way
            self._handles.discard(program)
            for tensor in {origin.id for origin in program.weights.values()}:
                self._users[tensor].remove(program)
                if not self._users[tensor]:
                    del self._users[tensor]
        except BaseException:
            self._channel.broken = True
            raise
