"""torch.compile(backend="tensorbroker") does what the same code does in PyTorch."""

import copy
import gc
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorbroker as tb
from support.pools import until

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

pytestmark = pytest.mark.filterwarnings("error::tensorbroker.FallbackWarning", "error::RuntimeWarning")


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def compiled(function, **options):
    return torch.compile(function, backend="tensorbroker", **options)


def close(actual, expected, **tolerances):
    torch.testing.assert_close(actual, expected, **{"rtol": 1e-4, "atol": 1e-5} | tolerances)


def on_pool(client, function, *arguments):
    before = client.stats().round_trips
    results = function(*arguments)
    assert client.stats().round_trips > before
    return results


def fallbacks(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return [warning for warning in caught if warning.category is tb.FallbackWarning]


def test_a_module_gives_its_own_answers_at_any_size(client):
    module = nn.Sequential(
        nn.Embedding(50, 16), nn.LayerNorm(16), nn.Linear(16, 70), nn.GELU(), nn.Dropout()
    ).eval()
    plain = copy.deepcopy(module)
    module.compile(backend="tensorbroker", dynamic=True)
    for shape in [(2, 5), (3, 40)]:
        ids = torch.randint(50, shape)
        close(on_pool(client, module, ids), plain(ids))


def test_any_number_of_pytorchs_own_modules_are_compiled(cpu):
    for width in range(2, 12):
        layer, x = nn.Linear(width, 2), torch.randn(width)
        layer.compile(backend="tensorbroker")
        close(on_pool(cpu, layer, x), layer.forward(x))


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_pytorchs_fused_transformer_layers_run_on_the_pool(cpu, options):
    layer, x = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, **options).eval(), torch.randn(3, 5, 8)
    for weight in layer.parameters():
        weight += 0.2 * torch.randn_like(weight)
    padding, ahead = torch.arange(5) > torch.tensor([[4], [2], [1]]), torch.ones(5, 5).triu(1).bool()

    def function(x):
        if options:
            return layer(x), layer(x, ahead), layer.self_attn(x, x, x, padding, need_weights=False)[0]
        return layer(x, None, padding), layer.self_attn(x, x, x, padding, attn_mask=ahead)

    close(on_pool(cpu, compiled(function), x), function(x))


def test_a_recurrent_layer_runs_on_the_pool(cpu):
    layer, x = nn.LSTM(4, 5), torch.randn(3, 2, 4)
    close(on_pool(cpu, compiled(layer), x), layer(x))


def test_tracing_asks_nothing_of_cuda(cpu, monkeypatch):
    def ask(*arguments):
        raise AssertionError("CUDA's driver was asked")

    monkeypatch.setattr(torch.cuda, "_is_compiled", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    for name in ("_cuda_getDeviceCount", "_cuda_init", "_ensureCUDADeviceGuardSet"):
        monkeypatch.setattr(torch._C, name, ask, raising=False)
    close(on_pool(cpu, compiled(lambda x: x.mul_(2) + 1), torch.ones(2)), torch.full((2,), 3.0))
    with pytest.raises(AssertionError, match="driver was asked"):
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))


def test_a_bad_index_raises_pytorchs_own_error(cpu):
    embed = compiled(nn.Embedding(5, 3))
    with pytest.raises(IndexError, match="index out of range in self"):
        embed(torch.tensor([1, 5]))
    assert on_pool(cpu, embed, torch.tensor([1, 4])).shape == (2, 3)


def as_constructed(layer, folder):
    return layer


def from_a_file(layer, folder):
    """As transformers loads a checkpoint."""
    torch.save(layer.state_dict(), folder / "layer.pt")
    layer.load_state_dict(torch.load(folder / "layer.pt", mmap=True), assign=True)
    return layer


def from_safetensors(layer, folder):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file(layer.state_dict(), folder / "layer.safetensors")
    layer.load_state_dict(safetensors.load_file(folder / "layer.safetensors"), assign=True)
    return layer


def in_shared_memory(layer, folder):
    return layer.share_memory()


def in_inference_mode(layer, folder):
    with torch.inference_mode():
        return copy.deepcopy(layer)


