"""Kernels on the GPU, beside PyTorch."""

from collections.abc import Callable, Iterator

import numpy as np

import tensorbroker as tb
from benchmarks.measure import Row, check, cuda_torch, interleaved

# This many results stay alive in each eval, so that neither the round trip nor dead-node removal counts.
RESULTS = 50


def gelu(xp, x):
    return 0.5 * x * (1.0 + xp.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def compare(client: tb.Client, name: str, work: Callable, arrays: list[np.ndarray], target: float) -> Row:
    torch = cuda_torch()
    ours, theirs = [tb.asarray(a) for a in arrays], [torch.from_numpy(a).cuda() for a in arrays]

    def run_ours() -> None:
        tb.eval([work(tb, *ours) for _ in range(RESULTS)])

    def run_theirs() -> None:
        results = [work(torch, *theirs) for _ in range(RESULTS)]
        torch.cuda.synchronize()
        del results

    check(work(tb, *ours), work(torch, *(x.double() for x in theirs)).cpu().numpy())
    before = client.stats().dispatches
    run_ours()
    stats = client.stats()
    if stats.dispatches - before < RESULTS or stats.fallbacks:
        raise AssertionError(f"{name} did not run {RESULTS} times on the GPU: {stats}")
    mine, peer = (seconds / RESULTS for seconds in interleaved(run_ours, run_theirs, rounds=7))
    torch.cuda.empty_cache()
    return Row(name, "ms", mine * 1e3, "PyTorch", peer * 1e3, peer / mine, at_least=target)


def run(address: str) -> Iterator[Row]:
    cuda_torch()
    rng = np.random.default_rng(0)
    with tb.connect(address, backend="gpu") as client:
        squares = list(rng.standard_normal((2, 4096, 4096), "float32"))
        yield compare(client, "matmul 4096^3, speed", lambda xp, a, b: a @ b, squares, 0.70)
        a, b = rng.random((2, 2**26), "float32")
        yield compare(client, "add 2^26, speed", lambda xp, a, b: a + b, [a, b], 0.85)
        yield compare(client, "sum 2^26, speed", lambda xp, a: xp.sum(a), [a], 0.70)
        yield compare(client, "GELU as plain ops 2^26, speed", gelu, [8 * a - 4], 5)
