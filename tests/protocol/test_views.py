"""Index maps, against NumPy's strided arrays."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from tensorbroker_protocol.ops.views import View


def elements(view, base):
    flat = np.ascontiguousarray(base).ravel()
    index = view.offset + sum(axis * stride for axis, stride in zip(np.indices(view.shape), view.strides))
    return flat[np.broadcast_to(index, view.shape)]


@st.composite
def views(draw, shape):
    view = View.of(shape).permuted(draw(st.permutations(range(len(shape)))))
    for axis, size in enumerate(view.shape):
        chosen = range(*draw(st.just(slice(None)) | st.slices(size)).indices(size)) or range(size)
        view = view.sliced(axis, chosen.start, len(chosen), chosen.step)
    return view.broadcast((2, *view.shape)) if draw(st.booleans()) else view


@st.composite
def factorings(draw, size):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return (*shape, size)


SHAPES = array_shapes(max_dims=4, max_side=4)


@settings(max_examples=300)
@given(st.data(), SHAPES)
def test_reshape_is_a_view_exactly_where_numpys_is(data, shape):
    base = np.arange(np.prod(shape))
    view = data.draw(views(shape))
    wanted = data.draw(factorings(view.size))
    strided = np.ndarray(view.shape, base.dtype, base, view.offset * 8, [s * 8 for s in view.strides])
    reshaped = view.reshaped(wanted)
    assert (reshaped is not None) == np.shares_memory(strided.reshape(wanted), base)
    if reshaped is not None:
        np.testing.assert_array_equal(elements(reshaped, base), strided.reshape(wanted))


@settings(max_examples=500)
@given(st.data(), SHAPES)
def test_composed_views_show_the_same_elements(data, shape):
    base = np.arange(np.prod(shape))
    inner = data.draw(views(shape))
    own_shape = data.draw(st.just(inner.shape) | factorings(inner.size))
    outer = data.draw(views(own_shape))
    composed = outer.through(inner)
    assert composed is not None or own_shape != inner.shape
    if composed is not None:
        np.testing.assert_array_equal(elements(composed, base), elements(outer, elements(inner, base)))


@given(st.data(), SHAPES)
def test_bounds_overlap_and_cover(data, shape):
    base = np.arange(np.prod(shape))
    view = data.draw(views(shape))
    shown = elements(view, base).ravel()
    assert view.bounds() == (shown.min(), shown.max())
    assert view.overlaps() == (len(set(shown)) < shown.size)
    assert view.covers(base.size) == np.array_equal(shown, base)
