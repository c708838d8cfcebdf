"""From a checkpoint on the disk to a first answer, in a new process, so that its imports count.

HUB_ENCODER may name a folder that stands in for MiniLM, and then nothing is downloaded.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

import numpy as np

import tensorbroker as tb
from benchmarks import decoders
from benchmarks.measure import Row, check, in_new_process, need, start_measuring

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = np.array([[101, 1996, 4937, 2938, 2006, 1996, 13523, 1012, 102]])


def run(address: str) -> Iterator[Row]:
    need("transformers")
    from huggingface_hub import snapshot_download

    with tb.connect(address, backend="gpu"), tempfile.TemporaryDirectory() as folder:
        if not (encoder := os.environ.get("HUB_ENCODER")):
            snapshot_download(MINILM, allow_patterns=["*.json", "model.safetensors"])
        source = encoder or f"hf://{MINILM}"
        # pip compiles modules as it installs them. Where it was told not to, this uncounted load does so.
        with tb.LocalPool(devices=()) as other:
            in_new_process(_ours, other.address, "cpu", source)
        start_measuring()
        ours, peer, _ = _beside_transformers(address, source, "AutoModel", 1e-4)
        yield Row("MiniLM, from its name to a first answer", "s", ours, "transformers", peer, ours, at_most=15)
        size = decoders.write(decoders.LARGE, Path(folder), "bfloat16")
        os.sync()
        work = f"a {size / 1e9:.0f} GB checkpoint"
        ours, peer, memory = _beside_transformers(address, folder, "AutoModelForCausalLM", 0.1)
        yield Row(f"{work}, to a first answer", "s", ours, "transformers", peer, ours, at_most=60)
        yield Row(f"{work}: the publisher's peak RAM", "GiB", memory, None, None, memory, at_most=2)


def _beside_transformers(address: str, source: str, kind: str, tolerance: float) -> tuple[float, float, float]:
    """Our seconds, the peer's, and our peak of GiB."""
    answer, seconds, memory = in_new_process(_ours, address, "gpu", source)
    expected, peer = in_new_process(_peer, source.removeprefix("hf://"), kind)
    check(answer, expected, tolerance)
    return seconds, peer, memory


def _ours(address: str, backend: str, source: str) -> tuple[np.ndarray, float, float]:
    started = perf_counter()
    with tb.connect(address, backend=backend):
        model = tb.transformers.load(source)
        inputs = {"input_ids": TOKENS, "position_ids": np.arange(TOKENS.size)[None]}
        inputs |= {"attention_mask": np.ones_like(TOKENS), "token_type_ids": np.zeros_like(TOKENS)}
        outputs = model(*[inputs[port.name] for port in model.inputs])
        answer = (outputs[0] if isinstance(outputs, tuple) else outputs).numpy()
        seconds = perf_counter() - started
    # getrusage would count the parent's memory from before the exec too.
    return answer, seconds, int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


def _peer(source: str, kind: str) -> tuple[np.ndarray, float]:
    started = perf_counter()
    import torch
    import transformers

    with torch.inference_mode():
        module = getattr(transformers, kind).from_pretrained(source).cuda()
        answer = module(torch.from_numpy(TOKENS).cuda())[0].float().cpu().numpy()
    return answer, perf_counter() - started
