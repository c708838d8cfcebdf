"""The only module that touches wgpu.

The request path calls wgpu's C functions, which take half the time of its Python classes. They are private
to wgpu, so pyproject.toml bounds its version.
"""

import ctypes
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

# Mesa complains on every start without this.
os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())

import wgpu
from wgpu.backends.wgpu_native import _api, extras
from wgpu.backends.wgpu_native._ffi import ffi, lib

P = ParamSpec("P")
T = TypeVar("T")
Handle = Any
GPUError: type[Exception] = wgpu.GPUError

_USAGE = wgpu.BufferUsage
STORAGE: int = _USAGE.STORAGE | _USAGE.COPY_SRC | _USAGE.COPY_DST
UNIFORM: int = _USAGE.UNIFORM | _USAGE.COPY_DST
READBACK: int = _USAGE.MAP_READ | _USAGE.COPY_DST
OUTGOING: int = _USAGE.MAP_WRITE | _USAGE.COPY_SRC

_READ, _WRITE = wgpu.MapMode.READ, wgpu.MapMode.WRITE

_WANTED_FEATURES = ("shader-int64", "timestamp-query")
MAX_TIMED_LAUNCHES = 2048
_EXIT_DEVICE_LOST = 70
_NULL = ffi.NULL
_KNOWN_MAJOR_VERSION = 29  # of wgpu-native


@cache
def list_adapters() -> list[Any]:
    # With one API, no card is listed twice.
    extras.set_instance_extras(backends=[{"darwin": "Metal"}.get(sys.platform, "Vulkan")])
    return list(wgpu.gpu.enumerate_adapters_sync())


def name_of(adapter: Any) -> str:
    return str(adapter.info["device"])


def is_software(adapter: Any) -> bool:
    return bool(adapter.info["adapter_type"] == "CPU")


def exit_for_lost_device(reason: str) -> None:
    """Nothing on a lost device can be saved. The broker starts a new worker, and clients replay."""
    print(f"the GPU device is lost: {reason}", file=sys.stderr, flush=True)
    os._exit(_EXIT_DEVICE_LOST)


class _ErrorLog(logging.Handler):
    """wgpu only logs the errors of the C functions that are called here."""

    has_news = False

    def emit(self, record: logging.LogRecord) -> None:
        self.has_news = True


def _noticing_loss(method: Callable[Concatenate["Gpu", P], T]) -> Callable[Concatenate["Gpu", P], T]:
    """On a lost device, creating anything fails as if the arguments were wrong or the memory full."""

    @wraps(method)
    def checked(gpu: "Gpu", /, *arguments: P.args, **named: P.kwargs) -> T:
        try:
            return method(gpu, *arguments, **named)
        except GPUError:
            gpu.exit_if_lost()
            raise

    return checked


class _CommandBuffer(ctypes.Structure):
    """wgpu-native 29's WGPUCommandBufferImpl. It frees the commands only if a submission has set `submitted`."""

    _fields_ = (("context", ctypes.c_void_p), ("id", ctypes.c_uint64), ("submitted", ctypes.c_uint8))

    @classmethod
    def behind(cls, commands: Handle) -> "_CommandBuffer":
        return cls.from_address(int(ffi.cast("size_t", commands)))


class Allocation:
    __slots__ = ("_owner", "handle", "size")

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self.handle: Handle = owner._internal
        self.size: int = owner.size

    def mapped(self, size: int) -> Any:
        """The mapped bytes, valid until `unmap`."""
        return ffi.buffer(lib.wgpuBufferGetMappedRange(self.handle, 0, size), size)

    def unmap(self) -> None:
        lib.wgpuBufferUnmap(self.handle)


class Pipeline:
    __slots__ = ("_owners", "handle", "layout")

    def __init__(self, pipeline: Any, layout: Any) -> None:
        self._owners = (pipeline, layout)
        self.handle: Handle = pipeline._internal
        self.layout: Handle = layout._internal


Launch = tuple[Handle, Handle, int, int]  # pipeline, bind group, workgroups in x and y
Copy = tuple[Allocation, int, Allocation, int, int]  # source, its offset, target, its offset, bytes


@dataclass(slots=True)
class Work:
    """The first word of `flag` is cleared before the launches, and the copies follow them."""

    launches: Sequence[Launch] = ()
    copies: Sequence[Copy] = ()
    flag: Allocation | None = None
    identity: object = field(default_factory=object)  # a key that keeps none of its buffers alive

    def slice(self, start: int, stop: int) -> "Work":
        last = stop == len(self.launches)
        if last and not start:
            return self
        return Work(self.launches[start:stop], self.copies if last else (), None if start else self.flag)


