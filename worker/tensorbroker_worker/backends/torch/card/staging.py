"""Page-locked memory that copies pass through. PyTorch's own cache would add events to each copy."""

from collections import defaultdict, deque
from typing import NamedTuple

import torch

from tensorbroker_protocol.ops.dtypes import Array
from tensorbroker_worker.backends.torch.card.queue import Queue

_LEAST_BYTES = 2**12


class Block(NamedTuple):
    array: Array
    address: int


class Staging:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        # By size. Each is free once more than so many of the queue's tickets have ended.
        self._returned: defaultdict[int, deque[tuple[int, Block]]] = defaultdict(deque)

    def take(self, size: int) -> Block:
        returned = self._returned[size := 1 << (max(size, _LEAST_BYTES) - 1).bit_length()]
        if returned and returned[0][0] < self._queue.ended:
            return returned.popleft()[1]
        array = torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()
        return Block(array, array.ctypes.data)

    def give_back(self, block: Block) -> None:
        """It may be called as soon as the last copy is started."""
        self._returned[block.array.size].append((self._queue.started, block))
