"""ONNX's ops, written with the array functions. Importing a module adds its rows to the table."""

from tensorbroker.onnx._ops import (  # noqa: F401
    arithmetic,
    control,
    indexing,
    layers,
    quantised,
    recurrent,
    reductions,
    resampling,
    shapes,
    signals,
)
from tensorbroker.onnx._ops.table import TABLE

__all__ = ["TABLE"]
