"""What the bounds checks of a pool with keys cost, in the device's time, so that the network does not count."""

import statistics
from collections.abc import Callable, Iterator

import numpy as np

import tensorbroker as tb
from benchmarks import networks
from benchmarks.measure import Row, check, cuda_torch
from benchmarks.network import Rig

_ROUNDS, _REPEATS = 7, 5


def _model(client: tb.Client, name: str, batch: int) -> Callable[[], tb.Tensor]:
    model, x = tb.onnx.load(networks.exported(name), device=client.device), networks.request(name, batch)
    check(model(x), networks.expected(name, x), 1e-4)
    resident = tb.asarray(x, device=client.device)
    return lambda: model(resident)


def _works(client: tb.Client) -> dict[str, Callable[[], tb.Tensor]]:
    tb.eval(x := tb.random.uniform(size=(4096, 4096), seed=0, device=client.device))
    check(tb.sort(x), np.sort(x.numpy()))
    check(x @ x, x.numpy() @ x.numpy(), 1e-4)
    works = {"matmul of 4096": lambda: x @ x, "sort of 4096 rows of 4096": lambda: tb.sort(x)}
    return works | {f"{name}, batch 32": _model(client, name, 32) for name in ("ResNet-18", "MiniLM")}


def _seconds(client: tb.Client, work: Callable[[], tb.Tensor]) -> float:
    before = client.stats().device_seconds
    tb.eval([work() for _ in range(_REPEATS)])
    return (client.stats().device_seconds - before) / _REPEATS


def run(address: str) -> Iterator[Row]:
    cuda_torch()
    with Rig() as rig:
        keyed = rig.command("serve --address tcp://127.0.0.1:* --store objects --key pool.key --allow allowed")
        with (
            tb.connect(keyed, backend="gpu", **rig.client_keys) as ours,
            tb.connect(address, backend="gpu") as peer,
        ):
            checked, unchecked = _works(ours), _works(peer)
            for name in checked:
                rounds = [(_seconds(ours, checked[name]), _seconds(peer, unchecked[name])) for _ in range(_ROUNDS)]
                slow, fast = (statistics.median(times[2:]) * 1e3 for times in zip(*rounds))
                yield Row(f"{name}, with keys, time", "ms", slow, "without", fast, slow / fast)