class Gpu:
    """One device. `compile` and `finish` may run on any thread, and all else on one."""

    def __init__(self, adapter: Any, checked: bool) -> None:
        """If `checked`, a shader's index that is out of bounds cannot reach other memory."""
        self._checks = lib.WGPUShaderRuntimeChecks_BoundsChecks if checked else lib.WGPUShaderRuntimeChecks_None
        self.features = [name for name in _WANTED_FEATURES if name in adapter.features]
        self._owner = adapter.request_device_sync(required_features=self.features)
        self.limits: dict[str, int] = dict(self._owner.limits)
        self._device = self._owner._internal
        self._queue = self._owner.queue._internal
        self._errors = _ErrorLog(logging.ERROR)
        logging.getLogger("wgpu").addHandler(self._errors)

        self.can_time = "timestamp-query" in self.features
        self.tick_seconds: float = lib.wgpuQueueGetTimestampPeriod(self._queue) * 1e-9
        if self.can_time:
            self._queries = self._owner.create_query_set(type="timestamp", count=2 * MAX_TIMED_LAUNCHES)
            self._stamps = self.allocate(16 * MAX_TIMED_LAUNCHES, _USAGE.QUERY_RESOLVE | _USAGE.COPY_SRC)

        self._layouts: dict[tuple[bool, ...], tuple[Any, Any]] = {}
        self.destroyed = 0  # a count of buffers
        self.destroying = threading.Lock()
        self._finished: list[int] = []
        self._on_done = ffi.new("WGPUQueueWorkDoneCallbackInfo *")
        self._on_mapped = ffi.new("WGPUBufferMapCallbackInfo *")
        self._callbacks = [
            self._notify(self._on_done, lib.WGPUQueueWorkDoneStatus_Success),
            self._notify(self._on_mapped, lib.WGPUMapAsyncStatus_Success),
        ]
        self.frees_unsent = self._can_mark_submitted()

    def _can_mark_submitted(self) -> bool:
        """No call frees unsent commands, so `finish_early` writes to a private field. Is it where we expect?"""
        if lib.wgpuGetVersion() >> 24 != _KNOWN_MAJOR_VERSION:
            return False
        fields = _CommandBuffer.behind(commands := self.finish(self.record(Work())))
        before = fields.submitted
        self.send(commands)
        return (before, fields.submitted) == (0, 1)

    def exit_if_lost(self) -> None:
        """wgpu has no call that tells. An empty layout needs no memory, and fails only on a lost device."""
        try:
            self._owner.create_bind_group_layout(entries=[])
        except GPUError as error:
            exit_for_lost_device(str(error).splitlines()[-1].strip())

    def _notify(self, info: Any, success: int) -> Any:
        def record(status: int, message: Any, number: Any, unused: Any) -> None:
            if status != success:
                exit_for_lost_device(f"a submission ended with status {status}")
            self._finished.append(number - _NULL)

        info.mode = lib.WGPUCallbackMode_AllowProcessEvents
        info.callback = callback = ffi.callback(ffi.typeof(info.callback), record)
        return callback

    @_noticing_loss
    def allocate(self, size: int, usage: int) -> Allocation:
        """Raises GPUError when the device is full."""
        return Allocation(self._owner.create_buffer(size=size, usage=usage))

    @_noticing_loss
    def compile(self, code: str, writable: Sequence[bool]) -> Pipeline:
        """Binding 0 is the uniform block, and the storage buffers follow it."""
        if (key := tuple(writable)) not in self._layouts:
            self._layouts.setdefault(key, self._layout(writable))
        layout, whole = self._layouts[key]
        stage = {"module": self._module(code), "entry_point": "main"}
        return Pipeline(self._owner.create_compute_pipeline(layout=whole, compute=stage), layout)

    def _layout(self, writable: Sequence[bool]) -> tuple[Any, Any]:
        kinds = ["uniform", *("storage" if flag else "read-only-storage" for flag in writable)]
        entries = [
            {"binding": binding, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for binding, kind in enumerate(kinds)
        ]
        layout = self._owner.create_bind_group_layout(entries=entries)
        return layout, self._owner.create_pipeline_layout(bind_group_layouts=[layout])

    def _module(self, code: str) -> Any:
        """The worker wrote it, so it needs no check that its loops end."""
        text = ffi.new("char[]", code.encode())
        source = ffi.new("WGPUShaderSourceWGSL *")
        source.chain.sType = lib.WGPUSType_ShaderSourceWGSL
        source.code.data, source.code.length = text, len(text) - 1
        descriptor = ffi.new("WGPUShaderModuleDescriptor *")
        descriptor.nextInChain = ffi.cast("WGPUChainedStruct *", source)
        handle = _api.libf.wgpuDeviceCreateShaderModuleTrusted(self._device, descriptor, self._checks)
        return _api.GPUShaderModule("", handle, self._owner)

    @_noticing_loss
    def bind(self, pipeline: Pipeline, ranges: Sequence[tuple[Allocation, int, int]]) -> Handle:
        """A bind group of (buffer, offset, size) ranges, released with its last reference."""
        entries = ffi.new("WGPUBindGroupEntry[]", len(ranges))
        for binding, (allocation, offset, size) in enumerate(ranges):
            entry = entries[binding]
            entry.binding, entry.buffer, entry.offset, entry.size = binding, allocation.handle, offset, size
        descriptor = ffi.new("WGPUBindGroupDescriptor *")
        descriptor.layout, descriptor.entryCount, descriptor.entries = pipeline.layout, len(ranges), entries
        return ffi.gc(_api.libf.wgpuDeviceCreateBindGroup(self._device, descriptor), lib.wgpuBindGroupRelease)

    def write(self, target: Allocation, data: Any) -> None:
        """Takes effect just before the next submission."""
        source = ffi.from_buffer(data)
        lib.wgpuQueueWriteBuffer(self._queue, target.handle, 0, source, len(source))

    def destroy(self, allocation: Allocation) -> None:
        """Its memory goes now, even while bind groups still name it."""
        with self.destroying:
            self.destroyed += 1
            lib.wgpuBufferDestroy(allocation.handle)

    def submit(self, work: Work, stamps: Allocation | None = None) -> None:
        """`stamps` receives the device's clock before and after each launch."""
        encoder = self._encoder(work, stamps)
        lib.wgpuQueueSubmit(self._queue, 1, [commands := lib.wgpuCommandEncoderFinish(encoder, _NULL)])
        lib.wgpuCommandBufferRelease(commands)
        lib.wgpuCommandEncoderRelease(encoder)

    def copy(self, copies: Sequence[Copy]) -> None:
        self.submit(Work((), copies))

    def record(self, work: Work) -> Handle:
        """An encoder, which is released with its last reference."""
        return ffi.gc(self._encoder(work, None), lib.wgpuCommandEncoderRelease)

    def _encoder(self, work: Work, stamps: Allocation | None) -> Handle:
        launches, flag = work.launches, work.flag
        encoder = lib.wgpuDeviceCreateCommandEncoder(self._device, _NULL)
        if flag is not None:
            lib.wgpuCommandEncoderClearBuffer(encoder, flag.handle, 0, 4)
        if stamps is not None:
            self._encode_timed(encoder, launches, stamps)
        elif launches:
            _encode_pass(encoder, launches, _NULL)
        for source, start, target, at, size in work.copies:
            lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, source.handle, start, target.handle, at, size)
        return encoder

    def finish(self, encoder: Handle) -> Handle:
        """Commands, which must be sent."""
        return ffi.gc(lib.wgpuCommandEncoderFinish(encoder, _NULL), lib.wgpuCommandBufferRelease)

    def finish_early(self, encoder: Handle) -> Handle:
        """Commands that are freed with their last reference, sent or not. Only for a device that `frees_unsent`."""
        _CommandBuffer.behind(commands := self.finish(encoder)).submitted = 1
        return commands

    def send(self, commands: Handle) -> None:
        lib.wgpuQueueSubmit(self._queue, 1, [commands])

    def _encode_timed(self, encoder: Handle, launches: Sequence[Launch], stamps: Allocation) -> None:
        writes, descriptor = ffi.new("WGPUPassTimestampWrites *"), ffi.new("WGPUComputePassDescriptor *")
        writes.querySet, descriptor.timestampWrites = self._queries._internal, writes
        for number, launch in enumerate(launches):
            writes.beginningOfPassWriteIndex, writes.endOfPassWriteIndex = 2 * number, 2 * number + 1
            _encode_pass(encoder, [launch], descriptor)
        lib.wgpuCommandEncoderResolveQuerySet(
            encoder, writes.querySet, 0, 2 * len(launches), self._stamps.handle, 0
        )
        lib.wgpuCommandEncoderCopyBufferToBuffer(
            encoder, self._stamps.handle, 0, stamps.handle, 0, 16 * len(launches)
        )

    def report_when_done(self, number: int) -> None:
        self._on_done.userdata1 = _NULL + number
        lib.wgpuQueueOnSubmittedWorkDone(self._queue, self._on_done[0])

    def report_when_mapped(self, number: int, staging: Allocation, size: int, write: bool) -> None:
        self._on_mapped.userdata1 = _NULL + number
        lib.wgpuBufferMapAsync(staging.handle, _WRITE if write else _READ, 0, size, self._on_mapped[0])

    def poll(self) -> list[int]:
        """The numbers reported since the last call. It does not block."""
        lib.wgpuDevicePoll(self._device, False, _NULL)
        if self._errors.has_news:
            self._errors.has_news = False
            self.exit_if_lost()
        finished, self._finished = self._finished, []
        return finished

    def reclaim(self) -> None:
        """Block until the device is idle, which is when destroyed buffers give their memory back."""
        self.submit(Work())
        lib.wgpuDevicePoll(self._device, True, _NULL)


def _encode_pass(encoder: Handle, launches: Sequence[Launch], descriptor: Handle) -> None:
    compute = lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
    set_group, dispatch = lib.wgpuComputePassEncoderSetBindGroup, lib.wgpuComputePassEncoderDispatchWorkgroups
    current = None
    for pipeline, group, x, y in launches:
        if pipeline is not current:
            lib.wgpuComputePassEncoderSetPipeline(compute, pipeline)
            current = pipeline
        set_group(compute, 0, group, 0, _NULL)
        dispatch(compute, x, y, 1)
    lib.wgpuComputePassEncoderEnd(compute)
    lib.wgpuComputePassEncoderRelease(compute)
