"""Published names, and who sees which. There is no I/O here.

Shared names are one scope, and each key's private names another. So two keys can use one name, and neither
learns of the other's.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from math import prod

from tensorbroker_broker.access import Caller
from tensorbroker_protocol.errors import AuthError, Error
from tensorbroker_protocol.messages import objects
from tensorbroker_protocol.ops.dtypes import ITEMSIZE
from tensorbroker_protocol.records import Record

SHARED = ""  # no key has this name
_NAMES_IN_ERRORS = 20


class Object(Record):
    """`owner` is the name of the key that published it, and is empty if there was none."""

    name: str
    entries: tuple[objects.Entry, ...]
    owner: str = ""
    private: bool = False
    published: float = 0.0

    @property
    def scope(self) -> str:
        return self.owner if self.private else SHARED

    @property
    def full_name(self) -> str:
        return f"{self.owner}:{self.name}" if self.private else self.name

    @property
    def kind(self) -> str:
        return "model" if self.entries and self.entries[-1].path == objects.GRAPH_PATH else "tensors"

    @property
    def nbytes(self) -> int:
        return min(2**63, sum(map(_size, self.entries)))

    @property
    def weights(self) -> dict[str, int]:
        """The bytes of what programs read, by digest. A model's graph and tokenizer are only for its clients."""
        own = (objects.GRAPH_PATH, objects.TOKENIZER_PATH)
        return {entry.digest: _size(entry) for entry in self.entries if entry.path not in own}

    def listed(self, name: str, caller: Caller) -> objects.Listed:
        access = "shared" if not self.private else "private" if self.owner == caller.name else "foreign"
        return objects.Listed(
            name, self.kind, objects.version_of(self.entries), self.nbytes, access, self.published
        )


class Names:
    """It never changes: a change gives another."""

    def __init__(self, published: Iterable[Object] = ()) -> None:
        self._by_name: dict[str, dict[str, Object]] = {}  # and then by scope
        self._lists: dict[Caller, tuple[objects.Listed, ...]] = {}
        for item in published:
            self._by_name.setdefault(item.name, {})[item.scope] = item

    def __iter__(self) -> Iterator[Object]:
        return (item for scopes in self._by_name.values() for item in scopes.values())

    def get(self, scope: str, name: str) -> Object | None:
        return self._by_name.get(name, {}).get(scope)

    @cached_property
    def digests(self) -> dict[str, set[str]]:
        """The content that each scope names."""
        by_scope: dict[str, set[str]] = {SHARED: set()}
        for item in self:
            by_scope.setdefault(item.scope, set()).update(entry.digest for entry in item.entries)
        return by_scope

    def seen_by(self, caller: Caller) -> dict[str, Object]:
        """Each by the shortest name that finds it."""
        seen = {}
        for item in self:
            if self._find(item.name, caller) is item:
                seen[item.name] = item
            elif item.private and caller.acts_as("operator"):
                seen.setdefault(item.full_name, item)
        return dict(sorted(seen.items(), key=lambda pair: pair[0]))

    def listed_for(self, caller: Caller) -> tuple[objects.Listed, ...]:
        """The answer is kept, since a server may ask before each of its requests."""
        if caller not in self._lists:
            self._lists[caller] = tuple([item.listed(name, caller) for name, item in self.seen_by(caller).items()])
        return self._lists[caller]

    def find(self, name: str, caller: Caller) -> Object:
        if (found := self._find(name, caller)) is not None:
            return found
        if caller.acts_as("operator") and name in self._by_name:
            choices = ", ".join(sorted(repr(item.full_name) for item in self._by_name[name].values()))
            raise KeyError(f"several keys have a private {name!r}. Ask for one of {choices}.")
        known = ", ".join(map(repr, list(self.seen_by(caller))[:_NAMES_IN_ERRORS])) or "nothing"
        raise KeyError(f"nothing is published as {name!r}. The pool has {known}.")

    def with_name(self, request: objects.Name | objects.MayName, caller: Caller, now: float) -> "Names":
        """The names once this one is published. They are these if that changes nothing."""
        name, entries, shared = request
        objects.check_name(name)
        own, common = self.get(caller.name, name) if caller.name else None, self.get(SHARED, name)
        since = next((item.published for item in (own, common) if item and item.entries == entries), now)
        new = Object(name, entries, caller.name, not (shared or caller.acts_as("operator")), since)
        replaced = [] if own is None else [own]
        # A private name that its key had first stays its own, whoever shares one like it later.
        if common is not None and not (new.private and own is not None):
            if common.entries == entries and not (new.private and common.owner == caller.name):
                # Publishing what is there already changes nothing, so anyone may.
                new = common
            else:
                _check_owner(common, caller)
            replaced.append(common)
        if replaced == [new]:
            return self
        if not replaced and sum(map(len, self._by_name.values())) >= objects.MAX_NAMES:
            raise Error(f"the pool has reached its limit of {objects.MAX_NAMES} published names. Unpublish some.")
        return Names([*(item for item in self if item not in replaced), new])

    def without_name(self, name: str, caller: Caller) -> "Names":
        _check_owner(removed := self.find(name, caller), caller)
        return Names(item for item in self if item is not removed)

    def _find(self, name: str, caller: Caller) -> Object | None:
        scopes = self._by_name.get(name, {})
        found = scopes.get(caller.name) or scopes.get(SHARED)
        if found is not None or not caller.acts_as("operator"):
            return found
        owner, _, rest = name.partition(":")
        if owner and (found := self.get(owner, rest)) is not None:
            return found
        return next(iter(scopes.values())) if len(scopes) == 1 else None


def _size(entry: objects.Entry) -> int:
    # A damaged catalogue may hold any dtype and shape, which is for a lookup to report.
    return min(2**63, abs(prod(entry.shape) * ITEMSIZE.get(entry.dtype, 0)))


def _check_owner(item: Object, caller: Caller) -> None:
    if item.owner != caller.name and not caller.acts_as("operator"):
        raise AuthError(
            f"{item.name!r} was published by {item.owner or 'the pool'}, so only that key or an operator's can "
            "replace or remove it. Choose another name."
        )
