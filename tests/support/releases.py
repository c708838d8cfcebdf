"""What a release promises: its public surface, and files that it wrote.

To pin a release, run this with it on the path: `python tests/support/releases.py tests/releases/VERSION`.
"""

import dataclasses
import importlib
import inspect
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
import onnx

import tensorbroker as tb

COMMAND = [sys.executable, "-m", "tensorbroker"]
MODULES = ("", ".fft", ".linalg", ".nn", ".onnx", ".optim", ".random", ".ray")
ROUTES = ("/", "/health/live", "/health/ready", "/metrics", "/status.json")
DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64"
ARRAYS = {dtype: (np.arange(6).reshape(2, 3) * 21).astype(dtype) for dtype in DTYPES.split()}
NESTED = {"a": ARRAYS["float32"][0], "deep": {"empty": np.ones((0, 2), "int8"), "número": np.array(7, "int32")}}
WEIGHTS = np.arange(12, dtype="float32").reshape(3, 4) - 5
MODEL = """<ir_version: 9, opset_import: ["": 17]>
g (float[N,3] x, bool twice) => (float[N,4] y) <float[1] half = {0.5}> {
    p = MatMul(x, w)
    r = LeakyRelu<alpha=0.25>(p)
    y = If(twice) <
        then_branch = a () => (float[N,4] t) { t = Div(r, half) },
        else_branch = b () => (float[N,4] e) { e = Neg(r) }
    >
}"""


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else re.sub(" at 0x.*", "", repr(p.default))]
        for p in found
    ]


def names():
    """Each with its parameters, if it can be called."""
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"tensorbroker{suffix}")
        for name in module.__all__:
            item = getattr(module, name)
            found[f"tb{suffix}.{name}"] = parameters(item) if callable(item) else None
            if inspect.isclass(item) and item.__module__.startswith("tensorbroker"):
                found |= members(f"tb{suffix}.{name}", item)
    return found


def members(prefix, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("tensorbroker")]
    found = {f"{prefix}({base.__name__})": None for base in kind.__mro__ if issubclass(base, Exception)}
    found |= {
        f"{prefix}.{f.name}": None for f in (dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ())
    }
    for name in {name for base in own for name in vars(base)}:
        method = inspect.isfunction(member := getattr(kind, name, None))
        if not name.startswith("_") or (method and name.endswith("__") and name not in ("__init__", "__del__")):
            found[f"{prefix}.{name}"] = parameters(member) if method else None
    return found


def flags():
    def help_of(*command):
        return subprocess.check_output([*COMMAND, *command, "--help"], text=True)

    commands = re.findall(r"^    (\w+)  ", help_of(), re.MULTILINE)
    return [
        f"{name} {flag}"
        for name in commands
        for flag in re.findall(r"^  (?:-\w.*?)?(--[\w-]+)", help_of(name), re.M)
    ]


def keys_of(value, prefix):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, prefix)}
    children = value.items() if isinstance(value, dict) else ()
    return {prefix}.union(*(keys_of(item, f"{prefix}.{key}") for key, item in children))


def reports():
    """The routes that answer, metrics with their labels, the keys of `status --json`, and a client's records."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        address = f"ipc://{folder}/pool"
        command = [*COMMAND, "serve", "--address", address, "--no-gpu", "--http", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as pool:
            try:
                url = [pool.stdout.readline() for _ in range(2)][1].split()[-1].rstrip("/")
                with tb.connect(address, backend="cpu") as client:
                    records = (client.stats(), client.memory(), client.worker, tb.backends()[0])
                    tb.eval(tb.publish("w", np.ones(3)) + 1)
                    while "client_busy_ratio{" not in (metrics := fetch(f"{url}/metrics")):
                        time.sleep(0.1)
                    routes = [route for route in ROUTES if fetch(url + route)]
                    status = subprocess.check_output([*COMMAND, "status", "--address", address, "--json"])
            finally:
                pool.terminate()
    found = set(re.findall(r"^# TYPE (.*)", metrics, re.MULTILINE))
    for name, labels in re.findall(r"^(\w+){(.*)}", metrics, re.MULTILINE):
        found.update(f"{name}{{{label}}}" for label in re.findall(r'(\w+)="', labels))
    found.update(name for record in records for name in members(type(record).__name__, type(record)))
    return [*routes, *found, *keys_of(json.loads(status), "status")]


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as response:
        return response.read().decode()


def surface():
    return names() | dict.fromkeys([*flags(), *reports()])


def pin(folder):
    folder.mkdir()
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(surface().items())]
    (folder / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        command = [*COMMAND, "serve", "--address", f"ipc://{sockets}/pool", "--no-gpu", "--store", folder / "store"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as pool:
            with tb.connect(f"ipc://{sockets}/pool", backend="cpu"):
                tb.publish("dtypes", ARRAYS)
                tb.publish("nested", NESTED)
                tb.publish("model", tb.onnx.load(model))
                tensors = [tb.asarray(array) for array in ARRAYS.values()]
                tb.save(folder / "saved.safetensors", {"list": tensors, "nested": tb.lookup("nested")})
            pool.terminate()


if __name__ == "__main__":
    pin(Path(sys.argv[1]))
