"""Which pages of a KV cache are free, who shares which, and which prefix each full one holds. It has no I/O."""

from collections.abc import Iterable
from heapq import heappop, heappush


class Pages:
    """A page that nobody uses any more keeps its prefix, until no free page is left."""

    def __init__(self) -> None:
        self.capacity = 0
        self.users: dict[int, int] = {}  # of the pages that have any
        self.free: list[int] = []  # a heap, so that the end of the cache empties and can be given back
        self.cached: dict[int, None] = {}  # that have a prefix and no user, the one used longest ago first
        self._by_prefix: dict[bytes, int] = {}
        self._prefixes: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.capacity - len(self.users)

    def find(self, prefixes: Iterable[bytes]) -> list[int]:
        """The pages of as many of a text's first prefixes as are here."""
        found = []
        for prefix in prefixes:
            if (page := self._by_prefix.get(prefix)) is None:
                break
            found.append(page)
        return found

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.cached.pop(page, None)
            self.users[page] = self.users.get(page, 0) + 1

    def take(self) -> int:
        if self.free:
            page = heappop(self.free)
        else:
            self._forget(page := next(iter(self.cached)))
        self.users[page] = 1
        return page

    def name(self, page: int, prefix: bytes) -> None:
        """A page is full. If another already has its prefix, that one keeps it."""
        if self._by_prefix.setdefault(prefix, page) == page:
            self._prefixes[page] = prefix

    def release(self, table: Iterable[int]) -> None:
        """A text's last pages go first, since they are of no use without those before them."""
        for page in reversed(list(table)):
            if (users := self.users.pop(page)) > 1:
                self.users[page] = users - 1
            elif page in self._prefixes:
                self.cached[page] = None
            else:
                heappush(self.free, page)

    def forget_from(self, first: int) -> None:
        """The cached pages from this one on no longer hold their prefixes."""
        for page in [page for page in self.cached if page >= first]:
            self._forget(page)
            heappush(self.free, page)

    def resize(self, capacity: int) -> None:
        """No page past the new end may have a user."""
        self.forget_from(capacity)
        self.free = sorted([*(page for page in self.free if page < capacity), *range(self.capacity, capacity)])
        self.capacity = capacity

    def _forget(self, page: int) -> None:
        del self.cached[page], self._by_prefix[self._prefixes.pop(page)]
