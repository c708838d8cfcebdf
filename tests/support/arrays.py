"""Test data, and comparison with NumPy."""

import numpy as np

DEVICE_DTYPES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
]


def sample(shape, dtype="float32", seed=0):
    """Small whole numbers, so that sums and products are exact in any order."""
    values = np.random.default_rng(seed).integers(-4, 5, shape)
    return np.asarray(values > 0 if dtype == "bool" else values).astype(dtype)


def same(tensor, expected):
    actual = tensor.numpy()
    assert (tensor.shape, tensor.dtype) == (actual.shape, actual.dtype)
    np.testing.assert_array_equal(actual, np.asarray(expected), strict=True)


def close(tensor, expected, rtol=1e-5, atol=1e-6):
    actual = tensor.numpy()
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)
