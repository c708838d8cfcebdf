"""ndarray's operators, methods and protocols. They call the functions through `ndarray._functions`."""

import operator
from collections.abc import Callable
from contextvars import Context, ContextVar
from itertools import chain
from math import prod
from typing import Any, ClassVar

import numpy as np

from tensorbroker._graph import ops
from tensorbroker._graph.local_work import LocalWork
from tensorbroker._graph.nodes import Node
from tensorbroker._tensor.complex_parts import part
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api.linear_algebra import product_of
from tensorbroker.numpy._attributes import Flags, flatiter
from tensorbroker.numpy._buffer import Buffer
from tensorbroker.numpy._cell import Cell
from tensorbroker.numpy._costs import PLAIN
from tensorbroker.numpy._indexed import Indexed
from tensorbroker.numpy._located import SCALARS, is_recording, scalar, spec_of
from tensorbroker.numpy._selected import Selected, parts_of
from tensorbroker.numpy._type_tests import AnyArray, apparent_class
from tensorbroker_protocol.ops.dtypes import COMPLEX, DTYPES, FLOATS, NAMES, REAL_FLOATS, Array
from tensorbroker_protocol.ops.views import View

_OPERATORS = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"},
    **{"mod": "remainder", "pow": "power", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
    **{"lshift": "left_shift", "rshift": "right_shift", "matmul": "matmul"},
}
_COMPARISONS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
}
_NumPyArray = np.ndarray
# These ops have the protocol's names, and need no promotion in these dtypes.
_FLOAT_OPS = {
    **dict.fromkeys(("add", "subtract", "multiply", "divide"), FLOATS),
    **dict.fromkeys(_COMPARISONS.values(), REAL_FLOATS),
}
_HARMLESS = frozenset({"ignore", "warn"})
_UNARY = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}
# Each is the function of that name.
_METHODS = """
    all any argmax argmin argpartition argsort choose cumprod cumsum diagonal dot max mean min
    nonzero prod put ravel repeat round searchsorted squeeze std sum swapaxes take trace var
"""
_ON_A_COPY = ("dump", "dumps", "tobytes", "tofile")
_IN_NUMPY = ("byteswap", "getfield", "setfield")


def _error_state() -> ContextVar[Any]:
    """The one variable that `errstate` and `seterr` set."""
    (context := Context()).run(np.seterr, all="warn")
    (variable,) = context
    return variable


_ERROR_STATE = _error_state()


