"""The pages of one paged attention, in one buffer, since a kernel can only index within a binding."""

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_worker.backends.interface import KVCache
from tensorbroker_worker.backends.wgpu.codegen.shader import Traits
from tensorbroker_worker.backends.wgpu.kernels.paged_attention import MOST_SOFTWARE_PAGES
from tensorbroker_worker.backends.wgpu.runtime import native
from tensorbroker_worker.backends.wgpu.runtime.buffers import Buffer, BufferPool


class DeviceCache(KVCache):
    operand: Buffer | None = None

    def __init__(self, gpu: native.Gpu, pool: BufferPool, traits: Traits, page: Spec) -> None:
        self._gpu, self._pool = gpu, pool
        self.page_bytes = page.nbytes
        most_pages = MOST_SOFTWARE_PAGES if traits.software else self.most_pages
        self.most_pages = min(most_pages, traits.max_binding // page.nbytes)

    async def resize(self, pages: int) -> None:
        old, size = self.operand, self._pool.rounded(pages * self.page_bytes) if pages else 0
        if old is not None and old.size == size:
            return
        new = self._pool.acquire(size) if size else None
        if old is not None:
            if new is not None:
                self._gpu.copy([(old.allocation, 0, new.allocation, 0, min(old.size, new.size))])
            old.release()
        self.operand = new
