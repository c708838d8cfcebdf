"""Where a call runs: here if it is small, else on the worker, and else in NumPy with a warning."""

import inspect
import operator
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial, wraps
from typing import Annotated, Any, TypeVar

import numpy as np

from tensorbroker._session.fallbacks import warn_of_fallback
from tensorbroker._tensor.host_ufuncs import refuse_in_recording
from tensorbroker._tensor.operands import owner_for
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.numpy._array import ndarray, outranks_arrays, watches_errors
from tensorbroker.numpy._costs import charge
from tensorbroker.numpy._host_memory import is_shareable
from tensorbroker.numpy._located import SCALARS, is_recording, scalar, small_value
from tensorbroker_protocol.host.copying import same_bytes
from tensorbroker_protocol.ops.dtypes import NAMES, Spec

F = TypeVar("F", bound=Callable[..., Any])
# A parameter of one of these types is converted, unless it is None. Annotations are read for that.
Given = Annotated[Any, "an array"]
Several = Annotated[Any, "a sequence of arrays"]

COMPOSED: dict[Any, Callable[..., Any]] = {}  # by NumPy's function
NO_VALUE = np._NoValue
_NOWHERE = 2**30
_NUMBERS = (int, tuple)
_SETTINGS = frozenset({"axes", "axis", "mode", "ord", "s"})  # an array may stand for their numbers
NO_MEMORY = SCALARS | {list, tuple, range}  # an array that is made of one of these is new
_PLAIN = SCALARS | {type(None), str}
_ORDINARY = _PLAIN | {ndarray, np.ndarray, Tensor, type, *map(type, NAMES)}
taking = ndarray._owning


class Elsewhere(Exception):
    """The worker cannot do it with these arguments."""


def require(condition: object) -> None:
    if not condition:
        raise Elsewhere


def from_host(array: Any, owner: Any) -> Any:
    """A copy of a NumPy array. One of a dtype that no worker has, or of a class of its own, stays as it is."""
    if type(array) is not np.ndarray or array.dtype not in NAMES:
        return array
    if array.size < owner.local.limit:
        return ndarray._made(np.array(array, order="C"), owner)
    return taking(Tensor(owner.upload(array, Spec(NAMES[array.dtype], array.shape))))


def sharing(array: Any, owner: Any) -> Any:
    """An array of ours over a NumPy array's memory. One that ours cannot describe stays as it is."""
    if type(array) is not np.ndarray or not is_shareable(array):
        return array
    return ndarray._sharing(array, owner) if array.size else from_host(array, owner)


def convert(value: Any, shares: bool = True) -> Any:
    """An array of ours. Unless it `shares` a host array's memory, no view of it may be kept. Raises Elsewhere."""
    if type(value) is ndarray:
        return value
    if isinstance(value, Tensor):
        return ndarray._of(value)
    if holds_tensors(value):
        return COMPOSED[np.stack](value)
    require(not outranks_arrays(value))
    array, owner = np.asarray(value), owner_for(None)
    if shares and type(value) not in NO_MEMORY and (is_shareable(array) or not is_recording()):
        result = sharing(array, owner)
    else:
        result = from_host(array.astype(array.dtype.newbyteorder("="), copy=False), owner)
    require(type(result) is ndarray)
    return result


def inexact(x: Any) -> Any:
    """Integers and booleans count as float64."""
    return x if x.dtype.kind in "fc" else x.astype(float)


def holds_tensors(value: Any) -> bool:
    return type(value) in (list, tuple) and _first(value) is not None


def name_of(dtype: Any) -> str:
    require((dtype := np.dtype(dtype)) in NAMES)
    return NAMES[dtype]


def owner_of(values: Any) -> Any:
    first = None if is_recording() else _first(values)
    return owner_for(None) if first is None else ndarray._of(first)._owner


def _first(value: Any) -> Tensor | None:
    if type(value) in (list, tuple) and value:
        return next((x for item in value if type(item) not in SCALARS and (x := _first(item)) is not None), None)
    return value if isinstance(value, Tensor) else None


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """A container in which nothing changes stays itself, as an array of objects must hold it."""
    if type(value) in (list, tuple):
        items = [mapped(item, function) for item in value]
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    if type(value) is dict:
        new = mapped(old := [*value.values()], function)
        return value if new is old else dict(zip(value, new))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*[mapped(item, function) for item in value])
    return function(value)


