"""onnxruntime's interface, and PyTorch modules."""

import http.client
import os
import queue
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import tensorbroker as tb
from support.models import parsed
from support.pools import frozen, run_python, status, until

TEXT = """m (float[n, 2] x, int64[?] k, float[2] w) => (float[n, 2] y, float[?, 2] z) {
    y = Mul(x, w)
    z = Gather(y, k)
}"""
FEED = {"x": [[1, 2], [3, 4]], "k": np.array([1])}


@pytest.fixture
def path(tmp_path):
    model = parsed(TEXT, w=np.float32([2, 3]))
    model.producer_name = "a test"
    onnx.helper.set_model_props(model, {"characters": "aé"})
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_a_session_answers_as_onnxruntimes_does(client, path):
    def all_of(session):
        ports = [session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()]
        fields = [getattr(session.get_modelmeta(), name) for name in dir(theirs.get_modelmeta()) if name[0] != "_"]
        runs = [
            session.run(None, FEED),
            session.run(["z", "y"], FEED | {"w": np.float32([1, 0])}),
            session.run(["z"], FEED),
        ]
        arrays = [[(x.dtype, x.tolist()) for x in run] for run in runs]
        described = [[(port.name, port.type, port.shape) for port in some] for some in ports]
        return described, fields, arrays, session.get_providers(), session.get_provider_options()

    options = {"sess_options": onnxruntime.SessionOptions(), "providers": [("CPUExecutionProvider", {})]}
    theirs = onnxruntime.InferenceSession(path, **options)
    for source in (path, path.read_bytes()):
        assert all_of(tb.onnx.InferenceSession(source, **options)) == all_of(theirs)


def test_a_sessions_mistakes_and_later_answers(cpu, path):
    session, answers = tb.onnx.InferenceSession(path), queue.Queue()
    with pytest.raises(ValueError, match=r"no output 'v'.*y, z"):
        session.run(["v"], FEED)
    with pytest.raises(ValueError, match=r"\['k'\] are missing"):
        session.run(None, {"x": FEED["x"]})
    with pytest.raises(tb.Unsupported, match="io_binding"):
        session.io_binding()
    session.run_async(["z"], FEED, lambda *answer: answers.put(answer), "first")
    (z,), tag, error = answers.get(timeout=60)
    assert (z.tolist(), tag, error) == ([[6, 12]], "first", "")
    session.run_async(["z"], FEED | {"k": [2]}, lambda *answer: answers.put(answer), None)
    assert answers.get(timeout=60)[2].startswith("IndexError")


@pytest.fixture
def adapter_file(tmp_path):
    adapter = onnxruntime.AdapterFormat()
    adapter.set_parameters({"w": onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([7, 7]))})
    adapter.export_adapter(str(tmp_path / "m.onnx_adapter"))
    return tmp_path / "m.onnx_adapter"


@pytest.mark.parametrize(
    "kind", ["initializer", "constant", "external", "file in memory", "folder", "profile", "saving"]
)
def test_a_session_refuses_options_that_it_would_ignore(cpu, tmp_path, kind):
    text = "m (float[2] x) => (float[2] y) { c = Constant<value=float[2]{1, 1}>() p = Mul(x, w) y = Mul(p, c) }"
    path, fives = tmp_path / "m.onnx", np.float32([5, 5])
    onnx.save(
        parsed(text, w=np.float32([2, 3])), path, save_as_external_data=True, location="data", size_threshold=0
    )
    options, value = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(fives)
    options.intra_op_num_threads = 1
    options.add_initializer("of another model", value)
    assert tb.onnx.InferenceSession(path, options).run(None, {"x": [1, 1]})[0].tolist() == [2, 3]
    folder = "session.model_external_initializers_file_folder_path"
    {
        "initializer": lambda: options.add_initializer("w", value),
        "constant": lambda: options.add_initializer("c", value),
        "external": lambda: options.add_external_initializers(["w"], [value]),
        "file in memory": lambda: options.add_external_initializers_from_files_in_memory(["data"], [fives], [8]),
        "folder": lambda: options.add_session_config_entry(folder, str(tmp_path / "other")),
        "profile": lambda: setattr(options, "enable_profiling", True),
        "saving": lambda: setattr(options, "optimized_model_filepath", str(tmp_path / "optimised.onnx")),
    }[kind]()
    with pytest.raises(tb.Unsupported, match="patch_onnxruntime"):
        tb.onnx.InferenceSession(path, options)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["data", "m.onnx"]


