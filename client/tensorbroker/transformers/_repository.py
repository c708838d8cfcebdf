"""A model's files: in a folder, or in a repository of the hub, from which each is fetched at its first use."""

import codecs
import copy
import json
import os
import posixpath
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorbroker._programs.sources import hub_uri, refuse_lfs_pointer

if TYPE_CHECKING:
    from huggingface_hub import HfUri

_FORM = "a model on the hub is named hf://OWNER/REPO, perhaps with @REVISION and then /FOLDER"
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


class Repository:
    """Files are named from one of its folders."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name).rstrip("/") or os.fspath(name)
        self._uri = hub_uri(self.name, _FORM)
        self._listing: list[str] | None = None  # of the hub, if it could be reached
        if self._uri is None:
            self._root, self._folder = _local_folder(self.name), ""
        else:
            self._folder = self._uri.path_in_repo
            self._root, self._listing = _snapshot(self._uri, self.name)

    def within(self, folder: str) -> "Repository":
        if posixpath.normpath(folder) == ".":
            return self
        inner = copy.copy(self)
        inner.name, inner._folder = f"{self.name}/{folder}", self._from_root(folder)
        return inner

    @property
    def is_cache_only(self) -> bool:
        return self._uri is not None and self._listing is None

    def names(self) -> list[str]:
        """Of the files in this folder itself. A link that leads nowhere counts, so that reading it tells why."""
        if self._listing is not None:
            return [posixpath.basename(path) for path in self._listing if posixpath.dirname(path) == self._folder]
        folder = self._root / self._folder
        return sorted(path.name for path in folder.iterdir() if not path.is_dir()) if folder.is_dir() else []

    def folders_with(self, pattern: str) -> list[str]:
        """Those just below this one that have such a file."""
        if self._listing is None:
            return sorted({path.parent.name for path in (self._root / self._folder).glob(f"*/{pattern}")})
        folders = {
            folder for folder, name in map(posixpath.split, self._listing) if folder and fnmatch(name, pattern)
        }
        return sorted(name for parent, name in map(posixpath.split, folders) if parent == self._folder)

    def is_downloaded(self, name: str) -> bool:
        return (self._root / self._from_root(name)).exists()

    def path(self, name: str) -> Path:
        path = self._root / self._from_root(name)
        if self._listing is not None and self._from_root(name) in self._listing and not path.exists():
            self._download(name)
        if path.is_symlink() and not path.exists():
            raise FileNotFoundError(
                f"{self.name}/{name} is a link to {path.readlink()}, which is not there. "
                "Copy a snapshot of the hub's cache with `cp -rL`, or download it again."
            )
        if not path.is_file():
            cause = "is not in the cache, and the hub cannot be reached" if self.is_cache_only else "is missing"
            raise FileNotFoundError(f"{self.name}/{name} {cause}")
        refuse_lfs_pointer(path)
        return path

    def content(self, name: str) -> bytes:
        """Without the byte order mark that some editors put before a text."""
        content = self.path(name).read_bytes()
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and not name.endswith(".model"):
            return content.decode("utf-16", "replace").encode()
        return content.removeprefix(codecs.BOM_UTF8)

    def json(self, name: str, kind: type = dict) -> Any:
        """A file that is not there reads as an empty one."""
        if name not in self.names():
            return kind()
        content = self.content(name)
        try:
            value = json.loads(content)
        except ValueError as error:
            raise ValueError(f"{self.name}/{name} is not JSON: {error}") from None
        if not isinstance(value, kind):
            raise ValueError(
                f"{self.name}/{name} holds a {type(value).__name__}, and should hold a {kind.__name__}"
            )
        return value

    def _from_root(self, name: str) -> str:
        if name.startswith("/") or ".." in name.split("/"):
            raise ValueError(f"{self.name} refers to {name}, which is outside its folder")
        return posixpath.normpath(posixpath.join(self._folder, name))

    def _download(self, name: str) -> None:
        """From the snapshot's commit, so that all files are of one version."""
        from huggingface_hub import errors, hf_hub_download

        assert self._uri is not None
        try:
            hf_hub_download(self._uri.id, self._from_root(name), repo_type=self._uri.type, revision=self._root.name)
        except errors.GatedRepoError:
            raise _gated(self._uri, self.name) from None
        except (errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
            raise FileNotFoundError(f"{self.name}/{name} cannot be downloaded: {error}") from None


def _local_folder(name: str) -> Path:
    path = Path(name).expanduser().absolute()
    if path.is_file():
        raise NotADirectoryError(f"{name} is a file. Name the folder that has config.json and the weights.")
    if not name or not path.is_dir():
        is_like_a_name = name.count("/") == 1 and not name.startswith(("/", ".", "~"))
        on_hub = f"hf://{name if is_like_a_name else 'OWNER/REPO'}"
        raise FileNotFoundError(f"there is no folder {name!r}. For a model on the hub, write {on_hub}.")
    if (main := path / "refs" / "main").is_file() and (path / "snapshots").is_dir():
        return path / "snapshots" / main.read_text().strip()  # a repository's folder in the hub's cache
    return path


def _snapshot(uri: "HfUri", name: str) -> tuple[Path, list[str] | None]:
    """The revision's folder in the cache, and its files on the hub."""
    from huggingface_hub import errors, list_repo_files, snapshot_download
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):  # type: ignore[misc]
        def __init__(self, *positional: Any, **named: Any) -> None:
            super().__init__(*positional, **named | {"disable": True})

    first = [posixpath.join(uri.path_in_repo, file) for file in ("config.json", "modules.json")]
    options = {"repo_type": uri.type, "revision": uri.revision}
    try:
        root = Path(snapshot_download(uri.id, allow_patterns=first, tqdm_class=Silent, **options))
    except errors.GatedRepoError:
        raise _gated(uri, name) from None
    except errors.RevisionNotFoundError:
        raise FileNotFoundError(f"hf://{uri.id} has no branch, tag or commit {uri.revision!r}") from None
    except errors.RepositoryNotFoundError:
        raise FileNotFoundError(
            f"the hub has no repository {uri.id} that you may see. Check its spelling. If it is private, {_LOG_IN}."
        ) from None
    except (errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
        raise FileNotFoundError(
            f"{name} is not in the cache, and cannot be downloaded: {error.__cause__ or error}"
        ) from None
    try:
        return root, list_repo_files(uri.id, repo_type=uri.type, revision=root.name)
    except Exception:  # its releases use different HTTP libraries, whose errors have nothing in common
        return root, None


def _gated(uri: "HfUri", name: str) -> PermissionError:
    return PermissionError(
        f"{name} is gated. Accept its terms at https://huggingface.co/{uri.id}, and then {_LOG_IN}."
    )