class ndarray(Indexed, Buffer, metaclass=AnyArray):  # type: ignore[misc]
    """NumPy's array, on a worker. It is a `tb.Tensor` too. `type(x) is ndarray` tells it from NumPy's own."""

    __slots__ = ()
    _functions: ClassVar[Any]
    _addressed_memory: dict[Any, Array] = {}  # noqa: RUF012
    __array_priority__ = 101
    __class__ = property(apparent_class)
    # pandas keeps whatever passes for NumPy's array, and gives it to compiled code. This makes it call `to_numpy`.
    _typ = "npy_extension"

    def __new__(cls, shape: Any, dtype: Any = float, *others: Any, **named: Any) -> "ndarray":
        result: ndarray = (
            cls._functions.asarray(np.ndarray(shape, dtype, *others, **named))
            if others or named
            else cls._functions.empty(shape, dtype)
        )
        return result

    def __init__(self, *arguments: Any, **named: Any) -> None:
        """`__new__` has made it."""

    def __init_subclass__(cls) -> None:
        raise TypeError("tensorbroker.numpy.ndarray cannot be subclassed: hold an array in an attribute instead")

    def __class_getitem__(cls, parameters: Any) -> Any:
        return cls

    def __hash__(self) -> int:  # type: ignore[override]
        if self.shape:
            raise TypeError("unhashable type: 'ndarray'")
        return hash(self.item())

    def __bool__(self) -> bool:
        return bool(self.numpy() if self.size < 2 else np.zeros(2))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __divmod__(self, other: Any) -> Any:
        return self._functions.divmod(self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return self._functions.divmod(other, self)

    def _as_numpy(self) -> Array:
        """For code outside. Where it cannot share the memory it is read-only, so that no write is lost."""
        return self.numpy(writeable=not self.size) if (shared := self._lend()) is None else shared

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype) if copy else np.asarray(self._as_numpy(), dtype, copy=copy)

    def __buffer__(self, flags: int) -> memoryview:
        return self._as_numpy().data

    def __dlpack__(self, /, **named: Any) -> Any:
        return self._as_numpy().__dlpack__(**named)

    @property
    def __array_interface__(self) -> Any:
        return self._addressed().__array_interface__

    @property
    def ctypes(self) -> Any:
        return self._addressed().ctypes

    def _addressed(self) -> Array:
        """Whoever is given an address keeps only this object, which therefore shares its memory from now on."""
        array = self._as_numpy()
        self._addressed_memory = {array.__array_interface__["data"]: array} | self._addressed_memory
        return array

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **named: Any) -> Any:
        # NumPy wraps a scalar that it compares.
        if type(first := inputs[0]) is _NumPyArray and not first.shape and method == "__call__":
            inputs = (first[()] if first.dtype in NAMES else first, *inputs[1:])
        is_scaling = not named and len(inputs) == 2 and type(inputs[0]) in SCALARS and method == "__call__"
        if is_scaling and ufunc.__name__ in PLAIN and (data := self._small()) is not None:  # as in `x[0] * x`
            return self._made(ufunc(inputs[0], data), self._owner)
        given = (*inputs, *named.get("out", ()))
        if not USUAL.issuperset(map(type, given)) and any(map(takes_ufuncs, given)):
            return NotImplemented
        return getattr(self._functions._counterpart(ufunc), method)(*inputs, **named)

    def __array_function__(self, function: Any, types: Any, positional: Any, named: Any) -> Any:
        if not all(issubclass(kind, Tensor | np.ndarray) for kind in types):
            return NotImplemented
        return self._functions._counterpart(function)(*positional, **named)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]
        return self._functions

    def __reduce__(self) -> tuple[Any, ...]:
        return self._functions.asarray, (self.numpy(),)

    def __repr__(self) -> str:
        if self._disposed or is_recording() or self._owner.connection.closed:
            return f"array(shape={self.shape}, dtype={self.dtype})"
        return self._printed(repr)

    def __str__(self) -> str:
        return self._printed(str)

    def __format__(self, specification: str) -> str:
        return format(self.numpy(), specification) if specification or not self.shape else str(self)

    def _printed(self, show: Callable[[Array], str]) -> str:
        """Of a large array only the edges are read. Two more elements stand for those between."""
        options, (shape, strides, offset) = np.get_printoptions(), self._view
        if self.size <= options["threshold"]:
            return show(self.numpy())
        count = options["edgeitems"] + 1
        sizes = [(2, count) if size > 2 * count else (1, size) for size in shape]
        steps = [((size - count) * stride, stride) for size, stride in zip(shape, strides)]
        ends = self._shown(View(tuple(chain(*sizes)), tuple(chain(*steps)), offset))
        edges = Tensor.numpy(ends._plain()) if ends._here() is None else ends.numpy()
        edges = edges.reshape([parts * size for parts, size in sizes])
        with np.printoptions(threshold=0):
            return show(edges).replace(f"shape={edges.shape}", f"shape={shape}")

    @property
    def T(self) -> "ndarray":
        return self._shown(self._view.permuted(range(self.ndim - 1, -1, -1)))

    @property
    def mT(self) -> Any:
        return self._functions.matrix_transpose(self)

    @property
    def real(self) -> Any:
        return self._of(part(self._plain(), "real")) if self.dtype.kind == "c" else self

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Any:
        return self._of(part(self._plain(), "imag")) if self.dtype.kind == "c" else self._functions.zeros_like(self)

    @imag.setter
    def imag(self, value: Any) -> None:
        if self.dtype.kind != "c":
            raise TypeError("array does not have imaginary part to set")
        self.imag[...] = value

    @property
    def data(self) -> memoryview:
        return self._as_numpy().data

    @property
    def strides(self) -> tuple[int, ...]:
        if type(base := self._base) is Cell:
            base.has_shown_strides = True
        return tuple([stride * self.itemsize for stride in self._view.strides])

    @property
    def flags(self) -> Any:
        return Flags(self)

    @property
    def base(self) -> "ndarray | None":
        whole = self._shown(View.of(spec_of(self._base).shape))
        return None if whole._view == self._view else whole

    @property
    def flat(self) -> flatiter:
        return flatiter(self)

    @flat.setter
    def flat(self, value: Any) -> None:
        self.flat[:] = value

    def to_numpy(self, dtype: Any = None) -> Array:
        """`numpy.asarray`, by the name that pandas, xarray and matplotlib ask for."""
        return np.asarray(self._as_numpy(), dtype)

    def setflags(self, write: bool | None = None, align: Any = None, uic: Any = None) -> None:
        ours = "a read-only array"
        if write is not None and self._frozen in (None, ours):
            self._frozen = None if write else ours
        elif write:
            raise ValueError(f"cannot make {self._frozen} writeable")

    def item(self, *place: Any) -> Any:
        if not place:
            return super().item()
        return (
            self.flat[place[0]]
            if len(place) == 1 and type(place[0]) is not tuple
            else self[place[0] if len(place) == 1 else place]
        ).item()

    def astype(
        self, dtype: Any, order: str = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
    ) -> Any:
        dtype = np.dtype(dtype)
        if casting == "same_value":
            return self._functions._counterpart(np.ndarray.astype)(self, dtype, order, casting, subok, copy)
        if not np.can_cast(self.dtype, dtype, casting):
            raise TypeError(f"cannot cast {self.dtype} to {np.dtype(dtype)} according to the rule {casting!r}")
        if not copy and order == "K" and self.dtype == dtype:
            return self
        return self._functions.array(self, dtype, copy=copy or None, order=order)

    def copy(self, order: str = "C") -> Any:
        if order == "C" and self._small() is None:
            return self._holding(self._value())
        return self._functions.array(self, order=order)

    __copy__ = copy

    def view(self, dtype: Any = None, type: Any = None) -> Any:
        given = [x for x in (dtype, type) if x is not None and x is not ndarray and x is not _NumPyArray]
        if all(x == self.dtype for x in given):
            return self[...]
        return self._functions.asanyarray(self._as_numpy().view(*given))

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Any:
        return self._functions.reshape(self, shape[0] if len(shape) == 1 else shape, order, copy=copy)

    def transpose(self, *axes: Any) -> Any:
        return self._functions.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> Any:
        return self._functions.ravel(self, order).copy()

    def clip(self, min: Any = None, max: Any = None, out: Any = None, **named: Any) -> Any:
        return self._functions.clip(self, min, max, out, **named)

    def compress(self, condition: Any, axis: Any = None, out: Any = None) -> Any:
        return self._functions.compress(condition, self, axis, out)

    def conjugate(self, *out: Any) -> Any:
        return self._functions.conjugate(self, *out) if out or self.dtype.kind == "c" else self

    conj = conjugate

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1, *others: Any, **named: Any) -> None:
        self[...] = self._functions.sort(self, operator.index(axis), *others, **named)

    def partition(self, kth: Any, axis: int = -1, *others: Any, **named: Any) -> None:
        self[...] = self._functions.partition(self, kth, operator.index(axis), *others, **named)

    def resize(self, *shape: Any, refcheck: bool = True) -> None:
        """Its views keep the old memory."""
        new = self._functions.zeros(shape[0] if len(shape) == 1 else shape, self.dtype)
        count = min(new.size, self.size)
        new.ravel()[:count] = self.ravel()[:count]
        self._base, self._view, self._frozen = new._base, new._view, None
        self._unread()


