"""What `tb.torch.load` published keeps opening: through ONNX at commit 62aa4bd, and in graph format 5 later."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import close
from support.stored_modules import expected


@pytest.mark.parametrize(("commit", "graph_format"), [("62aa4bd", 1), ("91c79a1", 5)])
def test_a_published_module_opens_whole(serve, folder, commit, graph_format):
    shutil.copytree(Path(__file__).parent / commit / "modules", f"{folder}/store")
    with tb.connect(serve("--no-gpu", "--store", f"{folder}/store").address, backend="cpu"):
        model = tb.lookup("module")
        assert model._blueprint.graph.format == graph_format
        for shape in ((3, 7), (1, 1)):
            ids = np.random.default_rng(0).integers(40, size=shape)
            close(model(ids=ids), expected(ids), 1e-4, 1e-5)
