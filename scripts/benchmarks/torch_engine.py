"""The torch engine beside what a user would run instead: PyTorch and CuPy."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import tensorbroker as tb
from benchmarks import networks
from benchmarks.measure import Row, Skipped, between_pinned_copies, check, cuda_torch, gpu_mebibytes, interleaved
from benchmarks.senders import Senders, repeating

_SIDE, _RESULTS = 4096, 10
# Each work's dtype, elements, and tolerance beside NumPy in float64.
_WORKS: dict[str, tuple[Callable[..., Any], str, int, float]] = {
    "matmul of 4096 in float16": (lambda xp, x: x @ x, "float16", 2**24, 2e-3),
    "matmul of 4096 in float64": (lambda xp, x: x @ x, "float64", 2**24, 1e-12),
    "solve of 4096 in float64": (lambda xp, x: xp.linalg.solve(x, x.T), "float64", 2**24, 1e-6),
    "rfft of 2^26 in rows of 4096": (lambda xp, x: xp.fft.rfft(x), "float32", 2**26, 1e-5),
    "exp(x) * x + 1 on 2^26 in float64": (lambda xp, x: xp.exp(x) * x + 1, "float64", 2**26, 1e-14),
}


def _array_rows(name: str, cupy: Any) -> Iterator[Row]:
    torch, (work, dtype, count, tolerance) = cuda_torch(), _WORKS[name]
    host = (np.random.default_rng(0).random((count // _SIDE, _SIDE), "float32") - 0.5).astype(dtype)
    tb.eval(x := tb.asarray(host))
    check(work(tb, x), work(np, host.astype("float64")), tolerance)

    def on_host(xp: Any) -> Callable[[], object]:
        return partial(
            between_pinned_copies(lambda x: torch.as_tensor(work(xp, xp.asarray(x)), device="cuda"), host), host
        )

    def repeated(xp: Any, given: Any) -> object:
        return [work(xp, given) for _ in range(_RESULTS)], torch.cuda.synchronize()

    def row(label: str, count: int, *works: Callable[[], object]) -> Row:
        ours, *others = (seconds * 1e3 / count for seconds in interleaved(*works, rounds=5, repeats=2))
        peer, peer_name = min(zip(others, ("PyTorch", "CuPy")))
        return Row(f"{name}, {label}", "ms", ours, peer_name, peer, peer / ours, 0.8)

    yield row("host to host", 1, lambda: work(tb, tb.asarray(host)).numpy(), on_host(torch), on_host(cupy))
    peers = [partial(repeated, xp, xp.asarray(torch.from_numpy(host).cuda())) for xp in (torch, cupy)]
    yield row("on the card", _RESULTS, lambda: tb.eval([work(tb, x) for _ in range(_RESULTS)]), *peers)


def run_arrays(address: str) -> Iterator[Row]:
    try:
        import cupy
    except ImportError:
        raise Skipped("CuPy is not installed") from None
    with tb.connect(address, backend="gpu", op_fallback=False):
        for name in _WORKS:
            yield from _array_rows(name, cupy)


def _model_row(name: str, precision: str) -> Row:
    x, model = networks.request(name, 32), tb.onnx.load(networks.exported(name), precision=precision)
    expected, graphed = networks.expected(name, x), networks.at_precision(name, x, precision)
    # Rounding grows through layers of seeded weights, so the peer's own error is the measure.
    allowed = 3 * np.abs(graphed(x) - expected).max() / np.abs(expected).max()
    check(graphed(x), expected, 0.2)
    ours, peer = interleaved(lambda: model(x).numpy(), partial(graphed, x), repeats=5, warm_up=2)
    check(model(x), expected, allowed)
    target = 1 if (name, precision) == ("BERT-base", "float16") else 0.8
    return Row(
        f"{name}, batch 32, {precision}, speed", "ms", ours * 1e3, "CUDA graph", peer * 1e3, peer / ours, target
    )


def run_models(address: str) -> Iterator[Row]:
    cuda_torch()
    with tb.connect(address, backend="gpu", op_fallback=False):
        for name in ("BERT-base", "ResNet-50"):
            for precision in ("float16", "tf32"):
                yield _model_row(name, precision)


def run_memory(address: str) -> Iterator[Row]:
    x = networks.request("BERT-base", 12)
    requests = list(zip(x[:, None], networks.expected("BERT-base", x)[:, None]))
    before = gpu_mebibytes()
    # A pool of its own, so that its context counts.
    with tb.LocalPool(engine="torch", cpu_workers=0) as pool, tb.connect(pool.address, backend="gpu"):
        tb.publish("BERT-base", tb.onnx.load(networks.exported("BERT-base")))
        with Senders(repeating(partial(networks.on_pool, pool.address, "BERT-base"), requests, 1e-4)) as crowd:
            crowd.run(8)
            ours = gpu_mebibytes() - before
        with Senders(repeating(partial(networks.on_torch, "BERT-base"), requests, 1e-2)) as crowd:
            crowd.run(1)
            peer = gpu_mebibytes() - before - ours
    yield Row(
        "GPU memory, 12 clients of BERT-base", "MiB", ours, "12 PyTorch processes", peer, ours / peer, None, 0.2
    )
