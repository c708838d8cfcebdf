"""A module's weights from a checkpoint, which never pass through the module."""

import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorbroker._client import Device
from tensorbroker._models.shared.values import HOST_INTEGERS
from tensorbroker._programs import files
from tensorbroker._tensor.storage import bits_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.torch._convert import stored

_LISTED = 8


class Hollow(NamedTuple):
    """A copy of a module whose weights take no memory, and by their names, what the pool is to store."""

    module: torch.nn.Module
    contents: dict[str, Any]


def refuse_meta(module: torch.nn.Module) -> None:
    if empty := [name for name, tensor in _tensors(module) if tensor.is_meta]:
        raise ValueError(
            f"{_listed(empty)} of this {type(module).__name__} are on the meta device, and have no values. "
            "Pass its checkpoint as weights=."
        )


def hollow(module: torch.nn.Module, weights: Any, device: Device | None) -> Hollow:
    """Its stand-ins are on the CPU, since the constants that `forward` makes beside them must have values."""
    if isinstance(weights, str | os.PathLike):
        weights = files.load(weights, device=device)
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights are a path, an hf:// name or a dict, not {type(weights).__name__}")
    checkpoint, saved, groups = dict(_flattened(weights)), module.state_dict(), dict[int, list[str]]()
    tensors = dict(_tensors(module))
    for name, tensor in tensors.items():
        groups.setdefault(id(tensor), []).append(name)
    stand_ins, contents, lacking, unsaved, misfits = {}, dict[str, Any](), [], [], []
    for names in groups.values():
        tensor, key = tensors[names[0]], next((name for name in names if name in checkpoint), None)
        if key is None and any(name in saved for name in names):
            lacking.append(names[0])
        elif key is None and tensor.is_meta:
            unsaved.append(names[0])
        elif key is None:
            stand_ins[id(tensor)] = tensor
        elif _described(checkpoint[key]) != _described(tensor):
            misfits.append(f"{key} is {_described(checkpoint[key])} and should be {_described(tensor)}")
        else:
            stand_ins[id(tensor)] = _stand_in(tensor, checkpoint[key])
            contents |= dict.fromkeys(names, _content(checkpoint[key]))
    _refuse(module, lacking, unsaved, misfits, sorted(checkpoint.keys() - tensors.keys()))
    return Hollow(copy.deepcopy(module, stand_ins), contents)


def _refuse(module: Any, lacking: list[str], unsaved: list[str], misfits: list[str], unknown: list[str]) -> None:
    faults = []
    if lacking:
        faults.append(f"They lack {_listed(lacking)}" + (f", and have {_listed(unknown)}" if unknown else ""))
    if misfits:
        faults.append(_listed(misfits))
    if unsaved:
        faults.append(
            f"No checkpoint holds {_listed(unsaved)}, which are outside its state_dict and on the meta device: "
            "give the module those on the CPU, or add them to a dict of weights"
        )
    if faults:
        raise ValueError(f"the weights do not fit this {type(module).__name__}. {'. '.join(faults)}.")


def _tensors(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Under each of their names, plain attributes included."""
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)
    for prefix, part in module.named_modules(remove_duplicate=False):
        for name, value in vars(part).items():
            if isinstance(value, torch.Tensor):
                yield f"{prefix}.{name}".lstrip("."), value


def _flattened(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor | Tensor | np.ndarray):
        yield prefix[:-1], value
    elif isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(item, f"{prefix}{key}.")


def _described(value: Any) -> str:
    """Floats of any width may stand for one another, and keep their own."""
    kind = "floats" if "float" in str(value.dtype) else str(value.dtype).removeprefix("torch.")
    return f"{kind} of shape {tuple(value.shape)}"


def _stand_in(tensor: Any, value: Any) -> Any:
    """A small buffer becomes part of the graph, so it has its values. Any other's memory is never touched."""
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"), False)
    if tensor.numel() > HOST_INTEGERS:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    own = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
    return own.to("cpu", tensor.dtype, copy=True)


def _content(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value if (bits := bits_of(value)) is None else bits
    return stored(value) if isinstance(value, torch.Tensor) else value


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_LISTED]) + (f" and {len(names) - _LISTED} more" if len(names) > _LISTED else "")
