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
from typing import Any

import numpy as np

from tensorbroker._client import Device
from tensorbroker._graph import dtypes
from tensorbroker._programs.progress import progress
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api.creation import asarray
from tensorbroker_protocol import places
from tensorbroker_protocol.dtypes import Array

_FORMATS = (1, 2)
_LFS_POINTER = b"version https://git-lfs"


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
    """What `save` wrote, with lists for tuples. bfloat16 is widened.

    Another safetensors file gives a dict, and so does the JSON index of a checkpoint that is in several.
    """
    source = Path(path).expanduser()
    refuse_lfs_pointer(source)
    if source.name.lower().endswith(".index.json"):
        return {name: x for shard in _shards(source) for name, x in _read(shard, device)[0].items()}
    tensors, tree = _read(source, device)
    # Another tool may have added or removed tensors and kept the metadata. Then the file loads as a flat dict.
    unused = dict(tensors)
    try:
        arranged = _rebuilt(tree, unused.pop)
    except KeyError:
        return tensors
    return tensors if unused else arranged


def _shards(index: Path) -> list[Path]:
    try:
        shards = [
            index.with_name(name) for name in dict.fromkeys(json.loads(index.read_bytes())["weight_map"].values())
        ]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f'{index} is not JSON with a "weight_map" from names to files in its folder') from None
    for shard in shards:
        refuse_lfs_pointer(shard)
    return shards


def _read(source: Path, device: Device | None) -> tuple[dict[str, Tensor], Any]:
    """The tensors by name, and their nesting if the file has one."""
    import safetensors

    try:
        with safetensors.safe_open(source, "numpy") as file:
            layout = _layout(source, (file.metadata() or {}).get("tensorbroker", ""))
            kinds = {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
            if narrow := [name for name, kind in kinds.items() if kind.startswith(("F8_", "F6_", "F4"))]:
                raise TypeError(f"{narrow[0]!r} in {source} is {kinds[narrow[0]]}, which a tensor cannot hold")
            widened = _bfloat16(source) if "BF16" in kinds.values() else {}
            tensors, paired = {}, layout.get("complex", ())
            with progress(f"loading {source.name}", source.stat().st_size) as advance:
                for name, kind in kinds.items():
                    array = widened[name] if name in widened else file.get_tensor(name)
                    is_paired = name in paired and kind == "F64" and array.shape[-1:] == (2,)
                    tensors[name] = asarray(array.view("complex128")[..., 0] if is_paired else array, device=device)
                    advance(array.nbytes // 2 if name in widened else array.nbytes)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{source} is not a whole safetensors file: {error}") from None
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


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def _bfloat16(source: Path) -> dict[str, Array]:
    """NumPy lacks this dtype, so its bytes are read as the top halves of float32."""
    import safetensors

    entries = safetensors.deserialize(source.read_bytes())  # type: ignore[no-untyped-call, unused-ignore]
    return {
        name: (np.frombuffer(entry["data"], "<u2").astype("uint32") << 16).view("float32").reshape(entry["shape"])
        for name, entry in entries
        if entry["dtype"] == "BF16"
    }


def _rebuilt(tree: Any, find: Callable[[str], Tensor]) -> Any:
    if isinstance(tree, dict):
        return {key: _rebuilt(item, find) for key, item in tree.items()}
    return [_rebuilt(item, find) for item in tree] if isinstance(tree, list) else find(tree)
