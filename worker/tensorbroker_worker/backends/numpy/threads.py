"""NumPy's own loops use one core, but release the interpreter. So the blocks of a large op run side by side."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import numpy as np

from tensorbroker_protocol.host import linux
from tensorbroker_protocol.host.copying import do_all

T = TypeVar("T")

# More threads would only wait for the interpreter, which each needs between two of NumPy's calls.
THREADS = min(4, linux.thread_limit())
# A block's temporaries stay in cache. Threads need larger ones, to ask for the interpreter less often.
BLOCK_ELEMENTS = 2**15 if THREADS == 1 else 2**17


def for_each(function: Callable[[T], None], blocks: Iterable[T], touched_bytes: int) -> None:
    quietly = np.errstate(all="ignore")(function)
    do_all([partial(quietly, block) for block in blocks], touched_bytes, THREADS)