def run_here(
    real: Callable[..., Any], positional: Any, named: Any, size: Callable[..., float] | None = None
) -> Any:
    """NumPy's result, if all arguments are small and here, and else NO_VALUE.

    `size` is that of a result which may be larger.
    """
    owner: Any = None
    values, given = [], (*positional, *named.values()) if named else positional
    for value in given:
        if type(value) is ndarray:
            owner, value = value._owner, value._small()
        elif type(value) in _PLAIN:
            values.append(value)
            continue
        else:
            value = small_value(value, (owner := owner or owner_of(given)).local.limit)
        if value is None:
            if owner.local.credit and not is_recording():
                charge(owner.local, real.__name__, given)
            return NO_VALUE
        values.append(value)
    if not (limit := (local := (owner := owner or owner_for(None)).local).limit) or is_recording():
        return NO_VALUE
    if (work := charge(local, real.__name__, values) if local.is_keeping else None) and work >= limit:
        return NO_VALUE
    if named:
        positional, named = values[: len(positional)], dict(zip(named, values[len(positional) :]))
        is_large = size is not None and size(*positional, **named) >= limit
        result = NO_VALUE if is_large else real(*positional, **named)
    else:  # passing no keywords on would still add a few percent to a small op
        result = NO_VALUE if size is not None and size(*values) >= limit else real(*values)
    if work is not None and getattr(result, "size", limit) < local.small:
        local.earn()  # as for a sum, which would have been read at once
    if type(result) in SCALARS or result is NO_VALUE:
        return result
    if type(result) is np.ndarray:
        return _adopted(values, owner, result)
    return mapped(result, partial(_adopted, values, owner))


def _adopted(given: list[Any], owner: Any, x: Any) -> Any:
    is_fresh = type(x) is np.ndarray and x.base is None and x.dtype in NAMES and id(x) not in map(id, given)
    return ndarray._made(x, owner) if is_fresh else from_host(x, owner)


@cache
def in_numpy(real: Callable[..., Any]) -> Callable[..., Any]:
    """Any of NumPy's functions, on the arrays' memory. For a `tb.Tensor` it gets a copy, which is written back."""

    def function(*positional: Any, **named: Any) -> Any:
        given: dict[int, tuple[Any, Any]] = {}  # each argument, and what stands for it
        copies: list[tuple[Tensor, Any, Any]] = []

        def there(x: Any) -> Any:
            array = x._lend() if type(x) is ndarray else x
            if isinstance(x, Tensor) and type(array) is not np.ndarray:
                copies.append((x, array := x.numpy(), x.numpy(writeable=False)))
            if isinstance(array, np.ndarray):
                given[id(array)] = x, array
            return array

        def back(x: Any) -> Any:
            if id(x) in given:
                return given[id(x)][0]
            return sharing(x, owner_of(ours)) if type(x) is np.ndarray else x

        result = real(*mapped(positional, there), **mapped(named, there))
        ours = [x for x, _ in given.values() if isinstance(x, Tensor)]
        if ours or (type(result) is np.ndarray and result.dtype in NAMES):
            reason = (
                "np.errstate watches for errors" if watches_errors() else "the worker lacks it for these arguments"
            )
            warn_of_fallback(f"{label(real)} ran in NumPy, in this process, since {reason}")
        for tensor, array, before in copies:
            if not same_bytes(array, before):
                tensor[...] = array
        return mapped(result, back)

    return named_as(real, function)


def label(real: Any) -> str:
    owner = getattr(real, "__self__", None)
    prefix = (
        f"numpy.{owner.__name__}" if isinstance(owner, np.ufunc) else getattr(real, "__module__", None) or "numpy"
    )
    return f"{prefix.lstrip('_')}.{real.__name__}"


def named_as(real: Any, function: F) -> F:
    wraps(real, ("__name__", "__qualname__", "__doc__"), ())(function)
    function.__module__ = (getattr(real, "__module__", None) or "numpy").replace("numpy", "tensorbroker.numpy", 1)
    return function


def store(out: Any, result: Any, casting: Any = "same_kind") -> Any:
    if not isinstance(out, Tensor | np.ndarray):
        raise TypeError(f"out must be an array, not {type(out).__name__}")
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(f"cannot cast a result of {result.dtype} to {out.dtype} with casting rule {casting!r}")
    if not isinstance(out, Tensor):
        refuse_in_recording()
    out[...] = result
    return out


def has_own_meaning(values: Any) -> bool:
    """NumPy's functions ask such an object for its own `sum` and the like, or keep its class."""
    for x in values:
        if type(x) in _ORDINARY:
            continue
        if type(x) in (list, tuple):
            if not _ORDINARY.issuperset(map(type, x)) and has_own_meaning(x):
                return True
        elif outranks_arrays(x) or (hasattr(type(x), "__array_ufunc__") and type(x) is not np.memmap):
            return True
    return False


