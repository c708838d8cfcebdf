"""Every group of benchmarks by its name. A name that starts with "torch-" runs on the torch engine."""

from collections.abc import Callable, Iterator

import tensorbroker as tb
from benchmarks import (
    api,
    batching,
    compiling,
    encoding,
    generation,
    hub,
    interfaces,
    loading,
    mixing,
    models,
    neighbours,
    network,
    npbench,
    numpy_functions,
    overhead,
    overload,
    returning,
    routes,
    serving,
    sharing,
    side_by_side,
    spreading,
    torch_cpu,
    traffic,
    transport,
)
from benchmarks.measure import Row

Group = Callable[[], Iterator[Row]]


def _with_pool(run: Callable[[str], Iterator[Row]]) -> Group:
    def group() -> Iterator[Row]:
        with tb.LocalPool() as pool:
            print(f"GPU: {tb.backends(pool.address)[0].adapter}", flush=True)
            yield from run(pool.address)

    return group


HEADLINE: dict[str, Group] = {
    "torch-mixing": _with_pool(mixing.run),
    "torch-generation": _with_pool(generation.run),
    "torch-api": api.run,
    "torch-encoding": _with_pool(encoding.run),
    "torch-compile": compiling.run,
    "torch-float32": _with_pool(models.run),
    "torch-float16": _with_pool(models.run_in_float16),
}
GROUPS: dict[str, Group] = HEADLINE | {
    # Other work on a card, and the same on wgpu.
    "torch-generation-8b": _with_pool(generation.run_large),
    "generation": _with_pool(generation.run),
    "models": _with_pool(models.run),
    "torch-traffic": _with_pool(traffic.run),
    "traffic": _with_pool(traffic.run),
    "torch-serving": _with_pool(serving.run),
    "serving": _with_pool(serving.run),
    "torch-routes": _with_pool(routes.run),
    "torch-numpy-large": _with_pool(npbench.run_large),
    # Getting a model onto the card.
    "torch-hub": _with_pool(hub.run),
    "torch-loading": _with_pool(loading.run),
    "torch-returning": returning.run,
    # What clients cost one another.
    "sharing": _with_pool(sharing.run),
    "torch-neighbours": _with_pool(neighbours.run),
    "neighbours": _with_pool(neighbours.run),
    "torch-side-by-side": _with_pool(side_by_side.run),
    "torch-overload": _with_pool(overload.run),
    # The cost of a request.
    "torch-overhead": _with_pool(overhead.run),
    "overhead": _with_pool(overhead.run),
    "transport": _with_pool(transport.run),
    "network": network.run,
    "interfaces": interfaces.run,
    # CPU workers.
    "torch-cpu": _with_pool(torch_cpu.run),
    "torch-cpu-generation": _with_pool(generation.run_on_cpu),
    "torch-cpu-encoding": _with_pool(encoding.run_on_cpu),
    "cpu-encoding": _with_pool(encoding.run_on_cpu),
    "torch-cpu-batching": _with_pool(batching.run),
    "cpu-batching": _with_pool(batching.run),
    "cpu-functions": _with_pool(numpy_functions.run),
    "cpu-numpy": _with_pool(npbench.run_on_cpu),
    "spreading": spreading.run,
}
