"""A stand-in for CUDA in a worker's process, so that the torch engine's card can be tested without one.

On the main stream kernels run at once, but a copy to the host lands only when a later event has ended. By then,
what was copied from the host must not have changed. On any other stream everything is put off, and the streams then
take turns, a step at a time. Such a stream must have waited for the upload of what it reads, and that must not have
been freed. Each thread starts on card 0, as in CUDA, and memory runs out as on a MIG instance.
"""

import contextlib
import ctypes
import sys
import threading
import time
from collections import deque
from functools import partial
from types import SimpleNamespace

import torch

from support import card_on_cpu
from tensorbroker_worker.backends.torch.compiler.steps import Traits, bytes_of

_DELAY_SECONDS = 0.003
_UPLOAD_STEPS, _DOWNLOAD_STEPS = 8, 24
_CARD = SimpleNamespace(name="stand-in", major=9, minor=0, total_memory=2**32, multi_processor_count=4)
_LARGEST_BYTES = 2**27
_NO_MEMORY = 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":830'
_thread = threading.local()
_locked, _in_flight = {}, deque()
_uploaded, _freed = {}, {}  # when, by address
_streams = []
on_overlap = None  # if set, it is told "models" or "arrays" when a graph starts while such work is in flight


class Stream:
    def __init__(self, *device, **options):
        self.cuda_stream, self.steps, self.waited_at = len(_streams), deque(), 0.0
        _streams.append(self)

    def wait_stream(self, other):
        if other is _main:
            self.waited_at = time.perf_counter()
        elif self is not _main:
            (reached := Event()).record(other)
            self.steps.append(partial(self._wait, reached))
        elif threading.current_thread() is threading.main_thread():
            while other.steps:
                _step_all()

    def _wait(self, event):
        if not event.is_reached:
            self.steps.appendleft(partial(self._wait, event))

    def synchronize(self):
        assert not self.steps

    def query(self):
        return not self.steps


_main = Stream()
_main.busy_until = 0.0


def _step_all():
    for stream in _streams:
        if stream.steps:
            stream.steps.popleft()()


def _launch(graph, handle):
    if (stream := _streams[handle]) is _main:
        graph()
        return (0,)
    if on_overlap and any(other.steps for other in _streams if other is not stream):
        on_overlap("models")
    if on_overlap and time.perf_counter() < _main.busy_until:
        on_overlap("arrays")

    times = (stream.waited_at, time.perf_counter())

    def run():
        _thread.replay = times
        try:
            graph()
        finally:
            del _thread.replay

    stream.steps.append(run)
    return (0,)


def _checking_reads(make_missing_forms):
    """A form that a graph makes is its own temporary, which here may lie where any earlier tensor did."""

    def checked(program, values):
        if hasattr(_thread, "replay"):
            waited_at, launched_at = _thread.replay
            for address in [value.data_ptr() for value in values.values() if value.numel()]:
                assert _uploaded.get(address, 0) <= waited_at, "a stream has not waited for an upload"
                assert _freed.get(address, 0) < launched_at, "memory was freed while a stream was to read it"
        make_missing_forms(program, values)

    return checked


def _noting_frees(forget):
    def noted(forms, weight):
        for key in forms._made_of.get(weight, ()):
            _freed[forms.get(*key).data_ptr()] = time.perf_counter()
        forget(forms, weight)

    return noted


def _noting_release(release):
    def noted(buffer):
        address = buffer.tensor.data_ptr()
        release(buffer)
        _freed[address] = time.perf_counter()

    return noted


def _is_locked(address):
    return any(start <= address < start + size for start, (size, _) in list(_locked.items()))


def _copy(target, source, size, handle):
    if (stream := _streams[handle]) is not _main:
        # The host is far away, so the other streams take a few steps meanwhile.
        stream.steps += [nothing] * (_UPLOAD_STEPS * _is_locked(source) + _DOWNLOAD_STEPS * _is_locked(target))
        stream.steps.append(lambda: ctypes.memmove(target, source, size))
        return (0,)
    _uploaded[target] = time.perf_counter()
    content = ctypes.string_at(source, size)

    def verify():
        assert ctypes.string_at(source, size) == content, "memory changed while the card was reading it"

    if _is_locked(target):
        _in_flight.append((time.perf_counter(), lambda: ctypes.memmove(target, content, size)))
    else:
        ctypes.memmove(target, content, size)
        _in_flight.extend([(time.perf_counter(), verify)] * _is_locked(source))
    return (0,)


