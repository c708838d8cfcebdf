"""Fused kernels, compiled by NVRTC and started through CUDA's driver."""

import weakref
from array import array
from collections import deque
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

from tensorbroker_worker.backends.torch.card.errors import checked
from tensorbroker_worker.backends.torch.card.graphs import Graphs
from tensorbroker_worker.backends.torch.compiler.expressions import PRELUDE
from tensorbroker_worker.backends.torch.compiler.steps import Step
from tensorbroker_worker.backends.torch.kernels.tensors import fused_arguments

_CURRENT_CARD = torch.device("cuda")
_OVERLAPPING_CAPABILITY, _OVERLAPPING_DRIVER = 90, 12030  # from CUDA 12.3 on, a graph's kernels may overlap
_unused: deque[Any] = deque()


@cache
def architectures() -> list[int]:
    """Those that NVRTC compiles for, such as 90 for sm_90."""
    return list(checked(nvrtc.nvrtcGetSupportedArchs()))


class Module:
    """Any thread may make one. It is loaded by the thread that first starts it, which has the card's context."""

    def __init__(self, text: str, capability: int) -> None:
        self._function = None
        # A card that is newer than NVRTC gets PTX, which its driver compiles.
        known = max(number for number in architectures() if number <= capability)
        if known == capability:
            target, size_of, get = b"sm_%d" % known, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN
        else:
            target, size_of, get = b"compute_%d" % known, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX
        self._overlaps = (
            known >= _OVERLAPPING_CAPABILITY and checked(driver.cuDriverGetVersion()) >= _OVERLAPPING_DRIVER
        )
        # A product and a sum round apart, as NumPy's do.
        options = [b"--gpu-architecture=" + target, b"--fmad=false", b"--std=c++17"]
        program = checked(nvrtc.nvrtcCreateProgram((PRELUDE + text).encode(), b"fused.cu", 0, [], []))
        try:
            if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
                nvrtc.nvrtcGetProgramLog(program, log := bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program))))
                raise RuntimeError(f"a kernel does not compile: {log.decode()}")
            self._image = bytearray(checked(size_of(program)))
            checked(get(program, self._image))
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def launch(self, step: Step, *bases: Tensor, values: dict[int, Tensor] | None = None) -> Tensor:
        if self._function is None:
            module = checked(driver.cuModuleLoadData(self._image))
            weakref.finalize(self, _unused.append, module)
            self._function = checked(driver.cuModuleGetFunction(module, b"fused"))
        result, given = fused_arguments(step, bases, {} if values is None else values, _CURRENT_CARD)
        arguments, sizes = array("q", given.buffer_info()), (step.attrs.blocks, 1, 1, step.attrs.block, 1, 1)
        address = arguments.buffer_info()[0]
        # Launches one by one come too far apart to overlap.
        if self._overlaps and Graphs.launching:
            checked(driver.cuLaunchKernelEx(_overlapping(sizes, Graphs.launching), self._function, address, 0))
        else:
            checked(driver.cuLaunchKernel(self._function, *sizes, 0, Graphs.launching, address, 0))
        return result


def _overlapping(sizes: Sequence[int], stream: int) -> Any:
    """A launch that may begin before the last kernel has ended. See AWAIT_LAST_KERNEL in the prelude."""
    attribute, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ, config.blockDimX, config.blockDimY, config.blockDimZ = sizes
    config.hStream, config.attrs, config.numAttrs = driver.CUstream(stream), [attribute], 1
    return config


def unload_unused() -> None:
    """On the thread that starts kernels."""
    if count := len(_unused):
        torch.cuda.current_stream().synchronize()
        for _ in range(count):
            checked(driver.cuModuleUnload(_unused.popleft()))
