"""Opens a model's files, and says what is wrong with them."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tensorbroker._programs.files import refuse_lfs_pointer
from tensorbroker_protocol.dtypes import Array


def read(source: Any) -> tuple[onnx.ModelProto, "Data"]:
    if isinstance(source, onnx.ModelProto):
        return source, Data(None)
    if isinstance(source, bytes | bytearray):
        return _parse(bytes(source), "the data"), Data(None)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    path = Path(source).expanduser().absolute()
    refuse_lfs_pointer(path)
    return _parse(path.read_bytes(), str(path)), Data(path)


def _parse(data: bytes, name: str) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        model = onnx.ModelProto()
    # The opsets come after the graph, so a file that is cut off between two fields lacks them.
    if not (model.graph.output and model.opset_import):
        raise ValueError(f"{name} is truncated, or is not an ONNX model ({len(data):,} bytes)")
    return model


class Data:
    """The values of a model's tensors. External data is mapped, not read."""

    def __init__(self, model: Path | None) -> None:
        self._model = model
        self._files: dict[str, Array] = {}

    def array(self, tensor: onnx.TensorProto) -> Array:
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            try:
                return np.asarray(onnx.numpy_helper.to_array(tensor))
            except ValueError as error:
                raise ValueError(f"the data of {tensor.name!r} does not fit its shape: {error}") from None
        place = {entry.key: entry.value for entry in tensor.external_data}
        location = place.get("location", "")
        if location not in self._files:
            path = self._find(location)
            self._files[location] = np.memmap(path, "uint8", "r") if path.stat().st_size else np.empty(0, "uint8")
        content = self._files[location]
        dtype, shape = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
        start, size = int(place.get("offset", 0)), math.prod(shape) * dtype.itemsize
        if int(place.get("length", size)) != size:
            raise ValueError(f"{tensor.name!r} needs {size:,} bytes, and the model gives it {place['length']}")
        if not 0 <= start <= content.size - size:
            raise ValueError(
                f"the data file {location} is truncated: it has {content.size:,} bytes, "
                f"and {tensor.name!r} ends at {start + size:,}"
            )
        return np.ndarray(shape, dtype, content, start)

    def _find(self, location: str) -> Path:
        if self._model is None:
            raise ValueError(f"the model keeps data in the file {location!r}, so load it by its path")
        path = self._model.parent / location.replace("\\", "/")
        # In a Hugging Face cache the model is a link, and its data is a link into the same other folder.
        if not any(
            path.resolve().is_relative_to(f) for f in (self._model.parent.resolve(), self._model.resolve().parent)
        ):
            raise ValueError(f"the model's data path {location!r} leads outside its folder, {self._model.parent}")
        if not path.is_file():
            raise FileNotFoundError(f"the model's data file {path} is missing: keep it beside the model")
        refuse_lfs_pointer(path)
        return path
