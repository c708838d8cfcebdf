"""What each of `serve`'s models was made from, so that a restart converts only those whose source has changed."""

import contextlib
import hashlib
import mmap
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from tensorbroker._client import session_for
from tensorbroker._models.publishing import published
from tensorbroker._programs.publishing import with_store
from tensorbroker._programs.sources import hub_uri
from tensorbroker_protocol.host import places
from tensorbroker_protocol.messages import objects
from tensorbroker_protocol.ops.dtypes import Spec

_HUB_SECONDS = 5
_COMMIT = re.compile("[0-9a-f]{40}")


class _Made(msgspec.Struct):
    """`state` is a commit, or a digest of files' sizes and times. None if it could not be told."""

    source: str
    release: str
    state: str | None
    version: str = ""


class Sources:
    """Its file only saves time, so one that is lost, damaged or read-only does no harm. It may have none."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._made: dict[str, _Made] = {}
        self._found: dict[str, _Made] = {}
        if path is not None:
            with contextlib.suppress(OSError, ValueError):
                self._made = msgspec.json.decode(path.read_bytes(), type=dict[str, _Made])

    def is_published(self, name: str, source: str) -> bool:
        """Does the store have, undamaged and under this name, what loading the source now would give?"""
        if self._path is None:
            return False
        from importlib.metadata import version  # which is slow to import

        # The state is taken before the source is read, so a change in between is seen at the next start.
        uri = hub_uri(source, "a model on the hub is named hf://OWNER/REPO, and a file hf://OWNER/REPO/FILE")
        state = _state_of_files(Path(source)) if uri is None else _commit(uri)
        found = self._found[name] = _Made(source, version("tensorbroker"), state)
        if (made := self._made.get(name)) is None or (made.source, made.release) != (source, found.release):
            return False
        is_hub_away = uri is not None and state is None
        if not (is_hub_away or (state is not None and state == made.state)) or not _is_stored(name, made.version):
            return False
        if is_hub_away:
            print(f"tensorbroker: the hub does not answer for {source}, so {name} stays as it is", file=sys.stderr)
        return True

    def note(self, name: str, version: str) -> None:
        if self._path is not None:
            self._made[name] = msgspec.structs.replace(self._found[name], version=version)
            with contextlib.suppress(OSError):
                places.write_atomically(self._path, msgspec.json.encode(self._made))


def _is_stored(name: str, version: str) -> bool:
    """The store checks each tensor, and deletes those that are damaged, so that publishing mends them."""
    session = session_for(None)

    def is_whole(link: objects.StoreLink) -> bool:
        entries = session.connection.store.look_up(link, name, "").entries
        return not link.doubt({entry.digest: Spec(entry.dtype, entry.shape).nbytes for entry in entries})

    is_named = any((row.name, row.version) == (name, version) for row in published(details=True))
    return is_named and with_store(session, is_whole)


def _commit(uri: Any) -> str | None:
    if _COMMIT.fullmatch(uri.revision or ""):
        return str(uri.revision)
    from huggingface_hub import repo_info

    try:
        return str(repo_info(uri.id, repo_type=uri.type, revision=uri.revision, timeout=_HUB_SECONDS).sha)
    except Exception:  # its releases use different HTTP libraries, whose errors have nothing in common
        return None


def _state_of_files(source: Path) -> str | None:
    """A copy may keep a file's size and its time of modification, but never its time of change."""
    try:
        files = sorted(_files_in(source) if source.is_dir() else {source, *_data_files(source)})
        facts = [(os.fsencode(file), (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]
    except Exception:  # it is for loading to say what is wrong
        return None
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _files_in(folder: Path) -> Iterator[Path]:
    """Hidden ones, such as those of Git, are no part of a model."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = [x for x in folders if x[0] != "." and os.path.realpath(Path(parent, x)) not in seen]
        yield from [Path(parent, name) for name in files if name[0] != "." and Path(parent, name).exists()]


def _data_files(model: Path) -> set[Path]:
    """Those in which an ONNX file keeps its weights."""
    import onnx

    from tensorbroker.onnx._outlining import OWN_FILE, outline

    def locations(message: Any) -> Iterator[str]:
        if isinstance(message, onnx.TensorProto):
            yield from [entry.value for entry in message.external_data if entry.key == "location"]
            return
        for field, value in message.ListFields():
            if field.message_type is not None:
                for inner in [value] if hasattr(value, "ListFields") else value:
                    yield from locations(inner)

    with model.open("rb") as file:
        content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    found = set(locations(onnx.ModelProto.FromString(outline(content)))) - {OWN_FILE}
    return {model.parent / location.replace("\\", "/") for location in found}