def _lock(address, size, flags, owner=None):
    _locked[address] = (size, owner)
    return (0,)


class Event:
    def __init__(self, *device, **options):
        self.time = None

    def record(self, stream):
        self.time, self.is_reached = time.perf_counter(), stream is _main
        if stream is _main:
            _main.busy_until = self.time + _DELAY_SECONDS
        else:
            stream.steps.append(lambda: setattr(self, "is_reached", True))
        self.is_on_main = stream is _main

    def query(self):
        if time.perf_counter() <= self.time + _DELAY_SECONDS:
            return False
        while self.is_on_main and _in_flight and _in_flight[0][0] < self.time:
            _in_flight.popleft()[1]()
        if not self.is_reached:
            _step_all()
        return self.is_reached

    def elapsed_time(self, end):
        return (end.time - self.time) * 1000


class Torch:
    """As the card's modules see it."""

    def __getattr__(self, name):
        return getattr(torch, name)

    def device(self, kind, index):
        return torch.device("cpu")

    def empty(self, size, dtype, pin_memory):
        _lock((block := torch.zeros(size, dtype=dtype)).data_ptr(), size, 0, block)
        return block


def nothing(*arguments):
    return (0,)


def _set_device(device):
    _thread.has_card = True


def _on_stream(stream):
    assert getattr(_thread, "has_card", False), "this thread would open a context on card 0"
    return contextlib.nullcontext()


def _allocating(function):
    def allocate(*arguments, **options):
        if getattr(result := function(*arguments, **options), "nbytes", 0) > _LARGEST_BYTES:
            raise RuntimeError(_NO_MEMORY)
        return result

    return allocate


def _launch_kernel(step, *bases, **values):
    if bytes_of(*step.spec) > _LARGEST_BYTES:
        raise RuntimeError(_NO_MEMORY)
    return card_on_cpu.launch(step, *bases, **values)


def install(*cards):
    """`cards` are their UUIDs."""
    driver = SimpleNamespace(
        CUstream=int, cuMemcpyAsync=_copy, cuMemHostRegister=_lock, cuMemHostUnregister=_locked.pop
    )
    vars(driver).update(cuCtxGetCurrent=lambda: (0, 1), cuCtxSetCurrent=nothing, cuGraphLaunch=_launch)
    nvrtc = SimpleNamespace(nvrtcGetSupportedArchs=lambda: (0, [75, 80, 90]))
    sys.modules["cuda.bindings"] = SimpleNamespace(driver=driver, nvrtc=nvrtc)
    vars(torch.cuda).update(
        dict.fromkeys(["init", "set_per_process_memory_fraction", "empty_cache"], nothing),
        current_stream=lambda: _main,
        Stream=Stream,
        **dict.fromkeys(["memory_reserved", "memory_allocated"], int),
        get_arch_list=lambda: ["sm_80", "sm_90"],
        get_device_properties=lambda device: _CARD,
        set_device=_set_device,
        stream=_on_stream,
    )
    torch.version.cuda, torch.Event, torch.Tensor.record_stream = "13.0", Event, nothing
    torch.backends.cudnn.version, torch.empty = nothing, _allocating(torch.empty)

    from tensorbroker_protocol.host import cuda
    from tensorbroker_worker.backends.torch import engine, forms
    from tensorbroker_worker.backends.torch.card import device, graphs, program, speeds, staging

    cuda.has_driver, cuda.visible_cards = lambda: True, lambda: list(cards or ["1" * 32])
    speeds.measure = lambda device, has_bfloat16: Traits(True, 2e12, 4e13, 4e13, 3e14, 6e14, has_bfloat16)
    device.torch = staging.torch = Torch()
    graphs.Graphs.capture = lambda self, function: SimpleNamespace(raw_cuda_graph_exec=lambda: function)
    engine.Program.make_missing_forms = _checking_reads(engine.Program.make_missing_forms)
    engine.Buffer.release = _noting_release(engine.Buffer.release)
    forms.Forms.forget = _noting_frees(forms.Forms.forget)
    program.Module = lambda text, capability: SimpleNamespace(launch=_launch_kernel)
