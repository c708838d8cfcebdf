"""The published names, and which of them a set of weights belongs to. It has no I/O.

A worker knows a model only as a program with the digests of its weights. Naming it from those trusts no client.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.messages.figures import split_prefixes
from tensorbroker_protocol.messages.status import PublishedStatus

_VERSIONS = 4  # of each name, since clients go on calling one that has been replaced
_REMEMBERED_BYTES = 2**24


class Listing(NamedTuple):
    """`private_to` names the object's key, or is empty. `weights` are their bytes, by digests' prefixes."""

    row: PublishedStatus
    full_name: str
    private_to: str
    weights: dict[bytes, int]


@dataclass(frozen=True, eq=False)
class _Version:
    label: str
    is_private: bool
    is_current: bool
    nbytes: int


class Directory:
    """The store's thread makes one for each change of the names, and only the broker's loop asks it.

    A `public` one is for readers who show no key. In it, all of a key's private names are one label.
    """

    def __init__(self, listings: Iterable[Listing], public: bool, before: "Directory | None" = None) -> None:
        rows, self._sizes = [], dict[bytes, int]()
        self.labels: dict[str, bool] = {}  # whether each is a model that has weights to be known by
        self._history: dict[tuple[str, str], list[dict[bytes, int]]] = {}  # the current version first
        self._holders: defaultdict[bytes, list[_Version]] = defaultdict(list)
        self._found: Cache[tuple[bytes, int], tuple[str, ...]] = Cache(_REMEMBERED_BYTES)
        self._measured: Cache[bytes, tuple[Counter[str], int]] = Cache(_REMEMBERED_BYTES)
        for row, label, private_to, current in listings:
            key = (private_to, label)
            earlier = [] if before is None else before._history.get(key, [])
            self._history[key] = [current, *[sizes for sizes in earlier if sizes != current]][:_VERSIONS]
            if public and private_to:
                row = PublishedStatus(label := f"(private to {private_to})", row.bytes)
            rows.append(row)
            self.labels[label] = row.kind == "model" and bool(current)
            for sizes in self._history[key]:
                self._sizes |= sizes
                version = _Version(label, bool(private_to), sizes is current, sum(sizes.values()))
                for prefix in sizes:
                    self._holders[prefix].append(version)
        # By size within a label, since the order of private names would tell something about them.
        self.published = tuple(sorted(rows, key=lambda row: (row.name, row.bytes)))

    def labels_of(self, weights: bytes, nbytes: int) -> tuple[str, ...]:
        """The names that have most of these bytes, which must be more than half.

        Of those, shared names go before private ones, then those with the least else, then current versions.
        """
        if (found := self._found.get((weights, nbytes))) is not None:
            return found
        shares: Counter[_Version] = Counter()
        for prefix in split_prefixes(weights):
            for version in self._holders.get(prefix, ()):
                shares[version] += self._sizes[prefix]
        ranks = {v: (n, not v.is_private, -v.nbytes, v.is_current) for v, n in shares.items() if 2 * n > nbytes}
        best = max(ranks.values(), default=None)
        found = tuple(sorted({version.label for version, rank in ranks.items() if rank == best}))
        return self._found.put((weights, nbytes), found, len(weights) + 256)

    def bytes_of(self, resident: bytes) -> tuple[Counter[str], int]:
        """Of a worker's tensors, the bytes that each name has, and that any has."""
        if (measured := self._measured.get(resident)) is not None:
            return measured
        by_label, total = Counter[str](), 0
        for prefix in self._holders.keys() & split_prefixes(resident):
            holders = self._holders[prefix]
            labels = {v.label for v in holders if v.is_current} or {v.label for v in holders}
            by_label.update(dict.fromkeys(labels, self._sizes[prefix]))
            total += self._sizes[prefix]
        return self._measured.put(resident, (by_label, total), len(resident) + 256)


class Directories(NamedTuple):
    """As an operator sees the names, and as HTTP shows them."""

    full: Directory = Directory((), public=False)
    public: Directory = Directory((), public=True)

    def after(self, listings: Collection[Listing]) -> "Directories":
        full = Directory(listings, False, self.full)
        has_private = any(listing.private_to for listing in listings)
        return Directories(full, Directory(listings, True, self.full) if has_private else full)
