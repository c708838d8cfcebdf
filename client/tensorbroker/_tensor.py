"""Tensor: NumPy's mutable, view-sharing behaviour, on top of nodes that never change.

A tensor is either a base, which holds a node, or a view, which holds a base and an index map. A write
gives the base a new node, so every view of it sees the change.
"""

import operator
from collections.abc import Callable, Coroutine, Iterator
from math import prod
from typing import Any, Self

import numpy as np

import tensorbroker as tb
from tensorbroker import _dtypes as dtypes
from tensorbroker import _graph as graph
from tensorbroker import _indexing as indexing
from tensorbroker import _tracing as tracing
from tensorbroker._async_read import AsyncRead
from tensorbroker._client import Device, default_runtime
from tensorbroker._dtypes import NUMBER_TYPES, DType, working_dtype
from tensorbroker._graph import Node, Owner
from tensorbroker._options import positive
from tensorbroker._runtime import Runtime
from tensorbroker_protocol.dtypes import DTYPES, ITEMSIZE, SIGNED, Array, Shape, Spec
from tensorbroker_protocol.elementwise import ELEMENTWISE
from tensorbroker_protocol.ops import Target
from tensorbroker_protocol.views import View

_HOST_OPERANDS = (int, float, complex, np.ndarray, np.generic, list, tuple)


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
                return Tensor(graph.apply(op, (), left, right or graph.scalar(other, dtype)))
            return Tensor(elementwise(op, left, right or other))
        if not isinstance(other, _HOST_OPERANDS):
            return NotImplemented  # type: ignore[no-any-return]
        return Tensor(elementwise(op, self, other))

    def reflected(self: "Tensor", other: Any) -> "Tensor":
        if type(other) is float and dtype_of(self) == "float32":
            return Tensor(graph.apply(op, (), graph.scalar(other, "float32"), node_of(self)))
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
        result: Tensor = getattr(tb, name)(self, axis=axis, **options)
        return result

    method.__name__ = name
    return method