USUAL = SCALARS | {ndarray}  # the types of most operands


def _has_own_rules(value: Any) -> bool:
    """As xarray's and pandas' objects have, which must keep their labels."""
    return hasattr(value, "__array_ufunc__") and not isinstance(value, Tensor | np.ndarray)


def takes_ufuncs(value: Any) -> bool:
    """pandas does not, if one of our arrays is among the operands."""
    return _has_own_rules(value) and not hasattr(value, "__pandas_priority__")


def outranks_arrays(value: Any) -> bool:
    """As a masked array or a sparse matrix does, whose meaning its bare elements lack."""
    return not isinstance(value, Tensor | type) and getattr(value, "__array_priority__", 0) > 0


def watches_errors() -> bool:
    """Has `errstate` asked for more than a warning? Only NumPy can tell where a floating-point error occurs."""
    is_set = _ERROR_STATE.get(None) is not None  # which is known in a tenth of the time of `geterr`
    return is_set and not _HARMLESS.issuperset(np.geterr().values()) and not is_recording()


def _is_small(a: Array, b: Any, local: LocalWork) -> bool:
    """Larger work that is not plain goes through its function, which weighs it."""
    return not local.is_keeping or max(a.size, getattr(b, "size", 1)) < local.small


def _is_few(a: Array, b: Array, name: str, local: LocalWork) -> bool:
    limit = local.limit if name in PLAIN else local.small
    return a.size * b.size < limit or (name != "matmul" and np.broadcast(a, b).size < limit)


def _unpromoted(x: ndarray, other: Any, dtypes: frozenset[str]) -> tuple[Node, Node] | None:
    """The operands of an op on floats of one of these dtypes, which is most of what a loop records."""
    cell = x._cell or x._base
    if type(cell) is Cell and (dtype := cell.spec.dtype) in dtypes and x._view.shape and not watches_errors():
        if (kind := type(other)) is ndarray:
            if type(cell := other._cell or other._base) is Cell and cell.spec.dtype == dtype:
                return x._value(), other._value()
        elif kind is float or kind is int or kind is DTYPES[dtype].type:
            return x._value(), ops.scalar(complex(other) if dtype in COMPLEX else float(other), dtype)
    return None


