"""`tb.torch.load`: sizes that vary, names, weights, and what it refuses."""

import dataclasses
import json
import math
import pickle
from collections import namedtuple

import numpy as np
import pytest

import tensorbroker as tb
from support.pools import run_python
from tensorbroker._models.graph import all_nodes, from_json, to_json

torch = pytest.importorskip("torch")

from safetensors.torch import save_file  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from support.modules import Function, agrees, loaded  # noqa: E402


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_module_is_published_as_in_evaluation_mode_for_a_client_without_pytorch(cpu, pool):
    module = nn.Sequential(nn.Linear(8, 64), nn.Dropout(), nn.BatchNorm1d(64), nn.GELU())
    model = tb.publish("module", tb.torch.load(module, np.ones((2, 8), "float32"), dynamic_shapes=({0: "batch"},)))
    assert module.training
    assert repr(model) == "<Model (input: float32[batch, 8]) -> (output: float32[batch, 64])>"
    agrees(pickle.loads(pickle.dumps(model)), module, torch.rand(1, 8))
    program = f"""
        import sys, numpy as np, tensorbroker as tb
        with tb.connect({pool.address!r}, backend="cpu"):
            print(tb.lookup("module")(np.ones((3, 8), "float32")).tolist())
        assert "torch" not in sys.modules and "onnx" not in sys.modules
    """
    np.testing.assert_allclose(json.loads(run_python(program)), module(torch.ones(3, 8)).tolist(), atol=1e-5)
    tb.unpublish("module")


@pytest.mark.parametrize(
    "module",
    [
        nn.AdaptiveAvgPool2d(3),
        nn.AdaptiveMaxPool2d((2, 5)),
        nn.Upsample((7, 9), mode="bilinear"),
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=1.5, mode="bicubic"),
        nn.ReflectionPad2d(2),
    ],
    ids=lambda module: type(module).__name__,
)
def test_a_layer_follows_the_size_of_its_input_and_not_of_the_example(cpu, module):
    model, _ = loaded(module, torch.rand(2, 2, 12, 12), free=(2, 3))
    for size in ((16, 20), (12, 12), (5, 7), (9, 6)):
        agrees(model, module, torch.rand(2, 2, *size))


def test_a_size_that_takes_another_branch_than_the_example_is_an_error(cpu):
    model, module = loaded(lambda x: x * 2 if x.shape[1] > 6 else x + 1, torch.rand(2, 5), free=(0, 1))
    for shape in ((3, 6), (1, 2), (0, 1)):
        agrees(model, module, torch.rand(shape))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"shape \(2, 9\).* only if inputs_0.shape\[1\] <= 6"):
            model(torch.rand(2, 9))
    with pytest.raises(ValueError, match="only if"):
        tb.compile(model)(np.ones((2, 9), "float32"))


@pytest.mark.parametrize(
    ("function", "passing", "breaking"),
    [
        (lambda x: x * 2 if x.shape[0] % 3 == 0 else x, 9, 8),
        (lambda x: x * 2 if x.shape[0] ** 2 - 4 < 40 else x, 5, 7),
        (lambda x: x * 2 if x.shape[0] != 8 else x, 9, 8),
        (lambda x: x * 2 if x.shape[0] / 4 > 1.3 else x, 7, 5),
        (lambda x: sum(x.split(4)[1]), 6, 9),
    ],
)
def test_guards_of_each_kind_are_kept(cpu, function, passing, breaking):
    model = tb.torch.load(module := Function(function), torch.rand(6), (({0: torch.export.Dim.AUTO},),))
    agrees(model, module, torch.rand(passing))
    with pytest.raises(ValueError, match=rf"shape \({breaking},\)"):
        model(torch.rand(breaking))


def test_a_size_of_one_takes_its_own_branch(cpu):
    def function(x):
        return (x * 2 if x.shape[0] == 1 else x + 1) + (torch.arange(20.0).sum() if x.shape[1] > 1 else 3)

    for example in ((4, 5), (1, 1)):
        model, module = loaded(function, torch.rand(example), free=(0, 1))
        for shape in ((1, 1), (1, 3), (3, 1), (2, 2)):
            agrees(model, module, torch.rand(shape))


def test_a_product_with_an_expanded_batch_takes_one_export(cpu):
    def angles(positions):
        frequencies = torch.arange(4.0)[None, :, None].expand(positions.shape[0], -1, 1)
        return frequencies @ positions[:, None, :]

    model, module = loaded(angles, torch.rand(2, 5), free=(0, 1))
    assert all(("eq", ("size", 0, 0), 1) not in graph.guards for graph in model._blueprint.graph.variants)
    for shape in ((1, 1), (1, 7), (3, 2)):
        agrees(model, module, torch.rand(shape))