@pytest.mark.parametrize(
    "made", [as_constructed, from_a_file, from_safetensors, in_shared_memory, in_inference_mode]
)
def test_a_weight_that_changes_is_seen_at_the_next_call(cpu, made, tmp_path):
    layer, x = made(nn.Linear(200, 200), tmp_path), torch.randn(3, 200)
    forward = compiled(layer)
    changes = [
        lambda: None,
        lambda: layer.weight.data[120, 5].add_(1),
        lambda: layer.weight[150, 3].add_(1),
        lambda: layer.load_state_dict(nn.Linear(200, 200).state_dict()),
        lambda: layer.weight.data.mul_(2),
        lambda: layer.bias.data[7].add_(1),
        lambda: np.negative(layer.weight.detach().numpy(), out=layer.weight.detach().numpy()),
        lambda: setattr(layer.weight, "data", torch.randn(200, 200)),
        lambda: layer.weight.data[199, 199].add_(1),
        lambda: setattr(layer, "weight", nn.Parameter(torch.randn(200, 200))),
    ]
    with torch.inference_mode(made is in_inference_mode), torch.no_grad():
        for change in changes:
            change()
            close(on_pool(cpu, forward, x), layer(x), atol=1e-4)


def by_numpy(layer, folder):
    return layer.weight.detach().numpy()


def by_dlpack(layer, folder):
    return torch.from_dlpack(layer.weight.requires_grad_(False))


def by_dlpack_of_a_row(layer, folder):
    return torch.from_dlpack(layer.weight.data[90:])


def by_numpy_of_a_file(layer, folder):
    return by_numpy(from_a_file(layer, folder), folder)


def by_its_own_array(layer, folder):
    layer.weight.data = torch.from_numpy(array := layer.weight.detach().numpy().copy())
    return array


def by_its_own_memmap(layer, folder):
    np.save(folder / "weight.npy", layer.weight.detach().numpy())
    layer.weight.data = torch.from_numpy(array := np.load(folder / "weight.npy", mmap_mode="c"))
    return array


@pytest.mark.parametrize(
    "aliased", [by_numpy, by_dlpack, by_dlpack_of_a_row, by_numpy_of_a_file, by_its_own_array, by_its_own_memmap]
)
def test_a_write_through_an_earlier_alias_is_seen_at_the_next_call(cpu, aliased, tmp_path):
    layer, x = nn.Linear(100, 100), torch.randn(3, 100)
    alias, forward = aliased(layer, tmp_path), compiled(layer)
    for value in (3, 4, 5):
        forward(x)
        alias[-1, 90] = value
        assert layer.weight[-1, 90] == value
        close(on_pool(cpu, forward, x), layer(x))


def test_a_write_to_part_of_a_large_buffer_is_seen_at_the_next_call(cpu):
    table, ids = torch.randn(300, 100), torch.arange(300)
    forward = compiled(lambda ids: table[ids])
    for row in (7, 250):
        forward(ids)
        table.data[row, 5] += 1
        close(on_pool(cpu, forward, ids), table)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_captured_view_follows_its_base_and_neither_is_read_again(cpu, is_mapped, tmp_path, monkeypatch):
    from tensorbroker.torch._backend import weights

    torch.save(torch.randn(100, 100), tmp_path / "base.pt")
    base, x = torch.load(tmp_path / "base.pt", mmap=is_mapped), torch.randn(100)
    view = base.t()
    forward = compiled(lambda x: x @ base @ view)
    for _ in range(2):
        base.data[50, 5] += 1
        close([forward(x), forward(x)], [x @ base @ base.t()] * 2, atol=1e-3)
    monkeypatch.setattr(weights, "hold", None)
    on_pool(cpu, forward, x)


@pytest.mark.parametrize("made", [as_constructed, from_a_file, from_safetensors])
def test_a_large_weight_is_compared_only_while_it_has_an_alias(cpu, made, tmp_path):
    layer, ids = made(nn.Embedding(2**12 + 1, 2**10), tmp_path), torch.arange(3)
    forward, saved = compiled(layer), layer.state_dict()
    with pytest.warns(RuntimeWarning, match="compares 16.* of weights with a copy"):
        forward(ids)
    del saved
    forward(ids)
    assert torch._C._is_cow_tensor(layer.weight)
    layer.weight.data[1, 1] = 9
    close(on_pool(cpu, forward, ids), layer(ids))


