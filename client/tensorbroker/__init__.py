"""One process owns the GPU, and any number of light Python processes use it as if it were NumPy."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from tensorbroker import fft, linalg, nn, optim, random
from tensorbroker._client import Client, backends, connect
from tensorbroker._models.generation import generate, generate_async
from tensorbroker._models.publishing import lookup, lookup_async, publish, published, unpublish
from tensorbroker._programs.compile import compile, eval
from tensorbroker._programs.files import load, save
from tensorbroker._programs.gradients import grad, stop_gradient, value_and_grad
from tensorbroker._programs.profiling import profile
from tensorbroker._tensor.scopes import tidy
from tensorbroker._tensor.tensor import Tensor
from tensorbroker._transport.local_pool import LocalPool
from tensorbroker.array_api import _namespace
from tensorbroker.array_api._advanced_indexing import read as _read_advanced  # noqa: F401
from tensorbroker.array_api._advanced_indexing import write as _write_advanced  # noqa: F401
from tensorbroker.array_api._namespace import *  # noqa: F403
from tensorbroker.array_api.inspection import __array_namespace_info__
from tensorbroker_protocol.errors import (
    AuthError,
    BackendUnavailable,
    Disposed,
    Error,
    FallbackWarning,
    OutOfMemory,
    Timeout,
    Unsupported,
    WorkerLost,
)

__array_api_version__ = "2024.12"

__all__ = [
    "AuthError",
    "BackendUnavailable",
    "Client",
    "Disposed",
    "Error",
    "FallbackWarning",
    "LocalPool",
    "OutOfMemory",
    "Tensor",
    "Timeout",
    "Unsupported",
    "WorkerLost",
    "__array_namespace_info__",
    "backends",
    "compile",
    "connect",
    "eval",
    "fft",
    "generate",
    "generate_async",
    "grad",
    "linalg",
    "load",
    "lookup",
    "lookup_async",
    "nn",
    "onnx",
    "optim",
    "profile",
    "publish",
    "published",
    "random",
    "save",
    "stop_gradient",
    "tidy",
    "unpublish",
    "value_and_grad",
]
__all__ += [name for name in dir(_namespace) if not name.startswith("_")]
# Each is imported at its first use. In __all__, some would shadow the packages of the same names.
_DOORS = ("numpy", "onnx", "ray", "text", "torch", "transformers")

Tensor._namespace = _sys.modules[__name__]

if _typing.TYPE_CHECKING:
    from tensorbroker import numpy as numpy
    from tensorbroker import onnx
    from tensorbroker import ray as ray
    from tensorbroker import text as text
    from tensorbroker import torch as torch
    from tensorbroker import transformers as transformers
else:

    def __getattr__(name: str) -> object:
        if name not in _DOORS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _importlib.import_module(f"{__name__}.{name}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_DOORS})
