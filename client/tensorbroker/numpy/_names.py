"""What stands under each of NumPy's names."""

from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from tensorbroker._tensor.tensor import Tensor
from tensorbroker.numpy import (  # noqa: F401
    _creation,
    _fft,
    _linalg,
    _numerics,
    _products,
    _reductions,
    _selection,
    _shapes,
    _statistics,
)
from tensorbroker.numpy._array import ndarray
from tensorbroker.numpy._dispatch import counterpart as _function
from tensorbroker.numpy._dispatch import mapped
from tensorbroker.numpy._formulas import UFUNCS
from tensorbroker.numpy._ufunc import ufunc

# These compute nothing on arrays, and so are NumPy's own, as its classes and constants are.
_AS_THEY_ARE = """
    base_repr binary_repr broadcast_shapes datetime_data format_float_positional format_float_scientific frompyfunc
    get_include get_printoptions getbufsize geterr geterrcall info isdtype isscalar issubdtype iterable mintypecode
    printoptions promote_types set_printoptions setbufsize seterr seterrcall show_config show_runtime test typename
"""
_KEPT = frozenset(_AS_THEY_ARE.split())


def counterpart(real: Any) -> Any:
    return UFUNCS.get(real) or (_function(real) if not isinstance(real, np.ufunc) else ufunc(real, None))


def _member(real: Any, name: str) -> Any:
    return real if not callable(real) or isinstance(real, type) or name in _KEPT else counterpart(real)


def members(module: ModuleType) -> dict[str, Any]:
    found = {name: getattr(module, name) for name in module.__all__ if name in vars(module) and name[0] != "_"}
    return {name: _member(x, name) for name, x in found.items()}


class Submodule:
    """One of NumPy's modules, whose functions give our arrays."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __dir__(self) -> list[str]:
        return dir(import_module(self._name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(import_module(self._name), name)
        if isinstance(found, ModuleType):
            return Submodule(found.__name__)
        return _member(found, name)


def nditer(op: Any, *others: Any, **named: Any) -> Any:
    """NumPy's, which writes only to arrays of its own class."""
    return np.nditer(
        mapped(op, lambda x: ndarray._of(x)._as_numpy() if isinstance(x, Tensor) else x), *others, **named
    )