def test_a_watched_module_can_still_be_trained_saved_resized_and_shared(cpu, tmp_path):
    ours = nn.Sequential(nn.Embedding(300, 200), nn.Linear(200, 200), nn.BatchNorm1d(200)).eval()
    theirs, forward, ids = copy.deepcopy(ours), compiled(ours), torch.arange(300)

    def train(module):
        with torch.enable_grad():
            module.train()(ids).sin().sum().backward()
        torch.optim.SGD(module.eval().parameters(), 1e-3, fused=True).step()

    def resize(module):
        module[2].running_mean.resize_(400).fill_(1).resize_(200)

    def save(module):
        torch.save(module.state_dict(), tmp_path / "saved.pt")

    for use in (save, train, resize, nn.Module.share_memory, train):
        forward(ids)
        use(ours), use(theirs)
        close(on_pool(cpu, forward, ids), theirs(ids), atol=1e-4)


def test_a_captured_conjugate_keeps_its_sign(cpu):
    factor, x = torch.randn(3, dtype=torch.complex64).conj(), torch.randn(3, dtype=torch.complex64)
    close(on_pool(cpu, compiled(lambda x: x * factor), x), x * factor)


def test_a_write_that_one_graph_has_seen_is_seen_by_the_others(cpu):
    layer, x = nn.Linear(100, 100), torch.randn(3, 100)
    first, second = compiled(lambda x: layer(x) + 1), compiled(lambda x: layer(x) * 2)
    for _ in range(2):
        close([first(x), second(x)], [layer(x) + 1, layer(x) * 2])
        layer.weight.data[50, 50] += 1


def test_modules_of_one_class_keep_their_own_weights_and_give_them_up(serve, folder):
    def stored():
        return list(Path(folder, "pool.objects").glob("*.safetensors"))

    pool, x = serve("--no-gpu"), torch.randn(2, 300)
    with tb.connect(pool.address, backend="cpu"):
        layers = [nn.Sequential(nn.Linear(300, 300, bias=False)) for _ in range(2)]
        layers.append(copy.deepcopy(layers[0]))
        forward = compiled(lambda layer, x: layer(x))
        for _ in range(2):
            close([forward(layer, x) for layer in layers], [layer(x) for layer in layers])
        assert len(stored()) == 2
        del layers[1]
        gc.collect()
        until(lambda: len(stored()) == 1)


def test_a_captured_tensor_that_keeps_changing_stops_being_stored(cpu, monkeypatch):
    from tensorbroker.torch._backend import weights

    stored, hold = [], weights.hold
    monkeypatch.setattr(weights, "hold", lambda *given: stored.append(1) or hold(*given))
    offset, x = torch.zeros(4), torch.randn(4)
    shifted = compiled(lambda x: x + offset)
    for _ in range(80):
        offset += 1
        close(shifted(x), x + offset)
    assert len(stored) == 64


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total += x.sum(0)
        x[0].mul_(self.total)
        return x, x[1:], self.total * 2


def test_writes_to_inputs_and_buffers_reach_the_callers_tensors(cpu):
    ours, theirs = Counting(), Counting()
    ours.compile(backend="tensorbroker", dynamic=True)
    for rows in (3, 5):
        whole = torch.randn(rows + 1, 8)
        expected = whole.clone()
        same, view, doubled = on_pool(cpu, ours, x := whole[1:, ::2])
        close([same, view, doubled], theirs(expected[1:, ::2]))
        close([whole, ours.total], [expected, theirs.total])
        assert same is x and (view.data_ptr(), view.stride()) == (x[1:].data_ptr(), x.stride())


