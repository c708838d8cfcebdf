"""The files that release 0.1.0 wrote keep opening."""

import shutil
from pathlib import Path

import numpy as np

import tensorbroker as tb
from support import releases
from support.arrays import same

PINNED = Path(__file__).parent / "0.1.0"


def is_nested(tensors):
    same(tensors["a"], releases.NESTED["a"])
    assert tensors["deep"].keys() == releases.NESTED["deep"].keys()
    for name, array in releases.NESTED["deep"].items():
        same(tensors["deep"][name], array)


def test_its_store_and_its_model_open_whole(serve, folder, backend):
    shutil.copytree(PINNED / "store", f"{folder}/store")
    with tb.connect(serve("--store", f"{folder}/store").address, backend=backend):
        assert tb.published() == ["dtypes", "model", "nested"]
        is_nested(tb.lookup("nested"))
        for name, array in releases.ARRAYS.items():
            same(tb.lookup("dtypes")[name], array)
        product = (x := releases.ARRAYS["float32"]) @ releases.WEIGHTS
        for twice, factor in ((True, 2), (False, -1)):
            same(tb.lookup("model")(x, np.array(twice)), np.where(product < 0, product / 4, product) * factor)


def test_its_saved_file_opens_whole(cpu):
    loaded = tb.load(PINNED / "saved.safetensors")
    is_nested(loaded["nested"])
    for tensor, array in zip(loaded["list"], releases.ARRAYS.values(), strict=True):
        same(tensor, array)
