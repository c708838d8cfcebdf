"""Tells the user that work runs on a CPU."""

import os
import sys
import warnings

from tensorbroker_protocol.errors import FallbackWarning

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def warn_of_fallback(message: str) -> None:
    """Warn at the caller's line, however deep in the package this is."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FallbackWarning, stacklevel=level)
