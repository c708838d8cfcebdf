"""Tuples, lists and dicts, nested, as a flat list of leaves and a description of the nesting."""

from collections.abc import Iterator
from typing import Any

# None for a leaf; else the container's type, its keys if it is a dict, and its items' shapes.
Nesting = tuple[type, tuple[Any, ...], tuple["Nesting", ...]] | None
_CONTAINERS = (tuple, list, dict)


def flatten(tree: Any, leaves: list[Any]) -> Nesting:
    if not isinstance(tree, _CONTAINERS):
        leaves.append(tree)
        return None
    keys, items = (tuple(tree), tree.values()) if isinstance(tree, dict) else ((), tree)
    # A training step has hundreds of leaves, so none takes a call of its own.
    children: list[Nesting] = []
    for item in items:
        if isinstance(item, _CONTAINERS):
            children.append(flatten(item, leaves))
        else:
            children.append(None)
            leaves.append(item)
    return type(tree), keys, tuple(children)


def rebuild(nesting: Nesting, leaves: Iterator[Any]) -> Any:
    if nesting is None:
        return next(leaves)
    kind: Any
    kind, keys, children = nesting
    items = [next(leaves) if child is None else rebuild(child, leaves) for child in children]
    if kind is list:
        return items
    if issubclass(kind, dict):
        mapping = kind()
        mapping.update(zip(keys, items))
        return mapping
    return kind(*items) if hasattr(kind, "_fields") else kind(items)
