"""Arrays that lie in mapped memory."""

import mmap
from typing import Any

import numpy as np

# With a page that is read, the kernel may map its neighbours in a block of this size.
_AROUND_BYTES = 2**21


def mapping_of(data: Any) -> mmap.mmap | None:
    while isinstance(data, np.ndarray | memoryview):
        data = data.obj if isinstance(data, memoryview) else data.base
    return data if type(data) is mmap.mmap else None


def drop_pages(data: Any) -> None:
    """If this is an array in a file that is mapped for reading, let go of the memory that it has been read into."""
    if isinstance(data, np.ndarray) and (mapping := mapping_of(data)) is not None and memoryview(mapping).readonly:
        base = np.frombuffer(mapping, "uint8").ctypes.data
        start, end = (address - base for address in np.lib.array_utils.byte_bounds(data))
        if data.size:
            start -= start % _AROUND_BYTES
            mapping.madvise(mmap.MADV_DONTNEED, start, end - start + -end % _AROUND_BYTES)
