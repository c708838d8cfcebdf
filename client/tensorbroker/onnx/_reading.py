"""Opens a model's files, and says what is wrong with them."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tensorbroker._models.narrow import NARROW
from tensorbroker._programs.sources import Source, refuse_lfs_pointer
from tensorbroker.onnx._outlining import OWN_FILE, outline
from tensorbroker_protocol.ops.dtypes import Array


def read(source: Any) -> tuple[onnx.ModelProto, "Data"]:
    if isinstance(source, onnx.ModelProto):
        return source, Data(None)
    if isinstance(source, bytes | bytearray):
        content = np.frombuffer(source, "uint8")
        return _parse(content, "the data"), Data(None, content)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    found = Source(source)
    content = _mapped(found.path)
    return _parse(content, str(found.path)), Data(found, content)


def _mapped(path: Path) -> Array:
    return np.memmap(path, "uint8", "r") if path.stat().st_size else np.frombuffer(path.read_bytes(), "uint8")


def _parse(data: Array, name: str) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(outline(data.data))
    except DecodeError:
        model = onnx.ModelProto()
    # The opsets come after the graph, so a file that is cut off between two fields lacks them.
    if not (model.graph.output and model.opset_import):
        raise ValueError(f"{name} is truncated, or is not an ONNX model ({len(data):,} bytes)")
    return model


class Data:
    """The values of a model's tensors. Large ones are mapped, not read."""

    def __init__(self, source: Source | None, content: Array | None = None) -> None:
        self._source = source
        self._files = {} if content is None else {OWN_FILE: content}

    def array(self, tensor: onnx.TensorProto) -> Array:
        if _place(tensor) and tensor.data_type in NARROW:
            tensor = onnx.TensorProto(
                dims=tensor.dims, data_type=tensor.data_type, raw_data=self.bits(tensor).tobytes()
            )
        if _place(tensor):
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            return np.ndarray(
                tuple(tensor.dims), dtype, self._external(tensor, math.prod(tensor.dims) * dtype.itemsize)
            )
        try:
            return np.asarray(onnx.numpy_helper.to_array(tensor))
        except ValueError as error:
            raise ValueError(f"the data of {tensor.name!r} does not fit its shape: {error}") from None

    def bits(self, tensor: onnx.TensorProto) -> Array:
        """Of a narrow type, as they are stored."""
        bits = NARROW[tensor.data_type].bits
        if _place(tensor):
            data: Any = self._external(tensor, -(-math.prod(tensor.dims) * bits // 8))
        else:
            data = onnx.numpy_helper.from_array(self.array(tensor)).raw_data
        return np.frombuffer(data, "uint16" if bits == 16 else "uint8")

    def _external(self, tensor: onnx.TensorProto, size: int) -> Array:
        place = _place(tensor)
        if (location := place.get("location", "")) not in self._files:
            self._files[location] = _mapped(self._find(location))
        content, start = self._files[location], int(place.get("offset", 0))
        if int(place.get("length", size)) != size:
            raise ValueError(f"{tensor.name!r} needs {size:,} bytes, and the model gives it {place['length']}")
        if not 0 <= start <= content.size - size:
            raise ValueError(
                f"the data file {location} is truncated: it has {content.size:,} bytes, "
                f"and {tensor.name!r} ends at {start + size:,}"
            )
        return content[start : start + size]

    def _find(self, location: str) -> Path:
        if self._source is None:
            raise ValueError(f"the model keeps data in the file {location!r}, so load it by its path")
        model, path = self._source.path, self._source.beside(location.replace("\\", "/"))
        folders = [model.parent.resolve(), model.resolve().parent]
        if Path(os.path.normpath(path)).is_relative_to(os.path.normpath(model.parent)):
            folders += _blob_folders(model)
        if not any(map(path.resolve().is_relative_to, folders)):
            raise ValueError(f"the model's data path {location!r} leads outside its folder, {model.parent}")
        if not path.is_file():
            raise FileNotFoundError(f"the model's data file {path} is missing: keep it beside the model")
        refuse_lfs_pointer(path)
        return path


def _blob_folders(link: Path) -> Iterator[Path]:
    """Where a Hugging Face cache keeps the content of a model's files, if the model is in one.

    Each file is a link into its repository's blobs, and a blob may be a link into those that repositories share.
    """
    while link.is_symlink():
        link = link.parent / link.readlink()
        if (folder := link.parent.resolve()).name == "blobs":
            yield from (folder, folder.parent.parent / "blobs")


def _place(tensor: onnx.TensorProto) -> dict[str, str]:
    """Where its data is, if not in it."""
    place = {entry.key: entry.value for entry in tensor.external_data}
    return place if tensor.data_location == onnx.TensorProto.EXTERNAL or place.get("location") == OWN_FILE else {}
