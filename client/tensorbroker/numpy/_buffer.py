"""A base class that lets C code reach a `__buffer__` method. From 3.12 on, Python does that itself (PEP 688)."""

import ctypes
import sys
from typing import Any

_GET_BUFFER_SLOT, _BASE_TYPE_FLAG = 1, 1 << 10  # of Python's stable ABI


class _Slot(ctypes.Structure):
    _fields_ = (("number", ctypes.c_int), ("function", ctypes.c_void_p))


class _TypeSpec(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("basic_size", ctypes.c_int),
        ("item_size", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.POINTER(_Slot)),
    )


if sys.version_info >= (3, 12):
    Buffer: Any = object
else:
    _GetBuffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
    _buffer_of = _GetBuffer(("PyObject_GetBuffer", ctypes.pythonapi))

    def _get_buffer(exporter: Any, view: int, flags: int) -> int:
        try:
            return int(_buffer_of(exporter.__buffer__(flags), view, flags))
        except BaseException:
            # A callback cannot raise. NumPy then asks in another way, and meets the error again.
            return -1

    _callback = _GetBuffer(_get_buffer)
    _slots = (_Slot * 2)(_Slot(_GET_BUFFER_SLOT, ctypes.cast(_callback, ctypes.c_void_p)))
    _spec = _TypeSpec(f"{__name__}.Buffer".encode(), 0, 0, _BASE_TYPE_FLAG, _slots)
    _from_spec = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_TypeSpec))(
        ("PyType_FromSpec", ctypes.pythonapi)
    )
    Buffer: Any = _from_spec(_spec)
