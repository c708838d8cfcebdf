"""Where a model's or a checkpoint's files are: at a path, or in a repository of the Hugging Face hub."""

import dataclasses
import os
import posixpath
import re
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from huggingface_hub import HfUri

_LFS_POINTER = b"version https://git-lfs"
_HUB = re.compile("^hf:/+")  # pathlib makes one slash of two
_FORM = "a file on the hub is named hf://OWNER/REPO/FILE or hf://OWNER/REPO@REVISION/FILE"


class Source:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        text = os.fspath(name)
        self._uri = hub_uri(text, _FORM)
        if self._uri is not None and not self._uri.path_in_repo:
            raise ValueError(f"{_FORM}, and {text!r} names no file")
        self.path = self._download(self._uri.path_in_repo) if self._uri else Path(text).expanduser().absolute()
        refuse_lfs_pointer(self.path)

    def beside(self, name: str) -> Path:
        """Another file, named from this one's folder."""
        if self._uri is None or ".." in name.split("/") or name.startswith("/"):
            return self.path.parent / name
        return self._download(posixpath.normpath(posixpath.join(posixpath.dirname(self._uri.path_in_repo), name)))

    def _download(self, file: str) -> Path:
        from huggingface_hub import errors, hf_hub_download

        uri = self._uri
        assert uri is not None
        try:
            return Path(hf_hub_download(uri.id, file, repo_type=uri.type, revision=uri.revision))
        except (errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
            name = dataclasses.replace(uri, path_in_repo=file).to_uri().replace("hf://models/", "hf://")
            raise FileNotFoundError(f"{name} cannot be downloaded: {error}") from None


def hub_uri(text: str, form: str) -> "HfUri | None":
    """None for a path. `form` tells how a name should look."""
    if not _HUB.match(text):
        return None
    try:
        from huggingface_hub import parse_hf_uri
    except ImportError:
        raise ModuleNotFoundError(
            "a file on the hub needs huggingface_hub 1.14 or later: `pip install tensorbroker[hub]`"
        ) from None
    try:
        uri = parse_hf_uri(_HUB.sub("hf://", text))
    except ValueError as error:
        raise ValueError(f"{form}. {error}") from None
    if uri.is_bucket:
        raise ValueError(f"{form}, and {text!r} names a bucket")
    return uri


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
