"""A CUDA card. One thread starts kernels, and the loop starts copies, graphs and short repeats."""

from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from tensorbroker_protocol.errors import OutOfMemory
from tensorbroker_protocol.host.copying import copy_into
from tensorbroker_protocol.host.sizes import format_size
from tensorbroker_protocol.ops.dtypes import Array, Spec, raw_bytes
from tensorbroker_worker.backends.interface import IDLE_SECONDS, DeviceUsage, JobControl, Lane, Setup
from tensorbroker_worker.backends.torch.card import kernels, speeds
from tensorbroker_worker.backends.torch.card.errors import is_lack_of_memory
from tensorbroker_worker.backends.torch.card.locking import LEAST_BYTES, Locks
from tensorbroker_worker.backends.torch.card.queue import CardQueue
from tensorbroker_worker.backends.torch.card.spares import Spares
from tensorbroker_worker.backends.torch.card.staging import Block, Staging
from tensorbroker_worker.backends.torch.card.streams import Channel, Streams
from tensorbroker_worker.backends.torch.compiler.costs import DECOMPOSITIONS
from tensorbroker_worker.backends.torch.compiler.steps import Step
from tensorbroker_worker.backends.torch.engine import Buffer, Engine
from tensorbroker_worker.backends.torch.kernels.tensors import as_bytes
from tensorbroker_worker.backends.torch.pages import Pages
from tensorbroker_worker.loop.tasks import Signal

T = TypeVar("T")

_CHUNK_BYTES = 2**23
# A longer gap between two pieces takes more time than a second copy does.
_SKIPPED_BYTES = 2**17
# Beside the memory limit: the graphs' ports, and the workspaces of cuBLAS.
_OWN_BYTES = 2**29
_SPARED_PART = 16


