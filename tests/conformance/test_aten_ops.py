"""Each row of the table of ATen's ops gives what PyTorch does, on every engine."""

from functools import cache

import pytest

import tensorbroker as tb
from tensorbroker._models.aten.ops import TABLE
from tensorbroker._models.graph import all_nodes, from_json, to_json
from tensorbroker._models.model import Model

torch = pytest.importorskip("torch")

from support import aten_calls  # noqa: E402
from support.modules import agrees  # noqa: E402
from tensorbroker.torch._convert import stored  # noqa: E402
from tensorbroker.torch._exporting import exported  # noqa: E402


@cache
def converted(calls):
    """The graph has been through its stored form."""
    graph, weights = exported(aten_calls.Group(calls), aten_calls.operands(0), None)
    return from_json(to_json(graph)), weights


@pytest.mark.parametrize("calls", aten_calls.GROUPS, ids=lambda calls: calls.__name__)
def test_ops_give_pytorchs_results(pool, engine, backend, host_threshold, long, calls):
    if engine == "numpy" and host_threshold == 0:
        pytest.skip("the host has no threshold")
    graph, weights = converted(calls)
    with tb.connect(pool.address, backend=backend, host_threshold=host_threshold) as client:
        model = Model(graph, {key: tb.asarray(stored(x)) for key, x in weights.items()}, client.device)
        for seed in range(1, 20 if long else 3):
            agrees(model, aten_calls.Group(calls), **aten_calls.operands(seed), tolerance=1e-4)


def test_every_row_is_compared():
    """Those for Python's numbers and for draws have tests of their own, in test_torch_load.py."""
    used = {TABLE[node.op].function for calls in aten_calls.GROUPS for node in all_nodes(converted(calls)[0])}
    unused = [name for name, row in TABLE.items() if row.function not in used]
    assert [name for name in unused if not name.startswith(("number.", "aten.sym_numel", "aten.rand"))] == []


def test_every_row_is_named_for_an_op_of_pytorch():
    for name in [name for name in TABLE if name.startswith(("aten.", "prims."))]:
        space, packet, overload = f"{name}.default".split(".")[:3]
        assert overload in getattr(getattr(torch.ops, space), packet).overloads(), name
