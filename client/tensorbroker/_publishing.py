"""Named, read-only tensors and models that all of a pool's clients share."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tensorbroker import _holdings as holdings
from tensorbroker._client import Device
from tensorbroker._holdings import Path, runtime_for, with_store
from tensorbroker._tensor import Tensor
from tensorbroker.onnx._graph import from_json
from tensorbroker.onnx._model import GRAPH_PATH, Blueprint, Model
from tensorbroker_protocol import objects
from tensorbroker_protocol.dtypes import Spec

# The graphs that were looked up last, by digest. A model that comes back, or gets new weights, keeps its traces.
_blueprints: dict[str, Blueprint] = {}
_BLUEPRINTS = 16


def publish(name: str, value: Any, *, device: Device | None = None) -> Any:
    """Store a tensor, a dict of tensors or an ONNX model under a name, and return what `lookup` would.

    Host arrays are taken too, and dicts may nest. The object outlives this process. Publishing a name again
    replaces it at once for later lookups, and those who looked it up before keep the version that they have.
    """
    _check(name)
    runtime = runtime_for(device)
    runtime.recent.forget(name)
    if not isinstance(value, Model):
        return _nested(holdings.store(runtime, _leaves(value, ()), name))
    tensors = holdings.store(runtime, [*_leaves(value._weights, ()), (GRAPH_PATH, value._blueprint.content)], name)
    del tensors[GRAPH_PATH]
    return Model(value._blueprint, _nested(tensors), Device(runtime))


def lookup(name: str, *, device: Device | None = None) -> Any:
    """What is published under a name now. Raises KeyError if there is nothing.

    Looking a model up again costs one round trip, so a server can do it for each request and follow new versions.
    """
    _check(name)
    runtime = runtime_for(device)

    def find(store: objects.StoreLink) -> Any:
        known: Model | None = runtime.recent.forget(name)
        answer = runtime.tenancy.look_up(store, name, known.version if known else "")
        if known is not None and (
            isinstance(answer, objects.Outcome) or objects.version_of(answer.entries) == known.version
        ):
            return runtime.recent.keep(name, known)
        entries = answer.entries
        if not entries or entries[-1].path != GRAPH_PATH:
            return entries, None, [runtime.tenancy.blob(entry.digest) for entry in entries]
        return entries, _blueprint(store, entries[-1]), [runtime.tenancy.blob(entry.digest) for entry in entries]

    if isinstance(found := with_store(runtime, find), Model):
        return found
    entries, blueprint, _held = found
    if blueprint is None:
        return _nested(holdings.handles(runtime, entries))
    weights = _nested(holdings.handles(runtime, entries[:-1]))
    return runtime.recent.keep(name, Model(blueprint, weights, Device(runtime), objects.version_of(entries)))


async def lookup_async(name: str, *, device: Device | None = None) -> Any:
    """Like `lookup`, without blocking the event loop."""
    import asyncio  # it is slow to import, and whoever awaits this has it already

    return await asyncio.to_thread(lookup, name, device=device)


def _blueprint(store: objects.StoreLink, entry: objects.Entry) -> Blueprint:
    if (blueprint := _blueprints.pop(entry.digest, None)) is None:
        store.get(entry.digest, Spec(entry.dtype, entry.shape), content := np.empty(entry.shape, entry.dtype))
        blueprint = Blueprint(from_json(content.tobytes()))
    for oldest in list(_blueprints)[: 1 - _BLUEPRINTS]:
        _blueprints.pop(oldest, None)
    return _blueprints.setdefault(entry.digest, blueprint)


def published(*, device: Device | None = None) -> list[str]:
    """The pool's published names, in order."""
    return list(with_store(runtime_for(device), lambda store: store.ask(objects.ListNames()).names))


def unpublish(name: str, *, device: Device | None = None) -> None:
    """Remove a name. Its content is deleted once no client uses it. Raises KeyError if there is none."""
    _check(name)
    runtime = runtime_for(device)
    runtime.recent.forget(name)
    with_store(runtime, lambda store: store.ask(objects.Unname(name)))


def _check(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a published name is a string, not {type(name).__name__}")
    objects.check_name(name)


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if path == GRAPH_PATH:
        raise ValueError(f"the key {path[0]!r} is kept for models")
    if callable(value):
        raise TypeError(
            f"a {type(value).__name__} cannot be published here: the pool keeps tensors, dicts of them, "
            "or one ONNX model. Publish the tensors that it uses, and compile it in each process."
        )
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
