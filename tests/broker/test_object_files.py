"""The format of published objects on disk."""

import contextlib
import hashlib
import json
import struct
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
import safetensors.numpy

from tensorbroker_broker.access import Caller
from tensorbroker_broker.store.files import ObjectFiles
from tensorbroker_broker.store.names import Names, Object
from tensorbroker_broker.store.uploads import Upload
from tensorbroker_protocol.errors import Error
from tensorbroker_protocol.messages.objects import Entry, Name, digest_of
from tensorbroker_protocol.ops.dtypes import Spec

# sha256 of msgpack's ["int16", [2]], followed by the bytes 01 00 02 00.
DIGEST = "4b4d85885d291d122ef18703b4719f7d4448e358c49fcac6db417825f99bc363"


def write(files, digest, spec, data):
    """As the safetensors library does."""
    files.take()
    description = json.dumps({"format": 1, "dtype": spec.dtype, "shape": spec.shape})
    safetensors.numpy.save_file({"bytes": data}, files.path(digest), {"tensorbroker": description})


@pytest.mark.parametrize("shape", [(), (0, 3), (2,), (1000, 77)])
def test_an_upload_writes_the_bytes_that_the_safetensors_library_does(tmp_path, shape):
    files, spec = ObjectFiles(tmp_path), Spec("int16", shape)
    data = np.random.default_rng(0).integers(0, 256, spec.nbytes, "uint8")
    write(files, digest := digest_of(spec, data), spec, data)
    with ThreadPoolExecutor(4) as threads:
        upload = Upload("", digest, spec, files.partial_path(digest), threads)
        [upload.add(data[at : at + 1000].data) for at in range(0, max(1, data.size), 1000)][-1].result()
    assert upload.partial.read_bytes() == files.path(digest).read_bytes()


def test_no_damage_to_a_tensors_file_changes_what_is_read_from_it_unnoticed(tmp_path):
    files = ObjectFiles(tmp_path)
    write(files, DIGEST, Spec("int16", (2,)), np.uint8([1, 0, 2, 0]))
    whole = files.path(DIGEST).read_bytes()
    flipped = [
        whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :] for at in range(len(whole)) for bit in (1, 128)
    ]
    passed = 0
    for content in (*flipped, *(whole[:at] for at in range(len(whole))), whole + b"\0"):
        files.path(DIGEST).write_bytes(content)
        if files.is_whole(DIGEST):
            assert files.read(DIGEST, 0, 100) == b"\1\0\2\0"
            passed += 1
    assert passed <= len('"format": 1')  # which nothing reads


def test_a_store_of_format_1_opens(tmp_path):
    header = json.dumps({"bytes": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}}).encode()
    (tmp_path / f"{DIGEST}.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + b"\1\0\2\0")
    (tmp_path / "names.msgpack").write_bytes(msgpack.packb([1, [["model", [[["w"], "int16", [2], DIGEST]]]]]))
    files = ObjectFiles(tmp_path)
    assert list(files.names()) == [Object("model", (Entry(("w",), "int16", (2,), DIGEST),), "", private=False)]
    assert digest_of(Spec("int16", (2,)), np.frombuffer(files.read(DIGEST, 0, 100), "int16")) == DIGEST


def test_a_store_of_format_2_opens_and_has_no_times(tmp_path):
    listed = [["model", [[["w"], "int16", [2], DIGEST]], "alice", True]]
    (tmp_path / "names.msgpack").write_bytes(
        msgpack.packb([2, hashlib.sha256(msgpack.packb(listed)).digest(), listed])
    )
    assert [(item.full_name, item.published) for item in ObjectFiles(tmp_path).names()] == [("alice:model", 0)]


def test_a_name_keeps_its_time_until_its_content_changes(tmp_path):
    def publish(digest, now):
        request = Name("w", (Entry((), "uint8", (1,), digest),))
        with contextlib.closing(ObjectFiles(tmp_path)) as files:
            files.change(lambda names: names.with_name(request, Caller(), now))
        with contextlib.closing(ObjectFiles(tmp_path)) as files:
            return files.names().find("w", Caller()).published

    assert [publish("a" * 64, 10), publish("a" * 64, 20), publish("b" * 64, 30)] == [10, 10, 30]


@pytest.mark.parametrize(
    ("content", "cause"), [(msgpack.packb([4, "new"]), "has format 4"), (b"\x92\x01", "damaged"), (b"", "damaged")]
)
def test_a_store_that_cannot_be_read_is_refused_and_left_whole(tmp_path, content, cause):
    before = {"names.msgpack": content, f"{DIGEST}.safetensors": b"kept"}
    for name, data in before.items():
        (tmp_path / name).write_bytes(data)
    files = ObjectFiles(tmp_path)
    for use in (files.names, lambda: files.change(lambda _: Names()), lambda: files.sweep(())):
        with pytest.raises(Error, match=cause):
            use()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_sweep_keeps_what_is_named_or_held_and_what_is_not_ours(tmp_path):
    files = ObjectFiles(tmp_path)
    named, held, loose = (letter * 64 for letter in "abc")
    for digest in (named, held, loose):
        write(files, digest, Spec("uint8", (1,)), np.zeros(1, "uint8"))
    files.change(lambda _: Names([Object("name", (Entry((), "uint8", (1,), named),), "alice", private=True)]))
    (tmp_path / "mine.safetensors").touch()
    files.sweep({held})
    assert {path.stem for path in tmp_path.glob("*.safetensors")} == {named, held, "mine"}


def test_doubted_content_is_deleted_only_if_it_is_damaged(tmp_path):
    files, spec = ObjectFiles(tmp_path), Spec("int16", (2,))
    for content, kept in (([1, 0, 2, 0], True), ([1, 0, 3, 0], False)):
        write(files, DIGEST, spec, np.uint8(content))
        files.drop_if_damaged(DIGEST)
        assert files.has(DIGEST) == kept


def test_no_flipped_bit_of_the_catalogue_changes_a_name_or_who_sees_it(tmp_path):
    listed = [Object("model", (Entry(("w",), "int16", (2,), DIGEST),), "alice", private=True)]
    with contextlib.closing(ObjectFiles(tmp_path)) as files:
        files.change(lambda _: Names(listed))
    whole = (path := tmp_path / "names.msgpack").read_bytes()
    # The second byte is the format, and a store of another format is refused.
    for position in (0, *range(2, len(whole))):
        damaged = bytearray(whole)
        damaged[position] ^= 1
        path.write_bytes(damaged)
        with contextlib.closing(ObjectFiles(tmp_path)) as files:
            assert list(files.names()) == listed
        assert path.read_bytes() == whole
