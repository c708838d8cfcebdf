"""Loading, calling and sharing ONNX models."""

import multiprocessing
import pickle

import numpy as np
import onnx
import pytest
from joblib.externals import loky

import tensorbroker as tb
from support.arrays import same, sample
from support.crowd import at_once, clients, merged_calls
from support.models import parsed
from support.pools import output_of, run_python, start_python, until, usage
from tensorbroker._models.graph import Graph, Node, Port, from_json, to_json

W = sample((40, 30))
DENSE = (
    "g (float[batch,40] pixels, float[] shift) => (float[batch,30] y) { p = MatMul(pixels, w) y = Add(p, shift) }"
)


def save_dense(path, **options):
    onnx.save(parsed(DENSE, w=W), path, **options)
    return path


def test_inputs_go_by_position_or_name_and_axes_may_vary(client, tmp_path):
    model = tb.onnx.load(save_dense(tmp_path / "m.onnx"))
    assert repr(model) == "<Model (pixels: float32[batch, 40], shift: float32) -> (y: float32[batch, 30])>"
    for a in (sample((1, 40)), sample((3, 40))):
        for result in (
            model(a, 1),
            model(shift=[1.0], pixels=tb.asarray(a)),
            model(a.tolist(), shift=np.float32(1)),
        ):
            same(result, a @ W + 1)
    same(tb.compile(lambda x: model(x, 1) * 2)(a), (a @ W + 1) * 2)
    same(tb.grad(lambda x: model(x, 0).sum())(a), np.tile(W.sum(1), (3, 1)))


def test_a_model_outlives_the_tidy_block_that_loaded_it(cpu):
    with tb.tidy():
        model = tb.onnx.load(parsed(DENSE, w=W))
        model(W.T, 0)
    same(model(W.T, 0), W.T @ W)


