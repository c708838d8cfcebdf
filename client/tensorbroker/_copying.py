"""Copies of large host arrays. One core cannot use the memory's bandwidth, and this copy is on a request's path."""

import os
import threading

import numpy as np

from tensorbroker_protocol.dtypes import Array

_BYTES_PER_THREAD = 2**21
_MAX_THREADS = min(6, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1)


def copy_into(target: Array, source: Array) -> None:
    """`target` is contiguous. The threads last for one copy, so an idle client has none and a fork loses none."""
    count = min(_MAX_THREADS, target.nbytes // _BYTES_PER_THREAD)
    if count < 2 or not source.flags.c_contiguous or source.dtype != target.dtype:
        np.copyto(target, source, "unsafe")
        return
    own, *others = zip(*(np.array_split(np.asarray(x).reshape(-1), count) for x in (target, source)))
    threads = []
    try:
        for pair in others:
            thread = threading.Thread(target=np.copyto, args=pair)
            try:
                thread.start()
                threads.append(thread)
            except RuntimeError:  # the process may have no more threads, or is exiting
                np.copyto(*pair)
        np.copyto(*own)
    finally:
        for thread in threads:
            thread.join()


def copy_of(source: Array) -> Array:
    if source.nbytes < 2 * _BYTES_PER_THREAD:
        return source.copy()
    copy_into(target := np.empty(source.shape, source.dtype), source)
    return target
