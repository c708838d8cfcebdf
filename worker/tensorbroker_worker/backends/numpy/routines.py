"""Decompositions and Fourier transforms, by LAPACK and pocketfft."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from tensorbroker_protocol.ops.dtypes import Array
from tensorbroker_protocol.ops.graph import Node
from tensorbroker_protocol.ops.routines import TRANSFORMS

_VARIANTS: dict[str, Callable[..., Any]] = {
    "qr_complete": partial(np.linalg.qr, mode="complete"),
    "svd": partial(np.linalg.svd, full_matrices=False),
    "svd_complete": np.linalg.svd,
}


def routine(node: Node) -> Callable[..., Any]:
    if node.op in TRANSFORMS:
        unscaled = "forward" if TRANSFORMS[node.op].inverse else "backward"
        return partial(_transform, partial(getattr(np.fft, node.op), n=node.attrs.n, norm=unscaled), node)
    if node.op == "solve":
        return np.linalg.solve
    return partial(_joined, _VARIANTS.get(node.op) or getattr(np.linalg, node.op), node.op.startswith("svd"))


def _transform(function: Callable[[Array], Array], node: Node, x: Array) -> Array:
    return function(x) if x.size else np.zeros(node.spec.shape, node.spec.dtype)


def _joined(function: Callable[[Array], Any], needs_finite: bool, x: Array) -> Array:
    # LAPACK's iterations can go on for ever on infinities.
    if needs_finite and not np.isfinite(x).all():
        raise np.linalg.LinAlgError("cannot decompose a matrix that holds NaN or infinity")
    results = function(x)
    batch = x.shape[:-2]
    parts = results if isinstance(results, tuple) else [results]
    return np.concatenate([p.reshape(*batch, prod(p.shape[len(batch) :])) for p in parts], -1, dtype=x.dtype)
