"""Puts the pool under libraries that open onnxruntime's sessions themselves."""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from tensorbroker._session.fallbacks import warn_of_fallback
from tensorbroker.onnx._session import InferenceSession
from tensorbroker_protocol.errors import Unsupported

# What a SessionOptions may be given, and does not show afterwards.
_UNSEEN = ("add_initializer", "add_external_initializers", "add_external_initializers_from_files_in_memory")


def patch_onnxruntime() -> None:
    """From now on, `onnxruntime.InferenceSession` opens its models on the pool, in every module of this process.

    A model or a feature that the pool lacks runs on onnxruntime itself, with one warning that says why.
    """
    for real, ours in _replacements():
        for name, module in list(sys.modules.items()):
            if (
                not name.startswith("onnxruntime.capi")
                and getattr(module, "__dict__", {}).get(real.__name__) is real
            ):
                setattr(module, real.__name__, ours)


@cache
def _replacements() -> list[tuple[type, type]]:
    import onnxruntime

    real, options = onnxruntime.InferenceSession, onnxruntime.SessionOptions

    def noting(name: str) -> Callable[..., Any]:
        def method(self: Any, *arguments: Any) -> Any:
            self.unseen = name
            return getattr(options, name)(self, *arguments)

        return method

    noted = {name: noting(name) for name in _UNSEEN if hasattr(options, name)}
    return [
        (real, type(real.__name__, (_Patched,), {"_real_class": real, "_options_class": options})),
        (options, type(options.__name__, (options,), noted)),
    ]


class _Patched:
    """Passes all that it is asked to the pool's session, and from the first refusal on, to onnxruntime's."""

    _real_class: Any
    _options_class: Any

    def __init__(self, path_or_bytes: Any, sess_options: Any = None, *others: Any, **named: Any) -> None:
        self._open_real = partial(self._real_class, path_or_bytes, sess_options, *others, **named)
        self._label = "a model" if isinstance(path_or_bytes, bytes) else str(path_or_bytes)
        self._serving: Any = None
        used = [
            name for name in ("optimized_model_filepath", "enable_profiling") if getattr(sess_options, name, None)
        ]
        try:
            if feature := getattr(sess_options, "unseen", used and used[0]):
                raise Unsupported(f"the pool has no {feature}")
            self._serving = InferenceSession(path_or_bytes, sess_options or self._options_class(), *others, **named)
        except (Unsupported, ValueError, FileNotFoundError) as error:
            self._fall_back(error)

    def __getattr__(self, name: str) -> Any:
        if name == "_serving":  # while it is copied
            raise AttributeError(name)
        try:
            found = getattr(self._serving, name)
        except Unsupported:
            return lambda *given, **named: getattr(self._fall_back(f"the pool has no {name}"), name)(
                *given, **named
            )
        if not callable(found):
            return found

        @wraps(found)
        def method(*given: Any, **named: Any) -> Any:
            try:
                return getattr(self._serving, name)(*given, **named)
            except Unsupported as error:
                return getattr(self._fall_back(error), name)(*given, **named)

        return method

    def _fall_back(self, reason: object) -> Any:
        if not isinstance(self._serving, self._real_class):
            self._serving = self._open_real()  # whose own error comes first, if the file is at fault
            warn_of_fallback(
                f"{self._label} runs on onnxruntime, not on the pool: {str(reason).partition('. Export')[0]}"
            )
        return self._serving
