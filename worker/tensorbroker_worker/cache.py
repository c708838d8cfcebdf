"""A cache that forgets what was used longest ago."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


def budget(memory_limit: int, on_gpu: bool) -> int:
    """The bytes that a worker's plans may take, and its kernels too. A GPU needs a plan for every bucket."""
    return min(2**29 if on_gpu else 2**28, max(2**25, memory_limit // 4))


class Cache(Generic[K, V]):
    def __init__(self, capacity: int, on_eviction: Callable[[V], None] = lambda value: None) -> None:
        self._on_eviction = on_eviction
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._room = capacity

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def put(self, key: K, value: V, weight: int = 1) -> V:
        self.discard(key)
        self._entries[key] = (value, weight)
        self._room -= weight
        while self._room < 0 and len(self._entries) > 1:
            evicted, freed = self._entries.popitem(last=False)[1]
            self._room += freed
            self._on_eviction(evicted)
        return value

    def discard(self, key: K) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self._room += entry[1]
