"""The commands that take an ONNX model: `run`, and the short-lived client behind `serve --model`."""

import argparse
import contextlib
import sys
import threading
import time
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tensorbroker as tb
from tensorbroker._files import refuse_lfs_pointer, replacing
from tensorbroker_protocol.dtypes import Array

_QUIET_SECONDS = 2.0


@contextlib.contextmanager
def _progress(doing: str) -> Iterator[None]:
    """Say what is going on, every few seconds, once it has taken long."""
    done, started = threading.Event(), time.monotonic()

    def report() -> None:
        while not done.wait(_QUIET_SECONDS):
            print(f"{doing} ... {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def publish(options: argparse.Namespace) -> None:
    warnings.simplefilter("ignore", tb.FallbackWarning)
    if wrong := [text for text in options.models if not all(text.partition("="))]:
        raise ValueError(f"{wrong[0]!r} is not NAME=FILE")
    with tb.connect(options.address, key=options.key, server_key=options.server_key):
        # A bad file must not leave the pool with half of its models replaced.
        models = {name: tb.onnx.load(path) for name, _, path in (text.partition("=") for text in options.models)}
        for name, model in models.items():
            tb.publish(name, model)


def run(options: argparse.Namespace) -> None:
    warnings.showwarning = lambda message, *_, **__: print(f"tensorbroker: {message}", file=sys.stderr)
    output = options.output
    if output is not None and output.suffix.lower() not in (".npz", ".safetensors"):
        raise ValueError(f"the output is an .npz or a .safetensors file, not {output.name}")
    client = tb.connect(options.address, backend=options.backend, key=options.key, server_key=options.server_key)
    with client, contextlib.ExitStack() as stack:
        partial = None if output is None else stack.enter_context(replacing(output))
        positional, named = _inputs(options.inputs)
        with _progress(f"loading {options.model}"):
            model = tb.onnx.load(options.model)
        if not positional and len(named) == len(model.inputs) == 1:
            positional = [named.popitem()[1]]  # a lone input needs no name
        with _progress("compiling and running"):
            results = model(*positional, **named)
            tensors = results if isinstance(results, tuple) else [results]
            arrays = {port.name: tensor.numpy() for port, tensor in zip(model.outputs, tensors)}
        if partial is not None and output.suffix.lower() == ".npz":
            _write_npz(partial, arrays)
        elif partial is not None:
            tb.save(partial, arrays)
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
        loaded = tb.load(path)
        return (
            loaded.numpy() if isinstance(loaded, tb.Tensor) else {k: np.asarray(v) for k, v in dict(loaded).items()}
        )
    if not start.startswith((b"\x93NUMPY", b"PK")):
        raise ValueError(f"{path} is not an .npy, .npz or .safetensors file")
    try:
        content = np.load(path)
        return content if isinstance(content, np.ndarray) else dict(content)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is damaged, or holds more than numbers: {error}") from None
