"""Tuples, lists and dicts, nested, as a flat list of leaves and a description of the nesting."""

from collections.abc import Iterator
from typing import Any

# None for a leaf; else the container's type, its keys if it is a dict, and its items' shapes.
Nesting = tuple[type, tuple[Any, ...], tuple["Nesting", ...]] | None


def flatten(tree: Any, leaves: list[Any]) -> Nesting:
    if isinstance(tree, tuple | list):
        return type(tree), (), tuple([flatten(item, leaves) for item in tree])
    if isinstance(tree, dict):
        return type(tree), tuple(tree), tuple([flatten(item, leaves) for item in tree.values()])
    leaves.append(tree)
    return None


def rebuild(nesting: Nesting, leaves: Iterator[Any]) -> Any:
    if nesting is None:
        return next(leaves)
    kind: Any
    kind, keys, children = nesting
    items = [rebuild(child, leaves) for child in children]
    if issubclass(kind, dict):
        mapping = kind()
        mapping.update(zip(keys, items))
        return mapping
    return kind(*items) if hasattr(kind, "_fields") else kind(items)
