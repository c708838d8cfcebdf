"""Where a model's or a checkpoint's files are: at a path, or in a repository of the Hugging Face hub."""

import os
import posixpath
import re
from pathlib import Path

_LFS_POINTER = b"version https://git-lfs"
# pathlib makes one slash of two.
_HUB = re.compile(r"hf:/+(?P<repo>[^/]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")


class Source:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        text = os.fspath(name)
        self._match = _HUB.fullmatch(text)
        if self._match is None and text.startswith("hf:/"):
            raise ValueError(f"a file on the hub is named hf://OWNER/REPO/FILE, and {text!r} lacks a part")
        self.path = self._download(self._match["file"]) if self._match else Path(text).expanduser().absolute()
        refuse_lfs_pointer(self.path)

    def beside(self, name: str) -> Path:
        """Another file, named from this one's folder."""
        if self._match is None or ".." in name.split("/") or name.startswith("/"):
            return self.path.parent / name
        return self._download(posixpath.normpath(posixpath.join(posixpath.dirname(self._match["file"]), name)))

    def _download(self, file: str) -> Path:
        try:
            from huggingface_hub import errors, hf_hub_download
        except ModuleNotFoundError:
            raise ModuleNotFoundError("a file on the hub needs `pip install tensorbroker[hub]`") from None
        assert self._match is not None
        repo, revision = self._match["repo"], self._match["revision"]
        try:
            return Path(hf_hub_download(repo, file, revision=revision))
        except (errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
            raise FileNotFoundError(f"hf://{repo}/{file} cannot be downloaded: {error}") from None


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
