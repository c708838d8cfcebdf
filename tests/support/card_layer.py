"""A model on a card that a test drives itself, so that it decides what is in flight when memory changes hands."""

import threading

import numpy as np
import torch

from support.rig import Rig
from support.segments import Plan
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.graph import Graph, Node
from tensorbroker_protocol.ops.rules import OPS
from tensorbroker_protocol.ops.segments import PackedAttention
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.interface import Lane, Wanted
from tensorbroker_worker.backends.rows import Inputs
from tensorbroker_worker.backends.subgraph import NodeError, Subgraph
from tensorbroker_worker.scheduling.lanes import Job
from tensorbroker_worker.scheduling.shares import Share

WIDTH = 256


class Layer:
    """One product with a multiple of the identity, whose graph is captured."""

    SPEC = Spec("float32", (WIDTH, WIDTH))

    def __init__(self, rig, factor, precision="float16"):
        self.rig, self.x = rig, np.arange(WIDTH**2, dtype="float32").reshape(WIDTH, WIDTH) % 101
        given = Node("input", self.SPEC, (), self.SPEC)
        graph = Graph(
            [given, given, Node("matmul", OPS["matmul"].attrs(precision=precision), (0, 1), self.SPEC)], [2]
        )
        code = rig.device.compiler().generate(Subgraph(graph, (2,), (0, 1), (2,), steady=frozenset([1])))
        self.program = rig.lanes.complete(rig.device.build(Job(rig.lanes, [Share(1)]), code))
        weight = np.eye(WIDTH, dtype="float32") * factor
        self.bind(rig.lanes.complete(rig.device.upload_published(self.SPEC, weight)))
        self.warm_up(factor)

    def bind(self, weight):
        self.inputs = Inputs.of(None, weight)
        self.inputs.changing = [0]

    def warm_up(self, factor):
        for _ in range(20):
            self.check(factor)
            self.rig.lanes.complete(self.rig.device.command(int))  # which follows any capture
        assert self.program.lane is Lane.MODELS
        self.stream = self.rig.device.streams.of(self).stream

    def check(self, factor, on_submission=None):
        np.testing.assert_array_equal(self.rig.lanes.complete(self._run(on_submission)), self.x * factor)

    async def _run(self, on_submission):
        job = Job(self.rig.lanes, [Share(1)])
        job.model, job.on_submission, self.inputs[0] = self, on_submission, [self.x.tobytes()]
        (result,), _, release = await self.program.run(job, self.inputs, b"", Wanted((2,), ()))
        result = result.copy()
        release()
        return result


def hold_up(stream):
    """Keep a real stream busy for about a second. The stand-in's streams are always late."""
    if isinstance(stream, torch.Stream):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(2 * 10**9)


def change_hands_while_in_flight():
    layer = Layer(rig := Rig("torch"), 2)
    assert rig.device.forms.size

    def reuse_memory():
        return [rig.device.empty(WIDTH**2, dtype).fill_(7) for dtype in ("float16", "float32") * 8]

    hold_up(layer.stream)
    layer.check(2, lambda: (rig.device.trim(), reuse_memory()))
    layer.warm_up(2)
    hold_up(layer.stream)
    layer.check(2, lambda: (layer.inputs[1].release(), reuse_memory()))


def overlap_copies_and_kernels():
    """Several runs are in flight, with large inputs and results. One has a bad index."""
    rig, table = Rig("torch"), np.arange(2**12, dtype="float32").reshape(-1, 4)
    specs = Spec("float32", table.shape), Spec("int64", (count := 2**16,))
    nodes = [*(Node("input", x, (), x) for x in specs), Node("gather", (), (0, 1), Spec("float32", (count, 4)))]
    code = rig.device.compiler().generate(Subgraph(Graph(nodes, [2]), (2,), (0, 1), (2,), steady=frozenset([0])))
    program = rig.lanes.complete(rig.device.build(Job(rig.lanes, [Share(1)]), code))
    weights = Inputs.of(rig.lanes.complete(rig.device.upload_published(specs[0], table)))

    async def run(rows):
        job, inputs = Job(rig.lanes, [Share(1)]), Inputs([*weights, [rows.tobytes()]])
        job.model, inputs.changing, inputs.weights = program, [1], weights.weights
        try:
            (result,), _, release = await program.run(job, inputs, b"", Wanted((2,), ()))
        except NodeError as error:
            return error.error
        result = result.copy()
        release()
        return result

    async def together(batches):
        return [await result for result in [rig.lanes.tasks.start(run(rows)) for rows in batches]]

    batches = np.random.default_rng(0).integers(len(table), size=(5, count))
    rig.lanes.complete(run(batches[0]))
    rig.lanes.complete(rig.device.command(int))  # which follows the capture
    stream, batches[2, -1] = rig.device.streams.of(program), len(table)
    for _ in range(2):
        hold_up(stream.stream)
        results = rig.lanes.complete(together(batches))
        assert (program.lane, type(results.pop(2))) == (Lane.MODELS, IndexError) and stream.relay is not None
        np.testing.assert_array_equal(results, table[batches[[0, 1, 3, 4]]])


