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
        self._small: list[tuple[int, int, int]] = []  # position, offset, size
        # Position, spec, the size of rows that need no padding or widening, and the gap before.
        self._pieces: list[tuple[int, Spec, int | None, bytes]] = []
        end = filled = 0
        for position in sorted(brought, key=lambda position: specs[position].nbytes):
            size = device_bytes(spec := specs[position])
            if end + size > SMALL_BYTES:
                self.large.append(position)
                continue
            room = max(1, -(-size // _ALIGNMENT)) * _ALIGNMENT
            self._small.append((position, end, room))
            self._pieces.append((position, spec, size if size == spec.nbytes else None, bytes(end - filled)))
            end, filled = end + room, end + size
        # The buffers' bytes: each large input's, and then those of the one that is shared.
        self.sizes = [device_bytes(specs[position]) for position in self.large] + [end] * bool(end)

    def content(self, inputs: Sequence[Any]) -> Any:
        """The first bytes of the shared buffer. The largest input is last, so its padding need not be sent."""
        pieces = []
        for position, spec, size, gap in self._pieces:
            rows = inputs[position]
            may_end_early = len(rows) == 1 and position == self._pieces[-1][0] and size is not None
            pieces += (
                [gap, *rows] if may_end_early or sum(map(len, rows)) == size else [gap, held_bytes(spec, rows)]
            )
        return pieces[1] if len(pieces) == 2 else b"".join(pieces)

    def placed(self, buffers: Sequence[Buffer]) -> list[tuple[int, Buffer | Part]]:
        """Each input's position, with its buffer or its range of the shared one. `buffers` begin as `sizes` do."""
        placed: list[tuple[int, Buffer | Part]] = list(zip(self.large, buffers))
        for position, at, size in self._small:
            shared = buffers[len(self.large)]
            placed.append((position, Part(shared.allocation, at, size, (shared.number, at))))
        return placed
