"""The memory of stacked inputs and of a state, kept for the next.

A stacked input then lies where a graph expects it, and a state of hundreds of tensors takes no calls of PyTorch.
"""

from collections import defaultdict
from heapq import heappop, heappush

from torch import Tensor

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_worker.backends.torch.engine import Buffer, Engine

_MOST = 2**12


class Spares:
    def __init__(self, engine: Engine, capacity: int) -> None:
        self.size = self._count = 0
        self._engine, self._capacity = engine, capacity
        self._kept: defaultdict[Spec, list[tuple[int, int, Tensor]]] = defaultdict(list)  # with address and bytes

    def take(self, spec: Spec) -> Tensor:
        """Always the one at the lowest address, so that few addresses are in use."""
        if not (fitting := self._kept.get(spec)):
            return self._engine.empty(spec.size, spec.dtype)
        _, size, tensor = heappop(fitting)
        self.size, self._count = self.size - size, self._count - 1
        return tensor

    def lend(self, tensor: Tensor, spec: Spec) -> Buffer:
        """A buffer of a tensor that was taken, which comes back when that is released."""
        buffer = _Lent(self._engine, tensor)
        buffer.spares, buffer.spec = self, spec
        return buffer

    def keep(self, buffer: "_Lent") -> None:
        if not 0 < buffer.size <= self._capacity:
            return
        if self.size + buffer.size > self._capacity or self._count >= _MOST:
            self.clear()  # of which much is for sizes that no longer come
        heappush(self._kept[buffer.spec], (buffer.tensor.data_ptr(), buffer.size, buffer.tensor))
        self.size, self._count = self.size + buffer.size, self._count + 1

    def clear(self) -> None:
        self._kept.clear()
        self.size = self._count = 0


class _Lent(Buffer):
    __slots__ = ("spares", "spec")
    spares: Spares
    spec: Spec

    def release(self) -> None:
        self.spares.keep(self)
        super().release()
