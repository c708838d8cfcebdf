"""Where the inputs that a run brings from the host lie. Small ones share a buffer, since each write is slow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_worker.backends.wgpu.codegen.storage import device_bytes
from tensorbroker_worker.backends.wgpu.runtime.buffers import Buffer
from tensorbroker_worker.backends.wgpu.runtime.native import Allocation
from tensorbroker_worker.backends.wgpu.runtime.transfers import SMALL_BYTES, held_bytes

_ALIGNMENT = 256  # the most that an adapter may ask of a binding's offset


class Part(NamedTuple):
    """A range of a buffer, which is bound like a whole one."""

    allocation: Allocation
    offset: int
    size: int
    number: tuple[int, int]


class Intake:
    def __init__(self, specs: Sequence[Spec], brought: list[int]) -> None:
        """`brought` are positions among the specs."""
        self.brought = brought
        self.large: list[int] = []
        self._small: list[tuple[int, Spec, int, int, bytes]] = []  # position, spec, offset, size, the gap before
        self._parts: tuple[Buffer | None, list[tuple[int, Part]]] = (None, [])
        end = filled = 0
        for position in brought:
            size = device_bytes(specs[position])
            if end + size > SMALL_BYTES:
                self.large.append(position)
                continue
            room = max(1, -(-size // _ALIGNMENT)) * _ALIGNMENT
            self._small.append((position, specs[position], end, room, bytes(end - filled)))
            end, filled = end + room, end + size
        # The buffers' bytes: each large input's, and then those of the one that is shared.
        self.sizes = [device_bytes(specs[position]) for position in self.large] + [end] * bool(end)

    def content(self, inputs: Sequence[Any]) -> Any:
        """The bytes of the shared buffer."""
        pieces = []
        for position, spec, _, _, gap in self._small:
            pieces += [gap, held_bytes(spec, inputs[position])]
        return pieces[1] if len(pieces) == 2 else b"".join(pieces)

    def parts(self, shared: Buffer) -> list[tuple[int, Part]]:
        """The ranges of the shared buffer, each with its input's position."""
        if self._parts[0] is not shared:
            allocation, number = shared.allocation, shared.number
            parts = [
                (position, Part(allocation, at, size, (number, at))) for position, _, at, size, _ in self._small
            ]
            self._parts = (shared, parts)
        return self._parts[1]
