"""Files in the first stored formats, and what they hold. `stored_formats.py` has the later ones.

To pin a release's, run this with it on the path: `python tests/support/releases.py tests/releases/VERSION`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import tensorbroker as tb

COMMAND = [sys.executable, "-m", "tensorbroker"]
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


def pin(folder):
    folder.mkdir()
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
