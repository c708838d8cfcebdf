"""NumPy's ufuncs: its rules for dtypes, `out` and `where`, and their methods."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from tensorbroker._graph import dtypes, ops
from tensorbroker._graph.nodes import Node
from tensorbroker._tensor.operands import owner_for
from tensorbroker._tensor.storage import cast, restrided
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _namespace as tb
from tensorbroker.array_api._advanced_indexing import check_on_worker
from tensorbroker.array_api._reduce import reduced_node
from tensorbroker.array_api._scattering import scatter, scatter_combining
from tensorbroker.array_api.linear_algebra import product_of
from tensorbroker.numpy._array import USUAL, ndarray, takes_ufuncs, watches_errors
from tensorbroker.numpy._costs import charge
from tensorbroker.numpy._dispatch import (
    NO_VALUE,
    Elsewhere,
    convert,
    has_own_meaning,
    in_numpy,
    mapped,
    name_of,
    on_tensors,
    owner_of,
    require,
    run_here,
    store,
    taking,
    xp,
)
from tensorbroker.numpy._located import SCALARS, is_recording, scalar, small_value
from tensorbroker.numpy._selected import alike, parts_of
from tensorbroker_protocol.ops.dtypes import NAMES, identity
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import VARYING

_REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_or": "sum",
    "logical_and": "prod",
}
_ON_BOOLS = {f"logical_{x}": f"bitwise_{x}" for x in ("and", "or", "xor")} | {"logical_not": "bitwise_invert"}
_COMBINED_AT = frozenset({"add", "subtract", "multiply", "maximum", "minimum"})
_LEAST_AXES = {"matmul": (1, 1), "matvec": (2, 1), "vecdot": (1, 1), "vecmat": (1, 2)}
_WEAK = (int, float, complex)


@lru_cache(4096)
def _loop(real: Any, kinds: tuple[Any, ...], dtype: Any, casting: Any) -> tuple[str, ...]:
    """The dtypes of the operands and the results, as NumPy resolves them. Raises Elsewhere."""
    fixed = {} if dtype is None else {"signature": (*(None,) * real.nin, *(dtype,) * real.nout)}
    loop = tuple(map(name_of, real.resolve_dtypes((*kinds, *(None,) * real.nout), casting=casting, **fixed)))
    require(len(set(loop[: real.nin])) == 1 or real is np.ldexp)
    return loop


@lru_cache(1024)
def _reduced_dtype(real: Any, given: Any, rank: int, axis: Any, dtype: Any, is_unmasked: bool, **start: Any) -> str:
    """NumPy reduces one element, and so raises its own errors for the arguments."""
    element = np.array(1, given, ndmin=rank)
    return name_of(real.reduce(element, axis, dtype, where=is_unmasked or np.array(True), **start).dtype)


def _are_plain_axes(axis: Any) -> bool:
    return axis is None or {int}.issuperset(map(type, axis if type(axis) is tuple else (axis,)))


def _are_numbers_for_numpy(operands: Any) -> bool:
    return SCALARS.issuperset(map(type, operands)) and not is_recording() and bool(owner_for(None).local.limit)


def _size(*operands: Any, **named: Any) -> int:
    return int(np.broadcast(*operands).size)


class ufunc:
    """`formula` is a row of the protocol's table, or a function of tensors that have the loop's dtypes."""

    def __init__(self, real: np.ufunc, formula: str | Callable[..., Any] | None) -> None:
        self._real, self._formula, self.__name__, self.__doc__ = real, formula, real.__name__, real.__doc__
        self._least_axes = _LEAST_AXES.get(real.__name__, ())
        self._size: Any = (
            _size
            if real.signature is None
            else lambda a, b, **named: np.size(a) * np.size(b) // max(1, *np.shape(a)[-1:]) ** 2
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __repr__(self) -> str:
        return repr(self._real)

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, *operands: Any, **named: Any) -> Any:
        real, is_usual = self._real, USUAL.issuperset(map(type, operands))
        if is_usual and not named and len(operands) == real.nin and self._formula:
            if type(operands[0]) is not ndarray and _are_numbers_for_numpy(operands):
                return real(*operands)
            if (result := run_here(real, operands, named, self._size if real.nin > 1 else None)) is not NO_VALUE:
                return result
            try:
                if (result := self._on_selected(operands)) is not None:
                    return result
                result = self._on_worker(operands, None, "same_kind")
                return mapped(result, scalar) if real.nout > 1 else result if result.shape else scalar(result)
            except Elsewhere:
                return in_numpy(real)(*operands)
        if not is_usual and any(map(takes_ufuncs, operands)):
            return real(*operands, **named)
        out = operands[real.nin :] or named.pop("out", None)
        outs = out if type(out) is tuple else (out,) * real.nout
        if len(operands) >= real.nin and self._formula is not None and out is not ...:
            try:
                results = self._results(operands[: real.nin], outs, **named)
            except Elsewhere:
                pass
            else:
                return results[0] if real.nout == 1 else results
        return in_numpy(real)(*operands[: real.nin], **named, **({} if out is None else {"out": out}))

    def _on_selected(self, operands: Any) -> Any:
        """None unless all arrays among them were picked by one mask, which has not been counted."""
        given, mask = [], None
        for x in operands:
            if type(x) is not ndarray:
                given.append(x)
            elif (parts := parts_of(x)) and (mask is None or alike(mask._value(), parts[1]._value())):
                given.append(parts[0])
                mask = parts[1]
            else:
                return None
        # An exponent that was not picked might be refused.
        can_fail = self._formula == "pow" and type(operands[1]) is ndarray
        if mask is None or can_fail or self._real.signature or self._real.nout > 1 or is_recording():
            return None
        return ndarray._selecting(self._on_worker(given, None, "same_kind"), mask)

    def _results(
        self, operands: Any, outs: Any, where: Any = True, order: Any = "K", subok: bool = True, **named: Any
    ) -> Any:
        require(named.keys() <= {"dtype", "casting"} and len(outs) == self._real.nout and not has_own_meaning(outs))
        casting = named.get("casting", "same_kind")
        results = run_here(self._real, operands, named, self._size) if where is True else NO_VALUE
        if results is NO_VALUE:
            results = self._on_worker(operands, named.get("dtype"), casting)
        finished = []
        for result, out in zip(results if type(results) is tuple else (results,), outs):
            if where is not True:
                require(out is None or np.can_cast(result.dtype, out.dtype, casting))
                result = xp.where(
                    where, *((result, result.dtype.type(0)) if out is None else (result.astype(out.dtype), out))
                )
            require(out is None or not self._real.signature or out.shape == result.shape)
            if out is not None and result.ndim > out.ndim:
                raise ValueError(f"out has shape {out.shape}, and the result {result.shape}")
            finished.append(scalar(result) if out is None else store(out, result, casting))
        return tuple(finished)

    def _on_worker(self, operands: Any, dtype: Any, casting: Any) -> Any:
        require(not watches_errors())
        kinds: list[Any] = []
        values, nodes, owner = [], [], None
        for x in operands:
            values.append(x := x if type(x) in USUAL or type(x) in VARYING else convert(x, shares=False))
            is_weak = type(x) is not ndarray and x.__class__ in _WEAK  # an array's `__class__` is slow
            kinds.append(x.__class__ if is_weak else np.dtype(bool) if type(x) is bool else x.dtype)
        loop, formula = _loop(self._real, tuple(kinds), dtype, casting), self._formula
        for x, least in zip(values, self._least_axes):
            require(len(getattr(x, "shape", ())) >= least)
        for x, kind in zip(values, loop):
            if type(x) is ndarray:
                nodes.append(node := cast(x._value(), kind))
                owner = node.owner
            else:
                require(type(x) is not int or loop[-1] != "bool" or dtypes.fits(x, kind))
                nodes.append(ops.scalar(x.astype(kind).item() if isinstance(x, np.generic) else x, kind))
        owner = owner or owner_of(())
        if formula == "pow" and loop[0] not in ("float16", "bool"):
            formula, nodes = _power(values[1], nodes, loop[0])
        if loop[0] == "bool":
            formula = _ON_BOOLS.get(self.__name__, formula)
        if type(formula) is str:
            require(loop[0] in ELEMENTWISE[formula].accepts)
            return ndarray._holding(cast(ops.apply(formula, (), *nodes, owner=owner), loop[-1]))
        if self._real is np.matmul and loop[0] != "bool":
            return ndarray._holding(product_of(*nodes))
        assert callable(formula)
        require(self._real.signature or not loop[0].startswith("complex") or self.__name__.startswith("logical"))
        found = formula(*[Tensor(x if x.owner else restrided(x, View.of(()), owner)) for x in nodes])
        results = [
            taking(x if x._base is None and x.dtype == kind else x.astype(kind))
            for x, kind in zip(found if type(found) is tuple else (found,), loop[len(values) :])
        ]
        return results[0] if len(results) == 1 else tuple(results)

    def reduce(
        self,
        array: Any,
        axis: Any = 0,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = NO_VALUE,
        where: Any = True,
    ) -> Any:
        if self._real.identity is not None and axis is None and where is True and not keepdims:
            array, where = parts_of(array) or (array, where)
        named = {"axis": axis, "dtype": dtype, "keepdims": keepdims} | ({} if where is True else {"where": where})
        named |= {} if initial is NO_VALUE else {"initial": initial}
        return self._method("reduce", self._reduced, (array,), named, out)

    def reduce_large(
        self, x: Any, axis: Any, dtype: Any, out: Any, keepdims: bool, initial: Any, where: Any
    ) -> Any:
        """For `sum` and the like, which have already found that the work is for the worker. Raises Elsewhere."""
        if type(x) is ndarray and out is None and where is True and not parts_of(x):
            return scalar(self._reduced(x, axis, dtype, keepdims, True, initial))
        return self.reduce(x, axis, dtype, out, keepdims, initial, where)

    def accumulate(self, array: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
        return self._method("accumulate", self._accumulated, (array,), {"axis": axis, "dtype": dtype}, out)

    def reduceat(self, *positional: Any, **named: Any) -> Any:
        return in_numpy(self._real.reduceat)(*positional, **named)

    def outer(self, a: Any, b: Any, /, **named: Any) -> Any:
        try:
            require(self._real.nin == 2 and self._real.signature is None)
            first, second = convert(a), convert(b)
        except Elsewhere:
            return in_numpy(self._real.outer)(a, b, **named)
        return self(first[(..., *(None,) * second.ndim)], second, **named)

    def at(self, a: Any, indices: Any, b: Any = None, /) -> None:
        given = (indices,) if b is None else (indices, b)
        if type(a) is ndarray and not is_recording() and a._small() is not None:
            small = small_value(given, a._owner.local.limit)
            if small is not None and (data := a._writable_here()) is not None:
                a._note_write(data.size)
                charge(a._owner.local, "at", small)
                return self._real.at(data, *small)
        try:
            require(isinstance(a, Tensor) and b is not None and self.__name__ in _COMBINED_AT)
            require(not watches_errors() and not has_own_meaning(given))
            require(np.result_type(a.dtype, b if type(b) in SCALARS else (b := convert(b)).dtype) == a.dtype)
            self._combine_at(convert(a), indices, convert(b).astype(a.dtype, copy=False))
        except Elsewhere:
            in_numpy(self._real.at)(a, *given)

    def _combine_at(self, a: Any, indices: Any, b: Any) -> None:
        name, b = ("add", -b) if self.__name__ == "subtract" else (self.__name__, b)
        require(a.size and (name in ("add", "multiply") or a.dtype.kind != "c"))
        if isinstance(indices, Tensor | np.ndarray) and indices.dtype.kind in "iu" and a.ndim:
            rows, row, places = a.reshape(len(a), -1), a.shape[1:], convert(indices, shares=False)
            check_on_worker(places._plain(), len(a))
        else:
            rows, row, places = a.reshape(-1, 1), (), convert(xp.arange(a.size).reshape(a.shape)[indices])
        updates = xp.broadcast_to(b, (*places.shape, *row)).reshape(places.size, rows.shape[1])
        operands = (rows, places.astype("int64", copy=False).reshape(-1), updates)
        if not is_recording() and a._owner.connection.leases.current.backend == "cpu":
            result = on_tensors(scatter, *operands, _REDUCTIONS[name])
        else:
            result = on_tensors(scatter_combining, *operands, getattr(tb, name))
        a[...] = result.reshape(a.shape)

    def _method(self, name: str, body: Callable[..., Any], positional: Any, named: Any, out: Any) -> Any:
        real, out = getattr(self._real, name), out[0] if type(out) is tuple else out
        if out is not None and named["dtype"] is None and self.__name__ in ("add", "multiply"):
            named["dtype"] = np.result_type(out.dtype, getattr(positional[0], "dtype", out.dtype))
        if (result := run_here(real, positional, named)) is NO_VALUE:
            try:
                require(not watches_errors())
                result = body(convert(*positional), **named)
            except Elsewhere:
                result = in_numpy(real)(*positional, **named)
        if out is not None and out.shape != result.shape:
            raise ValueError(f"out has shape {out.shape}, and the result {result.shape}")
        return scalar(result) if out is None else store(out, result, "unsafe")

    def _reduced(
        self, x: Any, axis: Any, dtype: Any, keepdims: bool, where: Any = True, initial: Any = NO_VALUE
    ) -> Any:
        require(self.__name__ in _REDUCTIONS and x.size and initial is not None)
        start = {} if initial is NO_VALUE else {"initial": initial}
        is_usual = not start and dtype is None and _are_plain_axes(axis)
        probe = _reduced_dtype if is_usual else _reduced_dtype.__wrapped__
        kind = _REDUCTIONS[self.__name__]
        name = probe(self._real, x.dtype, rank := len(x.shape), axis, dtype, where is True, **start)
        require(kind in ("sum", "prod") or not name.startswith("complex"))
        if where is not True:
            x = x.astype(name, copy=False)
            x = xp.where(xp.broadcast_to(where, x.shape), x, x.dtype.type(identity(kind, name)))
        result = ndarray._holding(reduced_node(kind, cast(x._value(), name), axis if rank else None, keepdims))
        return self(result, result.dtype.type(initial)) if start else result

    def _accumulated(self, x: Any, axis: int, dtype: Any) -> Any:
        require(
            x.size
            and self.__name__
            in (*_REDUCTIONS, "fmax", "fmin", "bitwise_and", "bitwise_or", "bitwise_xor", "logical_xor")
        )
        x = x.astype(name_of(self._real.accumulate(np.ones((1,) * x.ndim, x.dtype), axis, dtype).dtype))
        if (kind := _REDUCTIONS.get(self.__name__)) in ("sum", "prod"):
            return on_tensors(getattr(tb, f"cumulative_{kind}"), x, axis=axis, dtype=NAMES[x.dtype])
        rows, reach = x.swapaxes(axis, 0), 1
        while reach < len(rows):
            rows[reach:] = self(rows[:-reach], rows[reach:])
            reach *= 2
        return x


def _power(exponent: Any, nodes: list[Node], dtype: str) -> tuple[str, list[Node]]:
    """Two exponents have quicker ops, as in NumPy."""
    if type(exponent) not in SCALARS or isinstance(exponent, complex | np.complexfloating):
        return "pow", nodes
    if exponent < 0 and dtype.startswith("int"):
        raise ValueError("Integers to negative integer powers are not allowed.")
    return ("square", nodes[:1]) if exponent == 2 else ("sqrt", nodes[:1]) if exponent == 0.5 else ("pow", nodes)
