"""Other forms of weights, such as narrow or reordered copies. They go with the weight, or when room is short."""

from collections.abc import Hashable
from itertools import count
from typing import Protocol

from torch import Tensor


class Weight(Protocol):
    mark: int
    tensor: Tensor


class Forms:
    def __init__(self) -> None:
        self.size = 0
        self._kept: dict[Weight, dict[Hashable, tuple[Tensor, int]]] = {}
        self._marks = count(-1, -1)

    def get(self, weight: Weight, key: Hashable) -> Tensor | None:
        return self._kept[weight][key][0] if key in self._kept.get(weight, ()) else None

    def keep(self, weight: Weight, key: Hashable, form: Tensor, size: int) -> Tensor:
        """Returns the one that is kept, since another run may have made it meanwhile."""
        if weight not in self._kept:
            # A later weight may lie at the same address, and have its forms elsewhere.
            self._kept[weight], weight.mark = {}, next(self._marks)
        self.size += size * (key not in self._kept[weight])
        return self._kept[weight].setdefault(key, (form, size))[0]

    def forget(self, weight: Weight) -> None:
        if weight in self._kept:
            self.size -= sum(size for _, size in self._kept.pop(weight).values())
            weight.mark = weight.tensor.data_ptr()

    def clear(self) -> None:
        for weight in list(self._kept):
            self.forget(weight)
