"""A checkpoint's safetensors files, mapped, so that a weight takes memory only while it is read."""

import mmap
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatch
from typing import BinaryIO, NamedTuple

import numpy as np
import torch

from tensorbroker._programs.files import DTYPES, read_header
from tensorbroker.transformers._refusal import Refusal, listed
from tensorbroker.transformers._repository import Repository
from tensorbroker_protocol.host.mapped import drop_pages
from tensorbroker_protocol.ops.dtypes import Array, Spec

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
UNQUANTISED = "Load the model that it was made from, or an ONNX export of it with `tb.onnx.load`."
_PRECISIONS = {"F16": "float16", "BF16": "bfloat16"}
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ALIGNMENT = 64


class Weight(NamedTuple):
    kind: str  # as safetensors names it
    array: Array  # bfloat16 as its bits, and a kind that NumPy lacks as bytes

    def tensor(self, rows: slice | Array | None = None) -> torch.Tensor:
        """A copy, in its own dtype."""
        part = self.array if rows is None else self.array[rows]
        tensor = torch.from_numpy(np.array(part))
        drop_pages(part if isinstance(rows, slice) else self.array)
        return tensor.view(torch.bfloat16) if self.kind == "BF16" else tensor


def files_of(repository: Repository, refusal: Refusal, named: str | None = None) -> list[str]:
    """`named` is what the config says that the file or the index is called."""
    names = repository.names()
    if "adapter_config.json" in names:
        refusal.add(
            "It is a PEFT adapter", "Merge it into its base model with `merge_and_unload()`, and save that model."
        )
        return []
    first = next((name for name in (named, _WHOLE, _INDEX) if name in names), "")
    if first.endswith(".safetensors"):
        return [first]
    if first.endswith(".index.json"):
        shards = repository.json(first).get("weight_map")
        if not (isinstance(shards, dict) and shards and all(isinstance(name, str) for name in shards.values())):
            raise ValueError(f'{repository.name}/{first} has no "weight_map" from weights to their files')
        files = sorted(set(shards.values()))
        if absent := [name for name in files if name not in names]:
            refusal.add(f"The shards {listed(absent)} are missing", _how_to_complete(repository))
        return [] if absent else files

    def found(*patterns: str) -> str:
        return listed([name for name in names if any(fnmatch(name, pattern) for pattern in patterns)])

    if others := found("*.safetensors"):
        refusal.add(
            f"{repository.name} has {others}, but neither {_WHOLE} nor {_INDEX}",
            "Give the weights one of those names, as `save_pretrained` does.",
        )
    elif others := found("*model*.bin", "*.pt", "*.pth", "*.ckpt"):
        refusal.add(
            f"The weights in {repository.name} are pickled ({others}), and reading a pickle can run code",
            "If you trust them, load the model with its own library and save it again, which writes safetensors. "
            "A repository may also have them in a pull request: hf://OWNER/REPO@refs/pr/N.",
        )
    elif others := found("*.gguf"):
        refusal.add(f"Its weights are quantised, in GGUF files ({others})", UNQUANTISED)
    elif others := found("*.onnx") or listed(repository.folders_with("*.onnx")):
        refusal.add(f"It has only ONNX files ({others})", "Name one of them, and load it with `tb.onnx.load`.")
    else:
        refusal.add(f"{repository.name} has neither {_WHOLE} nor {_INDEX}", _how_to_complete(repository))
    return []


def _how_to_complete(repository: Repository) -> str:
    if repository.is_cache_only:
        return "The hub cannot be reached, so only the cache was read. Load it once while you are online."
    return "Copy or save the model again."


def read(repository: Repository, files: Iterable[str]) -> dict[str, Weight]:
    weights = {}
    for path in list(map(repository.path, files)):
        with path.open("rb") as file:
            header, _ = read_header(path)
            content = _mapped(file)
        for name, (kind, shape, span) in header.items():
            spec = Spec(DTYPES[kind], shape) if kind in DTYPES else Spec("uint8", (len(span),))
            weights[name] = Weight(kind, spec.over(content[span.start : span.stop]))
    return weights


def spilled(tensors: Iterable[tuple[str, torch.Tensor]]) -> dict[str, Weight]:
    """Weights that had to be computed, in a temporary file, since together they may be most of a model."""
    kinds, places = {dtype: kind for kind, dtype in FLOATS.items()}, {}
    with tempfile.TemporaryFile() as file:
        for name, tensor in tensors:
            places[name] = (kinds[tensor.dtype], tuple(tensor.shape), file.tell())
            file.write(tensor.contiguous().reshape(-1).view(torch.uint8).numpy())
            file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
        file.flush()
        content = _mapped(file) if places else memoryview(b"")
    return {
        name: Weight(kind, Spec(DTYPES[kind], shape).over(content[start:]))
        for name, (kind, shape, start) in places.items()
    }


def precision_of(weights: Mapping[str, Weight]) -> str:
    """That of most of its numbers, since a narrow checkpoint may keep its norms in float32."""
    counts: Counter[str] = Counter()
    for weight in weights.values():
        counts[weight.kind] += weight.array.size
    return _PRECISIONS.get(max(FLOATS, key=counts.__getitem__), "highest")


def _mapped(file: BinaryIO) -> memoryview:
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
