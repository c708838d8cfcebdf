"""The operator's limits on published bytes."""

from typing import NamedTuple

from tensorbroker_protocol.errors import OutOfMemory
from tensorbroker_protocol.sizes import format_size


class StoreLimits(NamedTuple):
    whole: int | None = None
    each_key: int | None = None

    def check(self, more: int, key: str, used_by_all: int, used_by_key: int) -> None:
        for limit, used, who, flag in (
            (self.whole, used_by_all, "the store", "--store-limit"),
            (self.each_key, used_by_key, f"the key {key}" if key else "the store", "--key-store-limit"),
        ):
            if limit is not None and used + more > limit:
                raise OutOfMemory(
                    f"publishing needs {format_size(more)}, but {who} has {format_size(used)} in use of a {flag} "
                    f"of {format_size(limit)}. Unpublish something and drop its handles, or raise the limit."
                )
