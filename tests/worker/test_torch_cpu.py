"""The torch engine on the CPU: what its products take over, and its threads."""

import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from scipy.special import expit, ndtr

from support.segments import Plan
from support.torch_rigs import torch_rig
from tensorbroker_protocol.host.linux import usable_cores
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.layers import Gelu
from tensorbroker_protocol.ops.rules import Product
from tensorbroker_protocol.ops.views import View

DEPTH, COLUMNS = 256, 320
ENDINGS = {
    "erf": (("gelu", Gelu(False), (6,)), lambda y, _: y * ndtr(y)),
    "tanh": (
        ("gelu", Gelu(True), (6,)),
        lambda y, _: y * expit((8 / np.pi) ** 0.5 * (y + 0.044715 * y**3)),
    ),
    "residual": (("add", (), (3, 6)), np.add),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize("kind", ["packed", "as stored", "in blocks"])
def test_a_product_with_its_bias_and_ending_is_one_kernel_and_keeps_infinities(kind, by_rows, ending, monkeypatch):
    rig, rng, rows = torch_rig("torch_cpu", monkeypatch), np.random.default_rng(0), 5 if kind == "packed" else 150
    if not rig.device.traits.packs:
        pytest.skip("this processor has no kernels of oneDNN")
    rig.device.traits = rig.device.traits._replace(threads=1, float32_flops=5e8 if kind == "in blocks" else 1e11)
    shapes = (2, rows, DEPTH), (DEPTH * COLUMNS,), (COLUMNS,), (2, rows, COLUMNS)
    x, w, bias, residual = (rng.standard_normal(shape, "float32") / 3 for shape in shapes)
    matrix = w.reshape(DEPTH, COLUMNS) if by_rows else w.reshape(COLUMNS, DEPTH).T
    view, (entry, function) = View(matrix.shape, tuple([n // 4 for n in matrix.strides]), 0), ENDINGS[ending]
    entries = ("view", view, (1,)), ("matmul", Product(), (0, 4)), ("add", (), (5, 2)), entry
    plan = Plan(rig, [x, w, bias, residual], *entries, steady=[1])
    assert [(step.op, step.attrs.packed) for step in plan.code.steps] == [("linear", kind == "packed")]
    weight = rig.lanes.complete(rig.device.upload(Spec("float32", w.shape), w))
    for odd in (bias[:3].copy(), [np.inf, np.nan, 3e38]):
        bias[:3] = odd
        expected = function(x.astype("float64") @ matrix + bias, residual)
        np.testing.assert_allclose(plan(x, weight, bias, residual), expected, rtol=2e-6, atol=1e-5)


# The threads' settings are a process's, so the test has one of its own.
THREADS = """
import os, time
from tensorbroker_worker.backends.torch import backend, team
from tensorbroker_worker.loop.tasks import Tasks
import torch
from concurrent.futures import ThreadPoolExecutor

def wait_for_threads(count):
    while len(os.listdir("/proc/self/task")) != count:
        time.sleep(0.001)

team._PAUSE_SECONDS = 0.1
own, x = team.Team(2), torch.ones(2**18)
slices = ThreadPoolExecutor(1)
count = torch.get_num_threads
print(count(), team.on_new_thread(count), slices.submit(count).result())
slices.submit(x.neg).result()
time.sleep(0.1)
usual = len(os.listdir("/proc/self/task"))
slices.submit(own.run, lambda: time.sleep(0.1)).result()
wait_for_threads(usual + 2)
team.thread_time = time.perf_counter  # so no more time is lost, however busy this host is
while len(os.listdir("/proc/self/task")) != usual:
    slices.submit(own.run, x.neg).result()
print("the spare team has come and gone")
"""


@pytest.mark.skipif(find_spec("torch") is None or usable_cores() < 2, reason="needs PyTorch and two cores")
def test_only_slices_keep_a_team_and_a_spare_one_stops_its_spinning_after_lost_time():
    environment = os.environ | {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"}
    output = subprocess.check_output([sys.executable, "-c", THREADS], env=environment, text=True, timeout=120)
    assert output.splitlines() == ["1 2 2", "the spare team has come and gone"]
