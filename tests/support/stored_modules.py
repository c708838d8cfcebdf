"""A store with one of PyTorch's modules in it, and what that computes.

To pin a commit's, run this with that commit on the path:
`python tests/support/stored_modules.py tests/releases/COMMIT/modules`.
"""

import subprocess
import sys
import tempfile

import numpy as np

import tensorbroker as tb

TABLE = np.sin(np.arange(40 * 16, dtype="float32")).reshape(40, 16)
WEIGHT = np.cos(np.arange(16 * 16, dtype="float32")).reshape(16, 16) / 4


def expected(ids):
    x = TABLE[ids] @ WEIGHT.T
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    weights = np.exp(x @ x.mT / 4) * np.tri(ids.shape[1])
    return (weights / weights.sum(-1, keepdims=True) @ x)[:, -1]


def pin(store):
    import torch
    from torch.nn import functional as F

    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.weight = (torch.nn.Parameter(torch.tensor(x)) for x in (TABLE, WEIGHT))

        def forward(self, ids):
            x = F.layer_norm(F.linear(F.embedding(ids, self.table), self.weight), [16])[:, None]
            return F.scaled_dot_product_attention(x, x, x, is_causal=True)[:, 0, -1]

    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        command = [sys.executable, "-m", "tensorbroker", "serve", "--address", f"ipc://{sockets}/pool", "--no-gpu"]
        with subprocess.Popen([*command, "--store", store], stdout=subprocess.PIPE) as pool:
            try:
                pool.stdout.readline()
                with tb.connect(f"ipc://{sockets}/pool", backend="cpu"):
                    example = torch.ones(2, 5, dtype=torch.int64)
                    tb.publish("module", tb.torch.load(Module(), example, ({0: "batch", 1: "length"},)))
            finally:
                pool.terminate()


if __name__ == "__main__":
    pin(sys.argv[1])