def test_python_sees_the_shape_that_a_squeeze_gives(cpu):
    model, module = loaded(lambda x: x * x.squeeze().ndim + x.squeeze(0).shape[0], torch.rand(3, 4), free=(0,))
    for rows in (1, 2):
        agrees(model, module, torch.rand(rows, 4))


def test_an_empty_input_takes_its_own_branch(cpu):
    model, module = loaded(lambda x: x.mean(0) if x.numel() else x.new_zeros(1), torch.rand(4, 3), free=(0, 1))
    for shape in ((0, 3), (1, 2), (2, 0)):
        agrees(model, module, torch.rand(shape))


def test_a_dims_range_and_its_relations_are_kept(cpu):
    n = torch.export.Dim("n", min=3, max=10)
    module = Function(lambda a, b: a + b[::2])
    model = tb.torch.load(module, (torch.rand(4), torch.rand(8)), (({0: n}, {0: 2 * n}),))
    agrees(model, module, torch.rand(10), torch.rand(20))
    for sizes in ((11, 22), (2, 4), (5, 14)):
        with pytest.raises(ValueError, match="only if"):
            model(*map(torch.rand, sizes))


def test_arithmetic_on_sizes_is_done_at_each_call(cpu):
    def function(x):
        n, m = x.shape
        numbers = [n + m, n - m, n * m, n // 2, n % m, n / m, n**2, -n, abs(n - m), x.numel(), m**-0.5, n > m]
        numbers += [math.ceil(n / 2), math.floor(n * 0.7), torch.sym_max(n, m), torch.sym_min(n, 4), round(n / 3)]
        numbers += [torch.sym_int(n * 1.5), torch.sym_sqrt(n), torch.sym_ite(n == m, n, m + 1), (n < 4) & (m >= 3)]
        return [x * number for number in numbers], x.new_zeros(n + 1, m // 2), torch.arange(n, 3 * m + n, 2), n

    model, module = loaded(function, torch.rand(6, 4), free=(0, 1))
    for shape in ((6, 4), (3, 7), (5, 5)):
        agrees(model, module, torch.rand(shape))


def test_a_query_that_sees_no_key_gives_zeros(client):
    x, mask = torch.rand(2, 3, 4, 8), torch.ones(4, 4).tril(-1).bool()
    model, module = loaded(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask), x, mask)
    assert not model(x, mask).numpy()[:, :, 0].any()
    agrees(model, module, x, mask)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GRU(3, 4, batch_first=True),
        lambda: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2, dropout=0.5),
        lambda: nn.RNN(3, 4, 2, nonlinearity="relu", bias=False),
    ],
    ids=["GRU", "LSTM", "RNN"],
)
def test_a_recurrent_layer_takes_any_length_however_often_it_is_loaded(cpu, make):
    for _ in range(2):
        model, module = loaded(make(), torch.rand(2, 5, 3), free=(0, 1))
        for shape in ((3, 7, 3), (1, 1, 3)):
            agrees(model, module, torch.rand(shape))


def test_both_sides_of_a_cond_are_kept(cpu):
    def function(layer, x):
        return torch.cond(x.sum() > 0, layer, lambda x: x.cos(), [x]), torch.cond(
            x.shape[0] > 4, F.relu, F.gelu, [x]
        )

    model, module = loaded(Function(function, layer=nn.Linear(3, 3)), torch.rand(2, 3), free=(0,))
    for x in (torch.rand(3, 3), -torch.rand(6, 3)):
        agrees(model, module, x)


def test_draws_have_their_distribution_and_differ_at_each_call(cpu):
    model, _ = loaded(
        lambda x: (torch.rand(4000), torch.rand_like(x), torch.randn(4000), torch.randn_like(x)), torch.ones(4000)
    )
    first, second = (np.stack([x.numpy() for x in model(torch.ones(4000))]) for _ in range(2))
    np.testing.assert_allclose(
        [first.mean(1), first.var(1)], [[0.5, 0.5, 0, 0], [1 / 12, 1 / 12, 1, 1]], 0.15, 0.08
    )
    assert (first != second).mean() > 0.99


