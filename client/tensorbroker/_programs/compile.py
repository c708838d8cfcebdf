"""`compile` and `eval`: the two ways to say when and how work is sent."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from tensorbroker._graph import tape, tracing, trees
from tensorbroker._graph.nodes import Node
from tensorbroker._programs.arrays import as_arrays, as_new_arrays, has_arrays, scalars_as_data
from tensorbroker._programs.captures.watch import Watching
from tensorbroker._programs.compiled import checked_precision
from tensorbroker._session.session import Session
from tensorbroker._tensor.storage import base_node, session_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.host.values import parse_positive


def compile(
    function: Callable[..., Any] | None = None, /, *, batch: bool = True, precision: str = "highest"
) -> Any:
    """Trace a function, so that a call sends only its inputs.

    Arguments are tensors or NumPy arrays, in any nesting of tuples, lists and dicts. Any other argument is
    a constant, and a new value of it means a new trace. When an axis comes with a second size, one more trace
    serves all of its sizes. The worker runs calls that wait for the same program as one, whatever their sizes,
    unless `batch` is False.

    A call sees the present values of the globals, closures, attributes and items that the function reads. A tensor
    may be written to, or replaced by one of the same shape and dtype. Any other change means a new trace.

    `precision` may be "tf32", "float16" or "bfloat16", to which an engine may then round the factors and results of
    float32 products, convolutions and attention. Sums, and every tensor's dtype, stay as they are.

    Use it as `tb.compile(function)`, `@tb.compile` or `@tb.compile(batch=False)`.
    """
    precision = checked_precision(precision)
    if function is None:
        return functools.partial(compile, batch=batch, precision=precision)
    if not callable(function):
        raise TypeError(f"tb.compile takes a function, not {type(function).__name__}")
    call, call_on_arrays = (Watching(batch, precision).call for _ in range(2))
    on_arrays = functools.partial(_on_arrays, function)

    # A copy of a callable object's attributes would keep their old values alive.
    @functools.wraps(function, updated=("__dict__",) if isinstance(function, FunctionType) else ())
    def compiled(*positional: Any, **named: Any) -> Any:
        try:
            if has_arrays(*positional, **named):
                results = call_on_arrays(on_arrays, *scalars_as_data((positional, named)))
                # Inside a trace or a gradient the function itself runs, and may return a tensor that it captured.
                return (as_arrays if tracing.current() or tape.is_recording() else as_new_arrays)(results)
            return call(function, positional, named)
        except tracing.NeedsValue as need:
            raise (Unsupported(*need.args) if tracing.current() is None else need) from None

    return compiled


def _on_arrays(function: Callable[..., Any], /, *positional: Any, **named: Any) -> Any:
    return function(*as_arrays(positional), **as_arrays(named))


def eval(*tensors: Any, timeout: float | None = None) -> None:
    """Compute tensors and wait for them, without reading. Tuples, lists and dicts of them are taken too."""
    leaves: list[Any] = []
    trees.flatten(tensors, leaves)
    by_session: dict[Session, list[Node]] = {}
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise TypeError(f"tb.eval takes tensors, not {type(leaf).__name__}")
        node = base_node(leaf)
        by_session.setdefault(session_of(node), []).append(node)
    for session, nodes in by_session.items():
        session.wait(nodes, None if timeout is None else parse_positive(timeout))