def step_a_state_that_keeps_moving():
    """More tensors than one launch copies, of sizes that end within a chunk or span blocks. One does not move."""
    rig, rng = Rig("torch"), np.random.default_rng(0)
    arrays = [rng.integers(100, size=size, dtype="int8") for size in (1, 9001, 17, *range(130, 260), 1)]
    specs, count = [Spec("int8", x.shape) for x in arrays], len(arrays)
    nodes = [Node("input", x, (), x) for x in specs]
    nodes += [Node("add", (), (n, count - 1), x) for n, x in enumerate(specs[:-1])]
    outputs = tuple(range(count, len(nodes)))
    code = rig.device.compiler().generate(Subgraph(Graph(nodes, outputs), outputs, tuple(range(count)), outputs))
    program = rig.lanes.complete(rig.device.build(Job(rig.lanes, [Share(1)]), code))
    *state, change = (rig.lanes.complete(rig.device.upload(*pair)) for pair in zip(specs, arrays))
    history, weights = [], Inputs.of().weights
    for step in range(1, 9):
        if step == 6:
            program.compute = None  # which only a run without a graph calls
        inputs = Inputs.of(*state, change)
        inputs.weights = weights
        run = program.run(Job(rig.lanes, [Share(1)]), inputs, b"", Wanted(outputs[1:2]))
        (_, fetched, *_), state, release = rig.lanes.complete(run)
        np.testing.assert_array_equal(fetched, arrays[1] + arrays[-1] * np.int8(step))
        release()
        history.append(state)
        rig.lanes.complete(rig.device.command(int))  # which follows any capture
        while not program._replays[rig.device.main].is_open:
            rig.lanes.complete(rig.device.command(int))
    for step, buffers in enumerate(history, 1):
        for buffer, first in zip(buffers, arrays):
            np.testing.assert_array_equal(buffer.tensor.cpu(), first + arrays[-1] * np.int8(step))


def run_during_a_capture():
    """The second run starts before the first one's graph is there, and ends after."""
    layer = Layer(rig := Rig("torch"), 2)
    rig.device.trim()
    graphs, captures, may_capture = rig.device.streams.of(layer).graphs, [], threading.Event()

    def capture(work, original=graphs.capture):
        captures.append(may_capture.wait())
        return original(work)

    async def twice():
        await layer._run(None)
        second = rig.lanes.tasks.start(layer._run(None))
        await rig.lanes.tasks.in_thread(may_capture.set)
        await second
        await rig.device.command(int)

    graphs.capture = capture
    rig.lanes.complete(twice())
    layer.check(2)
    assert (captures, layer.program.lane) == ([True], Lane.MODELS)


def make_a_form_in_the_graph():
    """There is no room to keep the narrow weight."""
    rig = Rig("torch")
    rig.device.memory_limit = Layer.SPEC.nbytes
    Layer(rig, 3).check(3)
    assert not rig.device.forms.size


def replace_a_weight_in_place():
    """The next weight lies where the graph expects it, but is still on its way when the model is called."""
    layer = Layer(rig := Rig("torch"), 2, "highest")
    weight = layer.inputs[1]
    hold_up(rig.device.main.stream)
    rig.device.send(
        rig.device.main, weight.tensor.data_ptr(), [(0, (np.eye(WIDTH, dtype="float32") * 5).tobytes())]
    )
    layer.bind(weight)
    layer.check(5)
    assert layer.program.lane is Lane.MODELS


def move_a_weight_into_a_join():
    """Another program joins it with a sibling, while the model has a graph that reads it where it was."""
    layer = Layer(rig := Rig("torch"), 2, "highest")
    weight, spec = layer.inputs[1], Layer.SPEC
    sibling = rig.lanes.complete(rig.device.upload_published(spec, np.eye(WIDTH, dtype="float32")))
    turned = [("view", View.of(spec.shape).permuted((1, 0)), (n,)) for n in (1, 2)]
    products = [("matmul", OPS["matmul"].attrs(), (0, n)) for n in (3, 4)]
    old, plan = weight.tensor, Plan(rig, [spec] * 3, *turned, *products, ("add", (), (5, 6)), steady=[1, 2])
    np.testing.assert_array_equal(plan(layer.x, weight, sibling), layer.x * 3)
    assert weight.tensor.data_ptr() != old.data_ptr()
    old.fill_(7)
    layer.warm_up(2)


def resize_a_cache_under_its_graph():
    """With queries of 0, each token's result is the mean of its sequence's values so far."""
    rig, page, table = Rig("torch"), Spec("float32", (16, 1, 16)), Spec("int32", (2**17,))
    cache, rows = rig.device.kv_cache(page, "float16"), np.zeros((1, 1, 8), "float32")
    vectors = [("view", View((size,), (1,), start), (0,)) for size, start in ((2, 0), (1, 2), (1, 3), (99, 4))]
    attention = ("paged_attention", PackedAttention(1, 16, after=0, precision="float16"), (1, 1, 2, 3, 4, 5, 6, 7))
    # The table's bytes are far fewer than its spec has, so the inputs after it come in a copy of their own.
    plan, graphs, captures = (
        Plan(rig, [table, rows, rows, page], *vectors, attention, steady=[3]),
        rig.device.main.graphs,
        [],
    )
    graphs.capture = lambda work, capture=graphs.capture: captures.append(past) or capture(work)
    for past in range(50):
        if not past % 16:
            rig.lanes.complete(cache.resize(past // 16 + 1))
        result = plan(np.int32([0, 1, past, 0, *range(past // 16 + 1)]), rows, rows + past, cache.operand)
        np.testing.assert_allclose(result, rows + past / 2, 1e-3)
        rig.lanes.complete(rig.device.command(int))  # which follows any capture
    assert captures == [0]
