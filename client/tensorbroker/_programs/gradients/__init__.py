"""Reverse-mode differentiation. A gradient is ordinary ops, so it fuses, compiles and has a gradient itself."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tensorbroker._graph import ops, trees
from tensorbroker._graph.nodes import Node
from tensorbroker._graph.tape import Tape
from tensorbroker._programs.arrays import as_arrays, as_new_arrays, has_arrays
from tensorbroker._programs.gradients import elementwise, layers, routines, structural
from tensorbroker._programs.gradients.step import Backward
from tensorbroker._tensor.storage import node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api.creation import ones_like, zeros_like
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.views import View

RULES = elementwise.RULES | structural.RULES | routines.RULES | layers.RULES


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns `function`'s value, one real number, and its gradient.

    The gradient is by the argument at `argnums`, which may be nested dicts, lists and tuples of tensors, and has
    its nesting. A sequence of positions gives a tuple of gradients. With `has_aux`, the value is a pair, and its
    second item is not differentiated.
    """
    if not callable(function):
        raise TypeError(f"only a function has a gradient, not {type(function).__name__}")
    positions = arguments.integers(argnums)

    @functools.wraps(function)
    def differentiated(*positional: Any, **named: Any) -> tuple[Any, Any]:
        if not all(-len(positional) <= position < len(positional) for position in positions):
            raise TypeError(f"argnums is {argnums}, and the call has {len(positional)} positional arguments")
        leaves: list[Any] = []
        nesting = trees.flatten(tuple([positional[position] for position in positions]), leaves)
        sources = [_source(leaf) for leaf in arguments.tensors(leaves)]
        given, is_numpy = list(positional), has_arrays((positional, named))
        for position, tree in zip(positions, trees.rebuild(nesting, map(Tensor, sources))):
            given[position] = as_arrays(tree) if is_numpy else tree
        with Tape(sources) as tape:
            value = function(*given, **named)
            loss = node_of(_loss(value, has_aux))
        gradients = trees.rebuild(nesting, iter(_backward(tape, loss, sources)))
        gradients = as_new_arrays(gradients) if is_numpy else gradients
        return value, gradients if isinstance(argnums, Sequence) else gradients[0]

    return differentiated


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `value_and_grad`, without the value. With `has_aux`, it returns the gradient and the second item."""
    both = value_and_grad(function, argnums, has_aux=has_aux)

    @functools.wraps(function)
    def differentiated(*positional: Any, **named: Any) -> Any:
        value, gradients = both(*positional, **named)
        return (gradients, value[1]) if has_aux else gradients

    return differentiated


def stop_gradient(x: Tensor, /) -> Tensor:
    """A copy that `grad` takes as a constant."""
    node = node_of(arguments.tensor(x))
    return Tensor(ops.apply("view", View.of(node.spec.shape), node, taped=False))


def _source(leaf: Tensor) -> Node:
    """A node of its own, so that the same tensor, met by another way, is a constant."""
    if leaf.dtype.kind not in "fc":
        raise TypeError(f"a gradient is by floats, not by {leaf.dtype} of shape {leaf.shape}")
    return ops.apply("view", View.of(leaf.shape), node_of(leaf))


def _loss(value: Any, has_aux: bool) -> Tensor:
    if has_aux and not (isinstance(value, tuple | list) and len(value) == 2):
        raise TypeError("with has_aux, the function must return a pair")
    loss = value[0] if has_aux else value
    if not isinstance(loss, Tensor):
        raise TypeError(
            f"the function must return a tensor, not {type(loss).__name__}. For a pair, pass has_aux=True."
        )
    if loss.size != 1 or loss.dtype.kind != "f":
        raise ValueError(f"the function must return one real number, not {loss.dtype} of shape {loss.shape}")
    return loss


def _backward(tape: Tape, loss: Node, sources: list[Node]) -> list[Tensor]:
    gradients = {loss: ones_like(Tensor(loss))}
    while tape.entries:
        entry = tape.entries.pop()
        if (gradient := gradients.pop(entry.result, None)) is None or not gradient.size:
            continue
        step = Backward(entry, gradient)
        for position, operand in enumerate(entry.operands):
            if operand in tape.tracked and (part := RULES[entry.op](step, position)) is not None:
                part = _fitted(part, operand.spec)
                gradients[operand] = gradients[operand] + part if operand in gradients else part
    return [gradients[node].copy() if node in gradients else zeros_like(Tensor(node)) for node in sources]


def _fitted(gradient: Tensor, spec: Spec) -> Tensor:
    """Undo broadcasting and promotion."""
    padded = (1,) * (gradient.ndim - len(spec.shape)) + spec.shape
    if axes := [axis for axis, size in enumerate(gradient.shape) if size != padded[axis]]:
        gradient = gradient.sum(axes)
    return gradient.reshape(spec.shape).astype(spec.dtype, copy=False)
