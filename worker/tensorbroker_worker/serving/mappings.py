"""The segments of one client's shared memory that the worker has mapped."""

import mmap

from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.errors import Failure, ProtocolError
from tensorbroker_protocol.host.shared_memory import SegmentRef, map_segment

_MAPPED_SEGMENTS = 128


class Mappings:
    def __init__(self, remote: bool) -> None:
        self.by_name: Cache[str, mmap.mmap] = Cache(_MAPPED_SEGMENTS)
        self._remote = remote

    def of(self, ref: SegmentRef, size: int) -> mmap.mmap:
        """Raises OSError if the memory cannot be mapped."""
        if (mapped := self.by_name.get(ref.name)) is None:
            if self._remote:
                raise OSError("a client that comes over the network has none here")
            mapped = self.by_name.put(ref.name, map_segment(ref))
        if len(mapped) < size:
            raise ProtocolError(f"a segment of {len(mapped)} bytes cannot hold {size}")
        return mapped


def unmapped(error: OSError) -> Failure:
    return Failure("Unmapped", f"the worker cannot map the client's shared memory: {error}")
