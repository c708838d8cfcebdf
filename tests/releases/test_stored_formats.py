"""The files that commit 62aa4bd wrote keep opening: store 1 with owners, graphs 2 to 4, tb.save 2 and holds 1."""

import os
import shutil
from pathlib import Path

import msgpack
import numpy as np
import pytest

import tensorbroker as tb
from support import stored_formats as pinned
from support.arrays import same
from support.network import Team
from tensorbroker_broker.store.holds import Holds
from tensorbroker_protocol.host import linux
from tensorbroker_protocol.messages import objects
from tensorbroker_protocol.ops.dtypes import Spec

PINNED = Path(__file__).parent / "62aa4bd"
NAMES = ["by alice", "by bob", "by root", "graph 2", "graph 3", "graph 4"]


def copy_store(target):
    """The copies are new, so no hold in them has run out."""
    return shutil.copytree(PINNED / "store", target, copy_function=shutil.copy)


def digest(array):
    return objects.digest_of(Spec(array.dtype.name, array.shape), array)


def test_its_names_keep_their_owners_and_every_key_reads_them(folder):
    copy_store(f"{folder}/objects")
    with Team(folder) as team:
        for _ in ("as it was stored", "after the catalogue has been written again"):
            broker = team.serve()
            with team.connect("bob"):
                assert tb.published() == NAMES
                for owner, array in pinned.OWNED.items():
                    same(tb.lookup(f"by {owner}"), array)
                for owner in ("alice", "root"):
                    with pytest.raises(tb.AuthError, match=f"published by {owner}"):
                        tb.unpublish(f"by {owner}")
                tb.publish("new", np.ones(2))
                tb.unpublish("new")
            broker.terminate()
            broker.wait()


def test_its_models_open_whole(serve, folder, backend):
    copy_store(f"{folder}/store")
    x = np.arange(3 * 64, dtype="float32").reshape(3, 64) % 5
    product = x @ pinned.WEIGHTS
    with tb.connect(serve("--store", f"{folder}/store").address, backend=backend):
        same(tb.lookup("graph 2")(x), product * 2)
        same(tb.lookup("graph 2")(x, k=np.float32([-3])), product * -3)
        same(tb.lookup("graph 3")(x), product)
        assert tb.lookup("graph 3")._blueprint.graph.precision == "float16"
        # bfloat16 keeps eight bits, so 256.5 + x rounds to 256 + 2 * ceil(floor(x) / 2).
        same(tb.lookup("graph 4")(256.5 + x), (256 + 2 * np.ceil(x / 2)) @ pinned.WEIGHTS)


def test_its_saved_file_opens_whole(cpu):
    loaded = tb.load(PINNED / "saved.safetensors")
    assert loaded.keys() == {"complex", "list"}
    assert loaded["complex"].dtype == "complex128" and loaded["complex"].tolist() == pinned.COMPLEX.tolist()
    assert [tensor.tolist() for tensor in loaded["list"]] == [pinned.OWNED["bob"].tolist()]


def test_its_holds_last_as_long_as_they_were_meant_to(tmp_path):
    folder = copy_store(tmp_path / "store") / "holds"
    rows = {path.stem.rpartition("-")[2]: msgpack.unpackb(path.read_bytes()) for path in folder.iterdir()}
    (claim,) = [claim for claim, row in rows.items() if row[2] == [digest(pinned.WITNESSED)]]

    def held():
        holds = Holds(folder, ())
        holds.load()
        holds.review()
        return holds.digests("alice"), holds.digests("bob")

    with linux.create_witness(claim):
        assert held() == ({digest(pinned.WITNESSED)}, {digest(pinned.UNSEEN)})
    assert held() == (set(), {digest(pinned.UNSEEN)})
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    assert held() == (set(), set())
