"""`save` and `load`, in the safetensors format.

A tensor's name in the file is its path through the dicts and lists, joined by dots. The metadata entry
"tensorbroker" holds JSON of {"format": 1, "tree": ...}: the same dicts and lists with names in place of tensors.
safetensors lacks complex128. A file that needs it has format 2, and "complex": the names of the tensors that
are stored as float64, with a last axis of the real and the imaginary part.
"""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorbroker._client import Device
from tensorbroker._graph import dtypes
from tensorbroker._graph.nodes import SOURCE, Node
from tensorbroker._graph.origins import FileData
from tensorbroker._programs.private_copies import private_copies
from tensorbroker._programs.sources import Source, refuse_lfs_pointer
from tensorbroker._tensor.operands import owner_for
from tensorbroker._tensor.storage import widened
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.host import places
from tensorbroker_protocol.ops.dtypes import Array, Spec

_FORMATS = (1, 2)
DTYPES = {"BOOL": "bool", "BF16": "uint16", "C64": "complex64"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)
}


def save(path: str | os.PathLike[str], tensors: Any) -> None:
    """Write a tensor, or dicts and lists of tensors and host arrays. The file is replaced whole or not at all."""
    import safetensors.numpy

    arrays: dict[str, Array] = {}
    tree = _named(tensors, (), arrays)
    paired = [name for name, array in arrays.items() if array.dtype == "complex128"]
    arrays |= {name: arrays[name][..., None].view("float64") for name in paired}
    layout = {"format": 2, "tree": tree, "complex": paired} if paired else {"format": 1, "tree": tree}
    with replacing(path) as partial:
        try:
            safetensors.numpy.save_file(arrays, partial, {"tensorbroker": json.dumps(layout)})
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot save to {path}: {error}") from None


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A file to write, which takes the place and the permissions of `path` if the block succeeds."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"cannot save to {target}: it is a folder")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {target}: there is no folder {target.parent}")
    with tempfile.TemporaryDirectory(prefix=".tensorbroker-", dir=target.parent) as folder:
        partial = Path(folder, "partial")
        partial.touch()
        mode = (target if target.exists() else partial).stat().st_mode
        yield partial
        places.commit_file(partial, target, mode)


def _named(value: Any, path: tuple[str, ...], arrays: dict[str, Array]) -> Any:
    if isinstance(value, Mapping):
        if wrong := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"the keys of a saved dict are strings, not {type(wrong[0]).__name__}")
        return {key: _named(item, (*path, key), arrays) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_named(item, (*path, str(position)), arrays) for position, item in enumerate(value)]
    name = ".".join(path) if path else "tensor"
    array, dtype = dtypes.host_array(value)
    if name in arrays or name == "__metadata__":
        raise ValueError(f"the name {name!r} is taken in the file: rename a key")
    arrays[name] = np.asarray(array, dtype, order="C")
    return name


def load(path: str | os.PathLike[str], *, device: Device | None = None) -> Any:
    """What `save` wrote, with lists for tuples. bfloat16 gives float32, which takes only bfloat16's memory.

    Another safetensors file gives a dict, and so does the JSON index of a checkpoint that is in several.
    """
    source = Source(path)
    if _is_index(source.path):
        return {name: x for shard in _shards(source) for name, x in _read(shard, device)[0].items()}
    tensors, tree = _read(source.path, device)
    # Another tool may have added or removed tensors and kept the metadata. Then the file loads as a flat dict.
    unused = dict(tensors)
    try:
        arranged = _rebuilt(tree, unused.pop)
    except KeyError:
        return tensors
    return tensors if unused else arranged


def _is_index(path: Path) -> bool:
    """A safetensors file may have any name. It starts with a length of eight bytes, whose last four are zeros."""
    with path.open("rb") as file:
        return path.suffix.lower() == ".json" and file.read(8)[4:] != bytes(4)


def _shards(source: Source) -> list[Path]:
    index = source.path
    try:
        names = [index.with_name(name).name for name in json.loads(index.read_bytes())["weight_map"].values()]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f'{index} is not JSON with a "weight_map" from names to files in its folder') from None
    for shard in (shards := list(map(source.beside, dict.fromkeys(names)))):
        refuse_lfs_pointer(shard)
    return shards


class Stored(NamedTuple):
    kind: str  # as safetensors names it, such as "BF16"
    shape: tuple[int, ...]
    span: range  # in the file


def read_header(source: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """Where each tensor of a safetensors file is, and the file's metadata."""
    import safetensors

    try:
        with safetensors.safe_open(source, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
    except safetensors.SafetensorError as error:
        raise ValueError(f"{source} is not a whole safetensors file: {error}") from None
    with source.open("rb") as opened:
        start = 8 + int.from_bytes(opened.read(8), "little")
        header = json.loads(opened.read(start - 8))
    spans = {name: range(*(start + offset for offset in header[name]["data_offsets"])) for name in names}
    return {name: Stored(header[name]["dtype"], (*header[name]["shape"],), spans[name]) for name in names}, metadata


def _read(source: Path, device: Device | None) -> tuple[dict[str, Tensor], Any]:
    """The tensors by name, and their nesting if the file has one."""
    with source.open("rb") as opened:
        header, metadata = read_header(source)
        layout = _layout(source, metadata.get("tensorbroker", ""))
        for name, stored in header.items():
            if stored.kind not in DTYPES:
                raise TypeError(f"{name!r} in {source} is {stored.kind}, which a tensor cannot hold")
        contents = private_copies(opened, {name: stored.span for name, stored in header.items()})
    owner, tensors = owner_for(device), {}
    for name, (kind, shape, _) in header.items():
        is_paired = name in layout.get("complex", ()) and kind == "F64" and shape[-1:] == (2,)
        spec = (Spec("complex128", shape[:-1]) if is_paired else Spec(DTYPES[kind], shape)).checked()
        tensor = Tensor(Node(SOURCE, spec, owner, FileData(spec.over(contents[name]), fetched=True)))
        tensors[name] = widened(tensor) if kind == "BF16" else tensor
    return tensors, layout.get("tree")


def _layout(source: Path, described: str) -> dict[str, Any]:
    try:
        layout: dict[str, Any] = json.loads(described)
        version = layout["format"]
    except (ValueError, KeyError, TypeError):
        return {}
    if version not in _FORMATS:
        raise ValueError(
            f"{source} has format {version}, and this release reads up to {_FORMATS[-1]}: upgrade tensorbroker"
        )
    return layout


def _rebuilt(tree: Any, find: Callable[[str], Tensor]) -> Any:
    if isinstance(tree, dict):
        return {key: _rebuilt(item, find) for key, item in tree.items()}
    return [_rebuilt(item, find) for item in tree] if isinstance(tree, list) else find(tree)
