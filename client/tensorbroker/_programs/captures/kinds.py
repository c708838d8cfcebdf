"""Where each type keeps the state that a function can read."""

import abc
import array
import ctypes
import inspect
import mmap
import random
import sys
import typing
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from contextvars import ContextVar
from functools import cache, cached_property, partial, partialmethod
from types import BuiltinMethodType, MappingProxyType, MethodType, MethodWrapperType, SimpleNamespace
from typing import Any

import numpy as np

from tensorbroker._programs.captures.reads import is_followed
from tensorbroker._programs.weights import Weights
from tensorbroker_protocol.ops.dtypes import NAMES
from tensorbroker_protocol.symbolic.symbols import VARYING

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, *(dtype.type for dtype in NAMES)})
DICTS = (dict, defaultdict, OrderedDict, Counter, MappingProxyType, Weights)
SEQUENCES = (list, tuple, deque, set, frozenset, *map(type, ({}.keys(), {}.values(), {}.items())))
BUFFERS = (np.ndarray, np.void, bytearray, memoryview, array.array, mmap.mmap, ctypes.Array.__mro__[1])

# Each step leads from an object whose code is not followed to a part of it.
_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("{}.__func__", "{}.__self__"),
    **dict.fromkeys((BuiltinMethodType, MethodWrapperType), ("{}.__self__",)),
    **dict.fromkeys((partial, partialmethod), ("{}.func", "{}.args", "{}.keywords")),
    **dict.fromkeys((classmethod, staticmethod), ("{}.__func__",)),
    property: ("{}.fget",),
    cached_property: ("{}.func",),
    slice: ("{}.start", "{}.stop", "{}.step"),
    weakref.ref: ("{}()",),
    ContextVar: ("{}.get(None)",),
}
# The arrays of pandas, xarray and PyTorch, which compiled code reads unseen, by a method that they have.
_TO_NUMPY = {"to_numpy": "{}.to_numpy()", "detach": "{}.detach().cpu().numpy()"}
_STATELESS: tuple[Any, ...] = (object, abc.ABC, typing.Generic, typing.Protocol)
_CACHED = type(cache(int))
_STARS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_IMMUTABLE_TYPE = 1 << 8


def parts(kind: type) -> tuple[str, ...]:
    return next((_PARTS[base] for base in kind.__mro__ if base in _PARTS), ())


def step_to_numpy(kind: type) -> str | None:
    steps = [step for method, step in _TO_NUMPY.items() if hasattr(kind, method) and hasattr(kind, "__array__")]
    return steps[0] if steps else None


def step_to_cached(value: Any) -> str | None:
    """To what a cached function without parameters keeps, which is a usual way to have one object of settings."""
    code = getattr(value.__wrapped__, "__code__", None) if type(value) is _CACHED else None
    has_no_parameters = code and not (code.co_argcount or code.co_kwonlyargcount or code.co_flags & _STARS)
    return "(lambda get: get.cache_info().currsize and get())({})" if has_no_parameters else None


def has_followed_code(kind: type) -> bool:
    if kind.__flags__ & _IMMUTABLE_TYPE:
        return False
    module = sys.modules.get(kind.__module__)
    return module is None or kind.__module__ == "builtins" or is_followed(vars(module))


def is_transparent(kind: type) -> bool:
    """Can all of an instance's state be seen? Then another with the same state can take its place."""
    if kind in (np.ndarray, SimpleNamespace, MethodType, partial, slice):
        return True
    bases = [base for base in kind.__mro__ if base not in _STATELESS]
    return bool(bases) and all(map(has_followed_code, bases))


def is_value(kind: Any) -> bool:
    """Does it never change, and equal only what can take its place, as a dtype, a fraction or a path does?"""
    return kind in ATOMS or (
        kind.__hash__ is not None
        and kind.__eq__ is not object.__eq__
        and kind not in VARYING  # comparing a symbol would fix it
        and not (has_followed_code(kind) or parts(kind) or issubclass(kind, DICTS + SEQUENCES + BUFFERS))
    )


def is_generator(kind: type) -> bool:
    """Of random numbers. Those of `tensorbroker.numpy` draw at each call by themselves."""
    numpys = sys.modules.get("numpy.random")
    kinds = (numpys.Generator, numpys.RandomState, numpys.BitGenerator) if numpys else ()
    return issubclass(kind, (random.Random, *kinds)) and not kind.__module__.startswith("tensorbroker.")
