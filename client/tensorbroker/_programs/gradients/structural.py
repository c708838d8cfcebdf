"""Gradients of views, indexing, reductions, scans and products."""

from itertools import product
from math import prod

from tensorbroker._programs.gradients.step import Backward, Rule, conjugate
from tensorbroker._tensor.storage import viewed
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api._arguments import along
from tensorbroker.array_api._scattering import scatter, scatter_combining
from tensorbroker.array_api.creation import arange, full, zeros, zeros_like
from tensorbroker.array_api.elementwise import add
from tensorbroker.array_api.indexing import gather, take_along_axis
from tensorbroker.array_api.manipulation import broadcast_to, flip, permute_dims
from tensorbroker.array_api.searching import where
from tensorbroker.array_api.sorting import argsort
from tensorbroker.array_api.statistical import cumulative_prod, cumulative_sum
from tensorbroker_protocol.ops.views import View


def _view(step: Backward, position: int) -> Tensor:
    """Each element of the base gets the sum over the places where the view shows it."""
    view: View = step.attrs
    base, gradient = step.entry.operands[0].spec, step.gradient
    if repeated := [axis for axis, size in enumerate(view.shape) if size > 1 and not view.strides[axis]]:
        gradient = gradient.sum(repeated, keepdims=True)
        view = view._replace(shape=gradient.shape)
    order = sorted(range(gradient.ndim), key=lambda axis: -view.strides[axis])
    if view.permuted(order).covers(base.size):
        return permute_dims(gradient, order).reshape(base.shape)
    total = zeros(base.shape, dtype=base.dtype, device=gradient.device)
    if not view.overlaps():
        viewed(total, view)[...] = gradient
        return total
    # Windows overlap. They are added up one position at a time, over the fewest positions that do not.
    apart = view._replace(shape=(1,) * gradient.ndim)
    for axis in sorted(order, key=lambda axis: -view.shape[axis]):
        wider = apart.sliced(axis, 0, view.shape[axis])
        apart = apart if wider.overlaps() else wider
    starts = (range(whole // part) for whole, part in zip(view.shape, apart.shape))
    for start in product(*starts):
        key = tuple([slice(at, at + size) for at, size in zip(start, apart.shape)])
        viewed(total, view)[key] += gradient[key]
    return total


def _assign(step: Backward, position: int) -> Tensor:
    gradient = step.gradient.copy()
    if position:
        return viewed(gradient, step.attrs)
    viewed(gradient, step.attrs)[...] = 0
    return gradient


def _concat(step: Backward, position: int) -> Tensor:
    axis = step.attrs.axis
    sizes = [node.spec.shape[axis] for node in step.entry.operands[: position + 1]]
    return step.gradient[along(axis, step.gradient.ndim, slice(sum(sizes[:-1]), sum(sizes)))]


def _gather(step: Backward, position: int) -> Tensor:
    table, indices = step.operands
    nothing = zeros((*step.gradient.shape[:-2], *table.shape[-2:]), dtype=table.dtype, device=table.device)
    return scatter_combining(nothing, indices, step.gradient, add)


def _scatter(step: Backward, position: int) -> Tensor:
    base, indices, updates = step.operands
    if not position:
        return scatter(step.gradient, indices, zeros_like(updates))
    # An update that a later one overwrote had no effect.
    places = broadcast_to(arange(indices.shape[-1], device=base.device), indices.shape)[..., None]
    winners = scatter(full((*base.shape[:-1], 1), -1, device=base.device), indices, places)
    return where(gather(winners, indices) == places, gather(step.gradient, indices), 0)


def _reduce(step: Backward, position: int) -> Tensor:
    (x,), (kind, axes) = step.operands, step.attrs
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    gradient = step.gradient.reshape(kept)
    if kind == "sum":
        return broadcast_to(gradient, x.shape)
    if kind == "prod":
        # The product of the others, without dividing by a zero.
        is_zero = x == 0
        safe = where(is_zero, 1, x)
        others = safe.prod(axes, keepdims=True) / safe
        return where(is_zero.sum(axes, keepdims=True) > is_zero, 0, gradient * conjugate(others))
    chosen = x == step.result.reshape(kept)
    return where(chosen, gradient / chosen.sum(axes, keepdims=True, dtype=x.dtype), 0)


def _scan(step: Backward, position: int) -> Tensor:
    (x,), (kind, axis) = step.operands, step.attrs

    def from_here_on(values: Tensor) -> Tensor:
        return flip(cumulative_sum(flip(values, axis=axis), axis=axis), axis=axis)

    if kind == "sum":
        return from_here_on(step.gradient)
    # Before the first zero, divide. At it, leave it out of the products. After it, nothing depends on x.
    is_zero = x == 0
    is_first = is_zero & (cumulative_sum(is_zero, axis=axis) == 1)
    usual = from_here_on(step.gradient * conjugate(step.result)) / conjugate(where(is_zero, 1, x))
    without = conjugate(cumulative_prod(where(is_first, 1, x), axis=axis))
    return where(is_first, from_here_on(step.gradient * without), usual)


def _matmul(step: Backward, position: int) -> Tensor:
    (a, b), gradient = step.operands, step.gradient
    if not position:
        return gradient @ conjugate(b).mT
    if b.ndim == 2:
        # One product over the whole batch, in place of a product for each item and their sum.
        rows = prod(a.shape[:-1])
        return conjugate(a).reshape(rows, a.shape[-1]).mT @ gradient.reshape(rows, b.shape[-1])
    return conjugate(a).mT @ gradient


RULES: dict[str, Rule] = {
    "assign": _assign,
    "concat": _concat,
    "gather": _gather,
    "matmul": _matmul,
    "reduce": _reduce,
    "scan": _scan,
    "scatter": _scatter,
    "sort": lambda step, _: take_along_axis(step.gradient, argsort(argsort(step.operands[0]))),
    "view": _view,
}
