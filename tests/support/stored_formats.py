"""Files in each stored format that release 0.1.0 did not write, and what they hold.

To pin a commit's, run this with that commit on the path:
`python tests/support/stored_formats.py tests/releases/COMMIT`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import tensorbroker as tb
from tensorbroker_protocol.host import keys
from tensorbroker_protocol.messages import objects
from tensorbroker_protocol.ops.dtypes import Spec

WEIGHTS = np.arange(64 * 32, dtype="float32").reshape(64, 32) % 7 - 3
COMPLEX = np.array([[1 + 2j, 1e-300 - 3j]])
OWNED = {"alice": np.int32([1, 2, 3]), "bob": np.int32([4, 5]), "root": np.int32([6])}
# Content with no name: what a client on the pool's host holds, and what one elsewhere does.
WITNESSED, UNSEEN = np.int16([7, 8]), np.int16([9, 10, 11])
_HEAD = '<ir_version: 9, opset_import: ["": 19]>'
# By graph format: the model, and how it is loaded.
MODELS = {
    2: ("g (float[N,64] x, float[1] k) => (float[N,32] y) <float[1] k = {2}> {p = MatMul(x, w) y = Mul(p, k)}", {}),
    3: ("g (float[N,64] x) => (float[N,32] y) {y = MatMul(x, w)}", {"precision": "float16"}),
    4: ("g (float[N,64] x) => (float[N,32] y) {b = Cast<to=16>(x) f = Cast<to=1>(b) y = MatMul(f, w)}", {}),
}


def _publish(connect, folder):
    for owner, array in OWNED.items():
        with connect(owner):
            tb.publish(f"by {owner}", array)
    with connect("root"):
        for number, (text, options) in MODELS.items():
            model = onnx.parser.parse_model(_HEAD + text)
            model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
            tb.publish(f"graph {number}", tb.onnx.load(model, **options))
        tb.save(folder / "saved.safetensors", {"complex": COMPLEX, "list": [OWNED["bob"]]})


def _hold_unseen(client):
    def hold(link):
        digest = objects.digest_of(spec := Spec("int16", UNSEEN.shape), UNSEEN)
        link.ask(objects.Hold(os.urandom(16), (digest,), os.urandom(16)))
        link.put([objects.Content(digest, spec, UNSEEN)])

    client._session.connection.store.transact(hold)


def pin(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TENSORBROKER_HOME"] = scratch
        pool_key, pool_public = keys.write_pair(Path(scratch, "pool"))
        with open(f"{scratch}/allowed", "w") as allowed:
            for name in OWNED:
                public = keys.write_pair(Path(scratch, name))[1].read_text()
                print("operator" if name == "root" else "client", name, public, file=allowed)
        command = [sys.executable, "-m", "tensorbroker", "serve", "--no-gpu", "--address", "tcp://127.0.0.1:*"]
        command += ["--key", pool_key, "--allow", allowed.name, "--store", f"{scratch}/store"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as pool:
            address = pool.stdout.readline().split()[-1]

            def connect(name):
                return tb.connect(address, backend="cpu", key=f"{scratch}/{name}.key", server_key=pool_public)

            try:
                _publish(connect, folder)
                with connect("bob") as bob:
                    _hold_unseen(bob)
                with connect("alice"):
                    _held = tb.publish("held", WITNESSED)
                    tb.unpublish("held")
                    pool.terminate()
                    pool.wait()
            finally:
                pool.terminate()
        shutil.copytree(f"{scratch}/store", folder / "store")


if __name__ == "__main__":
    pin(Path(sys.argv[1]))
