"""NumPy, on the pool: `import tensorbroker.numpy as np`."""

import importlib as _importlib
import sys as _sys
import typing as _typing

import numpy as _real

from tensorbroker.numpy import _array, _attributes, _creation, _dispatch, _names, _ufunc

__version__, __array_api_version__ = _real.__version__, _real.__array_api_version__
__array_namespace_info__ = _real.__array_namespace_info__
_counterpart = _names.counterpart
_OWN = {
    "ndarray": _array.ndarray,
    "flatiter": _attributes.flatiter,
    "nditer": _names.nditer,
    "ufunc": _ufunc.ufunc,
    "mgrid": _creation.Grid(sparse=False),
    "ogrid": _creation.Grid(sparse=True),
    "r_": _creation.Joiner(_real.r_, _dispatch.xp.concatenate),
    "c_": _creation.Joiner(_real.c_, _dispatch.xp.column_stack),
    **{name: _names.Submodule(f"numpy.{name}") for name in ("lib", "polynomial")},
    **{name: _importlib.import_module(f"{__name__}.{name}") for name in ("fft", "linalg", "random")},
}
_array.ndarray._functions = _sys.modules[__name__]
__all__ = list(_real.__all__)
globals().update(_names.members(_real) | _OWN)


def __getattr__(name: str) -> _typing.Any:
    """NumPy's other modules, such as `ma`, which it imports at their first use."""
    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_real, name)
