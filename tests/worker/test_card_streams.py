"""Models that compute beside one another, and beside array work: on a card if there is one, and on a stand-in."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same
from support.cards import stand_in_card
from support.crowd import clients
from support.pools import ServedPool, with_startup
from support.rig import Rig
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.graph import Graph, Node
from tensorbroker_worker.backends.interface import Lane, Wanted
from tensorbroker_worker.backends.rows import Inputs
from tensorbroker_worker.backends.subgraph import Subgraph
from tensorbroker_worker.scheduling.lanes import Job
from tensorbroker_worker.scheduling.shares import Share

torch = pytest.importorskip("torch")
on_a_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA card")
NOTE_OVERLAPS = (
    "; from support import cuda_on_cpu"
    "; cuda_on_cpu.on_overlap = lambda kind: open(f'{os.path.dirname(__file__)}/beside {kind}', 'w').close()"
)
WIDTH, CALLS = 64, 100


def call_a_model(number, client):
    """Its weights permute, and its inputs are small integers, so even float16 gives exact results."""
    rng = np.random.default_rng(number // 2)
    layers = [np.eye(WIDTH, dtype="float32")[rng.permutation(WIDTH)] for _ in range(2)]
    first, second = (tb.publish(f"{number} {n}", layer, device=client.device) for n, layer in enumerate(layers))
    model = tb.compile(lambda x: (x @ first + 1) @ second, precision="float16")
    for x in np.random.default_rng(number).integers(100, size=(CALLS, 8, WIDTH)).astype("float32"):
        same(model(x), (x @ layers[0] + 1) @ layers[1])


def do_array_work(client, done):
    """Now and then it runs out of memory, which takes the models' graphs and their weights' forms away."""
    x, steps = tb.zeros(2**14, device=client.device), 0
    while not done.is_set():
        steps += 1
        same((x := x + 1)[-3:], np.full(3, steps, "float32"))
        if steps % 8 == 0:
            with pytest.raises(tb.OutOfMemory):
                hog(client)


def hog(client):
    """More than the stand-in gives at once, and on a card more than the limit."""
    return (
        (tb.arange(2**25 if client.worker.adapter == "stand-in" else 2**29, device=client.device) * 3).max().numpy()
    )


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=on_a_card)])
def test_more_models_than_streams_and_array_work_each_get_their_own_results(folder, is_real):
    env = {} if is_real else with_startup(folder, "tensorbroker_worker", stand_in_card() + NOTE_OVERLAPS)
    pool, done = (
        ServedPool(folder, "--engine", "torch", "--cpu-workers", "0", "--memory-limit", "2GiB", env=env),
        threading.Event(),
    )
    try:
        with (
            clients(pool.address, 9, backend="gpu", host_threshold=0, recover=False) as crowd,
            ThreadPoolExecutor(9) as threads,
        ):
            arrays = threads.submit(do_array_work, crowd[-1], done)
            try:
                list(threads.map(call_a_model, range(8), crowd))
            finally:
                done.set()
            arrays.result()
    finally:
        pool.close()
    assert is_real or sorted(path.name for path in Path(folder).glob("beside *")) == [
        "beside arrays",
        "beside models",
    ]


class Layer:
    """A model of one product, whose graph is captured, on a card that the test drives itself."""

    SPEC = Spec("float32", (WIDTH, WIDTH))

    def __init__(self, rig, factor):
        self.rig, self.x = rig, np.arange(WIDTH**2, dtype="float32").reshape(WIDTH, WIDTH)
        given = Node("input", self.SPEC, (), self.SPEC)
        graph = Graph([given, given, Node("matmul", (), (0, 1), self.SPEC)], [2])
        code = rig.device.compiler().generate(Subgraph(graph, (2,), (0, 1), (2,), steady=frozenset([1])))
        self.program = rig.lanes.complete(rig.device.build(Job(rig.lanes, [Share(1)]), code))
        self.load(factor)
        for _ in range(20):
            np.testing.assert_array_equal(rig.lanes.complete(self.run()), self.x * factor)
            rig.lanes.complete(rig.device.command(int))  # which follows any capture
        assert self.program.lane is Lane.MODELS
        self.stream = rig.device.streams.of(self).stream

    def load(self, factor):
        weight = np.eye(WIDTH, dtype="float32") * factor
        self.inputs = Inputs.of(None, self.rig.lanes.complete(self.rig.device.upload_published(self.SPEC, weight)))
        self.inputs.changing = [0]

    async def run(self, on_submission=None):
        job = Job(self.rig.lanes, [Share(1)])
        job.model, job.on_submission, self.inputs[0] = self, on_submission, [self.x.tobytes()]
        (result,), _, release = await self.program.run(job, self.inputs, b"", Wanted((2,), ()))
        result = result.copy()
        release()
        return result


def hold_up(stream):
    """Keep a stream busy for about a second."""
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2 * 10**9)


@on_a_card
def test_a_model_is_answered_while_the_main_stream_and_another_models_are_busy():
    rig = Rig("torch")
    first, second = Layer(rig, 2), Layer(rig, 3)
    hold_up(rig.device.main.stream), hold_up(first.stream)
    np.testing.assert_array_equal(rig.lanes.complete(second.run()), second.x * 3)
    assert not (rig.device.main.stream.query() or first.stream.query())
    torch.cuda.synchronize()


@on_a_card
def test_a_weights_memory_changes_hands_only_between_the_runs_that_read_it():
    layer = Layer(rig := Rig("torch"), 2)
    address = layer.inputs[1].tensor.data_ptr()

    def overwrite():
        layer.inputs[1].release()
        assert rig.device.empty(WIDTH**2, "float32").fill_(7).data_ptr() == address

    hold_up(layer.stream)
    np.testing.assert_array_equal(rig.lanes.complete(layer.run(overwrite)), layer.x * 2)
    # The next weight lies where the graph expects it, but is still on its way when the model is called.
    hold_up(rig.device.main.stream)
    layer.load(5)
    assert layer.inputs[1].tensor.data_ptr() == address
    np.testing.assert_array_equal(rig.lanes.complete(layer.run()), layer.x * 5)
