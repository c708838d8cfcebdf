"""Loaded tensors come from a copy, at their first use and after a crash, whatever becomes of their file."""

import mmap
import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from functools import partial
from itertools import groupby
from typing import BinaryIO

from tensorbroker._programs.progress import progress
from tensorbroker_protocol.host.copying import THREADS, do_all

_PIECE_BYTES = 2**21
_LEAST_PART_BYTES = 2**27  # each part keeps a descriptor open
_ALIGNMENT = 64


def private_copies(file: BinaryIO, spans: Mapping[str, range]) -> dict[str, memoryview]:
    """These bytes of a file, mapped from temporary files. One such file would take one write at a time."""
    copies = {name: memoryview(b"") for name, span in spans.items() if not span}
    total, stopped = sum(map(len, spans.values())), threading.Event()
    part_bytes = max(_LEAST_PART_BYTES, -(-total // THREADS))

    def copy_part(names: list[str], advance: Callable[[int], None]) -> None:
        start = spans[names[0]].start // _ALIGNMENT * _ALIGNMENT
        try:
            content = _copy(file, range(start, spans[names[-1]].stop), advance, stopped)
        except BaseException:
            stopped.set()
            raise
        copies.update({name: content[spans[name].start - start :] for name in names})

    in_order = sorted(spans.keys() - copies.keys(), key=lambda name: spans[name].start)
    parts = [list(names) for _, names in groupby(in_order, lambda name: spans[name].start // part_bytes)]
    with progress(f"loading {os.path.basename(file.name)}", total) as advance:
        do_all([partial(copy_part, names, advance) for names in parts], total)
    return copies


def _copy(file: BinaryIO, span: range, advance: Callable[[int], None], stopped: threading.Event) -> memoryview:
    with open(file.name, "rb") as source, tempfile.TemporaryFile() as copy:
        source.seek(span.start)
        piece = memoryview(bytearray(min(_PIECE_BYTES, len(span))))
        try:
            while not stopped.is_set() and (size := source.readinto(piece[: len(span) - copy.tell()])):
                advance(copy.write(piece[:size]))
            copy.flush()
        except OSError as error:
            raise OSError(
                f"{file.name} cannot be copied to {tempfile.gettempdir()}: {error}. Set TMPDIR."
            ) from None
        if stopped.is_set():
            return memoryview(b"")  # another part has the error
        if copy.tell() < len(span) or not os.path.sameopenfile(source.fileno(), file.fileno()):
            raise ValueError(f"{file.name} changed while it was being loaded: load it again")
        return memoryview(mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ))
