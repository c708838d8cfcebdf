"""Tells the user that work runs on a CPU."""

import contextlib
import os
import sys
import warnings
from collections import deque

from tensorbroker_protocol.errors import FallbackWarning
from tensorbroker_protocol.messages.compute import FellBack

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def warn_of_fallback(message: str) -> None:
    """Warn at the caller's line, however deep in the package this is."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FallbackWarning, stacklevel=level)


def warn_of_ops(fallbacks: deque[FellBack]) -> None:
    """Several threads may be taking them."""
    with contextlib.suppress(IndexError):
        while fallbacks:
            reason, remedy = fallbacks.popleft()
            warn_of_fallback(f"an op ran on the worker's CPU, because {reason}. {remedy}".rstrip())
