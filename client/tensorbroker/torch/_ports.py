"""The names of an exported program's inputs and outputs."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch.utils import _pytree as pytree


def input_names(program: Any) -> list[str]:
    positional, named = program.call_spec.in_spec.children()
    names = program.module_call_graph[0].signature.forward_arg_names or []
    paths = [[names[n] if n < len(names) else f"input_{n}", *rest] for n, *rest in _paths(positional)]
    return _distinct([*paths, *_paths(named)])


def leaf_names(arguments: dict[str, Any]) -> list[str]:
    """For each leaf: the name of its argument, and then the keys that lead to it."""
    return _distinct(_paths(pytree.tree_structure(arguments)))


def output_names(program: Any) -> list[str]:
    """The keys that lead to each leaf. Where those are only positions, "output" comes first."""
    paths = _paths(program.call_spec.out_spec)
    return _distinct([path if path and isinstance(path[0], str) else ["output", *path] for path in paths])


def _paths(spec: Any) -> list[list[Any]]:
    if spec.is_leaf():
        return [[]]
    return [[key, *rest] for key, child in zip(_keys(spec), spec.children()) for rest in _paths(child)]


def _keys(spec: Any) -> Sequence[Any]:
    """A class need not give PyTorch a function for its keys, but they are its context, or a part of that."""
    context = getattr(spec.context, "_fields", spec.context)
    for keys in (context, *context) if isinstance(context, list | tuple) else ():
        is_plain = isinstance(keys, list | tuple) and all(isinstance(key, int | str) for key in keys)
        if is_plain and len(keys) == spec.num_children:
            return list(keys)
    return range(spec.num_children)


def _distinct(paths: Iterable[list[Any]]) -> list[str]:
    names: list[str] = []
    for path in paths:
        name = "_".join(map(str, path))
        while name in names:
            name += "_"
        names.append(name)
    return names