class CardDevice(Engine):
    def __init__(self, setup: Setup, index: int) -> None:
        torch.set_num_threads(1)
        torch.cuda.set_device(device := torch.device("cuda", index))
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.enable_cudnn_sdp(False)  # which compiles a kernel for each shape
        card = torch.cuda.get_device_properties(device)
        self.capability = card.major * 10 + card.minor
        traits = speeds.measure(device, has_bfloat16=card.major >= 8)
        traits = traits._replace(capability=self.capability, multiprocessors=card.multi_processor_count)
        torch.cuda.empty_cache()
        super().__init__(setup, device, card.name, traits, card.total_memory * 9 // 10)
        torch.cuda.set_per_process_memory_fraction(min(1.0, (self.memory_limit + _OWN_BYTES) / card.total_memory))
        self.has_tensor_cores = traits.half_flops > 2 * traits.float32_flops
        self.streams, self.staging = Streams(device), Staging()
        self.main, self.queue = self.streams.main, CardQueue(self.staging)
        self.locks = Locks(self.tasks, self.streams)
        self.spares = Spares(self, self.memory_limit // _SPARED_PART)
        self._spare_streams: list[torch.cuda.Stream] = []
        self._trimmed_since = 0.0
        self._commands = 0  # that their thread has yet to finish

    async def warm_up(self, job: JobControl) -> None:
        """Libraries load at each thread's first use, which in a capture they could not.

        A capture takes its stream's workspace when it needs one, so none is taken for it here.
        """

        def use() -> None:
            torch.cuda.set_device(self.device)
            with torch.cuda.stream(self.main.stream):
                x = torch.eye(64, device=self.device)
                torch.linalg.det(x @ x + torch.addmm(x[0].half(), x.half(), x.half()))
            self.main.stream.synchronize()

        await self.command(use)
        use()

    async def command(self, function: Callable[..., T], *arguments: object) -> T:
        self._commands += 1
        try:
            return await self.tasks.in_order(function, *arguments)
        finally:
            self._commands -= 1

    async def do(self, job: JobControl, function: Callable[[], T], is_quick: bool = False) -> T:
        def marked() -> tuple[torch.Event, T, torch.Event]:
            return self.main.mark(True), function(), self.main.mark(True)

        await job.turn(Lane.DEVICE)
        begun = self.queue.begin(job, Lane.DEVICE, job.charge)
        try:
            # Handing a few calls to the thread takes longer than making them.
            start, result, end = marked() if is_quick and not self._commands else await self.command(marked)
        except BaseException:
            self.queue.drop(begun)
            raise
        self.queue.track(self.main, begun, start, end)
        return result

    async def do_at_length(self, job: JobControl, name: str, function: Callable[[], T]) -> T:
        """A decomposition waits for its own kernels, so it has a thread and a stream to itself."""
        stream = self._spare_streams.pop() if self._spare_streams else torch.cuda.Stream(self.device)

        def beside() -> T:
            torch.cuda.set_device(self.device)  # or this thread would open a context on card 0
            with torch.cuda.stream(stream):
                stream.wait_stream(self.main.stream)
                try:
                    return function()
                finally:
                    stream.synchronize()

        try:
            return await job.at_length(name, beside)
        finally:
            self._spare_streams.append(stream)

    def adopt(self, result: Tensor | None) -> None:
        if result is not None:
            result.record_stream(self.main.stream)  # or its own stream could reuse it while the main one reads it

    def wait_for_models(self) -> None:
        self.streams.wait_for_models()

    def before_weights_move(self) -> None:
        self.streams.wait_for_models()
        for stream in (self.main, *self.streams.for_models):
            stream.graphs.forget_weights()

    def is_long(self, step: Step) -> bool:
        return step.op in DECOMPOSITIONS

    def finish(self) -> None:
        torch.cuda.current_stream().synchronize()

    def empty(self, count: int, dtype: str) -> Tensor:
        for is_last in (False, True):
            try:
                return super().empty(count, dtype)
            except RuntimeError as error:
                if not is_lack_of_memory(error):
                    raise
            size = Spec(dtype, (count,)).nbytes
            if not is_last:
                self.make_room(size)
        raise self.lack_of_memory(size)

    def buffer_to_fill(self, spec: Spec) -> Buffer:
        return self.spares.lend(self.spares.take(spec), spec)

    def kv_cache(self, page: Spec, precision: str) -> Pages:
        return Pages(self, page, precision)

    def make_room(self, size: int) -> None:
        self._forget()
        self.relieve(size)

    def lack_of_memory(self, size: int) -> OutOfMemory:
        return OutOfMemory(
            f"the work needs about {format_size(size)} more on the GPU, where tensors take "
            f"{format_size(self.used_bytes)}, and the card or the worker's memory_limit of "
            f"{format_size(self.memory_limit)} has no room for that. Drop some tensors, or work in smaller pieces."
        )

    def copy(self, target: Tensor, first: int, source: Tensor, start: int, count: int) -> None:
        width = target.element_size()
        # The driver would copy past their ends, into other clients' tensors.
        assert first + count <= target.numel() and start + count <= source.numel()
        self.main.copy(target.data_ptr() + first * width, source.data_ptr() + start * width, count * width)

    def send(self, stream: Channel, target: int, pieces: Sequence[tuple[int, Any]]) -> bool:
        """Start copying buffers, each given with its offset from an address, in rising order.

        True if one is read from a client's memory.
        """
        staged: list[tuple[int, Any]] = []
        locked, first, end = [], 0, 0
        for start, piece in pieces:
            if len(piece) < LEAST_BYTES or (address := self.locks.address(np.frombuffer(piece, "uint8"))) is None:
                if start - end > _SKIPPED_BYTES:
                    self._send_staged(stream, target + first, staged)
                    staged, first = [], start
                staged.append((start - first, piece))
                end = start + len(piece)
            else:
                locked.append((target + start, address, len(piece)))
        self._send_staged(stream, target + first, staged)
        for copy in locked:
            stream.copy(*copy)
        return bool(locked)

    def _send_staged(self, stream: Channel, target: int, pieces: Sequence[tuple[int, Any]]) -> None:
        """In one copy, through one block."""
        if not pieces:
            return
        array, data, address = block = self.staging.take(end := pieces[-1][0] + len(pieces[-1][1]))
        stream.blocks_in_use.append(block)
        for start, piece in pieces:
            if (size := len(piece)) < LEAST_BYTES:
                data[start : start + size] = piece
            else:
                copy_into(array[start : start + size], np.frombuffer(piece, "uint8"))
        stream.copy(target, address, end)

    async def upload(self, spec: Spec, array: Array) -> Buffer:
        result, source = self.empty(spec.size, spec.dtype), raw_bytes(array)
        target, earlier, locked = result.data_ptr(), None, self.locks.address(source)
        for start in range(0, source.size, _CHUNK_BYTES):
            piece = source[start : start + _CHUNK_BYTES]
            if locked is None:
                self._send_staged(self.main, target + start, [(0, piece.data)])
            else:
                self.main.copy(target + start, locked + start, piece.size)
            if earlier is not None:
                await earlier
            earlier = self.queue.track(self.main)
        if locked is not None and earlier is not None:
            await earlier
        if spec.dtype == "bool":
            as_bytes(result).clamp_(max=1)
        return Buffer(self, result)

    async def download(self, buffer: Buffer, into: Array, first: int) -> None:
        tensor, target = buffer.tensor, raw_bytes(into)
        locked, coming = self.locks.address(target), deque[tuple[Array, Block | None, Signal[None]]]()
        for start in range(0, target.size, _CHUNK_BYTES):
            piece = target[start : start + _CHUNK_BYTES]
            block = None if locked else self.staging.take(piece.size)
            place = block.address if block else piece.ctypes.data
            self.main.copy(place, tensor.data_ptr() + first * into.itemsize + start, piece.size)
            coming.append((piece, block, self.queue.track(self.main)))
            if len(coming) > 1:
                await self._land(*coming.popleft())
        if coming:
            await self._land(*coming.popleft())

    async def _land(self, target: Array, block: Block | None, done: Signal[None]) -> None:
        await done
        if block is not None:
            copy_into(target, block.array[: target.size])
            self.staging.give_back(block)

    def usage(self) -> DeviceUsage:
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return DeviceUsage(self.used_bytes, cached + self.forms.size + self.spares.size)

    def _forget(self) -> None:
        self.streams.wait_for_models()
        self.streams.clear_graphs()
        self.forms.clear()
        self.spares.clear()

    def trim(self) -> None:
        self._forget()
        self.tasks.in_order(torch.cuda.empty_cache)  # which must not come during a capture

    def tick(self, now: float) -> None:
        self.main.stream.query()  # raises if the context is spoilt
        self.tasks.in_order(kernels.unload_unused)
        self.locks.release_unused()
        if self._trimmed_since < self.queue.since < perf_counter() - IDLE_SECONDS and self.idle():
            self._trimmed_since = self.queue.since
            self.trim()

    def poll(self) -> None:
        self.queue.poll()

    def sleep_ms(self) -> int:
        return self.queue.sleep_ms()

    def has_room(self, lane: Lane) -> bool:
        return self.queue.has_room(lane)

    def rivals(self) -> Sequence[JobControl]:
        return self.queue.rivals()

    def last_batch_time(self) -> float:
        return self.queue.last_batch_time

    def short_batches(self, seconds: float) -> Sequence[Signal[None]]:
        return self.queue.short_batches(seconds)

    def idle(self) -> bool:
        return self.queue.idle()

    async def fence(self) -> None:
        await self.queue.fence()