def test_a_wrong_input_is_named(cpu):
    model, a = tb.onnx.load(parsed(DENSE, w=W)), sample((2, 40))
    for call, cause in [
        (
            lambda: model(pixel=a, shift=1),
            r"no input 'pixel' \(did you mean 'pixels'\?\). The model takes pixels: ",
        ),
        (lambda: model(a), "no value was given for 'shift'"),
        (lambda: model(a, 1, 2), "3 inputs were given"),
        (lambda: model(a, 1, pixels=a), "given twice"),
        (lambda: model(a.astype("float64"), 1), r"pixels: float32\[batch, 40\] was given float64"),
        (lambda: model(a[:, 1:], 1), r"was given shape \(2, 39\)"),
        (lambda: model(a[0], 1), r"was given shape \(40,\)"),
        (lambda: model(a, [1, 2]), r"Add node 'y', of shapes \(2, 30\), \(2,\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            call()


def test_a_refusal_names_all_that_is_missing(cpu):
    body = 'a = TfIdfVectorizer(x) b = own.Secret(a) c = Cast<to=14>(b) y = Pad<mode="new">(c, x)'
    with pytest.raises(tb.Unsupported) as caught:
        tb.onnx.load(parsed(f"g (float[] x) => (float[] y) {{ {body} }}", 18))
    for missing in ("the op TfIdfVectorizer", "the op own.Secret", "the dtype complex64", "Pad with mode='new'"):
        assert missing in str(caught.value)
    for opset in (5, 99):
        with pytest.raises(tb.Unsupported, match=f"Add of opset {opset}"):
            tb.onnx.load(parsed(DENSE, opset, w=W))


def test_a_damaged_file_is_explained(cpu, tmp_path):
    path = save_dense(tmp_path / "m.onnx")
    whole = path.read_bytes()
    for content, cause in [
        *((whole[:length], "truncated") for length in (0, 2, 100, len(whole) - 1)),
        (b"<html>Not found</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            tb.onnx.load(path)
    with pytest.raises(ValueError, match="reads 'w' before anything makes it"):
        tb.onnx.load(parsed(DENSE))


def test_external_data_loads_and_its_faults_are_explained(cpu, tmp_path):
    (tmp_path / "model").mkdir()
    path = save_dense(tmp_path / "model" / "m.onnx", save_as_external_data=True, location="m.data")
    data, a = path.with_name("m.data"), sample((2, 40))
    same(tb.onnx.load(path)(a, 0), a @ W)
    with pytest.raises(ValueError, match="load it by its path"):
        tb.onnx.load(path.read_bytes())
    outside = data.rename(tmp_path / "m.data")
    with pytest.raises(FileNotFoundError, match=r"data file .*m\.data is missing"):
        tb.onnx.load(path)
    for content, cause in ((outside.read_bytes()[:-1], "truncated"), (b"version https://git-lfs", "Git LFS")):
        data.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            tb.onnx.load(path)
    path.with_name("link").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    for location in ("../m.data", str(outside), "link"):
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match="outside its folder"):
            tb.onnx.load(path)


def test_shape_arithmetic_and_constants_never_reach_the_device(wgsl):
    body = """s = Shape(x) zero = Constant<value_ints=[0]>() rest = Constant<value_ints=[-1]>() n = Gather(s, zero)
    flat = Concat<axis=0>(n, rest) r = Reshape(x, flat) t = Transpose(w) twice = Add(t, t) y = MatMul(r, twice)"""
    model = tb.onnx.load(parsed(f"g (float[N,5,6] x) => (float[] y) {{ {body} }}", w=W))
    same(model(sample((2, 5, 6))), sample((2, 30)) @ W.T * 2)
    assert (wgsl.stats().dispatches, wgsl.stats().round_trips) == (1, 1)


def test_a_model_whose_shapes_depend_on_data_runs_untraced(client):
    body = "c = Cast<to=9>(x) kept = Compress(x, c) y = Add(kept, kept) n = Size(y)"
    model = tb.onnx.load(parsed(f"g (float[N] x) => (float[] y, int64 n) {{ {body} }}"))
    assert [[part.tolist() for part in model(x)] for x in ([1, 0, 2], [0, 0, 3])] == [[[2, 4], 2], [[6], 1]]


def test_processes_that_load_one_file_share_its_weights(serve, tmp_path):
    address, path = serve().address, save_dense(tmp_path / "m.onnx")
    code = """
    client = tb.connect(sys.argv[1], backend="cpu")
    model = tb.onnx.load(sys.argv[2])
    model(np.ones((1, 40), "float32"), 0).numpy()
    print(client.worker.pid)
    sys.stdin.readline()
    """
    processes = [start_python(code, address, path) for _ in range(3)]
    (worker,) = {int(process.stdout.readline()) for process in processes}
    until(lambda: usage(address, worker).bytes == W.nbytes)
    for process in processes:
        output_of(process)


def test_a_published_model_is_batched_and_needs_no_onnx_package(pool, backend):
    with clients(pool.address, 3, backend=backend, host_threshold=0) as crowd:
        tb.publish("dense", tb.onnx.load(parsed(DENSE, w=W)))
        models = [tb.lookup("dense", device=client.device) for client in crowd]
        for _ in range(4):
            for n, future in enumerate(at_once(crowd, lambda n, _: models[n](sample((2, 40), seed=n), n).numpy())):
                np.testing.assert_array_equal(future.result(), sample((2, 40), seed=n) @ W + n)
        assert merged_calls(crowd) > 0
    code = """
    sys.modules["onnx"] = None
    tb.connect(sys.argv[1], backend="cpu")
    print(float(tb.lookup("dense")(np.ones((1, 40), "float32"), 0).sum()))
    try:
        tb.onnx.load("m.onnx")
    except ModuleNotFoundError as error:
        print("tensorbroker[onnx]" in str(error))
    """
    assert run_python(code, pool.address).split() == [str(W.sum()), "True"]


def test_a_stored_model_of_format_1_opens():
    port, node = '{"Port":["x","float32",["N",2]]}', '{"Node":["Clip",6,"",["x"],["x"],{"dict":{"min":0.5}}]}'
    constants = '{"dict":{"w":"0","c":{"array":["int8",[],"Bw=="]}}}'
    text = f'{{"format":1,"graph":{{"Graph":[[{port}],[],{constants},[{node}]]}}}}'
    expected = Node("Clip", 6, "", ("x",), ("x",), {"min": 0.5})
    assert from_json(text.encode()) == Graph((Port("x", "float32", ("N", 2)),), (), {"w": "0", "c": 7}, (expected,))
    with pytest.raises(tb.Unsupported, match="format 6"):
        from_json(b'{"format":6}')
    assert to_json(from_json(text.encode())) == text.encode()


def test_inputs_may_come_in_a_dict(cpu):
    same(tb.onnx.load(parsed(DENSE, w=W))({"shift": 1, "pixels": W.T}), W.T @ W + 1)


def test_an_input_that_has_a_default_may_be_given(client):
    text = """g (float[N,40] x, float a, float[40,30] w) => (float[] y) {
        b = Add(a, a) p = MatMul(x, w) y = Mul(p, b) }"""
    tb.publish("defaults", tb.onnx.load(parsed(text, a=np.float32(2), w=W)))
    model = tb.lookup("defaults")
    for x in (sample((2, 40)), sample((3, 40))):
        same(model(x), x @ W * 4)
        same(model(x, a=0.5), x @ W)
        same(model({"x": x, "w": -W}), x @ W * -4)
    with pytest.raises(ValueError, match=r"w: float32\[40, 30\] was given shape"):
        model(x, w=W.T)


BRANCH = """g (float[N] x, int64 rate) => (float[N] y) { high = Constant<value=int64{16000}>() c = Equal(rate, high)
    y = If<then_branch=a () => (float[N] p) { p = Neg(x) },
           else_branch=b () => (float[N] q) { q = Add(x, x) }>(c) }"""


def test_a_branch_on_a_host_array_is_traced_for_each_of_its_values(client):
    model = tb.onnx.load(parsed(BRANCH))
    whole, captured = tb.compile(model), tb.compile(lambda x: model(x, np.array(16000)))
    for x in map(sample, (9, 12, 15)):
        same(captured(x), -x)
        for call in (model, whole):
            same(call(x, np.array(16000)), -x)
            same(call(x, np.array(8000)), x + x)
    assert model._blueprint.traceable
    with pytest.raises(tb.Unsupported, match="depends on its data") as caught:
        whole(x, tb.asarray(8000))
    assert type(caught.value) is tb.Unsupported
    same(model(x, tb.asarray(8000)), x + x)


def test_a_bad_token_is_named_with_its_input(client):
    text = """g (int64[N] kinds, int32[N] ids) => (float[] y) {
        i = Cast<to=7>(ids) a = Gather(w, i) b = Gather(w, kinds) y = Add(a, b) }"""
    model = tb.onnx.load(parsed(text, w=W))
    for result in (model([0, 1], [3, 40]), model([0, 1], [3, 40]).sum() + 1):
        with pytest.raises(IndexError, match="the input 'ids' holds 40, and the table that it indexes has 40 rows"):
            result.numpy()


def test_models_and_compiled_functions_go_to_other_processes(pool, cpu, monkeypatch):
    monkeypatch.setenv("TENSORBROKER_ADDRESS", pool.address)
    monkeypatch.setenv("TENSORBROKER_BACKEND", "cpu")
    model, w, x = tb.onnx.load(parsed(DENSE, w=W)), tb.asarray(W), sample((2, 40))
    function = tb.compile(lambda x, shift: x @ w + tb.asarray(shift, device=w.device))
    for each in (model, function):
        each(x, 1).numpy()
    with multiprocessing.get_context("spawn").Pool(1) as processes:
        same(processes.apply(model, (x, 1)), x @ W + 1)
    with loky.ProcessPoolExecutor(1) as processes:
        for each in (model, function):
            same(processes.submit(each, x, 1).result().astype("float32"), x @ W + 1)
    assert pickle.loads(pickle.dumps(model)).version == model.version
    with pytest.raises(TypeError, match=r"call tb\.connect in each process"):
        pickle.dumps(cpu)


def test_publishing_code_says_what_to_do_instead(cpu):
    with pytest.raises(TypeError, match=r"a function cannot be published.*Publish the tensors"):
        tb.publish("code", tb.compile(lambda x: x))
    with pytest.raises(TypeError, match="not of a set"):
        tb.asarray({1, 2})
