"""Moves a store to another folder, which may be on another file system, and may have a store already.

Nothing is deleted until all has arrived, and each step can be repeated. So a move that was cut short leaves the
old store whole, and the next one finishes it.
"""

import contextlib
import logging
import os
import shutil
from itertools import count
from pathlib import Path

from tensorbroker_broker.store.files import ObjectFiles
from tensorbroker_broker.store.names import Names
from tensorbroker_protocol.errors import Error
from tensorbroker_protocol.host import places
from tensorbroker_protocol.messages import objects

log = logging.getLogger(__name__)


def move(former: Path, target: ObjectFiles) -> None:
    """Raises Error."""
    try:
        if former.is_dir() and former.resolve() != target.folder.resolve():
            _move(former, target)
    except OSError as error:
        raise Error(
            f"the store {former} cannot be moved to {target.folder}, where it is safe from the clearing of "
            f"temporary files: {error}. Nothing is lost. Mend that, or set XDG_DATA_HOME to another folder."
        ) from None


def _move(former: Path, target: ObjectFiles) -> None:
    if former.is_symlink() and not target.folder.exists():
        # Its owner has put the content on a disk of their choice, and only the link could be lost.
        target.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        target.folder.symlink_to(former.resolve())
        return
    with contextlib.closing(ObjectFiles(former)) as source:
        moved = source.take()
        target.take()
        for digest in source.digests():
            target.drop_if_damaged(digest)
            if not target.has(digest):
                _copy(source.path(digest), target.path(digest))
        holds = list((former / "holds").glob("*.msgpack"))
        for hold in holds:
            (target.folder / "holds").mkdir(mode=0o700, exist_ok=True)
            _copy(hold, target.folder / "holds" / hold.name)
        is_newer = source.changed_at() > target.changed_at()
        target.change(lambda names: _merged(moved, names) if is_newer else _merged(names, moved))
        source.erase()
    shutil.rmtree(former / "holds", ignore_errors=True)
    with contextlib.suppress(OSError):  # files that are not the store's stay
        former.rmdir()
    log.warning("moved the store from %s to %s", former, target.folder)


def _copy(source: Path, target: Path) -> None:
    """With its time of change, by which a hold runs out."""
    partial = target.with_suffix(f".{os.urandom(8).hex()}.partial")
    try:
        try:
            partial.hardlink_to(source)
        except OSError:
            shutil.copy2(source, partial)
        places.commit_file(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _merged(newer: Names, older: Names) -> Names:
    """Where both have a name, with different content, the older one's is kept as NAME~1."""
    merged = {(item.scope, item.name): item for item in newer}
    for item in older:
        for number in count():
            suffix = f"~{number}" if number else ""
            name = item.name[: objects.MAX_NAME_LENGTH - len(suffix)] + suffix
            if merged.setdefault((item.scope, name), item.replace(name=name)).entries == item.entries:
                break
        if number:
            log.warning("both stores have %r, so the older one's is now %r", item.name, name)
    return Names(merged.values())
