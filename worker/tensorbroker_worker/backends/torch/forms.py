"""Other forms of weights, such as narrow or reordered copies. They go with the weight, or when room is short."""

from collections.abc import Hashable, Sequence
from itertools import count
from typing import Protocol

from torch import Tensor


class Weight(Protocol):
    mark: int
    tensor: Tensor


Weights = tuple[Weight, ...]


class Forms:
    """A form may be made of several weights, and then goes with the first of them to go."""

    def __init__(self) -> None:
        self.size = 0
        self._kept: dict[tuple[Weights, Hashable], tuple[Tensor, int]] = {}
        self._made_of: dict[Weight, set[tuple[Weights, Hashable]]] = {}
        self._marks = count(-1, -1)

    def get(self, weights: Weights, key: Hashable) -> Tensor | None:
        found = self._kept.get((weights, key))
        return None if found is None else found[0]

    def keep(self, weights: Weights, key: Hashable, form: Tensor, size: int) -> Tensor:
        """Returns the one that is kept, since another run may have made it meanwhile."""
        for weight in weights:
            if weight not in self._made_of:
                # A later weight may lie at the same address, and have its forms elsewhere.
                self._made_of[weight], weight.mark = set(), next(self._marks)
            self._made_of[weight].add((weights, key))
        self.size += size * ((weights, key) not in self._kept)
        return self._kept.setdefault((weights, key), (form, size))[0]

    def move_into(self, form: Tensor, weights: Weights, starts: Sequence[int]) -> None:
        """Each weight gives up its own memory for the rows of a kept form that hold the same bytes."""
        for weight, start in zip(weights, starts):
            weight.tensor = form[start:].flatten()[: weight.tensor.numel()].view(weight.tensor.dtype)
            weight.mark = next(self._marks)

    def forget(self, weight: Weight) -> None:
        if weight in self._made_of:
            for weights, key in self._made_of.pop(weight):
                self.size -= self._kept.pop((weights, key))[1]
                for other in set(weights) - {weight}:
                    self._made_of[other].remove((weights, key))
            weight.mark = weight.tensor.data_ptr()

    def clear(self) -> None:
        for weight in list(self._made_of):
            self.forget(weight)
