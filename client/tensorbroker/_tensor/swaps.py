"""Lets NumPy's `shuffle` swap the rows of a tensor.

For any class but its own it runs `x[i], x[j] = x[j], x[i]`. Rows are views, so the second write would store what
the first has just written, and a row would be lost. A statement in Python keeps that meaning, as it has in NumPy.
Only a swap that compiled code makes, within one call from Python, gets the row as it was.
"""

import sys
import threading
from opcode import opmap
from typing import Any

from tensorbroker._tensor.storage import base_of, view_of

_SUBSCRIPT = opmap["STORE_SUBSCR"]
_last = threading.local()


def row_to_store(x: Any, row: int, value: Any) -> Any:
    """For `__setitem__` to call, with a value that is a view of the same base."""
    frame = sys._getframe(2)
    if frame.f_code.co_code[frame.f_lasti] == _SUBSCRIPT or not (target := x[row]).shape:
        return value
    call, source = (id(frame), frame.f_lasti, id(base_of(x))), view_of(value)
    expected, overwritten = vars(_last).pop("swap", (None, None))
    if expected == (call, view_of(target), source):
        return overwritten
    if view_of(target) != source:
        _last.swap = (call, source, view_of(target)), target.copy()
    return value
