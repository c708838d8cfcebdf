"""Products, convolutions, pools and norms."""

import math
from collections.abc import Mapping
from typing import Any

from tensorbroker._models.aten.table import Ints, Value, op
from tensorbroker._models.graph import Named
from tensorbroker._models.shared import functions as tb
from tensorbroker._models.shared.formulas import places_of_maxima
from tensorbroker.nn._convolution import convolve, convolve_transposed
from tensorbroker.nn._norms import by_channel
from tensorbroker.nn._pooling import Pooling, avg_pool, max_pool

op("matmul mm bmm mv dot", promoted="a b", ends_layer=True, is_product=True, takes_complex=True)(lambda a, b: a @ b)
op("outer", promoted="a b", takes_complex=True)(lambda a, b: a[:, None] * b)
op("bilinear")(
    lambda a, b, weight, bias: tb.einsum("...i,oij,...j->...o", a, weight, b) + (0 if bias is None else bias)
)


@op("einsum", promoted="operands", is_product=True)
def einsum(equation: str, operands: tuple[Value, ...], *, path: Any) -> Value:
    """Unlike NumPy, PyTorch sums over an ellipsis that the output lacks."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow or "..." in output or "..." not in inputs:
        return tb.einsum(equation, *operands)
    result = tb.einsum(f"{inputs}->...{output}", *operands)
    return tb.sum(result, axis=range(result.ndim - len(output)))


@op("linear", is_product=True)
def linear(x: Value, weight: Value, bias: Value) -> Value:
    return x @ weight.T if bias is None else x @ weight.T + bias


@op("addmm addmv baddbmm", promoted="bias a b", is_product=True)
def scaled_product(bias: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    """A bias whose factor is 0 is not read, so NaN in it does no harm."""
    if a.dtype.kind != "f":
        alpha, beta = int(alpha), int(beta)
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@op("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding", is_product=True)
def conv(x: Value, w: Value, bias: Value, stride: Ints, padding: Any, dilation: Ints, groups: int) -> Value:
    return convolve(w.ndim - 2, x, w, bias, stride, padding, dilation, groups)


@op("conv_transpose1d conv_transpose2d.input conv_transpose3d.input", is_product=True)
def conv_transpose(
    x: Value, w: Value, bias: Value, stride: Ints, padding: Ints, extra: Ints, groups: int, dilation: Ints
) -> Value:
    return convolve_transposed(w.ndim - 2, x, w, bias, stride, padding, extra, dilation, groups)


@op("convolution", is_product=True)
def convolution(
    x: Value,
    w: Value,
    bias: Value,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    extra: Ints,
    groups: int,
) -> Value:
    if transposed:
        return conv_transpose(x, w, bias, stride, padding, extra, groups, dilation)
    return conv(x, w, bias, stride, padding, dilation, groups)


def _add_pools(rank: int) -> None:
    @op(f"max_pool{rank}d", "moving")
    def maxima(x: Value, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool) -> Value:
        return max_pool(rank, x, kernel, stride or None, padding, dilation, ceil_mode)

    @op(f"max_pool{rank}d_with_indices", "jumping")
    def with_places(x: Value, kernel: Ints, stride: Ints, *layout: Any) -> tuple[Value, Value]:
        tops, pooling = maxima(x, kernel, stride, *layout), Pooling(rank, x, kernel, stride or None, *layout)
        places = tb.reshape(tb.arange(math.prod(x.shape[-rank:]), device=x.device), x.shape[-rank:])
        return tops, places_of_maxima(tb, pooling, x, tops, tb.broadcast_to(places, x.shape))

    @op(f"avg_pool{rank}d")
    def means(
        x: Value, kernel: Ints, stride: Ints, padding: Ints, ceil_mode: bool, counted: bool, divisor: Any = None
    ) -> Value:
        if divisor is None:
            return avg_pool(rank, x, kernel, stride or None, padding, 1, ceil_mode, counted)
        return Pooling(rank, x, kernel, stride or None, padding, 1, ceil_mode).reduce("sum", x) / divisor


for _rank in (1, 2, 3):
    _add_pools(_rank)


@op("layer_norm")
def layer_norm(x: Value, shape: Ints, weight: Value, bias: Value, eps: float) -> Value:
    return tb.nn.layer_norm(x, weight, bias, axis=range(-len(shape), 0), eps=eps)


@op("native_layer_norm")
def layer_norm_and_statistics(x: Value, shape: Ints, weight: Value, bias: Value, eps: float) -> Value:
    over: Any = {"axis": range(-len(shape), 0), "keepdims": True}
    means = tb.mean(x, **over) if x.size else tb.sum(x, **over)
    return layer_norm(x, shape, weight, bias, eps), means, 1 / tb.sqrt(tb.var(x, **over) + eps)


@op("rms_norm")
def rms_norm(x: Value, shape: Ints, weight: Value, eps: float | None) -> Value:
    return tb.nn.rms_norm(x, weight, axis=range(-len(shape), 0), eps=tb.finfo(x.dtype).eps if eps is None else eps)


@op("group_norm")
def group_norm(x: Value, groups: int, weight: Value, bias: Value, eps: float) -> Value:
    return tb.nn.group_norm(x, groups, weight, bias, eps=eps)


def _learns(arguments: Mapping[str, Any]) -> str | None:
    is_updated = arguments["by_input"] and type(arguments["mean"]) is Named
    return "running statistics that it updates, as in training mode" if is_updated else None


@op("batch_norm", refuses=_learns)
def batch_norm(
    x: Value, weight: Value, bias: Value, mean: Value, variance: Value, by_input: bool, momentum: float, eps: float
) -> Value:
    """By given statistics, it is one product and one sum."""
    if not x.size:
        return x
    if by_input:
        return tb.nn.batch_norm(x, None, None, weight, bias, eps=eps)
    scale = (1 if weight is None else weight) / tb.sqrt(variance + eps)
    return x * by_channel(scale, x) + by_channel((0 if bias is None else bias) - mean * scale, x)


@op("_native_batch_norm_legit_no_training")
def batch_norm_at_rest(
    x: Value, weight: Value, bias: Value, mean: Value, variance: Value, momentum: float, eps: float
) -> tuple[Value, ...]:
    return batch_norm(x, weight, bias, mean, variance, False, momentum, eps), mean[:0], mean[:0]


@op("instance_norm", refuses=_learns)
def instance_norm(
    x: Value, weight: Value, bias: Value, mean: Value, variance: Value, by_input: bool, momentum: float, eps: float
) -> Value:
    if by_input:
        return group_norm(x, x.shape[1], weight, bias, eps)
    return batch_norm(x, weight, bias, mean, variance, False, momentum, eps)
