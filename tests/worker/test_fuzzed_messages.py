"""The fuzz targets, on seeded inputs. scripts/fuzz searches further."""

import tempfile
from importlib import import_module

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzzing import targets
from fuzzing.graphs import Choices, RandomGraph
from fuzzing.worker import Worker
from tensorbroker_protocol import codec
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.ops.graph import pack_structure

DECISIONS = st.binary(min_size=300, max_size=300)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 17) | st.floats() | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=7),
)


@st.composite
def damaged_bytes(draw):
    graph = RandomGraph(Choices(draw(DECISIONS)), exact=True)
    structure = pack_structure(graph.entries, graph.outputs)
    data = bytearray(draw(st.sampled_from([structure, targets.encode([compute.Bind(0, b""), compute.Wait(1)])])))
    for _ in range(draw(st.integers(0, 2))):
        data[draw(st.integers(0, len(data) - 1))] = draw(st.integers(0, 255))
    return bytes(data)


def test_decoding_gives_records_or_a_reason(long):
    records = st.lists(st.tuples(st.integers(0, 17), VALUES), max_size=2).map(codec.pack)
    inputs = st.binary() | records | damaged_bytes()
    settings(max_examples=20_000 if long else 400)(given(inputs)(targets.decoding))()


@pytest.fixture(scope="module")
def worker():
    with tempfile.TemporaryDirectory(prefix="tb-", dir="/tmp") as folder:
        running = Worker(folder)
        yield running
        running.stop()


@pytest.mark.parametrize(
    ("target", "examples"), [(targets.messages, 300), (targets.host_graphs, 300), (targets.device_graphs, 50)]
)
def test_no_message_harms_a_worker(worker, long, target, examples):
    @settings(max_examples=examples * (25 if long else 1))
    @given(DECISIONS)
    def check(data):
        target(data, worker.session)

    check()


@pytest.mark.parametrize(
    ("as_card", "examples"), [(False, 400), (True, 60)], ids=["on_torch", "on_torch as a card"]
)
def test_no_graph_differs_from_numpy_on_pytorch(folder, monkeypatch, long, as_card, examples):
    if not pytest.importorskip("torch").cuda.is_available() and as_card:
        import_module("support.card_on_cpu").install(monkeypatch)
    running = Worker(folder, "torch")
    try:
        check = given(DECISIONS)(lambda data: targets.device_graphs(data, running.session))
        settings(max_examples=examples * (25 if long else 1))(check)()
    finally:
        running.stop()
