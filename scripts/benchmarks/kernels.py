"""Kernels on the GPU, beside PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import tensorbroker as tb
from benchmarks.measure import Row, between_pinned_copies, check, cuda_torch, interleaved

# This many results stay alive in each eval, so that neither the round trip nor dead-node removal counts.
RESULTS = 50


def gelu(xp, x):
    return 0.5 * x * (1.0 + xp.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def compare(
    client: tb.Client,
    name: str,
    work: Callable,
    arrays: list[np.ndarray],
    target: float | None,
    peer_work: Callable | None = None,
    tolerance: float = 1e-5,
) -> Row:
    """`work` takes a namespace and the arrays. `peer_work` stands in for it where PyTorch spells it otherwise."""
    torch, peer_work = cuda_torch(), peer_work or work
    ours, theirs = [tb.asarray(a) for a in arrays], [torch.from_numpy(a).cuda() for a in arrays]

    def run_ours() -> None:
        tb.eval([work(tb, *ours) for _ in range(RESULTS)])

    def run_theirs() -> None:
        results = [peer_work(torch, *theirs) for _ in range(RESULTS)]
        torch.cuda.synchronize()
        del results

    check(work(tb, *ours), peer_work(torch, *(x.double() for x in theirs)).cpu().numpy(), tolerance)
    before = client.stats().dispatches
    run_ours()
    stats = client.stats()
    if stats.dispatches - before < RESULTS or stats.fallbacks:
        raise AssertionError(f"{name} did not run {RESULTS} times on the GPU: {stats}")
    mine, peer = (seconds / RESULTS for seconds in interleaved(run_ours, run_theirs, rounds=7))
    torch.cuda.empty_cache()
    return Row(name, "ms", mine * 1e3, "PyTorch", peer * 1e3, peer / mine, at_least=target)


def _there_and_back(name: str, x: np.ndarray, repeats: int, target: float | None) -> Row:
    works = (lambda: (tb.asarray(x) + 1).numpy(), partial(between_pinned_copies(lambda x: x + 1, x), x))
    for work in works:
        check(work(), x + 1)
    ours, peer = interleaved(*works, repeats=repeats)
    return Row(name, "ms", ours * 1e3, "PyTorch", peer * 1e3, peer / ours, at_least=target)


def run(address: str) -> Iterator[Row]:
    cuda_torch()
    rng = np.random.default_rng(0)
    with tb.connect(address, backend="gpu") as client:
        a, b = rng.random((2, 2**26), "float32")
        yield compare(client, "add 2^26, speed", lambda xp, a, b: a + b, [a, b], 0.85)
        yield compare(client, "sum 2^26, speed", lambda xp, a: xp.sum(a), [a], 0.70)
        yield compare(client, "GELU as plain ops 2^26, speed", gelu, [8 * a - 4], 5)
        fused = cuda_torch().compile(partial(gelu, cuda_torch()))
        yield compare(
            client, "the same beside torch.compile, speed", gelu, [8 * a - 4], None, lambda xp, x: fused(x)
        )
        yield _there_and_back("64 MiB up, add, down, speed", a[: 2**24], 1, 0.25)
        yield _there_and_back("16 floats up, add, down, speed", a[:16], 200, None)


def run_library(address: str) -> Iterator[Row]:
    cuda_torch()
    rng = np.random.default_rng(0)
    flat = rng.random(2**26, "float32")
    rows, square, (weight, bias) = (
        flat.reshape(-1, 4096),
        flat.reshape(8192, 8192),
        rng.random((2, 4096), "float32"),
    )
    with tb.connect(address, backend="gpu") as client:
        for name, arrays, target, work, peer_work in [
            ("softmax, rows of 4096", [rows], 0.7, lambda xp, x: tb.nn.softmax(x), lambda xp, x: x.softmax(-1)),
            (
                "layer norm, rows of 4096",
                [rows, weight, bias],
                0.7,
                lambda xp, *xs: tb.nn.layer_norm(*xs),
                lambda xp, x, w, b: xp.nn.functional.layer_norm(x, w.shape, w, b),
            ),
            ("transpose 8192^2", [square], 0.7, lambda xp, x: x.T.copy(), lambda xp, x: x.T.contiguous()),
            ("sum 8192^2 over axis 0", [square], 0.7, lambda xp, x: x.sum(0), None),
            ("sum 8192^2 over axis 1", [square], 0.7, lambda xp, x: x.sum(1), None),
            ("max 8192^2 over axis 0", [square], 0.7, lambda xp, x: x.max(0), lambda xp, x: x.amax(0)),
            ("max 8192^2 over axis 1", [square], 0.7, lambda xp, x: x.max(1), lambda xp, x: x.amax(1)),
            ("cumulative sum 2^26", [flat], 0.5, lambda xp, x: x.cumsum(0), None),
            ("sort 2^26", [flat], 0.3, lambda xp, x: tb.sort(x), lambda xp, x: x.sort().values),
        ]:
            yield compare(client, f"{name}, speed", work, arrays, target, peer_work)
