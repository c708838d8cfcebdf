"""Page-locked memory that copies pass through. PyTorch's own cache would add events to each copy."""

from collections import defaultdict
from typing import NamedTuple

import torch

from tensorbroker_protocol.ops.dtypes import Array

_LEAST_BYTES = 2**12


class Block(NamedTuple):
    array: Array
    data: memoryview
    address: int


class Staging:
    def __init__(self) -> None:
        self._free: defaultdict[int, list[Block]] = defaultdict(list)  # by size

    def take(self, size: int) -> Block:
        if free := self._free[size := 1 << (max(size, _LEAST_BYTES) - 1).bit_length()]:
            return free.pop()
        array = torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()
        return Block(array, array.data, array.ctypes.data)

    def give_back(self, block: Block) -> None:
        """Its last copy must have ended. Until then it belongs in its stream's `blocks_in_use`."""
        self._free[len(block.data)].append(block)
