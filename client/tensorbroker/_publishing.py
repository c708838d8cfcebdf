"""Named, read-only tensors and models that all of a pool's clients share.

A model is stored as its weights, and its graph as the JSON in a uint8 tensor at the path _MODEL_GRAPH.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tensorbroker import _holdings as holdings
from tensorbroker._client import Device
from tensorbroker._holdings import Path, runtime_for, with_store
from tensorbroker._tensor import Tensor
from tensorbroker.onnx import Model
from tensorbroker.onnx._graph import from_json, to_json
from tensorbroker_protocol import objects
from tensorbroker_protocol.dtypes import Spec

_MODEL_GRAPH = ("tensorbroker.onnx",)


def publish(name: str, value: Any, *, device: Device | None = None) -> Any:
    """Store a tensor, a dict of tensors or an ONNX model under a name, and return what `lookup` would.

    Host arrays are taken too, and dicts may nest. The object outlives this process. Publishing a name again
    replaces it at once for later lookups, and those who looked it up before keep the version that they have.
    """
    _check(name)
    runtime = runtime_for(device)
    if not isinstance(value, Model):
        return _nested(holdings.store(runtime, _leaves(value, ()), name))
    graph = np.frombuffer(to_json(value._graph), "uint8")
    tensors = holdings.store(runtime, [*_leaves(value._weights, ()), (_MODEL_GRAPH, graph)], name)
    del tensors[_MODEL_GRAPH]
    return Model(value._graph, _nested(tensors), Device(runtime))


def lookup(name: str, *, device: Device | None = None) -> Any:
    """What is published under a name now. Raises KeyError if there is nothing."""
    _check(name)
    runtime = runtime_for(device)

    def find(store: objects.StoreLink) -> tuple[list[objects.Entry], bytes | None, list[object]]:
        entries = store.ask(objects.Lookup(runtime.tenancy.identity, name)).entries
        held: list[object] = [runtime.tenancy.blob(entry.digest) for entry in entries]
        if not entries or entries[-1].path != _MODEL_GRAPH:
            return entries, None, held
        _, dtype, shape, digest = entries[-1]
        store.get(digest, Spec(dtype, shape), graph := np.empty(shape, dtype))
        return entries[:-1], graph.tobytes(), held

    entries, graph, _held = with_store(runtime, find)
    tensors = _nested(holdings.handles(runtime, entries))
    return tensors if graph is None else Model(from_json(graph), tensors, Device(runtime))


def published(*, device: Device | None = None) -> list[str]:
    """The pool's published names, in order."""
    return list(with_store(runtime_for(device), lambda store: store.ask(objects.ListNames()).names))


def unpublish(name: str, *, device: Device | None = None) -> None:
    """Remove a name. Its content is deleted once no client uses it. Raises KeyError if there is none."""
    _check(name)
    with_store(runtime_for(device), lambda store: store.ask(objects.Unname(name)))


def _check(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a published name is a string, not {type(name).__name__}")
    objects.check_name(name)


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if path == _MODEL_GRAPH:
        raise ValueError(f"the key {path[0]!r} is kept for models")
    if not isinstance(value, Mapping):
        yield path, value
        return
    if path and not value:
        raise ValueError(f"cannot publish the empty dict at {'/'.join(path)!r}")
    for key, item in value.items():
        if not isinstance(key, str):
            raise TypeError(f"the keys of a published dict are strings, not {type(key).__name__}")
        yield from _leaves(item, (*path, key))


def _nested(tensors: dict[Path, Tensor]) -> Any:
    root: dict[str, Any] = {}
    for path, tensor in tensors.items():
        if not path:
            return tensor
        branch = root
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch[path[-1]] = tensor
    return root
