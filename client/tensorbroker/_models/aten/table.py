"""The table of ATen's ops, and what its rows share.

A row is a function of the op's arguments, in the order of its schema, less those that say where and how a tensor
is stored. It may also name `dtype`, which is its first result's, `device`, and `outputs`, their count. Its results
are cast to the dtypes that PyTorch gave them in the export, so no row works out a promotion.

A node has the attributes `arguments`, `keywords`, `dtypes` of its results, and perhaps the dtype that its operands
are `promoted` to. Floats of 16 bits are held in float32, and the converter says where they are rounded.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from tensorbroker._models.narrow import held_as
from tensorbroker._models.shared.values import Value as Value

F = TypeVar("F", bound=Callable[..., Any])
Ints = Any  # a tuple of integers, which may be symbols
# "smooth" results are as good or better from operands that were not rounded to 16 bits. "moving" ones are their
# operands' own elements, and "casting" ones those in another dtype. "jumping" ones, such as a comparison's, need
# their operands rounded.
Kind = Literal["smooth", "moving", "casting", "jumping"]

HALVES = ("float16", "bfloat16")
_EXTRAS = frozenset({"dtype", "device", "outputs"})


class Op(NamedTuple):
    function: Callable[..., Any]
    signature: inspect.Signature
    kind: Kind
    promoted: tuple[int, ...]
    compares: bool
    ends_layer: bool
    is_product: bool
    takes_complex: bool
    extras: frozenset[str]
    refuses: Callable[[Mapping[str, Any]], str | None] | None


TABLE: dict[str, Op] = {}


def op(
    names: str,
    kind: Kind = "smooth",
    *,
    promoted: str = "",
    compares: bool = False,
    ends_layer: bool = False,
    is_product: bool = False,
    takes_complex: bool = False,
    refuses: Callable[[Mapping[str, Any]], str | None] | None = None,
    prefix: str = "aten.",
) -> Callable[[F], F]:
    """`names` are overloads, such as "add.Tensor", or just "relu" for the default one.

    The `promoted` parameters are cast to the result's dtype, or if it `compares`, to the two operands' common one.
    `refuses` says, given `dtype` and the arguments by the row's names, what it cannot do. An op that
    `ends_layer` may be the last step of a norm, a GELU or an attention that is spelt out. One that `is_product`
    may round its factors to its own dtype.
    """

    def register(function: F) -> F:
        signature = inspect.signature(function)
        extras = _EXTRAS.intersection(signature.parameters)
        own = signature.replace(parameters=[p for p in signature.parameters.values() if p.name not in extras])
        places = tuple(map(list(own.parameters).index, promoted.split()))
        row = Op(function, own, kind, places, compares, ends_layer, is_product, takes_complex, extras, refuses)
        TABLE.update(dict.fromkeys([prefix + name for name in names.split()], row))
        return function

    return register


def working(dtype: str) -> str:
    """The dtype in which a value of PyTorch's is held."""
    return "float32" if dtype == "float16" else held_as(dtype)


def ranked(x: Value) -> Value:
    """PyTorch lets a 0-d tensor stand for a vector of one element, wherever an op takes an axis."""
    return x if x.ndim else x[None]
