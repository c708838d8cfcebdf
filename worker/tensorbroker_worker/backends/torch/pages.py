"""The pages of a KV cache. A card's kernels find them through a header, so its graphs outlast a change of size."""

from math import prod

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_worker.backends.interface import KVCache
from tensorbroker_worker.backends.torch.compiler.segments import header_words
from tensorbroker_worker.backends.torch.compiler.steps import HALVES, bytes_of, rounding
from tensorbroker_worker.backends.torch.engine import Buffer, Engine


class Pages(KVCache):
    def __init__(self, engine: Engine, page: Spec, precision: str) -> None:
        traits = engine.compiler().traits
        precision = rounding(precision, page.dtype, traits)
        self._engine, self._has_header = engine, traits.is_card
        self._dtype, self._page_size = precision if precision in HALVES else page.dtype, prod(page.shape)
        self.page_bytes = bytes_of(self._dtype, page.shape)
        self._pages = engine.empty(0, self._dtype)
        self.operand = Buffer(engine, self._pages)
        if self._has_header:
            # Like a stream's port, the header is too small to count, and lasts as long as its cache.
            self.operand.tensor = header = engine.empty(header_words(traits), "int64").zero_()
            self.operand.mark = header.data_ptr()

    async def resize(self, pages: int) -> None:
        engine, old = self._engine, self._pages
        new = engine.empty(pages * self._page_size, self._dtype)
        if kept := min(len(old), len(new)):
            await engine.move(new[:kept], old[:kept])
        if self._has_header:
            self.operand.tensor[:1].fill_(new.data_ptr())
        else:
            self.operand.tensor = new
        self._pages = new
        engine.used_bytes += new.nbytes - old.nbytes
