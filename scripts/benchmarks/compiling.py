"""PyTorch code on the pool: unchanged sentence-transformers with one line more, and each way in beside ONNX.

The model has MiniLM's shape, and it and its tokenizer are seeded, so nothing is downloaded.
"""

import os
import pickle
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import tensorbroker as tb
from benchmarks import sentences
from benchmarks.measure import PROCESSES, Row, Skipped, check, cuda_torch, in_turns
from benchmarks.senders import Script, Senders, rates
from benchmarks.serving import gpu_mebibytes

_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_VOCABULARY = 30522
_INPUTS, _OUTPUTS = ("input_ids", "attention_mask", "token_type_ids"), ("last_hidden_state", "pooler_output")
_TOLERANCE = 1e-3
_QUIET = {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


class Machine(NamedTuple):
    backend: str
    device: str  # of the peer
    processes: int
    lengths: range  # of the texts whose answers are worked out
    shapes: tuple[tuple[int, int], ...]  # of the calls that are timed
    repeats: int


_CARD = Machine("gpu", "cuda", 12, range(sentences.SHORTEST, sentences.LONGEST + 1), ((32, 128), (1, 24)), 20)
_CPU = Machine("cpu", "cpu", 2, range(sentences.SHORTEST, 32), ((4, 32), (1, 24)), 2)


def _torch() -> Any:
    import torch

    # With a thread for each core, twelve processes would spend their time waiting for one another.
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", tb.FallbackWarning)
    return torch


def _hide_cards() -> None:
    """An exporter may start CUDA, and that memory would count as the pool's."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _backend() -> Any:
    """A checkout that is only on PYTHONPATH has no entry point."""
    from tensorbroker.torch._backend import backend

    return "tensorbroker" if "tensorbroker" in _torch().compiler.list_backends() else backend


def _text(length: int) -> str:
    return " ".join(f"w{number}" for number in sentences.sentence(length)[0, 2:])


def _save(folder: str) -> None:
    torch = _torch()
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    sizes = {"num_hidden_layers": sentences.LAYERS, "num_attention_heads": sentences.HEADS}
    config = transformers.BertConfig(hidden_size=sentences.WIDTH, intermediate_size=4 * sentences.WIDTH, **sizes)
    transformers.BertModel(config).save_pretrained(f"{folder}/bert")
    words = [*_SPECIAL, *(f"w{number}" for number in range(len(_SPECIAL), _VOCABULARY))]
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(f"{folder}/bert")
    steps = [modules.Transformer(f"{folder}/bert"), modules.Pooling(sentences.WIDTH), modules.Normalize()]
    SentenceTransformer(modules=steps, device="cpu").save(f"{folder}/sentences", create_model_card=False)


def _embedder(folder: str, device: str) -> Any:
    _torch()
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(f"{folder}/sentences", device=device)


def _cases(folder: str, lengths: range) -> dict[int, tuple[str, np.ndarray]]:
    texts = list(map(_text, lengths))
    return dict(zip(lengths, zip(texts, _embedder(folder, "cpu").encode(texts, batch_size=8))))


def _alone(folder: str, device: str) -> Callable[[str], np.ndarray]:
    (model := _embedder(folder, device)).encode(_text(9))
    return model.encode


def _on_pool(folder: str, address: str, backend: str) -> Callable[[str], np.ndarray]:
    tb.connect(address, backend=backend, op_fallback=False)
    model = _embedder(folder, "cpu")
    model.compile(backend=_backend(), dynamic=True)
    model.encode(_text(9))
    if _torch().cuda.is_initialized():
        raise AssertionError("a client has started CUDA")
    return model.encode


def _bert(folder: str) -> Any:
    torch = _torch()
    import transformers

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.bert = transformers.BertModel.from_pretrained(f"{folder}/bert")

        def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any) -> tuple[Any, ...]:
            outputs = self.bert(input_ids, attention_mask, token_type_ids)
            return tuple(outputs[name] for name in _OUTPUTS)

    return Encoder().eval()


def _request(shape: tuple[int, int]) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, 30_000, shape)
    ids[1:2, shape[1] // 2 :] = 0
    return sentences.inputs(ids) | {"attention_mask": (ids > 0).astype(ids.dtype)}


def _pickled(way: str, folder: str, address: str) -> bytes:
    """By way of a CPU worker, so that the card's memory is left alone."""
    torch = _torch()
    example = tuple(map(torch.from_numpy, _request((3, 9)).values()))
    shapes = [{0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}] * len(example)
    with tb.connect(address, backend="cpu"):
        if way == "tb.transformers.load":
            return pickle.dumps(tb.transformers.load(f"{folder}/bert"))
        if way == "tb.torch.load":
            return pickle.dumps(tb.torch.load(_bert(folder), example, tuple(shapes)))
        named = tuple([{0: "batch", 1: "length"}] * len(example))
        torch.onnx.export(_bert(folder), example, f"{folder}/bert.onnx", dynamic_shapes=named, verbose=False)
        return pickle.dumps(tb.onnx.load(f"{folder}/bert.onnx"))


def _times(machine: Machine, folder: str, address: str, pickles: dict[str, bytes]) -> list[Row]:
    torch, module, rows = _torch(), _bert(folder), []
    with tb.connect(address, backend=machine.backend, op_fallback=False) as client:
        compiled = torch.compile(module, backend=_backend(), dynamic=True)
        ways: dict[str, Callable[..., Any]] = {
            name: lambda model=pickle.loads(content), **inputs: [x.numpy() for x in model(**inputs)]  # noqa: B008
            for name, content in pickles.items()
        }
        ways["compile"] = lambda **inputs: compiled(*[torch.from_numpy(inputs[name]) for name in _INPUTS])

        def milliseconds(way: Callable[..., Any], inputs: dict[str, np.ndarray]) -> float:
            before = client.stats().device_seconds
            for _ in range(machine.repeats):
                way(**inputs)
            return (client.stats().device_seconds - before) / machine.repeats * 1e3

        for shape in machine.shapes:
            inputs = _request(shape)
            states, pooled = module(*[torch.from_numpy(inputs[name]) for name in _INPUTS])
            for way in ways.values():
                answers, seen = way(**inputs), inputs["attention_mask"] > 0
                check(np.asarray(answers[0])[seen], states.numpy()[seen], _TOLERANCE)
                check(answers[1], pooled, _TOLERANCE)
            sides = [partial(milliseconds, way, inputs) for way in ways.values()]
            times = dict(zip(ways, in_turns(*sides, rounds=5, uncounted=3)))
            peer = times.pop("ONNX")
            for name, ours in times.items():
                work = f"{name}, {shape[0]} x {shape[1]}, the {machine.backend}'s time"
                rows.append(Row(work, "ms", ours, "its ONNX file", peer, ours / peer, at_most=1.1))
    return rows


def _shared(machine: Machine, folder: str, cases: Any, wait: Callable[[], object]) -> Iterator[Row]:
    """`wait` returns once nothing else is at work."""
    on_card, count = machine.backend == "gpu", machine.processes
    memory = gpu_mebibytes if on_card else lambda: 0
    orders = [sentences.lengths(5000, seed, longest=machine.lengths[-1]).tolist() for seed in range(count)]

    def crowd(make_model: Callable[[], Any]) -> Senders:
        return Senders([Script(make_model, cases, order, _TOLERANCE) for order in orders])

    before = memory()
    # A pool of its own, so that its context counts.
    with (
        tb.LocalPool(engine="torch", cpu_workers=0 if on_card else 1) as pool,
        crowd(partial(_on_pool, folder, pool.address, machine.backend)) as ours,
    ):
        with crowd(partial(_alone, folder, machine.device)) as theirs:
            theirs.ready()
            wait()
            ours.run(6)
            mine, peer = rates(ours, theirs, seconds=0.8)
            work, peers = f"sentence-transformers, {count} processes", f"the same on {machine.device}"
            yield Row(work, "texts/s", mine, peers, peer, mine / peer, 2 if on_card else None)
            both = memory() - before
        if on_card:
            mine = memory() - before
            yield Row(f"{work}, GPU memory", "MiB", mine, peers, both - mine, mine / (both - mine), at_most=0.15)
        if unpacked := [stats.unpacked for stats in ours.stats() if stats.unpacked or not stats.packed_calls]:
            raise AssertionError(f"the calls were not packed: {unpacked[0]}")


def _run(machine: Machine, address: str) -> Iterator[Row]:
    if find_spec("sentence_transformers") is None:
        raise Skipped("sentence-transformers is not installed")
    ways = ("ONNX", "tb.torch.load", "tb.transformers.load")
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, _QUIET))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        count = min(len(ways) + 1, machine.processes)
        helpers = stack.enter_context(ProcessPoolExecutor(count, PROCESSES, _hide_cards))
        helpers.submit(_save, folder).result()
        cases = helpers.submit(_cases, folder, machine.lengths)
        pickles = {way: helpers.submit(_pickled, way, folder, address) for way in ways}
        yield from _shared(machine, folder, cases.result(), lambda: [x.exception() for x in pickles.values()])
        made = {way: future.result() for way, future in pickles.items()}
        yield from helpers.submit(_times, machine, folder, address, made).result()


def run(address: str) -> Iterator[Row]:
    cuda_torch()
    yield from _run(_CARD, address)


def run_on_cpu(address: str) -> Iterator[Row]:
    yield from _run(_CPU, address)
