"""What NumPy's ufuncs do with a tensor. Its arrays' operators call them too, as in `array += tensor`."""

from typing import Any

import numpy as np

from tensorbroker._graph import tape, tracing
from tensorbroker._tensor.storage import Storage

# The method of a tensor that serves `array op tensor`.
_REFLECTED: dict[Any, str] = {
    **{np.add: "radd", np.subtract: "rsub", np.multiply: "rmul", np.divide: "rtruediv", np.power: "rpow"},
    **{np.floor_divide: "rfloordiv", np.remainder: "rmod", np.matmul: "rmatmul"},
    **{np.bitwise_and: "rand", np.bitwise_or: "ror", np.bitwise_xor: "rxor"},
    **{np.left_shift: "rlshift", np.right_shift: "rrshift"},
    **{np.less: "gt", np.less_equal: "ge", np.greater: "lt", np.greater_equal: "le"},
    **{np.equal: "eq", np.not_equal: "ne"},
}


def apply(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """`array op tensor` stays on the worker. All else is NumPy's work, on copies that are written back."""
    if method == "__call__" and not named and ufunc in _REFLECTED and isinstance(inputs[1], Storage):
        host, tensor = inputs
        if type(host) is np.ndarray and not host.shape and _REFLECTED[ufunc][0] != "r":
            host = host[()]  # a NumPy scalar's comparisons make it an array first
        if isinstance(host, np.ndarray | np.generic) and not isinstance(host, Storage):
            return getattr(tensor, f"__{_REFLECTED[ufunc]}__")(host)
    targets = inputs[:1] if method == "at" else named.get("out", ())
    if any(target is not None for target in targets):
        refuse_in_recording()
    copies = {id(x): x.numpy() for x in (*inputs, *targets, named.get("where")) if isinstance(x, Storage)}  # type: ignore[attr-defined]

    def on_host(x: Any) -> Any:
        return tuple(map(on_host, x)) if type(x) is tuple else copies.get(id(x), x)

    result = getattr(ufunc, method)(*on_host(inputs), **{name: on_host(x) for name, x in named.items()})
    written = {id(copies[id(x)]): x for x in targets if id(x) in copies}
    for tensor in written.values():
        tensor[...] = copies[id(tensor)]
    return (
        tuple([written.get(id(x), x) for x in result]) if type(result) is tuple else written.get(id(result), result)
    )


def refuse_in_recording() -> None:
    if tracing.current() is not None or tape.is_recording():
        raise TypeError(
            "tb.compile and tb.grad cannot follow a value that NumPy writes into an array: "
            "write `total = total + x` in place of `total += x`"
        )
