"""A stand-in for CUDA in a worker's process, so that the torch engine's card can be tested without one.

Kernels run at once, but a copy to the host lands only when a later event has ended. By then, what was copied from
the host must not have changed. Each thread starts on card 0, as in CUDA, and memory runs out as on a MIG instance.
"""

import contextlib
import ctypes
import sys
import threading
import time
from collections import deque
from types import SimpleNamespace

import torch

from support import card_on_cpu

_DELAY_SECONDS = 0.003
_CARD = SimpleNamespace(name="stand-in", major=9, minor=0, total_memory=2**32)
_LARGEST_BYTES = 2**27
_NO_MEMORY = 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":830'
_thread = threading.local()
_locked, _in_flight = {}, deque()


def _is_locked(address):
    return any(start <= address < start + size for start, (size, _) in list(_locked.items()))


def _copy(target, source, size, stream):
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
        self.time = time.perf_counter()

    def query(self):
        if has_ended := time.perf_counter() > self.time + _DELAY_SECONDS:
            while _in_flight and _in_flight[0][0] < self.time:
                _in_flight.popleft()[1]()
        return has_ended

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


def install(*cards):
    """`cards` are their UUIDs."""
    driver = SimpleNamespace(
        CUstream=int, cuMemcpyAsync=_copy, cuMemHostRegister=_lock, cuMemHostUnregister=_locked.pop
    )
    vars(driver).update(cuCtxGetCurrent=lambda: (0, 1), cuCtxSetCurrent=nothing)
    nvrtc = SimpleNamespace(nvrtcGetSupportedArchs=lambda: (0, [75, 80, 90]))
    sys.modules["cuda.bindings"] = SimpleNamespace(driver=driver, nvrtc=nvrtc)
    stream = SimpleNamespace(cuda_stream=0, synchronize=nothing, query=nothing, wait_stream=nothing)
    vars(torch.cuda).update(
        dict.fromkeys(["init", "set_per_process_memory_fraction", "empty_cache"], nothing),
        **dict.fromkeys(["current_stream", "Stream"], lambda *device, **options: stream),
        **dict.fromkeys(["memory_reserved", "memory_allocated"], int),
        get_arch_list=lambda: ["sm_80", "sm_90"],
        get_device_properties=lambda device: _CARD,
        set_device=_set_device,
        stream=_on_stream,
    )
    torch.version.cuda, torch.Event, torch.Tensor.record_stream = "13.0", Event, nothing
    torch.backends.cudnn.version, torch.empty = nothing, _allocating(torch.empty)

    from tensorbroker_protocol.host import cuda
    from tensorbroker_worker.backends.torch.card import device, graphs, program, speeds, staging
    from tensorbroker_worker.backends.torch.compiler.steps import Traits

    cuda.has_driver, cuda.visible_cards = lambda: True, lambda: list(cards or ["1" * 32])
    speeds.measure = lambda device, has_bfloat16: Traits(True, 2e12, 4e13, 4e13, 3e14, 6e14, has_bfloat16)
    device.torch = staging.torch = Torch()
    graphs.Graphs.capture = lambda self, function: SimpleNamespace(replay=function)
    program.Module = lambda text, capability: SimpleNamespace(
        launch=_allocating(lambda graphs, *given: card_on_cpu.launch(*given))
    )
