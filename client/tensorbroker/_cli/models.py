"""The commands that take a model: `run`, and `publish`, which is also the client behind `serve --model`."""

import argparse
import contextlib
import sys
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tensorbroker._cli.sources import Sources
from tensorbroker._client import connect
from tensorbroker._models.publishing import publish as publish_model
from tensorbroker._programs import files
from tensorbroker._programs.files import replacing
from tensorbroker._programs.progress import progress
from tensorbroker._programs.sources import Source, hub_uri, refuse_lfs_pointer
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.errors import Error, FallbackWarning
from tensorbroker_protocol.ops.dtypes import Array


def _load(path: str) -> Any:
    # The other commands start sooner without the importers.
    if _is_checkpoint(path):
        from tensorbroker import transformers

        # On a terminal, the download and the weights have bars of their own.
        with contextlib.nullcontext() if sys.stderr.isatty() else progress(f"loading {path}", to_log=True):
            return transformers.load(path)
    from tensorbroker import onnx

    with progress(f"loading {path}", to_log=True), _checked_on_failure(path):
        return onnx.load(path)


def _is_checkpoint(path: str) -> bool:
    """A folder is one. So is what looks like a part of one or like its name, for the sake of the error."""
    uri = hub_uri(path, "a model on the hub is named hf://OWNER/REPO, and a file hf://OWNER/REPO/FILE")
    local = Path(uri.path_in_repo if uri else path).expanduser()
    if uri is None and local.exists():
        return local.is_dir() or local.suffix == ".safetensors" or local.name == "config.json"
    return not local.suffix[1:].isalpha() or local.suffix == ".safetensors"


@contextlib.contextmanager
def _checked_on_failure(path: str) -> Iterator[None]:
    """A damaged model that still parses may fail in any way. ONNX's checker tells that from a fault of ours."""
    try:
        yield
    except (Error, ValueError, TypeError, IndexError, OSError, ImportError):
        raise  # these say what is wrong
    except Exception:
        if _is_checkpoint(path):
            raise
        import onnx

        try:
            onnx.checker.check_model(Source(path).path, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as problem:
            raise ValueError(f"{path} is damaged: {' '.join(str(problem).split())}") from None
        raise


def publish(options: argparse.Namespace) -> None:
    warnings.simplefilter("ignore", FallbackWarning)
    if wrong := [text for text in options.models if not all(text.partition("="))]:
        raise ValueError(f"{wrong[0]!r} is not NAME=MODEL")
    paths = {name: path for name, _, path in (text.partition("=") for text in options.models)}
    with connect(options.address, key=options.key, server_key=options.server_key) as client:
        if not options.only_warm:
            _publish(paths, options)
        if options.warm or options.only_warm:
            from tensorbroker._cli.warming import warm

            warm(list(paths), client, options)


def _publish(paths: dict[str, str], options: argparse.Namespace) -> None:
    sources = Sources(options.sources)
    # A bad file must not leave the pool with half of its models replaced.
    models = {name: _load(path) for name, path in paths.items() if not sources.is_published(name, path)}
    while models:
        name = next(iter(models))
        sources.note(name, publish_model(name, models.pop(name), shared=options.shared).version)


def run(options: argparse.Namespace) -> None:
    warnings.showwarning = lambda message, *_, **__: print(f"tensorbroker: {message}", file=sys.stderr)
    output = options.output
    if output is not None and output.suffix.lower() not in (".npz", ".safetensors"):
        raise ValueError(f"the output is an .npz or a .safetensors file, not {output.name}")
    client = connect(options.address, backend=options.backend, key=options.key, server_key=options.server_key)
    with client, contextlib.ExitStack() as stack:
        partial = None if output is None else stack.enter_context(replacing(output))
        positional, named = _inputs(options.inputs)
        model = _load(options.model)
        if not positional and len(named) == len(model.inputs) == 1:
            positional = [named.popitem()[1]]  # a lone input needs no name
        with progress("compiling, tuning and running", to_log=True), _checked_on_failure(options.model):
            results = model(*positional, **named)
            tensors = results if isinstance(results, tuple) else [results]
            arrays = {port.name: tensor.numpy() for port, tensor in zip(model.outputs, tensors)}
        if partial is not None and output.suffix.lower() == ".npz":
            _write_npz(partial, arrays)
        elif partial is not None:
            files.save(partial, arrays)
    for name, array in arrays.items():
        print(f"{name}: {array.dtype}{list(array.shape)}" + ("" if output else f"\n{array}"))


def _write_npz(path: Path, arrays: dict[str, Array]) -> None:
    """numpy.savez would take an output named "file" for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _inputs(texts: list[str]) -> tuple[list[Array], dict[str, Array]]:
    positional: list[Array] = []
    named: dict[str, Array] = {}
    for text in texts:
        name, _, path = ("", "", text) if "=" not in text or Path(text).exists() else text.partition("=")
        content = _read(Path(path).expanduser())
        if name and isinstance(content, dict):
            if len(content) != 1:
                raise ValueError(f"{path} holds {len(content)} arrays, so it cannot be the one input {name!r}")
            content = content.popitem()[1]
        found = content if isinstance(content, dict) else {name: content} if name else {}
        if twice := found.keys() & named.keys():
            raise ValueError(f"the input {twice.pop()!r} was given twice")
        named |= found
        if not (name or isinstance(content, dict)):
            positional.append(content)
    # These are the names that numpy.savez gives to arrays that have none.
    while (unnamed := f"arr_{len(positional)}") in named:
        positional.append(named.pop(unnamed))
    return positional, named


def _read(path: Path) -> Array | dict[str, Array]:
    """The format is told by the content."""
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{":
        loaded = files.load(path)
        return loaded.numpy() if isinstance(loaded, Tensor) else {k: np.asarray(v) for k, v in dict(loaded).items()}
    if not start.startswith((b"\x93NUMPY", b"PK")):
        raise ValueError(f"{path} is not an .npy, .npz or .safetensors file")
    try:
        return _read_numpy(path)
    except Exception as error:  # NumPy passes on the errors of zipfile, its decompressors and Python's parser
        raise ValueError(f"{path} is damaged, or holds more than numbers: {error}") from None


def _read_numpy(path: Path) -> Array | dict[str, Array]:
    """NumPy reads only as much as a header asks for, so it would miss a shape that was damaged to a smaller one."""
    with path.open("rb") as file:
        content = np.load(file)
        if isinstance(content, np.ndarray):
            if file.read(1):
                raise ValueError("it goes on after its array")
            return content
        if name := content.zip.testzip():
            raise ValueError(f"{name} fails its checksum")
        arrays = dict(content)
    if others := [name for name, array in arrays.items() if not isinstance(array, np.ndarray)]:
        raise ValueError(f"{others[0]} is no array")
    return arrays