def test_a_write_to_overlapping_arguments_runs_locally(cpu):
    def bump(a, b):
        a.add_(1)
        return a * b

    x, bumped = torch.arange(5.0), compiled(bump)
    close(on_pool(cpu, bumped, x[:4].clone(), x[1:].clone()), bump(x[:4].clone(), x[1:].clone()))
    with pytest.warns(tb.FallbackWarning, match="shares memory"):
        close(bumped(x[:4], x[1:]), torch.tensor([2.0, 6, 12, 16]))


def test_results_share_memory_and_have_strides_as_in_pytorch(cpu):
    def function(x):
        y = x.t() * 2
        return y[1], y.t(), x.unsqueeze(0), x.sin().t(), x.shape[0] * 2, x.cos().expand(2, -1, -1)

    forward = compiled(function, dynamic=True)
    for shape in [(3, 4), (6, 2)]:
        ours, theirs = (run(x := torch.randn(shape, generator=torch.manual_seed(1))) for run in (forward, function))
        close(ours, theirs)
        assert [y.stride() for y in ours[:4]] == [y.stride() for y in theirs[:4]]
        for results in (ours, theirs):
            results[0].zero_()
        close(ours, theirs)
    assert forward(x)[2].data_ptr() == x.data_ptr()


def test_a_view_is_of_its_own_argument_though_two_overlapped_in_the_trace(cpu):
    def function(a, b):
        values, places = (a + b).sort()
        return b.split(2)[1], values, values[1:], places

    x, forward = torch.randn(5), compiled(function)
    for arguments in [(x[:4], x[1:]), (torch.randn(4), torch.randn(4))]:
        close(on_pool(cpu, forward, *arguments), function(*arguments))


def test_graph_breaks_and_branches_on_data_are_followed(cpu):
    layer = nn.Linear(4, 4)

    def function(x):
        y = layer(x)
        if y.sum() > x.sum():
            return y.relu() * y.max().item()
        return torch.cat([y, x])

    forward = compiled(function)
    for x in (torch.full((2, 4), 9.0), torch.full((2, 4), -9.0)):
        close(on_pool(cpu, forward, x), function(x))


@pytest.mark.parametrize("dynamic", [None, True])
def test_numbers_that_change_are_followed(cpu, dynamic):
    def function(x, scale, step, axis):
        return (x / scale + step).softmax(axis)

    forward, x = compiled(function, dynamic=dynamic), torch.randn(3, 4)
    for n in range(3 if dynamic else 12):
        close(on_pool(cpu, forward, x, 0.5 + n, n + 2, n % 2), function(x, 0.5 + n, n + 2, n % 2))


def test_tensors_of_any_layout_and_dtype_pass(cpu):
    def function(scalar, strided, expanded, empty, flags, half):
        return scalar * 2, strided + scalar, expanded.sum(), empty + 1, ~flags, half * 2

    given = [torch.tensor(3.0), torch.randn(4, 6).t()[::2], torch.arange(3).expand(2, 3), torch.ones(0, 2)]
    given += [torch.tensor([True, False]), torch.randn(3).half()]
    close(on_pool(cpu, compiled(function), *given), function(*given))
    given[0].resize_(5)


def test_bfloat16_weights_keep_their_size_and_the_results_their_dtype(client):
    layer, x = nn.Linear(64, 48).bfloat16(), torch.randn(2, 64).bfloat16()
    with torch.inference_mode():
        close(result := on_pool(client, compiled(layer), x), layer(x), rtol=0.02, atol=0.01)
    assert result.is_inference()


def test_autocast_gives_its_dtypes(cpu):
    layer, x = nn.Linear(64, 48), torch.randn(2, 64)
    with torch.autocast("cpu"):
        close(on_pool(cpu, compiled(layer), x), layer(x), rtol=0.02, atol=0.02)


def test_a_call_that_was_started_on_old_weights_is_dropped(cpu):
    layer, x = nn.Linear(128, 128), torch.randn(2, 128)
    function = compiled(layer)
    for change in (lambda: layer.weight.mul_(2), lambda: layer.bias.data.add_(1), lambda: None):
        for _ in range(3):
            close(function(x), layer(x))
        change()
    assert cpu._session.connection.worker.channel.reads == 0


