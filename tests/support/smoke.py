"""A little of each feature, for an installation that has none of the tests' tools. It takes a WGSL backend."""

import sys
import tempfile

import numpy as np
import onnx

import tensorbroker as tb
from tensorbroker_protocol.ops.dtypes import ALL

assert tb.__file__.startswith(sys.prefix)
GRAPH = '<ir_version: 9, opset_import: ["": 17]> g (float[N] x) => (float[N] y) { y = Softsign(x) }'

with tb.LocalPool() as pool, tempfile.TemporaryDirectory() as folder:
    for backend in ("cpu", sys.argv[1]):
        with tb.connect(pool.address, backend=backend, host_threshold=0) as client:
            assert (tb.asarray(np.ones(2**18, "float32")) + 1).numpy().sum() == 2**19
            assert client._session.connection.segments.enabled
            assert tb.tanh(tb.asarray([0.0, 100.0])).tolist() == [0, 1]
            tb.publish("model", tb.onnx.load(onnx.parser.parse_model(GRAPH)))
            for size in (1, 2, 3):
                assert tb.lookup("model")(np.ones(size, "float32")).tolist() == [0.5] * size
            assert (client.stats().dispatches > 0) == (backend != "cpu")
    with tb.connect(pool.address, backend="cpu"):
        for dtype in ALL - {"complex128"}:
            tb.save(f"{folder}/file", tb.ones(3, dtype=dtype))
            np.testing.assert_array_equal(tb.load(f"{folder}/file").numpy(), np.ones(3, dtype), strict=True)
print("done")
