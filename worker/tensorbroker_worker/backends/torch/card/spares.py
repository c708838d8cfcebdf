"""The memory of stacked inputs, kept so that the next lies where a graph expects it."""

from torch import Tensor

from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_worker.backends.torch.engine import Buffer, Engine
from tensorbroker_worker.backends.torch.kernels.tensors import HELD

_MOST = 64


class Spares:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.by_address: Cache[int, Tensor] = Cache(capacity)

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.by_address.values())

    def buffer(self, engine: Engine, spec: Spec) -> Buffer:
        """Always the first that fits, so that few addresses are in use."""
        wanted = (spec.size, HELD[spec.dtype])
        fitting = [tensor for tensor in self.by_address.values() if (tensor.numel(), tensor.dtype) == wanted]
        tensor = min(fitting, key=Tensor.data_ptr) if fitting else engine.empty(spec.size, spec.dtype)
        self.by_address.discard(tensor.data_ptr())
        return _Borrowed(engine, tensor, self)

    def keep(self, tensor: Tensor) -> None:
        if 0 < tensor.nbytes <= self._capacity:
            self.by_address.put(tensor.data_ptr(), tensor, max(tensor.nbytes, self._capacity // _MOST))


class _Borrowed(Buffer):
    __slots__ = ("_spares",)

    def __init__(self, engine: Engine, tensor: Tensor, spares: Spares) -> None:
        super().__init__(engine, tensor)
        self._spares = spares

    def release(self) -> None:
        self._spares.keep(self.tensor)
        super().release()
