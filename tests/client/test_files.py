import json
import pickle
import resource
import struct

import numpy as np
import pytest
import safetensors.numpy

import tensorbroker as tb
from support.arrays import same, sample
from support.pools import run_python
from tensorbroker._programs import private_copies
from tensorbroker_protocol.ops.dtypes import ALL


def write_raw(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def test_what_is_saved_comes_back_in_its_nesting(client, tmp_path):
    path, a = tmp_path / "model é.safetensors", sample((3, 4))
    tb.save(path, {"layers": [{"w": (tb.asarray(a) + 1).T}], "mask": a > 0, "step": tb.asarray(7), "none": a[:0]})
    loaded = tb.load(str(path))
    same(loaded["layers"][0]["w"], (a + 1).T)
    for name, expected in (("mask", a > 0), ("step", 7), ("none", a[:0])):
        same(loaded[name], expected)
    np.testing.assert_array_equal(safetensors.numpy.load_file(path)["layers.0.w"], (a + 1).T)
    tb.save(path, a)
    same(tb.load(path), a)


def test_files_of_format_1_and_from_other_tools_load(cpu, tmp_path):
    path = tmp_path / "f"
    header = {"a.0": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}
    write_raw(path, header, bytes.fromhex("803f20c0"))
    same(tb.load(path)["a.0"], np.float32([1, -2.5]))
    for layout, found in (('{"format": 1, "tree": {"a": ["a.0"]}}', ["a"]), ('{"format": 1, "tree": {}}', ["a.0"])):
        write_raw(path, header | {"__metadata__": {"tensorbroker": layout}}, bytes(4))
        assert list(tb.load(path)) == found


def test_a_file_that_cannot_be_loaded_is_explained(cpu, tmp_path):
    path = tmp_path / "f"
    tb.save(path, sample(100))
    for content, cause in [
        (path.read_bytes()[:-1], "not a whole safetensors file"),
        (b"", "not a whole safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (path.read_bytes().replace(b'\\": 1', b'\\": 3'), "has format 3"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            tb.load(path)
    with pytest.raises(FileNotFoundError):
        tb.load(tmp_path / "missing")


def test_a_save_that_fails_leaves_the_old_file(cpu, tmp_path):
    path = tmp_path / "f"
    tb.save(path, sample(3))
    path.chmod(0o640)
    for value in ({"a.b": sample(1), "a": {"b": sample(1)}}, {"a": "text"}, tb.take(tb.ones(1), tb.asarray([4]))):
        with pytest.raises((ValueError, TypeError, IndexError)):
            tb.save(path, value)
    full_disk = f"""
    import resource
    resource.setrlimit({resource.RLIMIT_FSIZE}, (1000, 1000))
    try:
        tb.save(sys.argv[1], np.ones(5000))
    except OSError as error:
        print(error)
    """
    assert "cannot save to" in run_python(full_disk, path)
    same(tb.load(path), sample(3))
    tb.save(path, sample(4))
    assert (list(tmp_path.iterdir()), path.stat().st_mode & 0o777) == ([path], 0o640)


def every_bit_pattern(dtype, shape):
    bits = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, (*shape, np.dtype(dtype).itemsize))
    return bits.astype("uint8").view(dtype)[..., 0]


@pytest.mark.parametrize("dtype", sorted(ALL))
def test_every_dtype_survives_a_file_a_pickle_and_the_store(pool, backend, tmp_path, dtype):
    arrays = {str(shape): every_bit_pattern(dtype, shape) for shape in [(), (0, 2), (3, 2), (50, 41)]}
    with tb.connect(pool.address, backend=backend, host_threshold=0):
        tensors = {name: tb.asarray(array) for name, array in arrays.items()}
        tb.save(tmp_path / "f", tensors)
        tb.publish(f"every {dtype} on {backend}", tensors)
        for back in (
            tb.load(tmp_path / "f"),
            pickle.loads(pickle.dumps(tensors)),
            tb.lookup(f"every {dtype} on {backend}"),
        ):
            for name, array in arrays.items():
                assert (back[name].dtype, back[name].shape) == (array.dtype, array.shape)
                assert back[name].numpy().tobytes() == array.tobytes()
        tb.unpublish(f"every {dtype} on {backend}")
    with safetensors.safe_open(tmp_path / "f", "numpy") as file:
        assert json.loads(file.metadata()["tensorbroker"])["format"] == (2 if dtype == "complex128" else 1)


def test_a_file_that_is_copied_in_parts_loads_whole_and_may_then_be_overwritten(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(private_copies, "_LEAST_PART_BYTES", 1)
    monkeypatch.setattr(private_copies, "THREADS", 5)
    arrays = {f"{dtype} {n}": every_bit_pattern(dtype, (n,)) for dtype in sorted(ALL) for n in (0, 3, 300_001)}
    tb.save(path := tmp_path / "f", arrays)
    loaded = tb.load(path)
    path.write_bytes(b"gone")
    for name, array in arrays.items():
        assert loaded[name].numpy().tobytes() == array.tobytes()


def test_a_safetensors_file_may_be_named_like_an_index(cpu, tmp_path):
    tb.save(tmp_path / "a.json", sample(3))
    same(tb.load(tmp_path / "a.json"), sample(3))


@pytest.mark.parametrize("ending", ["index.json", "index.fp16.json", "fp16.index.json", "INDEX.JSON"])
def test_a_checkpoint_in_several_files_loads_by_its_index(cpu, tmp_path, ending):
    index, places = tmp_path / f"model.safetensors.{ending}", {"a": "1.safetensors", "b": "2.safetensors"}
    for seed, (name, file) in enumerate(places.items()):
        safetensors.numpy.save_file({name: sample(3, seed=seed)}, tmp_path / file)
    index.write_text(json.dumps({"metadata": {}, "weight_map": places}), "utf-8-sig")
    loaded = tb.load(index)
    for seed, name in enumerate(places):
        same(loaded[name], sample(3, seed=seed))
    (tmp_path / places["b"]).unlink()
    with pytest.raises(FileNotFoundError, match=r"2\.safetensors"):
        tb.load(index)
    for text in ("{}", "[", '{"weight_map": {"a": "../1.safetensors"}}'):
        index.write_text(text)
        with pytest.raises(ValueError, match="weight_map"):
            tb.load(index)
