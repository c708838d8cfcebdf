"""The failures of CUDA and its libraries."""

import re
from typing import Any

import torch

# Only PyTorch's allocator raises OutOfMemoryError. On a MIG instance even that fails an assertion instead, as it
# asks NVML who holds the memory (pytorch/pytorch#112377). Libraries that allocate for themselves have other words.
_NO_MEMORY = re.compile(
    r"NVML_SUCCESS == .*CUDACachingAllocator|_ALLOC(ATION)?_FAILED|out.of.memory", re.IGNORECASE
)


def checked(outcome: tuple[Any, ...]) -> Any:
    if outcome[0]:
        raise RuntimeError(f"CUDA failed with {outcome[0].name}")
    return outcome[-1]


def is_lack_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_NO_MEMORY.search(str(error)))
