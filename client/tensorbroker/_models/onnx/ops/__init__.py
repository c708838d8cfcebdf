"""ONNX's ops, written with the array functions. Importing a module adds its rows to the table."""

from tensorbroker._models.onnx.ops import (  # noqa: F401
    arithmetic,
    attention,
    control,
    fused,
    indexing,
    layers,
    narrow,
    quantised,
    quantised_fused,
    recurrent,
    reductions,
    regions,
    resampling,
    shapes,
    signals,
)
from tensorbroker._models.onnx.ops.table import TABLE

__all__ = ["TABLE"]
