"""The operator's limits on published bytes."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tensorbroker_broker.access import Caller
from tensorbroker_broker.store.holds import Holds
from tensorbroker_broker.store.names import SHARED, Names
from tensorbroker_protocol.errors import OutOfMemory
from tensorbroker_protocol.host.sizes import format_size


class StoreLimits(NamedTuple):
    whole: int | None = None
    each_key: int | None = None

    def check(
        self, sizes: Mapping[str, int], caller: Caller, names: Names, holds: Holds, size_of: Callable[[str], int]
    ) -> None:
        """Raise OutOfMemory unless there is room for tensors of these sizes, some of which may be there already."""
        key, more, named = caller.name, sum(sizes.values()), names.digests
        hidden: set[str] = set()
        if caller.acts_as("operator"):
            seen, held = set[str]().union(*named.values()), holds.digests()
        else:
            seen, held = named[SHARED] | named.get(key, set()), holds.digests(key)
            # Content that another key has too counts twice, or the sum would tell this key that it is there.
            others = [digests for scope, digests in named.items() if scope != key]
            hidden = holds.digests_of_others(key).union(*others) - named[SHARED]
        own = {entry.digest for item in names if item.owner == key for entry in item.entries}
        own |= holds.digests(key) - seen
        used_by_all = sum(map(size_of, [*((seen | held) - sizes.keys()), *hidden]))
        used_by_key = sum(map(size_of, own - sizes.keys()))
        for limit, used, who, flag in (
            (self.whole, used_by_all, "the store", "--store-limit"),
            (self.each_key, used_by_key, f"the key {key}" if key else "the store", "--key-store-limit"),
        ):
            if limit is not None and used + more > limit:
                raise OutOfMemory(
                    f"publishing needs {format_size(more)}, but {who} has {format_size(used)} in use of a {flag} "
                    f"of {format_size(limit)}. Unpublish something and drop its handles, or raise the limit."
                )
