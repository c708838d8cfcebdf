"""Convolutions by Winograd's transforms, and a card's pools, beside plain sums in float64."""

from functools import cache

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from support.rig import Rig
from support.segments import Plan, whole
from support.torch_rigs import TORCH_RIGS, torch_rig
from tensorbroker_protocol.ops.dtypes import Spec, identity
from tensorbroker_protocol.ops.layers import Convolution, Pool
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends import winograd

rig_of = cache(Rig)


@pytest.fixture(params=["wgpu", *TORCH_RIGS[1:]])
def rig(request, monkeypatch):
    """With every convolution that can be transformed taken as large enough."""
    monkeypatch.setattr(winograd, "pays", lambda *_: True)
    return rig_of("wgpu") if request.param == "wgpu" else torch_rig(request.param, monkeypatch)


def layer(before=(1, 1), after=(1, 1), steps=(1, 1)):
    return Convolution(steps, (1, 1), before, after, 1)


def plainly(x, w, attrs):
    padded = np.pad(x.astype("float64"), [*[(0, 0)] * (x.ndim - 2), *zip(attrs.before, attrs.after)])
    with np.errstate(all="ignore"):
        return np.einsum("...cyxij,kcij->...kyx", sliding_window_view(padded, (3, 3), (-2, -1)), w)


def normal(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape, "float32") for shape in shapes]


@pytest.mark.parametrize(
    ("shape", "attrs"),
    [((2, 33, 8, 12), layer()), ((3, 33, 7, 5), layer((0, 2), (3, 0))), ((3, 1, 33, 3, 3), layer((0, 0), (0, 0)))],
)
def test_images_of_any_size_and_padding_are_convolved(rig, shape, attrs):
    x, w = normal(shape, (5, 33, 3, 3))
    expected = plainly(x, w, attrs)
    result = Plan(rig, [x, w], ("convolve", attrs, (0, 1)))(x, w)
    np.testing.assert_allclose(result, expected, atol=4e-6 * abs(expected).max())


def test_views_are_read_and_the_next_ops_follow(rig):
    arrays = x, w, residual = normal((2, 8, 4, 32), (32, 32, 3, 3), (2, 32, 8, 4))
    turned = ("view", View.of(x.shape).permuted((0, 3, 1, 2)), (0,))
    plan = Plan(rig, arrays, turned, ("convolve", layer(), (3, 1)), ("add", (), (4, 2)), ("abs", (), (5,)))
    np.testing.assert_allclose(
        plan(*arrays), abs(plainly(x.transpose(0, 3, 1, 2), w, layer()) + residual), atol=2e-4
    )


def test_an_infinity_or_a_nan_reaches_only_the_results_that_read_it(rig):
    x, w = normal((2, 33, 8, 12), (5, 33, 3, 3))
    x[0, 3, 2, 2], x[0, 4, 3, 3], x[1, 0, 7, 4] = np.inf, -np.inf, np.nan
    result = Plan(rig, [x, w], ("convolve", layer(), (0, 1)))(x, w)
    np.testing.assert_allclose(result, plainly(x, w, layer()), atol=2e-4)


@pytest.mark.parametrize(
    ("images", "filters", "attrs", "pays"),
    [
        ((32, 64, 56, 56), (64, 64, 3, 3), layer(), True),
        ((32, 512, 7, 7), (512, 512, 3, 3), layer(), True),
        ((1, 512, 7, 7), (512, 512, 3, 3), layer(), False),
        ((32, 3, 224, 224), (64, 3, 3, 3), layer(), False),
        ((32, 64, 56, 56), (64, 64, 5, 5), layer(), False),
        ((32, 64, 56, 56), (64, 64, 3, 3), layer(steps=(2, 2)), False),
        ((2048, 64, 56, 56), (64, 64, 3, 3), layer(), False),
    ],
)
def test_only_large_convolutions_of_many_channels_are_transformed(images, filters, attrs, pays):
    subgraph = whole([Spec("float32", images), Spec("float32", filters)], ("convolve", attrs, (0, 1)))
    assert winograd.pays(subgraph.graph, 2, 2**29) == pays


@pytest.mark.parametrize("place", TORCH_RIGS[1:])
@pytest.mark.parametrize(
    ("kind", "dtype", "order"),
    [("max", "float32", (0, 1, 2, 3)), ("max", "float16", (0, 3, 1, 2)), ("sum", "float32", (0, 3, 1, 2))],
)
def test_a_card_pools_small_windows_in_either_layout(place, monkeypatch, kind, dtype, order):
    x = normal((2, 9, 11, 7))[0].astype(dtype)
    x[0, 2, 2, 2], x[1, :, :, 3] = np.nan, -np.inf
    attrs = Pool(steps=(2, 1), gaps=(1, 1 + (kind == "max")), before=(1, 0), after=(2, 1), kernel=(3, 2), kind=kind)
    turned = ("view", View.of(x.shape).permuted(order), (0,))
    plan = Plan(torch_rig(place, monkeypatch), [x], turned, ("pool", attrs, (1,)))
    padded = np.pad(x.transpose(order), [(0, 0), (0, 0), (1, 2), (0, 1)], constant_values=identity(kind, dtype))
    windows = sliding_window_view(padded, (3, 1 + attrs.gaps[1]), (2, 3))[:, :, ::2, :, :, :: attrs.gaps[1]]
    np.testing.assert_allclose(plan(x), getattr(windows, kind)((-2, -1)), atol=1e-6)
    assert plan.code.steps[0].attrs.name == "pool"
