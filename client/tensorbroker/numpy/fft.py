"""NumPy's `fft`, on arrays of the pool."""

import numpy.fft as _real

from tensorbroker.numpy._names import members as _members

globals().update(_all := _members(_real))
__all__ = list(_all)