def test_inputs_and_outputs_keep_their_names(cpu):
    pair = namedtuple("Pair", "low high")

    class Named(nn.Module):
        def forward(self, X, state, twice=False, **others):
            total = X + state[0] - state[1] + others["Extra"]
            return {"X": total * (1 + twice), "nothing": None, "ends": pair(total.min(), total.max()), "all": [X]}

    x = torch.rand(3)
    example = {"X": x, "state": (x, x), "twice": True, "Extra": x}
    free = {0: "n"}
    model = tb.torch.load(Named(), example, {"X": free, "state": (free, free), "Extra": free})
    assert [port.name for port in model.inputs] == ["X", "state_0", "state_1", "Extra"]
    assert [port.name for port in model.outputs] == ["X", "ends_low", "ends_high", "all_0"]
    results = model(Extra=[1.0, 2.0], X=[10.0, 20.0], state_1=[100.0, 200.0], state_0=[0.0, 0.0])
    assert [x.tolist() for x in results] == [[-178, -356], -178, -89, [10, 20]]
    model = tb.torch.load(Function(lambda x: (x, x + 1)), x, (free,))
    assert repr(model) == "<Model (inputs_0: float32[n]) -> (output_0: float32[n], output_1: float32[n])>"


def test_a_registered_class_of_results_keeps_its_names(cpu):
    class Keyless(dict):
        """As transformers 4 registers its outputs."""

    fields = dataclasses.make_dataclass("Fields", ["low", "absent", "high"])
    torch.export.register_dataclass(fields, serialized_type_name="tests.Fields")
    torch.utils._pytree.register_pytree_node(
        Keyless, lambda x: (list(x.values()), list(x)), lambda values, keys: Keyless(zip(keys, values))
    )
    model, _ = loaded(lambda x: Keyless(total=x.sum(), ends=fields(x.min(), None, x.max())), torch.rand(2))
    assert [port.name for port in model.outputs] == ["total", "ends_low", "ends_high"]
    assert [x.item() for x in model([3.0, 1.0])] == [4, 1, 3]


@pytest.mark.parametrize(
    ("example", "shapes", "error", "text"),
    [
        ((torch.ones(2, 4),) * 2, None, TypeError, "do not fit Linear.forward"),
        (torch.ones(3), None, tb.Unsupported, "cannot export this Linear"),
        (torch.ones(2, 4), {0: "batch"}, ValueError, r"an item for each of \['input'\]"),
        (torch.ones(2, 4), {"x": {0: "batch"}}, ValueError, "names 'x'"),
        (torch.ones(2, 4), ({2: "batch"},), ValueError, r"axes of shape \(2, 4\)"),
        (torch.ones(2, 4), ({1: "width"},), tb.Unsupported, r"input.shape\[1\] to be fixed.*Leave that size out"),
    ],
)
def test_a_wrong_example_is_explained(cpu, example, shapes, error, text):
    with pytest.raises(error, match=text):
        tb.torch.load(nn.Linear(4, 2), example, shapes)


def test_a_refusal_lists_all_that_is_missing(cpu):
    def function(x):
        return x.lgamma(), x.erfinv().histc(), F.dropout(x), x.to(torch.float8_e5m2), torch.complex(x, x).sin()

    with pytest.raises(tb.Unsupported) as raised:
        loaded(function, torch.rand(3))
    for text in (
        "lgamma",
        "erfinv",
        "histc",
        "dropout with train=True",
        "float8_e5m2",
        "sin with complex",
        "compile",
    ):
        assert text in str(raised.value)
    with pytest.raises(tb.Unsupported, match=r"torch\.cond"):
        loaded(lambda x: x if x.sum() > 0 else -x, torch.rand(3))


def test_writes_to_a_buffer_or_an_input_are_refused_by_name(cpu):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x, cache):
            self.calls += 1
            cache[0] = x.sum()
            return x * self.calls

    with pytest.raises(tb.Unsupported, match="writes to 'calls', the input 'cache'"):
        tb.torch.load(module := Counting(), (torch.rand(2), torch.rand(3)))
    assert module.calls == 0


