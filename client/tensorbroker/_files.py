"""`save` and `load`, in the safetensors format.

A tensor's name in the file is its path through the dicts and lists, joined by dots. The metadata entry
"tensorbroker" holds JSON of {"format": 1, "tree": ...}: the same dicts and lists with names in place of tensors.
"""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tensorbroker import _dtypes as dtypes
from tensorbroker._client import Device
from tensorbroker._tensor import Tensor
from tensorbroker.array_api.creation import asarray
from tensorbroker_protocol import places
from tensorbroker_protocol.dtypes import Array

_FORMAT = 1
_LFS_POINTER = b"version https://git-lfs"


def save(path: str | os.PathLike[str], tensors: Any) -> None:
    """Write a tensor, or dicts and lists of tensors and host arrays. The file is replaced whole or not at all."""
    import safetensors.numpy

    arrays: dict[str, Array] = {}
    tree = _named(tensors, (), arrays)
    with replacing(path) as partial:
        try:
            safetensors.numpy.save_file(
                arrays, partial, {"tensorbroker": json.dumps({"format": _FORMAT, "tree": tree})}
            )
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
        partial.chmod(mode)
        places.commit_file(partial, target)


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
    if dtype == "complex128":
        raise TypeError(f"{name!r} is complex128, which safetensors lacks: save its real and imaginary parts")
    arrays[name] = np.asarray(array, dtype, order="C")
    return name


def load(path: str | os.PathLike[str], *, device: Device | None = None) -> Any:
    """What `save` wrote, with lists for tuples. Another safetensors file gives a dict. bfloat16 is widened."""
    import safetensors

    source = Path(path).expanduser()
    refuse_lfs_pointer(source)
    try:
        with safetensors.safe_open(source, "numpy") as file:
            names = list(file.keys())
            kinds = {name: file.get_slice(name).get_dtype() for name in names}
            if narrow := [name for name in names if kinds[name].startswith(("F8", "F6", "F4"))]:
                raise TypeError(f"{narrow[0]!r} in {source} is {kinds[narrow[0]]}, which a tensor cannot hold")
            widened = _bfloat16(source) if "BF16" in kinds.values() else {}
            tensors = {n: asarray(widened[n] if n in widened else file.get_tensor(n), device=device) for n in names}
            described = (file.metadata() or {}).get("tensorbroker")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{source} is not a whole safetensors file: {error}") from None
    return tensors if described is None else _arranged(source, described, tensors)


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


def _arranged(source: Path, described: str, tensors: dict[str, Tensor]) -> Any:
    """Another tool may have added or removed tensors and kept the metadata. Then the file loads as a flat dict."""
    unused = dict(tensors)
    try:
        layout = json.loads(described)
        version = layout["format"]
        tree = _rebuilt(layout["tree"], unused.pop) if version == _FORMAT else None
    except (ValueError, KeyError, TypeError):
        return tensors
    if version != _FORMAT:
        raise ValueError(
            f"{source} has format {version}, and this release reads format {_FORMAT}: upgrade tensorbroker"
        )
    return tensors if unused else tree


def _rebuilt(tree: Any, find: Callable[[str], Tensor]) -> Any:
    if isinstance(tree, dict):
        return {key: _rebuilt(item, find) for key, item in tree.items()}
    return [_rebuilt(item, find) for item in tree] if isinstance(tree, list) else find(tree)
