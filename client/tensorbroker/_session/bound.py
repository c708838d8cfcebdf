"""The programs that a client has bound on its worker, each with its weights."""

from collections.abc import Hashable, Sequence
from itertools import count

from tensorbroker._graph.origins import Origin
from tensorbroker._transport.channel import Channel
from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.messages import compute

_WEIGHT_BYTES = 160  # at most, in a message


class BoundPrograms:
    """A handle lasts until one of its weights is freed, or until it is the longest unused of too many."""

    def __init__(self, channel: Channel) -> None:
        self.users: dict[int, set[Hashable]] = {}  # for each weight's id, the keys of the handles that have it
        self._channel = channel
        self._handles: Cache[Hashable, tuple[int, tuple[int, ...]]] = Cache(compute.MAX_HANDLES)
        self._numbers = count(1)

    def handle(self, structure: bytes, weights: Sequence[tuple[int, Origin]], scalars: bytes, merge: bool) -> int:
        """`weights` are the published tensors among the inputs, with their positions."""
        key = (structure, scalars, merge, *[(position, origin.id) for position, origin in weights])
        if (known := self._handles.get(key)) is not None:
            return known[0]
        if len(self._handles) >= compute.MAX_HANDLES:
            self._unbind(next(iter(self._handles)))
        ids = tuple([origin.id for _, origin in weights])
        for tensor in ids:
            self.users.setdefault(tensor, set()).add(key)
        records = [compute.Weight(position, *x.spec, x.blob.digest) for position, x in weights if x.blob]
        step = compute.Bind(next(self._numbers), structure, tuple(records), scalars, merge)
        try:
            self._channel.add(step, len(structure) + len(scalars) + _WEIGHT_BYTES * len(records))
            self._handles.put(key, (step.handle, ids))
        except BaseException:
            self._handles.discard(key)
            self._channel.add(compute.Unbind((step.handle,)))
            raise
        return step.handle

    def forget(self, weight: int) -> None:
        for key in list(self.users[weight]):
            self._unbind(key)
        self.users.pop(weight, None)

    def _unbind(self, key: Hashable) -> None:
        if (known := self._handles.get(key)) is None:
            return
        self._handles.discard(key)
        self._channel.add(compute.Unbind((known[0],)))
        for tensor in known[1]:
            if (keys := self.users.get(tensor)) is not None:
                keys.discard(key)
