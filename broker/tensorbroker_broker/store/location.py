"""Where a pool keeps its store. By default that is never a folder which the system empties."""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import platformdirs

from tensorbroker_protocol.host import places

_CLEARED_FOLDERS = ("/tmp", "/var/tmp", "/run", "/var/run", "/dev/shm")


class Location(NamedTuple):
    """A store that is found at `former` moves to `folder`.

    One that is `shareable` may serve several pools at once. A user has several default pools with one data folder
    where hosts share a home, and after the temporary folder has been cleared under a pool that still runs.
    """

    folder: Path
    former: Path | None = None
    shareable: bool = False


def of_local_pool(address: str) -> Location:
    if address == places.default_address():
        return Location(_data_folder() / "objects", places.home() / "objects", shareable=True)
    beside = places.beside(address, "objects")
    # A home that the user has put in such a folder would be no safer.
    if not _is_cleared(beside.parent) or (places.home_is_chosen() and _is_cleared(places.home())):
        return Location(beside)
    return Location(_data_folder().joinpath("ipc", *beside.parent.resolve().parts[1:], beside.name), beside, True)


def of_network_pool(port: int) -> Location:
    # Two pools may give one key's name to different people, so they cannot share private names.
    return Location(_data_folder() / f"objects-{port}", places.home() / f"objects-{port}")


def _data_folder() -> Path:
    return places.home() if places.home_is_chosen() else platformdirs.user_data_path("tensorbroker")


def _is_cleared(folder: Path) -> bool:
    cleared = (*_CLEARED_FOLDERS, tempfile.gettempdir(), os.environ.get("XDG_RUNTIME_DIR"))
    return any(folder.resolve().is_relative_to(Path(root).resolve()) for root in cleared if root)