def test_a_run_obeys_terminate_and_refuses_an_adapter(cpu, path, adapter_file):
    session, options, answers = tb.onnx.InferenceSession(path), onnxruntime.RunOptions(), queue.Queue()
    assert session.run(["z"], FEED, options)[0].tolist() == [[6, 12]]
    with frozen(cpu.worker.pid):
        session.run_async(["z"], FEED, lambda *answer: answers.put(answer), None, options)
        options.terminate = True
        assert "terminate" in answers.get(timeout=60)[2]
        with pytest.raises(tb.Error, match="terminate"):
            session.run(["z"], FEED, options)
    options.terminate = False
    assert session.run(["z"], FEED, options)[0].tolist() == [[6, 12]]
    (adapter := onnxruntime.LoraAdapter()).Load(str(adapter_file))
    options.add_active_adapter(adapter)
    with pytest.raises(tb.Unsupported, match="add_active_adapter"):
        session.run(["z"], FEED, options)


def test_the_patch_leaves_what_the_pool_lacks_to_onnxruntime(pool, path, adapter_file):
    strings = parsed("m (string[1] x) => (string[1] y) { y = Identity(x) }")
    onnx.save(strings, path.with_name("strings.onnx"))
    code = """
        import warnings, onnxruntime
        from onnxruntime import InferenceSession
        client = tb.connect(sys.argv[1], backend="cpu")
        options = onnxruntime.SessionOptions()
        options.add_initializer("w", value := onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([5, 5])))
        tb.onnx.patch_onnxruntime()
        tb.onnx.patch_onnxruntime()
        feed = {"x": np.float32([[1, 2]]), "k": np.array([0])}

        def told(work):
            before = client.stats().round_trips
            with warnings.catch_warnings(record=True, action="always") as caught:
                answer = [work().tolist() for _ in range(2)][1]
            print(answer, client.stats().round_trips > before, *(str(w.message).split("pool: ")[1] for w in caught))

        session = InferenceSession(sys.argv[2], onnxruntime.SessionOptions())
        assert isinstance(session, onnxruntime.InferenceSession)
        told(lambda: session.run(["y"], feed)[0])
        told(lambda: session.io_binding() and session.run(["y"], feed)[0])
        sessions = {}
        opened = lambda *given: sessions.get(given) or sessions.setdefault(given, InferenceSession(*given))
        told(lambda: opened(sys.argv[3]).run(None, {"x": ["a"]})[0])
        told(lambda: opened(sys.argv[2], options).run(["y"], feed)[0])

        class Doubling(onnxruntime.InferenceSession):
            def run(self, *given):
                return [2 * y for y in super().run(*given)] * (len(super().get_inputs()) - 1)

        session, adapted = Doubling(sys.argv[2]), onnxruntime.RunOptions()
        told(lambda: session.run(["y"], feed, adapted)[0])
        (adapter := onnxruntime.LoraAdapter()).Load(sys.argv[4])
        adapted.add_active_adapter(adapter)
        told(lambda: session.run(["y"], feed, adapted)[0])
    """
    files = (path, path.with_name("strings.onnx"), adapter_file)
    assert run_python(code, pool.address, *files).splitlines() == [
        "[[2.0, 6.0]] True",
        "[[2.0, 6.0]] False the pool has no io_binding",
        "['a'] False this model cannot run. It needs: the dtype string",
        "[[5.0, 10.0]] False the pool cannot take weights from a session's options, as from add_initializer or "
        "add_external_initializers",
        "[[4.0, 12.0]] True",
        "[[14.0, 28.0]] False the pool has no add_active_adapter, or another run option",
    ]


@pytest.mark.parametrize("flags", [[], ["--preload"]])
def test_gunicorn_workers_with_patched_sessions_share_the_weights(serve, tmp_path, flags):
    w, pool = np.arange(2**16, dtype="float32"), serve()
    onnx.save(parsed("m (int64[1] k) => (float[1] y) { y = Gather(w, k) }", w=w), tmp_path / "m.onnx")
    (tmp_path / "app.py").write_text("""if True:
        import os, onnxruntime, tensorbroker
        tensorbroker.onnx.patch_onnxruntime()
        session = onnxruntime.InferenceSession("m.onnx")
        def app(environ, respond):
            respond("200 OK", [])
            return [b"%d %d" % (os.getpid(), session.run(None, {"k": [7]})[0][0])]
    """)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", *flags, "-w2", f"--bind=fd://{listener.fileno()}", "app:app"]
        settings = os.environ | {"TENSORBROKER_ADDRESS": pool.address}
        server = subprocess.Popen(
            command, cwd=tmp_path, env=settings, pass_fds=[listener.fileno()], start_new_session=True
        )
        port, answers = listener.getsockname()[1], set()

    def ask(_):
        (connection := http.client.HTTPConnection("127.0.0.1", port)).request("GET", "/")
        return tuple(map(int, connection.getresponse().read().split()))

    try:
        with ThreadPoolExecutor(4) as threads:
            until(lambda: answers.update(threads.map(ask, range(8))) or len(answers) == 2, 100)
        assert {value for _, value in answers} == {7}
        until(lambda: sum(worker.usage.published_bytes for worker in status(pool.address).workers) == w.nbytes)
    finally:
        # A process forked after onnxruntime's import hangs in that library as it exits.
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
