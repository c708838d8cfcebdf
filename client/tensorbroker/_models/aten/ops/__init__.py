"""ATen's ops, written with the array functions. Importing a module adds its rows to the table."""

from tensorbroker._models.aten.ops import (  # noqa: F401
    arithmetic,
    attention,
    casts,
    control,
    creation,
    indexing,
    layers,
    recurrent,
    reductions,
    resampling,
    routines,
    shapes,
)
from tensorbroker._models.aten.table import TABLE

__all__ = ["TABLE"]
