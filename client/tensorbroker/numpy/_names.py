"""What stands under each of NumPy's names."""

from types import ModuleType
from typing import Any

import numpy as np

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
from tensorbroker.numpy._dispatch import counterpart as _function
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


def members(module: ModuleType) -> dict[str, Any]:
    found = {name: getattr(module, name) for name in module.__all__ if name in vars(module) and name[0] != "_"}
    return {
        name: x if not callable(x) or isinstance(x, type) or name in _KEPT else counterpart(x)
        for name, x in found.items()
    }
