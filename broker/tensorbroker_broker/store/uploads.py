"""Tensors on their way into the store. Threads hash and write their pieces, so the store's loop never waits."""

import contextlib
import os
import time
from concurrent.futures import Executor, Future
from pathlib import Path

from tensorbroker_protocol import tensor_files
from tensorbroker_protocol.messages.objects import start_digest
from tensorbroker_protocol.ops.dtypes import Spec


class Upload:
    def __init__(self, owner: str, digest: str, spec: Spec, partial: Path, threads: Executor) -> None:
        """`threads` must start their work in the order in which it is given, since a piece waits for the last."""
        self.owner, self.digest, self.spec, self.partial = owner, digest, spec, partial
        self.received = 0
        self.heard = time.monotonic()
        self._threads = threads
        self._header = tensor_files.header_for(spec)
        self._found = start_digest(spec)
        self._last: Future[None] | None = None

    def add(self, piece: memoryview) -> Future[None]:
        """Once the last piece has been added with no error, `partial` is whole, has the digest, and is on disk."""
        self._last = self._threads.submit(self._write, self._last, self.received, piece)
        self.received += len(piece)
        self.heard = time.monotonic()
        return self._last

    def is_idle(self) -> bool:
        return self._last is None or self._last.done()

    def discard(self) -> None:
        if self._last is not None:
            self._last.add_done_callback(self._unlink)

    def _unlink(self, last: Future[None]) -> None:
        with contextlib.suppress(OSError):  # what is left, the next sweep takes
            self.partial.unlink()

    def _write(self, before: Future[None] | None, offset: int, piece: memoryview) -> None:
        if before is not None:
            before.result()
        self._found.update(piece)
        is_last = offset + len(piece) == self.spec.nbytes
        if is_last and self._found.hexdigest() != self.digest:
            raise ValueError("the tensor changed while it was being published")
        # The file is open only while a piece is written, so uploads that stall use up no descriptors.
        flags = os.O_WRONLY | (os.O_CREAT if before is None else os.O_APPEND)
        with open(os.open(self.partial, flags, 0o600), "wb") as file:
            if before is None:
                file.write(self._header)
            file.write(piece)
            if is_last:
                file.flush()
                os.fsync(file.fileno())