def _writes(named: Any) -> bool:
    return named.get("out") is not None or bool(named.get("overwrite_input")) or named.get("copy") is False


@cache
def _parameters(real: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(real).parameters
    except ValueError:  # before NumPy 2.4, those in C have none
        return {}


def _is_default(real: Any, name: str, value: Any) -> bool:
    default = getattr(_parameters(real).get(name), "default", NO_VALUE)
    return type(value) is type(default) and value == default


def composed(
    *reals: Any, here: bool | Callable[..., Any] = True, takes_any: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declares the worker's form of these functions.

    It sees to `out`, and leaves to NumPy any argument that the form lacks, and any `dtype` that the worker lacks.
    `here` is False for one that gives a view or writes, and the result's size for one whose result may be large.
    Unless it `takes_any` array, it leaves to NumPy one that is more than its elements, such as a masked array.
    """

    size = here if callable(here) else None

    def declare(body: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(body)
        kinds = {name: p.annotation for name, p in signature.parameters.items() if p.annotation in (Given, Several)}
        given = {name for name, kind in kinds.items() if kind == Given}
        parameters, examined = set(signature.parameters), {*kinds, *_SETTINGS, "dtype", "out"}
        place = [*signature.parameters].index("out") if "out" in signature.parameters else _NOWHERE

        @lru_cache(64)
        def places(count: int, *names: str) -> list[tuple[str, Any]]:
            """Of the argument of each parameter that is examined: its position or its name."""
            try:
                bound = signature.bind(*range(count), **dict(zip(names, names))).arguments
            except TypeError:
                raise Elsewhere from None
            return [(name, at) for name, at in bound.items() if name in examined]

        def on_worker(real: Any, positional: Any, named: Any) -> Any:
            if (here and watches_errors()) or (not takes_any and has_own_meaning((*positional, *named.values()))):
                raise Elsewhere
            positional, out = [*positional], None
            if named:
                named = {
                    name: x
                    for name, x in named.items()
                    if x is not NO_VALUE and (name in parameters or not _is_default(real, name, x))
                }
            for name, at in places(len(positional), *named):
                arguments = positional if type(at) is int else named
                if (value := arguments[at]) is None:
                    continue
                if name in kinds:
                    arguments[at] = convert(value) if name in given else list(map(convert, value))
                elif name == "out":
                    require(isinstance(out := value, Tensor | np.ndarray))
                elif name == "dtype":
                    name_of(value)
                elif type(value) not in _NUMBERS and isinstance(value, Tensor | np.ndarray):
                    arguments[at] = tuple(value.tolist()) if value.ndim else value.item()
            result = body(*positional, **named)
            if out is None or result is out:
                return result
            require(out.shape == result.shape and np.can_cast(result.dtype, out.dtype, "same_kind"))
            return store(out, result)

        def wrapper(real: Any) -> Callable[..., Any]:
            def function(*positional: Any, **named: Any) -> Any:
                writes = len(positional) > place and positional[place] is not None
                if here and not (writes or (named and _writes(named))):
                    result = run_here(real, positional, named, size)
                    if result is not NO_VALUE:
                        return result
                try:
                    return on_worker(real, positional, named)
                except Elsewhere:
                    return in_numpy(real)(*positional, **named)

            return COMPOSED.setdefault(real, named_as(real, function))

        return list(map(wrapper, reals))[0]  # noqa: RUF015

    return declare


def on_tensors(function: Callable[..., Any], *positional: Any, **named: Any) -> Any:
    """One of tensorbroker's functions, on arrays."""
    result = function(
        *[_as_tensor(x) if type(x) is ndarray else mapped(x, _as_tensor) for x in positional], **named
    )
    return taking(result) if type(result) is Tensor else mapped(result, _as_array)


def _as_tensor(x: Any) -> Any:
    return x._tensor() if type(x) is ndarray else x


def _as_array(x: Any) -> Any:
    return taking(x) if isinstance(x, Tensor) else x


def reduced(function: Callable[..., Any], *positional: Any, **named: Any) -> Any:
    return scalar(on_tensors(function, *positional, **named))


class _Functions:
    """Our function for each of NumPy's names, for those that are composed of others."""

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, function := COMPOSED[getattr(np, name)])
        return function


xp = _Functions()


def counterpart(real: Any) -> Any:
    return COMPOSED.get(real) or in_numpy(real)
