"""How the torch engine holds a decoder's weights of 16 bits: as they are on a card, and widened once on the CPU."""

import numpy as np
import pytest

from support.segments import Plan
from support.torch_rigs import torch_rig
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.rules import Product, Target
from tensorbroker_protocol.ops.views import View

DEPTH, COLUMNS = 64, 72
HALVES = ["float16", "bfloat16"]


class Gated:
    """Two products of one input, whose result is stored. Its numbers are small integers, so none is rounded."""

    def __init__(self, rig, half, precision, rows):
        rng, self.rig, device = np.random.default_rng(0), rig, rig.device
        self.x, *weights = (rng.integers(-1, 2, (n, DEPTH)).astype("float32") for n in (rows, COLUMNS, COLUMNS))
        self.expected = (self.x @ weights[0].T) * (self.x @ weights[1].T)
        self.held = [
            w.astype(half) if half == "float16" else (w.view("uint32") >> 16).astype("uint16") for w in weights
        ]
        given = [np.zeros_like(self.expected), *self.held]
        self.buffers = [rig.lanes.complete(device.upload(Spec(x.dtype.name, x.shape), x)) for x in given]
        widening = ("cast", Target("float32")) if half == "float16" else ("from_bfloat16", ())
        entries = [
            *((*widening, (n,)) for n in (2, 3)),
            *(("view", View((DEPTH, COLUMNS), (1, DEPTH), 0), (n,)) for n in (4, 5)),
            *(("matmul", Product(precision), (0, n)) for n in (6, 7)),
            ("multiply", (), (8, 9)),
            ("store", (), (1, 10)),
        ]
        self.plan = Plan(rig, [self.x, *given], *entries, steady=[2, 3])

    def check(self):
        np.testing.assert_array_equal(self.plan(self.x, *self.buffers), self.expected)

    def check_weight(self, number):
        self.rig.lanes.complete(
            self.rig.device.download(self.buffers[1 + number], own := np.empty_like(self.held[0]), 0)
        )
        np.testing.assert_array_equal(own, self.held[number])

    def reads_weights_in_each_run(self):
        return any(x.base in (2, 3) for step in self.plan.code.steps for x in step.operands)


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("kind", ["cards_code", "card"])
def test_on_a_card_siblings_move_into_their_join_and_are_never_copied_again(kind, half, rows, monkeypatch):
    layer = Gated(rig := torch_rig(kind, monkeypatch), half, half, rows)
    rig.device.trim()
    for _ in range(2):
        for _ in range(3):
            layer.check()
        assert not layer.reads_weights_in_each_run() and rig.device.forms.size == 0
        assert layer.buffers[2].tensor.data_ptr() - layer.buffers[1].tensor.data_ptr() == layer.held[0].nbytes
        layer.check_weight(0)
        rig.device.trim()
    layer.buffers[1].release()
    layer.check_weight(1)


@pytest.mark.parametrize(("half", "precision"), [HALVES, HALVES[::-1], ("bfloat16", "highest")])
@pytest.mark.parametrize("kind", ["cards_code", "card"])
def test_on_a_card_weights_serve_another_precision_than_their_own(kind, half, precision, monkeypatch):
    layer = Gated(torch_rig(kind, monkeypatch), half, precision, 40)
    layer.check()
    assert layer.reads_weights_in_each_run() == (precision == "highest")


@pytest.mark.parametrize("half", HALVES)
def test_on_the_cpu_a_step_widens_its_weights_once_if_there_is_room(half, monkeypatch):
    rig, wide_bytes = torch_rig("torch_cpu", monkeypatch), 2 * 4 * DEPTH * COLUMNS
    for layer in [Gated(rig, half, half, rows) for rows in (3, 200)]:
        layer.check()
        assert not layer.reads_weights_in_each_run() and rig.device.forms.size == wide_bytes
        rig.device.trim()
    rig.device.traits = rig.device.traits._replace(memory_bytes=wide_bytes)
    (layer := Gated(rig, half, half, 3)).check()
    assert layer.reads_weights_in_each_run() and rig.device.forms.size == 0
