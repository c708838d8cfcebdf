"""The ops of a decoder's step, one sequence at a time, and the pages that they keep."""

from itertools import pairwise

import numpy as np

from tensorbroker_protocol.errors import OutOfMemory
from tensorbroker_protocol.host.sizes import format_size
from tensorbroker_protocol.ops.dtypes import Array, Spec
from tensorbroker_protocol.ops.segments import PackedAttention
from tensorbroker_protocol.ops.sequences import PAGE_TOKENS
from tensorbroker_protocol.sampling import draw
from tensorbroker_worker.backends.interface import KVCache
from tensorbroker_worker.backends.numpy.pieces import InPieces, Pieces
from tensorbroker_worker.backends.numpy.segments import Attention
from tensorbroker_worker.loop.tasks import Tasks


class HostCache(KVCache):
    """An array of pages, in which each value follows its key."""

    def __init__(self, tasks: Tasks, page: Spec) -> None:
        self._tasks = tasks
        self.page_bytes = page.nbytes
        self.operand = np.empty((0, *page.shape), page.dtype)

    async def resize(self, pages: int) -> None:
        old = self.operand
        try:
            new = np.empty((pages, *old.shape[1:]), old.dtype)
        except MemoryError:
            raise OutOfMemory(f"no memory is left for {format_size(pages * self.page_bytes)} of KV cache") from None
        if kept := min(pages, len(old)):
            await self._tasks.in_thread(np.copyto, new[:kept], old[:kept])
        self.operand = new


class PagedAttention(InPieces):
    def __init__(self, attrs: PackedAttention) -> None:
        self._before = attrs.before
        self._attention = Attention(attrs)

    def pieces(self, *operands: Array, out: Array | None = None) -> Pieces:
        query, key, value, cache, starts, pasts, firsts, pages = operands
        depth, places = key.shape[2], cache.reshape(-1, *cache.shape[2:])
        result = np.zeros((*query.shape[:2], value.shape[2]), query.dtype) if out is None else out
        for (begin, end), past, first in zip(pairwise(starts.tolist()), pasts.tolist(), firsts.tolist()):
            if count := end - begin:
                page, place = np.divmod(np.arange(max(0, past - self._before), past + count), PAGE_TOKENS)
                seen = pages[first + page] * PAGE_TOKENS + place
                places[seen[-count:]] = np.concatenate((key[begin:end], value[begin:end]), axis=2)
                text, bounds = places.take(seen, axis=0), np.array([[0, count], [0, len(seen)]])
                yield from self._attention.pieces(
                    query[begin:end], text[..., :depth], text[..., depth:], *bounds, out=result[begin:end]
                )
        return result


class Sample(InPieces):
    def pieces(self, *operands: Array, out: Array | None = None) -> Pieces:
        tokens = np.empty(len(operands[0]), "int32") if out is None else out
        for number, row in enumerate(zip(*operands)):
            tokens[number] = draw(*row)
            yield
        return tokens


def store(state: Array, value: Array) -> Array:
    state[: len(value)] = value
    return value.copy()  # since a later op may overwrite its operand
