"""Tensor: the operators, methods and conversions of an array."""

import operator
from collections.abc import Callable, Coroutine, Iterator
from math import prod
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from tensorbroker._client import Device
from tensorbroker._graph import ops, tracing
from tensorbroker._graph.dtypes import DType
from tensorbroker._session.session import Session
from tensorbroker._tensor import host_ufuncs, indexing, swaps
from tensorbroker._tensor.complex_parts import part
from tensorbroker._tensor.operands import elementwise, operand
from tensorbroker._tensor.storage import (
    Storage,
    base_of,
    cast,
    dtype_of,
    node_of,
    node_to_read,
    session_of,
    view_of,
    viewed,
    writable,
    write,
)
from tensorbroker_protocol.host.values import parse_positive
from tensorbroker_protocol.ops.dtypes import DTYPES, ITEMSIZE, Array, Shape

_DLPACK_HOST = (1, 0)
_HOST_OPERANDS = (int, float, complex, np.ndarray, np.generic, list, tuple)


class Namespace(Protocol):
    """The array functions. They are built on Tensor, whose methods call them through `Tensor._namespace`."""

    __array_api_version__: str

    def __getattr__(self, name: str) -> Callable[..., "Tensor"]: ...


def _operators(op: str) -> tuple[Callable[["Tensor", Any], "Tensor"], ...]:
    """The methods for `x op y`, `y op x` and `x op= y`."""

    def forward(self: "Tensor", other: Any) -> "Tensor":
        kind = type(other)
        if kind is Tensor or kind is float or kind is int:
            # The usual cases need no promotion, and this path is most of what a small op costs.
            left = node_of(self)
            dtype = left.spec.dtype
            right = node_of(other) if kind is Tensor else None
            if dtype == "float32" and (right is None or right.spec.dtype == dtype):
                return Tensor(ops.apply(op, (), left, right or ops.scalar(other, dtype)))
            return Tensor(elementwise(op, left, right or other))
        if not isinstance(other, (*_HOST_OPERANDS, Tensor)):
            return NotImplemented  # type: ignore[no-any-return]
        return Tensor(elementwise(op, self, other))

    def reflected(self: "Tensor", other: Any) -> "Tensor":
        if type(other) is float and dtype_of(self) == "float32":
            return Tensor(ops.apply(op, (), ops.scalar(other, "float32"), node_of(self)))
        if not isinstance(other, _HOST_OPERANDS):
            return NotImplemented  # type: ignore[no-any-return]
        return Tensor(elementwise(op, other, self))

    def in_place(self: "Tensor", other: Any) -> "Tensor":
        result = forward(self, other)
        return result if result is NotImplemented else self._update(op, result)

    return forward, reflected, in_place


def _method(name: str) -> Callable[..., "Tensor"]:
    """A namespace function as a method, which takes its axis by position too, as NumPy's do."""

    def method(self: "Tensor", axis: Any = None, **options: Any) -> "Tensor":
        # NumPy's own functions, such as np.sum, call the method with these.
        options = {key: value for key, value in options.items() if value is not None or key not in ("dtype", "out")}
        if "ddof" in options:
            options["correction"] = options.pop("ddof")
        result: Tensor = getattr(self._namespace, name)(self, axis=axis, **options)
        return result

    method.__name__ = name
    return method


