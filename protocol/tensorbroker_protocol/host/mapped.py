"""Arrays that lie in mapped memory."""

import mmap
from typing import Any

import numpy as np


def mapping_of(data: Any) -> mmap.mmap | None:
    while isinstance(data, np.ndarray | memoryview):
        data = data.obj if isinstance(data, memoryview) else data.base
    return data if type(data) is mmap.mmap else None


def drop_pages(data: Any) -> None:
    """If this is part of a file that is mapped for reading, let go of all that has been read of that."""
    if (mapping := mapping_of(data)) is not None and memoryview(mapping).readonly:
        mapping.madvise(mmap.MADV_DONTNEED)