def test_precision_reaches_the_workers_products(cpu, monkeypatch):
    from tensorbroker._programs import compiled as programs

    precisions, recording = [], programs.Recording
    monkeypatch.setattr(programs, "Recording", lambda *given: precisions.append(given[-1]) or recording(*given))
    layer, x = nn.Linear(8, 8), torch.randn(2, 8)
    close(compiled(layer, options={"precision": "float16"})(x), layer(x), atol=0.01)
    assert precisions == ["float16"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"options": {"precison": "tf32"}}, "no option 'precison' .did you mean 'precision'"),
        ({"options": {"precision": "half"}}, "precision.*half"),
        ({"mode": "reduce-overhead"}, "leave out mode='reduce-overhead'"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        compiled(lambda x: x + 1, **options)(torch.ones(1))


def test_gradients_are_local_with_one_warning_until_they_are_turned_off(cpu):
    layer = nn.Linear(4, 4)

    def function(x):
        y = layer(x)
        torch._dynamo.graph_break()
        return layer(y).sum()

    forward, inputs = compiled(function), [torch.randn(rows, 4) for rows in (2, 3, 4)]
    with torch.enable_grad():
        (warning,) = fallbacks(lambda: [forward(x).backward() for x in inputs])
        (expected,) = torch.autograd.grad(sum(map(function, inputs)), layer.weight)
    close(layer.weight.grad, expected)
    assert "needs gradients" in str(warning.message) and "torch.no_grad()" in str(warning.message)
    assert (warning.filename, cpu.stats().round_trips) == (__file__, 0)
    close(on_pool(cpu, forward, inputs[0]), function(inputs[0]))
    layer.requires_grad_(False)
    with torch.enable_grad():
        close(on_pool(cpu, forward, inputs[0]), function(inputs[0]))


def test_a_write_that_needs_gradients_is_local(cpu):
    def accumulate(total, x):
        total += x * 2

    total, x = torch.zeros(3), torch.ones(3, requires_grad=True)
    with torch.enable_grad(), pytest.warns(tb.FallbackWarning, match="needs gradients"):
        compiled(accumulate)(total, x)
        close(torch.autograd.grad(total.sum(), x)[0], torch.full((3,), 2.0))


def test_a_change_of_the_gradient_mode_outlasts_the_call(cpu):
    def function(x):
        torch.set_grad_enabled(False)
        return x + 1

    with torch.enable_grad():
        close(on_pool(cpu, compiled(function), torch.ones(1)), torch.tensor([2.0]))
        assert not torch.is_grad_enabled()


def test_an_op_that_the_pool_lacks_runs_locally_with_one_warning(cpu):
    @torch.library.custom_op("tests::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    triple.register_fake(torch.empty_like)
    forward = compiled(lambda x: triple(x) + 1)
    (warning,) = fallbacks(lambda: [close(forward(torch.ones(n)), torch.full((n,), 4.0)) for n in (2, 3, 3)])
    assert "the op tests.triple" in str(warning.message)


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


@pytest.mark.parametrize("make", [nn.Dropout, Noisy, lambda: nn.BatchNorm1d(50)])
def test_training_mode_and_random_numbers_are_pytorchs(cpu, make):
    ours, theirs, x = nn.Sequential(make()), nn.Sequential(make()), torch.randn(4, 50)
    forward, results = compiled(ours), []
    for module in (forward, theirs):
        torch.manual_seed(1)
        fallbacks(lambda: results.append([module(x), module(x)]))  # noqa: B023
    close(*results)
    close(ours.state_dict(), theirs.state_dict())


def test_threads_share_a_compiled_module(cpu):
    layer = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).requires_grad_(False)
    forward, inputs = compiled(copy.deepcopy(layer), dynamic=True), [torch.randn(n % 7 + 1, 8) for n in range(60)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(forward, inputs))
    close(results, list(map(layer, inputs)))


def test_a_new_default_client_is_followed(pool):
    layer, x = nn.Linear(8, 8), torch.randn(2, 8)
    forward = compiled(layer)
    for _ in range(2):
        with tb.connect(pool.address, backend="cpu") as client:
            close(on_pool(client, forward, x), layer(x))
