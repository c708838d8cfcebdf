"""Finds the layers that an export has spelt out: norms, GELU and attention.

It looks at the nodes that a trace has recorded, where reshapes, casts and shape arithmetic no longer hide them.
What a layer replaces is dropped, unless something else reads it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tensorbroker._graph import tracing
from tensorbroker._graph.layers import layer
from tensorbroker._graph.nodes import Node
from tensorbroker._models.shared.masks import HIDDEN, Mask, has_effect, shared_bias
from tensorbroker._models.shared.origins import MODERATE, Origins
from tensorbroker._models.shared.precision import precision_of
from tensorbroker._models.shared.values import identity, number_of
from tensorbroker._tensor.storage import node_of, restrided
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.ops.layers import Attention, Gelu, Norm
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import alike

_MAX_FACTORS = 8


class _NoMatch(Exception):
    pass


def recognised(result: Any, origins: Origins) -> Any:
    """The result of a product or a quotient, as a layer if it is the end of one."""
    if type(result) is Tensor and tracing.current():
        node = node_of(result)
        finders: list[Callable[[Node], Node]] = (
            [partial(_attention, origins=origins)] if _plain(node).op == "matmul" else [_norm, _gelu]
        )
        for find in finders if node.spec.dtype in ("float32", "float64") and node.spec.size else ():
            try:
                found = find(node)
            except _NoMatch:
                continue
            if alike(found.spec.shape, node.spec.shape):
                return Tensor(found)
    return result


def _expect(condition: object) -> None:
    if not condition:
        raise _NoMatch


def _plain(node: Node) -> Node:
    """Past reshapes that change nothing."""
    shape, inner = node.spec.shape, node
    while inner.op == "view" and _is_reshape(inner):
        inner = inner.operands[0]
        node = inner if alike(inner.spec.shape, shape) else node
    return node


def _is_reshape(node: Node) -> bool:
    size = node.operands[0].spec.size
    return alike([node.spec.size], [size]) and node.attrs.covers(size)


def _operands(op: str, node: Node) -> list[Node]:
    _expect((node := _plain(node)).op == op)
    return list(map(_plain, node.operands))


def _either(op: str, node: Node, is_second: Callable[[Node], object]) -> tuple[Node, Node]:
    a, b = _operands(op, node)
    _expect(is_second(a) or is_second(b))
    return (a, b) if is_second(b) else (b, a)


def _factors(node: Node, whole: Node | None = None) -> tuple[float, list[Node]]:
    """A product, as a number and the other factors. `whole` is one that is not taken apart."""
    scale, found, unread = 1.0, list[Node](), [node]
    while unread:
        _expect(len(found) + len(unread) <= _MAX_FACTORS)
        if (number := number_of(node := _plain(unread.pop()))) is not None:
            scale *= number
        elif node is not whole and node.op == "multiply":
            unread += node.operands
        elif node is not whole and node.op == "divide" and (number := number_of(node.operands[1])):
            scale /= number
            unread.append(node.operands[0])
        elif node is not whole and node.op == "pow" and (number := number_of(node.operands[1])) in (2, 3):
            unread += [node.operands[0]] * int(number)
        else:
            found.append(node)
    return scale, found


def _is_power(node: Node, x: Node, exponent: int, scale: float) -> bool:
    found, factors = _factors(node, x)
    return list(map(identity, factors)) == [identity(x)] * exponent and math.isclose(found, scale, rel_tol=1e-5)


def _averaged(node: Node) -> tuple[Node, tuple[int, ...]]:
    """What this is the mean of, over which axes."""
    total, count = _operands("divide", node)
    _expect(total.op == "view" and _is_reshape(total) and (sums := total.operands[0]).op == "reduce")
    (kind, axes), x = sums.attrs, _plain(sums.operands[0])
    _expect(alike(total.spec.shape, [1 if axis in axes else size for axis, size in enumerate(x.spec.shape)]))
    _expect((number := number_of(count) or 0.0).is_integer() and kind == "sum")
    _expect(alike([math.prod(x.spec.shape[axis] for axis in axes)], [int(number)]))
    return x, axes


def _inverted(node: Node) -> Node | None:
    if node.op == "reciprocal" or (node.op == "divide" and number_of(node.operands[0]) == 1):
        return node.operands[-1]
    return None


def _norm(node: Node) -> Node:
    if node.op == "divide":
        x, root = _operands("divide", node)
    else:
        x, inverse = _either("multiply", node, _inverted)
        root = inverse.operands[-1]
    variance, epsilon = _either("add", _operands("sqrt", root)[0], lambda n: number_of(n) is not None)
    squares, axes = _averaged(variance)
    _expect(_is_power(squares, x, 2, 1))
    try:
        whole, mean = _operands("subtract", x)
        averaged, its_axes = _averaged(mean)
        _expect((identity(averaged), its_axes) == (identity(whole), axes))
    except _NoMatch:
        whole = x
    return layer("normalise", Norm(axes, whole is not x, number_of(epsilon) or 0.0), whole)


def _gelu(node: Node) -> Node:
    """x / 2 * (1 + step), in any order."""
    a, b = _operands("multiply", node)
    for lifted in [a, b, *(_plain(x) for part in (a, b) if part.op == "multiply" for x in part.operands)]:
        if lifted.op == "add" and any(number_of(x) == 1 for x in lifted.operands):
            step, _ = _either("add", lifted, lambda n: number_of(n) == 1)
            _expect(step.op in ("erf", "tanh"))
            scale, inner = _factors(step.operands[0])
            _expect(len(inner) == 1)
            _expect(math.isclose(scale, math.sqrt(0.5 if step.op == "erf" else 2 / math.pi), rel_tol=1e-5))
            x = inner[0]
            if step.op == "tanh":
                cubic, x = _either("add", x, lambda n: n.op != "multiply")
                _expect(_is_power(cubic, x, 3, 0.044715))
            scale, factors = _factors(node, x)
            _expect(scale == 0.5 and factors in ([x, lifted], [lifted, x]))
            return layer("gelu", Gelu(step.op == "tanh"), x)
    raise _NoMatch


def _attention(node: Node, origins: Origins) -> Node:
    """Only where queries, keys and values come from one norm.

    A kernel for attention takes its sums in another order, and may hide a key by adding to its score. That gives
    the graph's result as long as nothing overflows, and a query or a key is NaN only if a value is too.
    """
    weights, value = _operands("matmul", node)
    # PyTorch exports the zeros of a query that sees no key as a choice of 0 in place of NaN.
    if drops_nan := weights.op == "where":
        test, zero, weights = _operands("where", weights)
        _expect(number_of(zero) == 0 and _operands("isnan", test) == [weights])
    (scores,) = _operands("softmax", weights)
    _expect(weights.attrs == ((len(weights.spec.shape) - 1,), False))
    scale, (query, key), masks, precision = _scores(scores)
    _expect(alike(scores.spec.shape[-2:], (query.spec.shape[-2], key.spec.shape[-1])))
    norms = {origins.of(x) for x in (query, key, value)}
    _expect(len(norms) == 1 and all(norms) and 1 / MODERATE < abs(scale) < MODERATE)
    turned = View.of(key.spec.shape).permuted((*range(len(key.spec.shape) - 2), -1, -2))
    masks = tuple(filter(has_effect, masks))
    bias = [shared_bias(masks, drops_nan, node.owner)] if masks else []
    attrs = Attention(scale, False, precision if precision == precision_of(_plain(node)) else "highest")
    return layer("attention", attrs, query, restrided(key, turned), value, *bias)


def _scores(node: Node, masks: tuple[Mask, ...] = ()) -> tuple[float, list[Node], tuple[Mask, ...], str]:
    """The scale, the factors of the product, its masks in the order in which they apply, and its precision."""
    _expect(len(masks) <= _MAX_FACTORS)
    if node.op == "add":
        scores, other = _operands("add", node)
        try:
            return _scores(scores, (Mask(other), *masks))
        except _NoMatch:
            return _scores(other, (Mask(scores), *masks))
    if node.op == "where":
        condition, first, second = _operands("where", node)
        hides = (number_of(first) or 0) < HIDDEN
        _expect(hides or (number_of(second) or 0) < HIDDEN)
        filling, scores = (first, second) if hides else (second, first)
        return _scores(scores, (Mask(filling, condition, hides), *masks))
    scale, found = _factors(node)
    _expect(len(found) == 1)
    factors = _operands("matmul", found[0])
    _expect(all(len(factor.spec.shape) > 1 for factor in factors))
    for position, factor in enumerate(factors):
        own, parts = _factors(factor)
        if len(parts) == 1 and alike(parts[0].spec.shape, factor.spec.shape):
            scale, factors[position] = scale * own, parts[0]
    return scale, factors, masks, precision_of(_plain(found[0]))