def _binary(name: str, symbol: str, is_reflected: bool = False) -> Callable[[ndarray, Any], Any]:
    plain, made = getattr(operator, f"__{symbol}__"), ndarray._made
    is_plain, floats = name in PLAIN, _FLOAT_OPS.get(name)

    def method(self: ndarray, other: Any) -> Any:
        # This path is most of what small work costs.
        if (a := self._small()) is not None:
            b = other._small() if type(other) is ndarray else other if type(other) in SCALARS else None
            if (
                b is not None
                and (b is other or a.shape == b.shape or _is_few(a, b, name, self._owner.local))
                and (is_plain or _is_small(a, b, self._owner.local))
            ):
                result = plain(b, a) if is_reflected else plain(a, b)
                return made(result, self._owner) if type(result) is _NumPyArray else result
        if floats and (pair := _unpromoted(self, other, floats)):
            return self._holding(ops.apply(name, (), pair[is_reflected], pair[not is_reflected]))
        # While the client has credit, a product goes through its function, which weighs it.
        is_product = name == "matmul" and a is None and type(other) is ndarray and not self._owner.local.credit
        if is_product and other.shape and (pair := _unpromoted(self, other, FLOATS)):
            return scalar(self._holding(product_of(*(pair[::-1] if is_reflected else pair))))
        if type(other) is not ndarray and type(other) not in SCALARS:
            if _has_own_rules(other):
                return NotImplemented
            if type(other) in (str, bytes) or outranks_arrays(other):
                return self._functions._counterpart(plain)(*((other, self) if is_reflected else (self, other)))
        if symbol == "pow" and type(other) is int and other == 2 and not is_reflected:
            if a is None and (pair := _unpromoted(self, 2.0, FLOATS)):
                return self._holding(ops.apply("square", (), pair[0]))
            return self._functions.square(self)
        return getattr(self._functions, name)(*((other, self) if is_reflected else (self, other)))

    return method


def _in_place(name: str, symbol: str) -> Callable[[ndarray, Any], Any]:
    plain, is_plain = getattr(operator, f"__i{symbol}__"), name in PLAIN

    def method(self: ndarray, other: Any) -> Any:
        if (a := self._small()) is not None:
            b = other if type(other) in SCALARS else other._small() if type(other) is ndarray else None
            is_free = ((cell := self._cell) is None or cell.held is None) and not self._frozen
            fits = b is not None and (is_plain or _is_small(a, b, self._owner.local))
            if fits and (is_free or (a := self._writable_here()) is not None):
                plain(a, b)
                if cell is not None and a.size >= self._owner.local.small:
                    cell.note_work(a.size)
                return self
        old = (
            parts_of(self) if type(self._cell) is Selected and (type(other) in SCALARS or parts_of(other)) else None
        )
        if old and (new := parts_of(getattr(self._functions, name)(self, other))):
            self._functions.copyto(old[0], new[0])
            return self
        shape = self.shape
        fits = prod(shape) >= self._owner.local.limit and (type(other) is not ndarray or other.shape == shape)
        if name in _FLOAT_OPS and fits and (pair := _unpromoted(self, other, FLOATS)):
            self._put(self._view, ops.apply(name, (), *pair))
            return self
        return getattr(self._functions, name)(self, other, out=self)

    return method


def _add_methods() -> None:
    def function(name: str) -> Callable[..., Any]:
        return lambda self, *positional, **named: getattr(self._functions, name)(self, *positional, **named)

    def on_a_copy(name: str) -> Callable[..., Any]:
        return lambda self, *positional, **named: getattr(self.numpy(), name)(*positional, **named)

    def in_numpy(name: str) -> Callable[..., Any]:
        real = getattr(np.ndarray, name)
        return lambda self, *positional, **named: self._functions._counterpart(real)(self, *positional, **named)

    methods = {f"__{symbol}__": _binary(name, symbol) for symbol, name in (_OPERATORS | _COMPARISONS).items()}
    for symbol, name in _OPERATORS.items():
        methods |= {f"__r{symbol}__": _binary(name, symbol, True), f"__i{symbol}__": _in_place(name, symbol)}
    methods |= {f"__{symbol}__": function(name) for symbol, name in _UNARY.items()}
    methods |= {name: function(name) for name in _METHODS.split()} | {name: on_a_copy(name) for name in _ON_A_COPY}
    methods |= {name: in_numpy(name) for name in _IN_NUMPY}
    for name, method in methods.items():
        setattr(ndarray, name, method)


_add_methods()
Tensor._array_class = ndarray