class Tensor:
    """An array that lives on a worker. Make one with `tb.asarray`, `tb.zeros` and the like."""

    __slots__ = ("__weakref__", "_base", "_frozen", "_last_read", "_node", "_view")
    __array_priority__ = 100  # NumPy's operators then leave `array + tensor` to us
    __hash__ = None  # type: ignore[assignment]

    _node: Node  # of a base only
    _base: "Tensor | None"
    _view: View  # of a view only
    _frozen: str | None  # why it cannot be written to
    _last_read: tuple[Node, Node]  # of a view only

    def __init__(self, node: Node, frozen: str | None = None) -> None:
        self._base = None
        self._frozen = frozen
        try:
            node.holders += 1
        except AttributeError:
            raise TypeError("make a tensor with tb.asarray, not by calling Tensor") from None
        self._node = node
        node.owner.held.add(node)

    def __del__(self) -> None:
        try:
            node = self._node
        except AttributeError:
            return
        node.holders -= 1
        if not node.holders:
            node.owner.held.discard(node)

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
    def nbytes(self) -> int:
        return self.size * ITEMSIZE[dtype_of(self)]

    @property
    def device(self) -> Device:
        return Device(base_of(self)._node.owner)

    @property
    def T(self) -> "Tensor":
        return viewed(self, view_of(self).permuted(range(self.ndim - 1, -1, -1)))

    @property
    def mT(self) -> "Tensor":
        return tb.matrix_transpose(self)

    # Reading.

    def numpy(self, *, timeout: float | None = None) -> Array:
        """The value, as an array that the caller owns. A second read does not ask the worker again."""
        if self._base is None and timeout is None:
            node = node_of(self)
            runtime = runtime_of(node)
            return runtime.read(node, runtime.patience(None))
        node = self._readable()
        runtime = runtime_of(node)
        return runtime.read(node, runtime.patience(None if timeout is None else positive(timeout)))

    def numpy_async(self, *, timeout: float | None = None) -> Coroutine[Any, Any, Array]:
        """Like `numpy`, to be awaited. The read starts now, and is of the value as it is now."""
        node = self._readable()
        return AsyncRead(runtime_of(node), node, None if timeout is None else positive(timeout)).result()

    def _readable(self) -> Node:
        if self._base is None:
            return node_of(self)
        # A view keeps its last read beside the base's node, for as long as that is the base's value.
        source = node_of(self._base)
        last = getattr(self, "_last_read", None)
        if last is None or last[0] is not source:
            self._last_read = last = (source, node_of(self))
        return last[1]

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

    def _number(self) -> Any:
        if self.size != 1:
            raise TypeError(f"only a tensor of one element is a number, and this has shape {self.shape}")
        return self.item()

    def __repr__(self) -> str:
        owner = node_of(base_of(self)).owner
        if not isinstance(owner, Runtime) or owner.closed:
            return f"Tensor(shape={self.shape}, dtype={self.dtype})"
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

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> "Tensor":
        if indexing.is_array_index(key) and getattr(key, "dtype", None) != np.bool_:
            return tb.take(self, key, axis=0)
        result = viewed(self, indexing.indexed(view_of(self), key))
        if not result.shape and not any(item is Ellipsis for item in (key if isinstance(key, tuple) else (key,))):
            # One element is a value of its own, as in NumPy, so `x[0], x[1] = x[1], x[0]` swaps.
            return Tensor(node_of(result))
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        target = viewed(self, indexing.indexed(view_of(self), key))
        target._write(operand(value, dtype_of(self), self._writable().owner))

    def _update(self, op: str, result: "Tensor") -> Self:
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise TypeError(
                f"the result of {op} is {result.dtype}, which cannot be stored in place as {self.dtype}"
            )
        if result.shape != self.shape:
            raise ValueError(f"the result of {op} has shape {result.shape}, which does not fit {self.shape}")
        self._write(cast(result._node, dtype_of(self)))
        return self

    def _writable(self) -> Node:
        """The base's node, if this tensor may be written to."""
        base = base_of(self)
        if self._frozen is not None:
            raise ValueError(f"cannot write to {self._frozen}: make a copy with x.copy()")
        if (trace := tracing.current()) is not None and base._node.owner is not trace:
            raise ValueError("a compiled function cannot write to a tensor from outside: return the new value")
        return base._node

    def _write(self, value: Node) -> None:
        old, view = self._writable(), view_of(self)
        if value.owner is not None and value.owner is not old.owner:
            raise graph.mixed(old.owner, value.owner)
        shape = value.spec.shape
        while len(shape) > len(view.shape) and shape[0] == 1:
            shape = shape[1:]
        spread = View.of(shape).broadcast(view.shape)
        if view.covers(old.spec.size) and (whole := spread.reshaped(old.spec.shape)) is not None:
            new = restrided(value, whole, old.owner)
        else:
            new = graph.apply("assign", view, old, restrided(value, spread, old.owner))
        # The temporary takes over the old node, and lets go of it as any tensor would.
        base, temporary = base_of(self), Tensor(new)
        base._node, temporary._node = new, old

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

    def __neg__(self) -> "Tensor":
        return Tensor(elementwise("negative", self))

    def __pos__(self) -> "Tensor":
        return Tensor(elementwise("positive", self))

    def __abs__(self) -> "Tensor":
        return Tensor(elementwise("abs", self))

    def __invert__(self) -> "Tensor":
        return Tensor(elementwise("bitwise_invert", self))

    def __matmul__(self, other: Any) -> "Tensor":
        return tb.matmul(self, other)

    def __rmatmul__(self, other: Any) -> "Tensor":
        return tb.matmul(other, self)

    def __imatmul__(self, other: Any) -> Self:
        return self._update("matmul", tb.matmul(self, other))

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

    def astype(self, dtype: Any, *, copy: bool = True) -> "Tensor":
        return tb.astype(self, dtype, copy=copy)

    def reshape(self, *shape: Any) -> "Tensor":
        return tb.reshape(self, shape[0] if len(shape) == 1 else shape)

    def copy(self) -> "Tensor":
        """An independent tensor. It costs nothing until one of the two is written to."""
        return Tensor(node_of(self))

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return tb.asarray, (self.numpy(),)


