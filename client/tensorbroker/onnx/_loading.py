"""From a file to a model on the pool."""

import os
from collections.abc import Callable
from typing import Any

from tensorbroker._client import Device, session_for
from tensorbroker._models.model import Blueprint, Model
from tensorbroker._programs.compiled import checked_precision
from tensorbroker._programs.publishing import hold


def load(
    source: str | os.PathLike[str] | bytes | Any, *, device: Device | None = None, precision: str | None = None
) -> Model:
    """A model from a path, hf://OWNER/REPO/FILE, bytes or an onnx.ModelProto.

    Its weights go to the pool, where all processes that load the same model share one copy. `precision` is as
    in `tb.compile`, and is published with the model. Without it, the file's float16 products have that precision,
    and all others "highest". Raises Unsupported, naming all that the pool lacks.
    """
    return with_proto(source, device, precision)[0]


def with_proto(
    source: Any, device: Device | None, precision: str | None, check: Callable[[Any], None] = lambda proto: None
) -> tuple[Model, Any]:
    """`check` may refuse the model before its weights go to the pool."""
    precision = None if precision is None else checked_precision(precision)
    try:
        from tensorbroker.onnx import _convert, _reading
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}: loading a model needs `pip install tensorbroker[onnx]`") from None
    proto, data = _reading.read(source)
    check(proto)
    description, weights = _convert.convert(proto, data)
    if precision is None and not _convert.has_float16(description, weights):
        precision = "highest"  # which is the same here, and so must give the same `version`
    session = session_for(device)
    return Model(
        Blueprint(description._replace(precision=precision)), hold(session, weights), Device(session)
    ), proto