class Tensor(Storage):
    """An array that lives on a worker. Make one with `tb.asarray`, `tb.zeros` and the like."""

    __slots__ = ()
    _namespace: ClassVar[Namespace]
    _array_class: ClassVar[Any] = None  # tensorbroker.numpy's, once that is imported
    __array_priority__ = 100
    __hash__ = None  # type: ignore[assignment]

    @property
    def shape(self) -> Shape:
        return self._node.spec.shape if self._base is None else self._view.shape

    @property
    def dtype(self) -> DType:
        return DTYPES[dtype_of(self)]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[dtype_of(self)]

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def device(self) -> Device:
        return Device(base_of(self)._node.owner)

    @property
    def T(self) -> "Tensor":
        return viewed(self, view_of(self).permuted(range(self.ndim - 1, -1, -1)))

    @property
    def mT(self) -> "Tensor":
        return self._namespace.matrix_transpose(self)

    @property
    def real(self) -> "Tensor":
        return part(self, "real") if self.dtype.kind == "c" else self

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> "Tensor":
        return part(self, "imag") if self.dtype.kind == "c" else self._namespace.imag(self)

    @imag.setter
    def imag(self, value: Any) -> None:
        if self.dtype.kind != "c":
            raise TypeError(f"a tensor of {self.dtype} has no imaginary part to set")
        self.imag[...] = value

    # Reading.

    def numpy(self, *, timeout: float | None = None, writeable: bool = True) -> Array:
        """The value, as an array that the caller owns. A second read does not ask the worker again.

        One that need not be `writeable` takes no copy.
        """
        node = node_to_read(self)
        return session_of(node).read(node, None if timeout is None else parse_positive(timeout), writeable)

    def numpy_async(self, *, timeout: float | None = None, writeable: bool = True) -> Coroutine[Any, Any, Array]:
        """Like `numpy`, to be awaited. The read starts now, and is of the value as it is now."""
        node = node_to_read(self)
        return session_of(node).read_async(node, None if timeout is None else parse_positive(timeout), writeable)

    def item(self) -> Any:
        if self.size != 1:
            raise ValueError(f"only a tensor of one element is a number, and this has shape {self.shape}")
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a tensor lives on a worker, so it cannot become an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **named: Any) -> Any:
        return host_ufuncs.apply(ufunc, method, inputs, named)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        version = self._namespace.__array_api_version__
        if api_version not in (None, "2021.12", "2022.12", "2023.12", version):
            raise ValueError(f"tensorbroker has version {version} of the standard, not {api_version}")
        return self._namespace

    def __dlpack__(
        self, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """A copy of the value, on the host."""
        if copy is False:
            raise BufferError("a tensor lives on a worker, so it cannot be exported without a copy")
        return self.numpy().__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_HOST

    def to_device(self, device: Device, /, *, stream: None = None) -> "Tensor":
        """The value on another client, through this process. On its own client, the tensor itself."""
        if stream is not None:
            raise ValueError("tensorbroker has no streams")
        return self._namespace.asarray(self, device=device)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"the truth of a tensor of shape {self.shape} is ambiguous: use tb.any or tb.all")
        return bool(self.item())

    def __int__(self) -> int:
        return int(self._number())

    def __float__(self) -> float:
        return float(self._number())

    def __complex__(self) -> complex:
        return complex(self._number())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"only a 0-d integer tensor is an index, not {self.dtype} with shape {self.shape}")
        return operator.index(self.item())

    def __bytes__(self) -> bytes:
        return bytes(self.numpy())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self._number(), ndigits)

    def _number(self) -> Any:
        if self.size != 1:
            raise TypeError(f"only a tensor of one element is a number, and this has shape {self.shape}")
        return self.item()

    def __repr__(self) -> str:
        owner = base_of(self)._node.owner
        if self._disposed or tracing.current() or not isinstance(owner, Session) or owner.connection.closed:
            return f"Tensor(shape={self.shape}, dtype={self.dtype}{', disposed' if self._disposed else ''})"
        values = np.array2string(self.numpy(), separator=", ", prefix="Tensor(")
        return f"Tensor({values}, {'' if self.size else f'shape={self.shape}, '}dtype={self.dtype})"

    def __str__(self) -> str:
        return str(self.numpy())

    def __format__(self, specification: str) -> str:
        return format(self.numpy(), specification)

    # Indexing and writing.

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __contains__(self, value: Any) -> bool:
        return bool(self._namespace.any(self._namespace.equal(self, value)))

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> "Tensor":
        if indexing.is_advanced(key):
            return self._namespace._read_advanced(self, key)
        result = viewed(self, indexing.indexed(view_of(self), key))
        if not result.shape and not any(item is Ellipsis for item in (key if isinstance(key, tuple) else (key,))):
            # One element is a value of its own, as in NumPy, so `x[0], x[1] = x[1], x[0]` swaps.
            return Tensor(node_of(result))
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(key) is int and isinstance(value, Tensor) and value._base is base_of(self):
            value = swaps.row_to_store(self, key, value)
        node = operand(value, dtype_of(self), writable(self).owner)
        if indexing.is_advanced(key):
            self._namespace._write_advanced(self, key, node)
        else:
            write(viewed(self, indexing.indexed(view_of(self), key)), node)

    def _update(self, op: str, result: "Tensor") -> Self:
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise TypeError(
                f"the result of {op} is {result.dtype}, which cannot be stored in place as {self.dtype}"
            )
        if result.shape != self.shape:
            raise ValueError(f"the result of {op} has shape {result.shape}, which does not fit {self.shape}")
        write(self, cast(result._node, dtype_of(self)))
        return self

    # Arithmetic.

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__ = _operators("less")[0]
    __le__ = _operators("less_equal")[0]
    __gt__ = _operators("greater")[0]
    __ge__ = _operators("greater_equal")[0]
    __eq__ = _operators("equal")[0]  # type: ignore[assignment]
    __ne__ = _operators("not_equal")[0]  # type: ignore[assignment]

    def __divmod__(self, other: Any) -> tuple["Tensor", "Tensor"]:
        return self // other, self % other

    def __neg__(self) -> "Tensor":
        return Tensor(elementwise("negative", self))

    def __pos__(self) -> "Tensor":
        return Tensor(elementwise("positive", self))

    def __abs__(self) -> "Tensor":
        return Tensor(elementwise("abs", self))

    def __invert__(self) -> "Tensor":
        return Tensor(elementwise("bitwise_invert", self))

    def __matmul__(self, other: Any) -> "Tensor":
        return self._namespace.matmul(self, other)

    def __rmatmul__(self, other: Any) -> "Tensor":
        return self._namespace.matmul(other, self)

    def __imatmul__(self, other: Any) -> Self:
        return self._update("matmul", self._namespace.matmul(self, other))

    # The usual methods.

    sum = _method("sum")
    prod = _method("prod")
    max = _method("max")
    min = _method("min")
    mean = _method("mean")
    argmax = _method("argmax")
    argmin = _method("argmin")
    any = _method("any")
    all = _method("all")
    std = _method("std")
    var = _method("var")
    squeeze = _method("squeeze")

    def cumsum(self, axis: int | None = None, dtype: Any = None) -> "Tensor":
        return self._namespace.cumulative_sum(self.ravel() if axis is None else self, axis=axis, dtype=dtype)

    def cumprod(self, axis: int | None = None, dtype: Any = None) -> "Tensor":
        return self._namespace.cumulative_prod(self.ravel() if axis is None else self, axis=axis, dtype=dtype)

    def take(self, indices: Any, axis: int | None = None) -> "Tensor":
        return self._namespace.take(self, indices, axis=axis)

    def repeat(self, repeats: Any, axis: int | None = None) -> "Tensor":
        return self._namespace.repeat(self, repeats, axis=axis)

    def dot(self, other: Any) -> "Tensor":
        if not (self.ndim and np.ndim(other)):
            return self._namespace.multiply(self, other)
        return self._namespace.tensordot(self, other, axes=(-1, -2 if np.ndim(other) > 1 else 0))

    def round(self, decimals: int = 0) -> "Tensor":
        if self.dtype.kind in "iub" and decimals >= 0:
            return self.copy()
        scale = 10.0 ** abs(decimals)
        rounded = (
            self._namespace.round(self * scale) / scale
            if decimals >= 0
            else self._namespace.round(self / scale) * scale
        )
        return rounded.astype(self.dtype, copy=False)

    def swapaxes(self, axis1: int, axis2: int) -> "Tensor":
        order = list(range(self.ndim))
        first, second = (np.lib.array_utils.normalize_axis_index(axis, self.ndim) for axis in (axis1, axis2))
        order[first], order[second] = second, first
        return self._namespace.permute_dims(self, order)

    def argsort(self, axis: int = -1) -> "Tensor":
        return self._namespace.argsort(self, axis=axis)

    def nonzero(self) -> tuple["Tensor", ...]:
        return tuple(self._namespace.nonzero(self))

    def clip(self, min: Any = None, max: Any = None) -> "Tensor":
        return self._namespace.clip(self, min, max)

    def conj(self) -> "Tensor":
        return self._namespace.conj(self)

    def ravel(self) -> "Tensor":
        return self._namespace.reshape(self, -1)

    def flatten(self) -> "Tensor":
        return self._namespace.reshape(self, -1, copy=True)

    def transpose(self, *axes: Any) -> "Tensor":
        order = axes[0] if len(axes) == 1 else axes or None
        return self.T if order is None else self._namespace.permute_dims(self, order)

    def astype(self, dtype: Any, *, copy: bool = True) -> "Tensor":
        return self._namespace.astype(self, dtype, copy=copy)

    def reshape(self, *shape: Any) -> "Tensor":
        return self._namespace.reshape(self, shape[0] if len(shape) == 1 else shape)

    def copy(self) -> "Tensor":
        """An independent tensor. It costs nothing until one of the two is written to."""
        return Tensor(node_of(self))

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._namespace.asarray, (self.numpy(),)