def base_of(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def dtype_of(x: Tensor) -> str:
    return (x if x._base is None else x._base)._node.spec.dtype


def view_of(x: Tensor) -> View:
    return View.of(x._node.spec.shape) if x._base is None else x._view


def viewed(x: Tensor, view: View, frozen: str | None = None) -> Tensor:
    """A tensor that shows x's base through another view."""
    Spec(dtype_of(x), view.shape).checked()
    result = Tensor.__new__(Tensor)
    result._base, result._view, result._frozen = base_of(x), view, frozen or x._frozen
    return result


def node_of(x: Tensor) -> Node:
    """The tensor's value, as it is now."""
    base = x if x._base is None else x._base
    node = base._node
    if tracing.active and (trace := tracing.current()) is not None and node.owner is not trace:
        node = trace.capture(base, node.spec)
    return node if base is x else restrided(node, x._view)


def restrided(node: Node, view: View, owner: Owner | None = None) -> Node:
    if view.shape == node.spec.shape and node.op != "scalar" and view.covers(node.spec.size):
        return node
    return graph.apply("view", view, node, owner=owner)


def cast(node: Node, dtype: str) -> Node:
    return node if node.spec.dtype == dtype else graph.apply("cast", Target(dtype), node)


def runtime_of(node: Node) -> Runtime:
    if not isinstance(node.owner, Runtime):
        raise TypeError(
            "a tensor has no value while tb.compile traces a function. Read it outside the function, "
            "and use tb.where in place of `if`."
        )
    return node.owner


def owner_for(device: Device | None) -> Owner:
    """Where a new tensor goes."""
    if device is not None and not isinstance(device, Device):
        raise ValueError(f"device must be a client's .device, not {device!r}. Choose a backend with tb.connect.")
    return tracing.current() or (default_runtime() if device is None else device._owner)


def upload(value: Any, dtype: Any, owner: Owner) -> Node:
    array, name = dtypes.host_array(value, dtype)
    return owner.upload(array, Spec(name, array.shape))


def operand(value: Any, dtype: str, owner: Owner) -> Node:
    """A tensor, a number or a host array, as a node of this dtype."""
    if isinstance(value, Tensor):
        return cast(node_of(value), dtype)
    return graph.scalar(value, dtype) if type(value) in NUMBER_TYPES else upload(value, dtype, owner)


def gathered(values: tuple[Any, ...]) -> tuple[list[Any], list[str | type], Owner]:
    """An op's operands as nodes and Python numbers, with the kind of each, and where the op belongs."""
    items = [node_of(value) if type(value) is Tensor else value for value in values]
    owner = next((item.owner for item in items if type(item) is Node), None) or owner_for(None)
    kinds: list[str | type] = []
    for position, item in enumerate(items):
        if isinstance(item, np.number | np.bool_):
            items[position] = item = item.item()
        if type(item) is not Node and type(item) not in NUMBER_TYPES:
            items[position] = item = upload(item, None, owner)
        kinds.append(item.spec.dtype if type(item) is Node else type(item))
    return items, kinds, owner


def elementwise(op: str, *values: Any) -> Node:
    """Promote the operands, and record a row of the elementwise table."""
    if len(values) == 1 and type(values[0]) is Tensor:
        node = node_of(values[0])
        return graph.apply(op, (), cast(node, working_dtype(op, node.spec.dtype)))
    items, kinds, owner = gathered(values)
    dtype = working_dtype(op, *kinds)
    if int in kinds and ELEMENTWISE[op].gives == "bool" and not all(dtypes.fits(item, dtype) for item in items):
        dtype = "int64"  # comparing uint8 with 300 is no overflow
    if op == "pow" and dtype in SIGNED and kinds[1] is int and items[1] < 0:
        raise ValueError("integers cannot be raised to negative integer powers: cast the base to a float")
    nodes = [cast(item, dtype) if type(item) is Node else graph.scalar(item, dtype) for item in items]
    return graph.apply(op, (), *nodes, owner=owner)
