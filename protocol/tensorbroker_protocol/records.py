"""The base of every typed message, and of what the store keeps on disk."""

from collections.abc import Iterator
from typing import Any, Self, dataclass_transform

import msgspec


@dataclass_transform(frozen_default=True)
class Record(msgspec.Struct, array_like=True, frozen=True):
    """Its annotations are its schema, and it travels as an array of its fields.

    Fields past the known ones are ignored, and missing ones take their defaults.
    """

    def __iter__(self) -> Iterator[Any]:
        return iter(msgspec.structs.astuple(self))

    def as_dict(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self)

    def replace(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)
