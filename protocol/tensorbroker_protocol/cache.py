"""A cache that forgets what was used longest ago.

A client's threads share one without a lock, and Ctrl-C may come between any two steps. So all of its state but
a count is in one dict, and no error is left behind. cachetools' caches keep three in step.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Cache(Generic[K, V]):
    def __init__(self, capacity: int, on_eviction: Callable[[V], None] = lambda value: None) -> None:
        """The entries' weights add up to `capacity` at most, unless there is only one."""
        self._capacity = self._room = capacity
        self._on_eviction = on_eviction
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: K) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[K]:
        return iter(list(self._entries))

    def values(self) -> list[V]:
        return [value for value, _ in list(self._entries.values())]

    def get(self, key: K) -> V | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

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

    def clear(self) -> None:
        self._entries.clear()
        self._room = self._capacity
