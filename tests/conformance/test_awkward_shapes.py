"""Random layers beside PyTorch's float64. They are large enough for the fast kernels, and many an axis is 1."""

import math
import random
from functools import partial

import numpy as np
import pytest

import tensorbroker as tb
from support.cards import stand_in_card
from support.pools import with_startup

torch = pytest.importorskip("torch")
F = torch.nn.functional

SIZES = [1, 1, 1, 2, 3, 4, 7, 16, 17, 33, 64, 96, 130]


class Dice(random.Random):
    def __init__(self, seed, work):
        super().__init__(seed)
        self.work = work

    def of(self, *options):
        return self.choice(options)

    def sizes(self, count, cost=1):
        """One of them grows until the layer has its work, of which each element takes `cost`."""
        sizes = self.choices(SIZES, k=count)
        while math.prod(sizes) * cost > 2 * self.work and max(sizes) > 1:
            sizes[sizes.index(max(sizes))] //= 2
        sizes[self.randrange(count)] *= max(1, self.work // (math.prod(sizes) * cost))
        return sizes


def windows(dice):
    rank = dice.of(1, 2)
    kernel = dice.of([3] * rank, [dice.of(1, 1, 2, 3, 5, 7) for _ in range(rank)])
    return rank, kernel, [dice.of(1, 1, 1, 2, 3) for _ in kernel], [dice.of(0, size // 2) for size in kernel]


def convolution(dice, name="conv"):
    rank, kernel, stride, padding = windows(dice)
    groups, inner, outer = dice.of((1, 1, 1), (dice.of(2, 16, 33), 1, dice.of(1, 1, 2)), (1, 64, 64), (2, 3, 17))
    options = {"stride": stride, "padding": padding, "dilation": dice.of(1, 1, 1, 2), "groups": groups}
    terms = math.prod(kernel) * (1 if name == "conv" else math.prod(stride))
    batch, *image = dice.sizes(1 + rank, groups * max(inner, outer) * max(1, terms // 3))
    image = [max(size, 2 * reach - 1) for size, reach in zip(image, kernel)]
    filters = (groups * outer, inner) if name == "conv" else (groups * inner, outer)
    shapes = [(batch, groups * inner, *image), (*filters, *kernel), *dice.of([], [(groups * outer,)])]
    return shapes, *[partial(getattr(nn, f"{name}{rank}d"), **options) for nn in (tb.nn, F)]


def transposed_convolution(dice):
    return convolution(dice, "conv_transpose")


def pooling(dice):
    rank, kernel, stride, padding = windows(dice)
    batch, channels, *image = dice.sizes(2 + rank)
    name, options = f"{dice.of('max', 'avg')}_pool{rank}d", {"kernel_size": kernel, "stride": stride}
    shapes = [(batch, channels, *map(max, image, kernel))]
    return shapes, *[partial(getattr(nn, name), **options, padding=padding) for nn in (tb.nn, F)]


def linear(dice):
    batch, rows, depth, columns = Dice(dice.random(), 16 * dice.work).sizes(4)
    if max(rows * depth * batch, depth * columns, batch * rows * columns) > 4 * dice.work:
        return linear(dice)
    is_turned, ending = dice.of(False, True), dice.of("bias", "gelu", "residual", "norm")

    def layer(nn, x, w, bias, residual):
        y = x @ (w.T if is_turned else w) + bias
        return {"bias": y, "gelu": nn.gelu(y), "residual": residual + y, "norm": norm(nn, y + residual)}[ending]

    matrix = (columns, depth) if is_turned else (depth, columns)
    shapes = [(batch, rows, depth), matrix, (columns,), (dice.of(1, batch), rows, columns)]
    return shapes, partial(layer, tb.nn), partial(layer, F)


def norm(nn, x, *rows):
    return nn.layer_norm(x, *[x.shape[-1:]] * (nn is F), *rows, eps=0.1)


def row_layer(dice):
    shape, name, axis = dice.sizes(3), dice.of("norm", "softmax", "log_softmax"), dice.of(0, 1, -1, -1)
    if name == "norm":
        return [shape, shape[-1:], shape[-1:]], partial(norm, tb.nn), partial(norm, F)
    return [shape], partial(getattr(tb.nn, name), axis=axis), partial(getattr(F, name), dim=axis)


def attention(dice):
    depth, causal = dice.of(1, 4, 17, 32, 64), dice.of(False, True)
    batch, heads, queries, keys = dice.sizes(4, max(1, depth // 4))
    shapes = [(batch, heads, queries, depth), (batch, heads, keys, depth), (batch, heads, keys, dice.of(depth, 1))]
    shapes += [] if causal else dice.of([], [(batch, 1, 1, keys)], [(queries, keys)], [(queries, 1)])
    return (
        shapes,
        partial(tb.nn.attention, causal=causal),
        partial(F.scaled_dot_product_attention, is_causal=causal),
    )


def sum_of_products(dice):
    shape = dice.sizes(rank := dice.of(2, 3, 4))
    axes, order = tuple(dice.sample(range(rank), dice.of(1, 1, 2))), dice.sample(range(rank), rank)
    shapes = [[shape[order.index(axis)] for axis in range(rank)], [dice.of(1, size) for size in shape]]
    return (
        shapes,
        lambda x, w: (tb.permute_dims(x, order) * w).sum(axes),
        lambda x, w: (x.permute(order) * w).sum(axes),
    )


def chain(dice):
    """Elementwise ops on slices that broadcast, and then an op along one axis, or a product with a few columns."""
    shape, axis, step = dice.sizes(3), dice.randrange(3), dice.of(1, 1, 2)
    ending = dice.of("none", "sum", "all", "max", "centred", "cumsum", "product")
    cut, backwards = (slice(None),) * dice.randrange(3) + (slice(step - 1, None, step),), dice.of([], [axis])

    def layer(xp, x, y, z, w):
        x = xp.tanh(x[cut] * y) - xp.flip(z, **{"axis" if xp is tb else "dims": tuple(backwards)}) * 0.5
        match ending:
            case "sum" | "centred":
                return x.sum(axis) if ending == "sum" else x - x.mean(axis, keepdims=True)
            case "max":
                return x.max(axis) if xp is tb else x.amax(axis)
            case "cumsum":
                return tb.cumulative_sum(x, axis=axis) if xp is tb else x.cumsum(axis)
            case "product":
                return x @ w
        return (x * x).sum() if ending == "all" else x

    whole = [size * (step if n == len(cut) - 1 else 1) for n, size in enumerate(shape)]
    others = [[dice.of(1, size, size) for size in shape] for _ in range(2)]
    return [whole, *others, (shape[-1], *dice.of([], [1], [3]))], partial(layer, tb), partial(layer, torch)


MAKERS = [convolution, transposed_convolution, pooling, linear, row_layer, attention, sum_of_products, chain]


def check(make, seed, work):
    """As it is, or compiled with weights that a worker may lay out anew, or by its gradients."""
    shapes, ours, theirs = make(dice := Dice(seed, work))
    rng, way = np.random.default_rng(seed), dice.of("eager", "published", "published", "gradients")
    arrays = [rng.standard_normal(shape, "float32") for shape in shapes]
    given = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    expected = [theirs(*given)]
    if way == "eager":
        results = [ours(*map(tb.asarray, arrays))]
    elif way == "published":
        weights = [tb.publish(f"awkward {n}", array) for n, array in enumerate(arrays[1:])]
        results = [tb.compile(lambda x: ours(x, *weights))(arrays[0])]
        for n in range(len(weights)):
            tb.unpublish(f"awkward {n}")
    else:
        seen = rng.standard_normal(expected[0].shape, "float32")
        expected = torch.autograd.grad(
            expected, given, torch.tensor(seen, dtype=torch.float64), materialize_grads=True
        )
        results = tb.grad(lambda each: (ours(*each) * seen).sum())(list(map(tb.asarray, arrays)))
    wanted = [tensor.detach().numpy() for tensor in expected]
    for result, right in zip(results, wanted, strict=True):
        where, scale = f"seed {seed}, {way}, {shapes}", max(1, *[abs(each).max() for each in wanted])
        assert result.shape == right.shape, where
        np.testing.assert_allclose(result.numpy(), right, 0, 1e-4 * scale, err_msg=where)


@pytest.mark.long_only("on_wgpu")
@pytest.mark.parametrize("make", MAKERS, ids=lambda make: make.__name__)
def test_a_layer_gives_pytorchs_values(usual, make, long):
    is_slow = usual.backend == "software"
    for seed in range(25 if is_slow else 200 if long else 8):
        check(make, seed, 2 ** (14 + 3 * (seed % (2 if is_slow else 3))))


@pytest.mark.long_only
@pytest.mark.parametrize("make", MAKERS, ids=lambda make: make.__name__)
def test_a_cards_code_gives_pytorchs_values(serve, folder, make):
    env = with_startup(folder, "tensorbroker_worker", stand_in_card())
    with tb.connect(serve("--engine", "torch", "--cpu-workers", "0", env=env).address, backend="gpu"):
        for seed in range(40):
            check(make, seed, 2 ** (14 + seed % 3 * 3))
