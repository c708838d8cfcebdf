"""Checkpoints of transformers and sentence-transformers as models. Only loading one needs PyTorch."""

import os
from importlib.util import find_spec

from tensorbroker._client import Device
from tensorbroker._models.model import Model
from tensorbroker._programs.compiled import checked_precision

__all__ = ["load"]

_PACKAGES = ("huggingface_hub", "tokenizers", "torch", "transformers")


def load(source: str | os.PathLike[str], *, device: Device | None = None, precision: str | None = None) -> Model:
    """A model from a folder, or from hf://OWNER/REPO, which may go on with @REVISION and then /FOLDER.

    Its inputs and outputs have transformers' names, and it carries what `tb.text` needs. `precision` is as in
    `tb.compile`, and by default that of the checkpoint's weights. No code of the repository's is run.

    Raises Unsupported, naming all that is missing, or if the model's answers would differ from transformers'.
    """
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"tb.transformers.load takes a folder or hf://OWNER/REPO, not a {type(source).__name__}. "
            "Save a model with `save_pretrained`, or pass it to `tb.torch.load`."
        )
    precision = None if precision is None else checked_precision(precision)
    if absent := [name for name in _PACKAGES if not _is_installed(name)]:
        raise ModuleNotFoundError(
            f"loading {os.fspath(source)} needs {', '.join(absent)}: `pip install 'tensorbroker[transformers]'`"
        )
    from tensorbroker.transformers._repository import Repository

    repository = Repository(source)  # a wrong name fails before the seconds that transformers takes to import
    from tensorbroker.transformers._loading import load_from

    return load_from(repository, device, precision)


def _is_installed(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except ImportError:
        return False
