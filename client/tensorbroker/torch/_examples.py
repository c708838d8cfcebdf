"""A module's example inputs, and which of their sizes may vary."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from tensorbroker._tensor.tensor import Tensor
from tensorbroker.torch._ports import leaf_names

_ARRAYS = (torch.Tensor, np.ndarray, np.generic, Tensor)


class Example(NamedTuple):
    """By the names of the model's inputs. `arguments` puts such tensors among the module's other arguments."""

    tensors: dict[str, Any]
    freed: dict[str, dict[int, Any]]  # each axis's name, `Dim` or hint
    arguments: Callable[[Mapping[str, Any]], Any]

    def fixed(self, axes: Iterable[tuple[str, int]], size: int) -> "Example":
        """These axes take a smaller size, and the others stay free wherever the module lets them."""
        tensors, freed = (
            dict(self.tensors),
            {name: dict.fromkeys(own, Dim.AUTO) for name, own in self.freed.items()},
        )
        for name, axis in axes:
            tensors[name] = tensors[name].narrow(axis, 0, size)
            del freed[name][axis]
        return Example({name: _copied(x) for name, x in tensors.items()}, freed, self.arguments)


def example_of(module: torch.nn.Module, example_inputs: Any, dynamic_shapes: Any) -> Example:
    if isinstance(example_inputs, Mapping):
        given: Any = (), dict(example_inputs)
    else:
        given = tuple(example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]), {}
    leaves, nesting = pytree.tree_flatten(given)
    positional, named = pytree.tree_unflatten(range(len(leaves)), nesting)
    signature = inspect.signature(module.forward)
    try:
        nested = dict(signature.bind(*positional, **named).arguments)
    except TypeError as error:
        raise TypeError(f"example_inputs do not fit {type(module).__name__}.forward: {error}") from None
    # Keywords go by their own names and in their own order, whether or not `**kwargs` takes them.
    flat = (signature.bind_partial(*positional).arguments if positional else {}) | named
    if isinstance(dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *given)
    places: Any = nested
    if isinstance(dynamic_shapes, Mapping) and not dynamic_shapes.keys() <= nested.keys():
        places = flat
    elif isinstance(dynamic_shapes, Sequence) and not _is_nested(dynamic_shapes, nested):
        places = [*positional, *named.values()]
    names = {n: name for n, name in enumerate(leaf_names(flat)) if isinstance(leaves[n], _ARRAYS)}
    tensors = {name: _copied(leaves[n]) for n, name in names.items()}
    freed = {name: dict[int, Any]() for name in tensors}
    for n, (spec, path) in _specs(places, dynamic_shapes, "dynamic_shapes"):
        if n not in names:
            raise ValueError(f"{path} frees {leaves[n]!r:.40}, and only a tensor's sizes can vary")
        name = names[n]
        freed[name] = _free_axes(tensors[name], spec, path)
        for axis, dim in freed[name].items():
            if tensors[name].shape[axis] == 1 and dim is not Dim.AUTO:  # it would take the paths particular to 1
                tensors[name] = tensors[name].repeat_interleave(2, axis)

    def arguments(inputs: Mapping[str, Any]) -> Any:
        return pytree.tree_unflatten([inputs[names[n]] if n in names else x for n, x in enumerate(leaves)], nesting)

    return Example(tensors, freed, arguments)


def _is_nested(shapes: Sequence[Any], nested: Mapping[str, Any]) -> bool:
    """Has it one item for all of `*args`, as PyTorch wants, and not one for each?"""
    pairs = zip(nested.values(), shapes)
    return len(shapes) == len(nested) and not any(type(x) is tuple and isinstance(y, Mapping) for x, y in pairs)


def _specs(places: Any, shapes: Any, path: str) -> Iterator[tuple[int, tuple[Any, str]]]:
    """For each leaf's number, what `dynamic_shapes` says of it, and where."""
    if shapes is None:
        return
    if type(places) is int:
        yield places, (shapes, path)
        return
    if not isinstance(places, Mapping):
        places = dict(enumerate(places if isinstance(places, Sequence) else pytree.tree_leaves(places)))
    if isinstance(shapes, list | tuple) and len(shapes) == len(places):
        shapes = dict(zip(places, shapes))
    if not isinstance(shapes, Mapping) or any(type(key) is not str for key in shapes.keys() - places.keys()):
        raise ValueError(f'{path} needs an item for each of {list(places)}, such as {{0: "batch"}} or None')
    for key, item in shapes.items():
        if key not in places:
            raise ValueError(f"{path} names {key!r}, and example_inputs have only {list(places)} there")
        yield from _specs(places[key], item, f"{path}[{key!r}]")


def _free_axes(leaf: Any, spec: Any, path: str) -> dict[int, Any]:
    axes = dict(enumerate(spec)) if isinstance(spec, list | tuple) else spec
    if not isinstance(axes, Mapping) or not all(type(n) is int and -leaf.ndim <= n < leaf.ndim for n in axes):
        raise ValueError(f'{path} must name axes of shape {tuple(leaf.shape)}, as {{0: "batch"}} does: {spec!r}')
    return {n % leaf.ndim: dim for n, dim in axes.items() if not (dim in (None, Dim.STATIC) or type(dim) is int)}


def _copied(value: Any) -> Any:
    """The exporter would take a tensor that is given twice for one input."""
    if isinstance(value, np.ndarray | np.generic | Tensor):
        return torch.from_numpy(np.array(value))
    if value.is_meta:
        return torch.zeros(value.shape, dtype=value.dtype)
    return value.detach().contiguous().clone() if value.layout == torch.strided else value
