"""A program's versions for several callers at once, and which of them to run now."""

import logging
from bisect import bisect_left
from collections.abc import Collection, Coroutine, Hashable
from typing import Any

from tensorbroker_protocol.errors import Error
from tensorbroker_worker.backends.segment import NodeError
from tensorbroker_worker.engine import Engine, Program
from tensorbroker_worker.lanes import Lanes
from tensorbroker_worker.vmap import vmap

log = logging.getLogger(__name__)

# The number of callers is rounded up to one of these, which bounds the plans.
_SIZES = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64)
MAX_CALLERS = _SIZES[-1]
# Callers' own inputs and outputs are copied, which stops paying when they are large.
_MAX_COPIED_BYTES = 2**25
_MAX_PREPARING = 2


def batch_size(callers: int) -> int:
    return _SIZES[bisect_left(_SIZES, callers)]


def most_callers(copied_bytes: int) -> int:
    """For a call that brings and takes this many bytes."""
    return max(size for size in _SIZES if size == 1 or size * copied_bytes <= _MAX_COPIED_BYTES)


def stand_in(callers: int, ready: Collection[int]) -> int:
    """The size to run while the right one is prepared. Callers beyond it wait for the next batch."""
    return min(
        (size for size in ready if callers <= size <= 4 * callers),
        default=max((size for size in ready if size < callers), default=1),
    )


class Batches:
    def __init__(self, lanes: Lanes, engine: Engine) -> None:
        self._lanes = lanes
        self._engine = engine
        self._preparing: set[Hashable] = set()

    async def program(self, single: Program, size: int, private: tuple[bool, ...]) -> Program:
        """The `private` inputs have a leading axis of callers."""
        if size == 1:
            return single
        if (size, private) not in single.batched:
            graph = await self._engine.think(len(single.graph.nodes), vmap, single.graph, size, private)
            if len(single.batched) >= 2 * len(_SIZES):
                single.batched.clear()
            single.batched.setdefault((size, private), Program(graph))
        return single.batched[size, private]

    def prepare(self, key: Hashable, work: Coroutine[Any, Any, None]) -> None:
        """Plan and tune beside the serving, since that takes seconds. It is dropped if enough is under way."""
        if key in self._preparing or len(self._preparing) >= _MAX_PREPARING:
            work.close()
            return
        self._preparing.add(key)
        self._lanes.tasks.ready.append(self._prepare(key, work))

    async def _prepare(self, key: Hashable, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except (Error, MemoryError, NodeError):
            pass  # its callers go on in smaller batches
        except Exception:
            log.exception("a batch could not be prepared")
        finally:
            self._preparing.discard(key)
