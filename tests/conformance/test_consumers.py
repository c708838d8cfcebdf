"""Libraries that take any Array API namespace give NumPy's results on real data."""

import copy

import numpy as np
import pytest
import scipy.special
import scipy.stats
import sklearn
from einops import array_api as einops
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_digits, load_wine
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge

import tensorbroker as tb
from support.arrays import close, same

pytestmark = pytest.mark.filterwarnings("ignore::tensorbroker.FallbackWarning")


@pytest.fixture(params=["float32", "float64"])
def dtype(request, pool, backend):
    """With a client, on which float32 must reach the device. Decompositions and float64 may fall back."""
    with tb.connect(pool.address, backend=backend, host_threshold=0) as client:
        yield request.param
        assert client.stats().dispatches > 0 or backend == "cpu" or request.param == "float64"


@pytest.mark.parametrize(
    ("estimator", "load", "method"),
    [
        (PCA(5, svd_solver="full"), load_digits, "transform"),
        (PCA(3, svd_solver="covariance_eigh"), load_wine, "transform"),
        (Ridge(solver="svd"), load_diabetes, "predict"),
        (LinearDiscriminantAnalysis(), load_wine, "predict_proba"),
        (LogisticRegression(), load_wine, "predict_proba"),
    ],
    ids=["PCA", "PCA by covariance", "Ridge", "LDA", "LogisticRegression"],
)
def test_scikit_learn(dtype, estimator, load, method):
    features, targets = load(return_X_y=True)
    features = ((features - features.mean(0)) / (features.std(0) + 1)).astype(dtype)
    targets = targets.astype(dtype) if load is load_diabetes else targets
    expected = getattr(clone(estimator).fit(features, targets), method)(features)
    with sklearn.config_context(array_api_dispatch=True):
        fitted = copy.deepcopy(clone(estimator).fit(tb.asarray(features), tb.asarray(targets)))
        actual = getattr(fitted, method)(tb.asarray(features))
    assert actual.dtype == expected.dtype
    close(actual, expected, atol=abs(expected).max() * (1e-3 if dtype == "float32" else 1e-8))


def test_scipy(dtype):
    a = np.log1p(load_wine().data).astype(dtype)
    for function in (scipy.special.softmax, scipy.special.logsumexp, scipy.stats.zscore):
        for axis in (0, 1, None):
            actual = function(tb.asarray(a), axis=axis)
            assert actual.dtype == dtype
            close(actual, function(a, axis=axis), atol=1e-4 if dtype == "float32" else 1e-10)


def test_einops(dtype):
    def work(images):
        grid = einops.rearrange(images, "(a b) h w -> (a h) (b w)", a=3)
        packed, shapes = einops.pack([images, images[:, 0]], "n *")
        pooled = einops.reduce(images, "n (h 2) (w 2) -> h n w", "max")
        return [grid, pooled, einops.repeat(grid, "h w -> h (w 2) c", c=3), *einops.unpack(packed, shapes, "n *")]

    images = load_digits().images[:12].astype(dtype)
    for actual, expected in zip(work(tb.asarray(images)), work(images), strict=True):
        same(actual, expected)
