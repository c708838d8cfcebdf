"""Where a program's outputs lie after a run on a card, and how they come back or stay."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tensorbroker_protocol.ops.dtypes import Array, Spec, raw_bytes
from tensorbroker_worker.backends.interface import Wanted
from tensorbroker_worker.backends.torch.card.device import CardDevice
from tensorbroker_worker.backends.torch.card.graphs import READ_BYTES, aligned, starts_of
from tensorbroker_worker.backends.torch.card.staging import Block
from tensorbroker_worker.backends.torch.card.streams import Channel
from tensorbroker_worker.backends.torch.compiler.steps import Code
from tensorbroker_worker.backends.torch.engine import Buffer


class Outputs:
    """The flags count as one more output, after the others."""

    def __init__(self, card: CardDevice, code: Code) -> None:
        self._card, self._outputs = card, [(node, spec) for node, _, spec in code.outputs]
        self._written = code.overwrites
        flags = Spec("bool", (len(code.faults),))
        # A write in place stays where it is.
        starts = starts_of([spec.nbytes * (node not in code.overwrites) for node, spec in self._outputs])
        self._places = list(zip([*(spec for _, spec in self._outputs), flags], starts))
        self.exits = [start - starts[-1] for start in starts]  # where a graph leaves each, from its port's entry
        self.port_bytes = starts[-1] + flags.size

    def new_tensors(self) -> list[Tensor | None]:
        """One for each output that is no write in place."""
        take, written = self._card.spares.take, self._written
        return [None if node in written else take(spec) for node, spec in self._outputs]

    def lent(self, inputs: Sequence[Any], tensors: Sequence[Tensor | None]) -> list[Buffer | None]:
        """Buffers of the `new_tensors` that stay, and of the writes in place."""
        lend, written = self._card.spares.lend, self._written
        return [
            inputs[written[node]] if node in written else None if own is None else lend(own, spec)
            for (node, spec), own in zip(self._outputs, tensors)
        ]

    def release(self, buffers: Sequence[Buffer | None]) -> None:
        """After a run that has failed."""
        for (node, _), buffer in zip(self._outputs, buffers):
            if buffer is not None and node not in self._written:
                buffer.release()

    def read_port(self, reader: Channel, address: int, wanted: Wanted) -> tuple[list[Array | None], Block]:
        """Like `read`, for outputs that lie as in a port, from this address on. One copy can bring them all."""
        if wanted.into:
            return self.read(reader, [address + start for _, start in self._places], wanted)
        _, data, target = block = self._card.staging.take(self.port_bytes)
        reader.copy(target, address, self.port_bytes)
        return [spec.over(data[start:]) for spec, start in self._places], block

    def read(self, reader: Channel, addresses: Sequence[int], wanted: Wanted) -> tuple[list[Array | None], Block]:
        """Start copying those that come back with the run. Returns their arrays, and the block that holds them."""
        card, arrays, room = self._card, list[Array | None]([None] * len(self._places)), READ_BYTES
        flags, _ = self._places[-1]
        staged, end = [(-1, flags, 0)] if flags.size else [], aligned(flags.size)
        for number, (node, spec) in enumerate(self._outputs):
            if node in wanted.into and (address := card.locks.address(raw_bytes(wanted.into[node]))):
                reader.copy(address, addresses[number], spec.nbytes)
                arrays[number] = wanted.into[node]
            elif node in wanted.fetch and (size := spec.nbytes) <= room:
                staged.append((number, spec, end))
                room, end = room - size, end + aligned(size)
        block = card.staging.take(end)
        for number, spec, start in staged:
            reader.copy(block.address + start, addresses[number], spec.nbytes)
            arrays[number] = spec.over(block.data[start:])
        return arrays, block

    def kept(
        self,
        addresses: Sequence[int],
        tensors: Sequence[Tensor | None],
        arrays: Sequence[Array | None],
        wanted: Wanted,
    ) -> list[Tensor | None]:
        """Those that stay on the card. One that has no tensor is in the main stream's port, and is copied."""
        card, kept = self._card, list[Tensor | None]()
        for (node, spec), address, tensor, array in zip(self._outputs, addresses, tensors, arrays):
            if (
                wanted.keep is not None
                and node not in wanted.keep
                and (array is not None or node not in wanted.fetch)
            ):
                kept.append(None)
            elif tensor is None:
                kept.append(own := card.empty(spec.size, spec.dtype))
                card.main.copy(own.data_ptr(), address, spec.nbytes)
            else:
                kept.append(tensor)
        return kept
