"""The names of an exported program's inputs and outputs."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from torch.utils import _pytree as pytree


def input_names(program: Any) -> list[str]:
    positional, named = _with_places(program.call_spec.in_spec)
    names = program.module_call_graph[0].signature.forward_arg_names or []
    names = [*names, *(f"input_{n}" for n in range(len(names), len(positional)))]
    return leaf_names(dict(zip(names, positional)) | named)


def leaf_names(arguments: dict[str, Any]) -> list[str]:
    """For each leaf: the name of its argument, and then the keys that lead to it."""
    return _distinct(_paths(arguments))


def output_names(program: Any) -> list[str]:
    """The keys that lead to each leaf. Where those are only positions, "output" comes first."""
    paths = _paths(_with_places(program.call_spec.out_spec))
    return _distinct([path if path and isinstance(path[0], str) else ["output", *path] for path in paths])


def _with_places(spec: Any) -> Any:
    return pytree.tree_unflatten(range(spec.num_leaves), spec)


def _paths(tree: Any) -> list[list[Any]]:
    found = pytree.tree_flatten_with_path(tree)[0]
    return [[dataclasses.astuple(key)[0] for key in path] for path, _ in found]


def _distinct(paths: Iterable[list[Any]]) -> list[str]:
    names: list[str] = []
    for path in paths:
        name = "_".join(map(str, path))
        while name in names:
            name += "_"
        names.append(name)
    return names