@pytest.mark.parametrize("bad", [-1, 5])
def test_an_id_outside_its_table_is_an_error(client, bad):
    model, _ = loaded(nn.Embedding(5, 300), torch.tensor([0, 1]))
    with pytest.raises(IndexError, match=f"holds {bad}" if bad > 0 else None):
        model(np.array([1, bad])).numpy()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_weights_of_16_bits_keep_their_size_and_their_norms_do_not_overflow(client, dtype):
    def function(table, layer, ids):
        x = layer(table(ids)) * 300
        return x * (x.float().pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt().to(dtype)

    module = Function(function, table=nn.Embedding(50, 64), layer=nn.Linear(64, 64)).to(dtype)
    model, _ = loaded(module, torch.tensor([1, 2]), free=(0,))
    assert sum(x.nbytes for x in model._weights.values()) == sum(x.nbytes for x in module.parameters())
    assert model.outputs[0].dtype == str(dtype).removeprefix("torch.")
    agrees(model, module, torch.arange(9), tolerance=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_weight_of_16_bits_is_never_widened_whole(pool, backend, dtype):
    table = nn.Embedding(2080, 2080, dtype=dtype)  # as float32, it takes over 16 MiB
    module = Function(lambda table, ids: F.linear(table(ids) / 64, table.weight), table=table)
    with tb.connect(pool.address, backend=backend, memory_limit="15MiB", op_fallback=False):
        model, _ = loaded(module, torch.tensor([1, 2]))
        agrees(model, module, torch.tensor([2079, 5]), tolerance=4 * torch.finfo(dtype).eps)


def test_autocast_is_followed(cpu):
    def function(layer, x):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x)

    model, module = loaded(Function(function, layer=nn.Linear(3, 3)), torch.rand(2, 3))
    assert model.outputs[0].dtype == "bfloat16"
    agrees(model, module, torch.rand(2, 3), tolerance=0.02)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(300, 4), nn.BatchNorm1d(4), nn.Linear(4, 300, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("offsets", torch.arange(300.0), persistent=False)
        nn.init.uniform_(self.norm.running_mean)

    def forward(self, ids):
        return self.head(self.norm(self.table(ids)).relu_()) * torch.tensor(0.5, device=ids.device) + self.offsets


def on_meta():
    with torch.device("meta"):
        module = Tied()
    module.offsets = torch.arange(300.0)
    return module


@pytest.mark.parametrize("form", ["file", "shards", "dict", "bfloat16"])
def test_a_module_on_the_meta_device_takes_a_checkpoint(cpu, tmp_path, form):
    module = Tied().bfloat16().float()
    module.offsets = torch.arange(300.0)
    state = {key: x for key, x in module.state_dict().items() if key != "table.weight"}
    if form == "bfloat16":
        state = {key: x.bfloat16() if x.is_floating_point() else x for key, x in state.items()}
    weights = state if form == "dict" else tmp_path / ("index.json" if form == "shards" else "whole.safetensors")
    if form == "shards":
        weights.write_text(json.dumps({"weight_map": {key: f"{key}.safetensors" for key in state}}))
        for key, x in state.items():
            save_file({key: x}, tmp_path / f"{key}.safetensors")
    elif form != "dict":
        save_file(state, weights)
    example = torch.zeros(2, dtype=torch.int64, device="meta")
    model = tb.torch.load(empty := on_meta(), example, ({0: "batch"},), weights=weights)
    agrees(model, module, torch.tensor([7, 299, 0]))
    assert empty.table.weight.is_meta
    assert [x.itemsize for x in model._weights.values() if x.shape == (300, 4)] == [2 if form == "bfloat16" else 4]


def test_weights_may_have_any_names(cpu):
    class Numbered(nn.ModuleList):
        def forward(self, x):
            return (x * 2 + 1) * self[0][0] + self[1][0]

    module = Numbered([nn.ParameterList([torch.rand(3)]) for _ in range(2)])
    agrees(loaded(module, torch.rand(3))[0], module, torch.rand(3))


def test_weights_that_do_not_fit_are_all_named(cpu):
    state, ids = Tied().state_dict(), torch.tensor([1, 2])
    with pytest.raises(ValueError, match=r"table\.weight.* on the meta device.*weights="):
        tb.torch.load(on_meta(), ids)
    state["norm.weight"], state["norm.shift"] = torch.ones(5), state.pop("norm.bias")
    with pytest.raises(ValueError, match=r"lack norm.bias, and have norm.shift.*norm.weight is .*\(5,\).*offsets"):
        tb.torch.load(on_meta().to("meta"), ids, weights=state)


def test_a_stored_graph_is_plain_data_in_format_5(cpu):
    graph = loaded(nn.Linear(4, 2), torch.rand(2, 4), free=(0,))[0]._blueprint.graph
    document = json.loads(stored := to_json(graph._replace(text={"prompts": {"query": "q: "}, "ends": [1, 2]})))
    assert document["format"] == 5
    assert from_json(stored) == graph._replace(text={"prompts": {"query": "q: "}, "ends": (1, 2)})
    assert "aten.linear" in [node.op for node in all_nodes(graph)]
    later = from_json(stored.replace(b"aten.linear", b"os.getcwd"))
    model = tb.onnx.Model(later, {"weight": tb.ones((2, 4)), "bias": tb.ones(2)}, cpu.device)
    with pytest.raises(tb.Unsupported, match=r"os\.getcwd, which this release lacks"):
        model(np.ones((2, 4), "float32"))
