"""Named, read-only tensors and models that a pool's clients share.

The table of ONNX's ops is loaded only for a model.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, overload

from tensorbroker._client import Device, is_connected, session_for
from tensorbroker._graph.dtypes import bfloat16_bits
from tensorbroker._models.generation import trace_ahead
from tensorbroker._programs.arrays import as_arrays, has_arrays
from tensorbroker._programs.publishing import Path, handles, put, stored_value, with_store
from tensorbroker._programs.weights import Weights
from tensorbroker._tensor.storage import bits_of, widened
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.messages import objects
from tensorbroker_protocol.messages.objects import GRAPH_PATH

_BFLOAT16 = ("tensorbroker.bfloat16",)  # ends the path of a tensor that is stored as such bits


def publish(name: str, value: Any, *, shared: bool = False, device: Device | None = None) -> Any:
    """Store a tensor, a dict of tensors or an ONNX model under a name, and return what `lookup` would.

    Host arrays are taken too, and dicts may nest. The object outlives this process. Publishing a name again
    replaces it at once for later lookups, and those who looked it up before keep the version that they have.

    In a pool with keys, only this client's key and operators see the name, unless it is `shared`. What an
    operator publishes is always shared.
    """
    _check(name, objects.MAX_NAME_LENGTH)
    if not isinstance(shared, bool):
        raise TypeError(f"shared is True or False, not {shared!r:.80}")
    session = session_for(device)
    session.recent.forget(name)
    if callable(value):
        from tensorbroker._models.model import Model
        from tensorbroker._models.text import TOKENIZER

        if isinstance(value, Model):
            weights: dict[str, Any] = dict(value._weights)
            if TOKENIZER in weights and session_for(value._device) is not session:
                weights[TOKENIZER] = stored_value(weights[TOKENIZER])  # another pool would get it through a worker
            leaves = [*_leaves(weights, ()), (GRAPH_PATH, value._blueprint.content)]
            tensors = put(session, leaves, name, shared)
            del tensors[GRAPH_PATH]
            return Model(value._blueprint, _nested(tensors), Device(session))
    stored = _nested(put(session, _leaves(value, ()), name, shared))
    return as_arrays(stored) if has_arrays(value) else stored


def lookup(name: str, *, device: Device | None = None) -> Any:
    """What is published under a name now. Raises KeyError if there is nothing.

    Looking a model up again costs one round trip, so a server can do it for each request and follow new versions.
    """
    _check(name)
    session = session_for(device)

    store = session.connection.store

    def find(link: objects.StoreLink) -> Any:
        known = session.recent.forget(name)
        answer = store.look_up(link, name, known.version if known else "")
        if isinstance(answer, objects.Outcome):
            return session.recent.keep(name, known)
        # Until there are handles, the blobs keep the content in the next list of holds.
        entries, blobs = answer.entries, [store.blob(entry.digest) for entry in answer.entries]
        if not entries or entries[-1].path != GRAPH_PATH:
            return entries, None, blobs
        from tensorbroker._models.model import published_blueprint

        return entries, published_blueprint(link, entries[-1]), blobs

    if not isinstance(found := with_store(session, find), tuple):
        return found
    entries, blueprint, _blobs = found
    if blueprint is None:
        return _nested(handles(session, entries))
    from tensorbroker._models.model import Model

    weights = _nested(handles(session, entries[:-1]))
    trace_ahead(model := Model(blueprint, weights, Device(session), objects.version_of(entries)))
    return session.recent.keep(name, model)


async def lookup_async(name: str, *, device: Device | None = None) -> Any:
    """Like `lookup`, without blocking the event loop."""
    import asyncio  # it is slow to import, and whoever awaits this has it already

    session = session_for(device) if is_connected() else await asyncio.to_thread(session_for, device)
    return await session.on_thread(lambda: lookup(name, device=Device(session)))


@overload
def published(*, details: Literal[False] = False, device: Device | None = None) -> list[str]: ...
@overload
def published(*, details: Literal[True], device: Device | None = None) -> list[objects.Listed]: ...
def published(*, details: bool = False, device: Device | None = None) -> list[Any]:
    """The published names that this client can look up, in order.

    With `details`, each is a record with a `name`, a `kind` ("model" or "tensors"), a `version`, its `bytes`, the
    Unix time at which it was `published`, and its `access`: "shared", "private", or "foreign" for another key's
    private name, which only an operator sees.
    """
    rows = with_store(session_for(device), lambda store: store.ask(objects.ListNames()).names)
    return list(rows) if details else [row.name for row in rows]


def unpublish(name: str, *, device: Device | None = None) -> None:
    """Remove a name. Its content is deleted once no client uses it. Raises KeyError if there is none."""
    _check(name)
    session = session_for(device)
    session.recent.forget(name)
    with_store(session, lambda store: store.ask(objects.Unname(name)))


def _check(name: str, longest: int = objects.MAX_FULL_NAME_LENGTH) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a published name is a string, not {type(name).__name__}")
    objects.check_name(name, longest)


def _is_one_array(items: list[Any] | tuple[Any, ...]) -> bool:
    shapes = {getattr(item, "shape", None) for item in items}
    return len(shapes - {None}) < 2 and not any(isinstance(item, Mapping) for item in items)


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if path == GRAPH_PATH or path[-1:] == _BFLOAT16:
        raise ValueError(f"the key {path[-1]!r} is kept for {'models' if path == GRAPH_PATH else 'bfloat16'}")
    if callable(value):
        raise TypeError(
            f"a {type(value).__name__} cannot be published here: the pool keeps tensors, dicts of them, "
            "or one ONNX model. Publish the tensors that it uses, and compile it in each process."
        )
    if isinstance(value, list | tuple) and not _is_one_array(value):
        where = f" at {'/'.join(path)!r}" if path else ""
        raise TypeError(
            f"the {type(value).__name__}{where} is not one array. To publish its items, put them in a dict."
        )
    if not isinstance(value, Mapping):
        bits = bits_of(value) if isinstance(value, Tensor) else bfloat16_bits(value)
        yield (path, value) if bits is None else (path + _BFLOAT16, bits)
        return
    if path and not value:
        raise ValueError(f"cannot publish the empty dict at {'/'.join(path)!r}")
    for key, item in value.items():
        if not isinstance(key, str):
            raise TypeError(f"the keys of a published dict are strings, not {type(key).__name__}")
        yield from _leaves(item, (*path, key))


def _nested(tensors: dict[Path, Tensor]) -> Any:
    root = Weights()
    for path, tensor in tensors.items():
        if path[-1:] == _BFLOAT16 and tensor.dtype == "uint16":
            path, tensor = path[:-1], widened(tensor)
        if not path:
            return tensor
        branch = root
        for key in path[:-1]:
            branch = branch.setdefault(key, Weights())
        branch[path[-1]] = tensor
    return root
