"""Puts the pool under libraries that open onnxruntime's sessions themselves."""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from tensorbroker._session.fallbacks import warn_of_fallback
from tensorbroker.onnx._session import InferenceSession
from tensorbroker_protocol.errors import Unsupported


def patch_onnxruntime() -> None:
    """From now on, `onnxruntime.InferenceSession` opens its models on the pool, in every module of this process.

    A model or a feature that the pool lacks runs on onnxruntime itself, with one warning that says why.
    """
    real, ours = _classes()
    for name, module in list(sys.modules.items()):
        if not name.startswith("onnxruntime.capi") and getattr(module, "__dict__", {}).get(real.__name__) is real:
            setattr(module, real.__name__, ours)


@cache
def _classes() -> tuple[type, type]:
    """onnxruntime's, and the one that takes its place. That has each method itself, so `super()` finds them."""
    import onnxruntime

    real = onnxruntime.InferenceSession
    methods = {name: _forwarding(getattr(real, name)) for name in dir(real) if not name.startswith("_")}
    return real, type(real.__name__, (_Patched,), {"_real_class": real, **methods})


def _forwarding(real_method: Callable[..., Any]) -> Callable[..., Any]:
    name = real_method.__name__

    @wraps(real_method)
    def method(self: _Patched, *given: Any, **named: Any) -> Any:
        reason: object = f"the pool has no {name}"
        if hasattr(self._serving, name):
            try:
                return getattr(self._serving, name)(*given, **named)
            except Unsupported as error:
                reason = error
        return getattr(self._fall_back(reason), name)(*given, **named)

    return method


class _Patched:
    """Passes all that it is asked to the pool's session, and from the first refusal on, to onnxruntime's."""

    _real_class: Any

    def __init__(self, path_or_bytes: Any, sess_options: Any = None, *others: Any, **named: Any) -> None:
        self._open_real = partial(self._real_class, path_or_bytes, sess_options, *others, **named)
        self._label = "a model" if isinstance(path_or_bytes, bytes) else str(path_or_bytes)
        self._serving: Any = None
        try:
            self._serving = InferenceSession(path_or_bytes, sess_options, *others, **named)
        except (Unsupported, ValueError, FileNotFoundError) as error:
            self._fall_back(error)

    def __getattr__(self, name: str) -> Any:
        """Libraries read private attributes, such as `_model_path`."""
        if name == "_serving":  # while it is copied
            raise AttributeError(name)
        return getattr(self._serving, name)

    def _fall_back(self, reason: object) -> Any:
        if not isinstance(self._serving, self._real_class):
            self._serving = self._open_real()  # whose own error comes first, if the file is at fault
            cause = str(reason).partition(". Export")[0].partition(". Do without")[0]
            warn_of_fallback(f"{self._label} runs on onnxruntime, not on the pool: {cause}")
        return self._serving
