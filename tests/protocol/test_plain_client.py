"""What docs/protocol.md promises, through a client that shares no code with ours."""

import contextlib
import subprocess
import sys
from struct import pack, unpack

import numpy as np
import pytest

import tensorbroker as tb
from support import plain_client
from support.network import Team
from support.plain_client import (
    CALL,
    FREE,
    READ,
    RUN,
    UPLOAD,
    WAIT,
    Failed,
    PlainClient,
    bind,
    read_key,
    scalars,
)

ADD_ONE = [["input", ["float32", [3]], []], ["scalar", ["float32"], []], ["add", [], [0, 1]]]
MATRIX = np.array([[4, 1, 9], [2, 9, 3]], "float32")
INDICES = np.array([-1, 0, 1], "int32")


@pytest.fixture
def plain(pool, backend):
    with contextlib.closing(PlainClient()) as opened:
        opened.open(pool.address, backend, terms=[True, 0])
        assert opened.backend == backend
        yield opened


def add_one(client):
    steps = [
        [UPLOAD, [1, "float32", [3], pack("<3f", 1, 2, 3)]],
        bind(1, ADD_ONE, [2]),
        [RUN, [1, [1], [2], [], scalars(pack("<f", 1))]],
    ]
    return unpack("<3f", client.ask(steps, READ, 2))


def test_it_needs_nothing_of_ours():
    program = "import runpy, sys; runpy.run_path(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program, plain_client.__file__], text=True)
    assert "zmq" in loaded and "tensorbroker" not in loaded and "numpy" not in loaded


def test_the_first_example_and_a_call_with_another_scalar(plain):
    assert add_one(plain) == (2, 3, 4)
    fetched = plain.ask([], CALL, 1, [pack("<3f", 7, 8, 9)], [], None, None, scalars(pack("<f", 0.5)))
    assert unpack("<3f", fetched) == (7.5, 8.5, 9.5)


# Node 0 is MATRIX and node 1 is INDICES. The last node is the output.
OPS = {
    "iota": ([["iota", ["int32", [2, 2]], []]], np.int32([0, 1, 2, 3])),
    "view": ([["view", [[3, 2], [-1, 3], 2], [0]]], MATRIX.T[::-1]),
    "assign": (
        [["view", [[2], [1], 0], [0]], ["assign", [[2], [3], 2], [0, 2]]],
        np.float32([[4, 1, 4], [2, 9, 1]]),
    ),
    "concat": ([["concat", [1], [0, 0]]], np.hstack([MATRIX, MATRIX])),
    "gather": ([["gather", [], [0, 1]]], MATRIX[[1, 0, 1]]),
    "scatter": (
        [["iota", ["int32", [3, 3]], []], ["cast", ["float32"], [2]], ["scatter", [], [0, 1, 3]]],
        np.float32([[3, 4, 5], [6, 7, 8]]),
    ),
    "scatter, adding": (
        [["iota", ["int32", [3, 3]], []], ["cast", ["float32"], [2]], ["scatter", ["sum"], [0, 1, 3]]],
        MATRIX + np.float32([[3, 4, 5], [6, 8, 10]]),
    ),
    "scan": ([["scan", ["prod", 1], [0]]], np.float32([[4, 4, 36], [2, 18, 54]])),
    "argsort": ([["argsort", [], [0]]], np.int64([[1, 0, 2], [0, 2, 1]])),
    "searchsorted": ([["searchsorted", [True], [1, 1]]], np.int64([1, 2, 3])),
    "argmax": ([["reduce", ["argmax", [0, 1]], [0]]], np.int64(2)),
    "matmul": ([["view", [[3, 2], [1, 3], 0], [0]], ["matmul", [], [0, 2]]], MATRIX @ MATRIX.T),
    "qr": ([["qr", [], [0]]], np.concatenate([part.ravel() for part in np.linalg.qr(MATRIX)])),
    "irfft": ([["rfft", [4], [0]], ["irfft", [4], [2]]], 4 * np.pad(MATRIX, [(0, 0), (0, 1)])),
}


@pytest.mark.parametrize("op", OPS)
def test_an_op_means_what_its_row_says(plain, op):
    nodes, expected = OPS[op]
    nodes = [["input", ["float32", [2, 3]], []], ["input", ["int32", [3]], []], *nodes]
    inputs = [MATRIX.tobytes(), INDICES.tobytes()]
    data = plain.ask([bind(1, nodes, [len(nodes) - 1])], CALL, 1, inputs)
    np.testing.assert_allclose(np.frombuffer(data, expected.dtype), expected.ravel(), atol=1e-5)


def test_scalars_of_each_width_follow_one_another(plain):
    values = [np.int8(-3), np.complex128(1 - 2j), np.float16(0.5), np.bool(True)]
    nodes = [["scalar", [value.dtype.name], []] for value in values]
    nodes += [["view", [[], [], 0], [position]] for position in range(4)]
    packed = scalars(*(value.tobytes() for value in values))
    data = plain.ask([bind(2**40, nodes, [4, 5, 6, 7], scalars=packed)], CALL, 2**40, [])
    assert data == pack("<b2de?", -3, 1, -2, 0.5, True)


def test_a_large_tensor_goes_up_in_chunks_and_comes_back_in_a_frame(plain):
    array = np.arange(2**21 + 5, dtype="int32")
    plain.upload_in_chunks(9, "int32", array.shape, array.tobytes())
    negate = bind(1, [["input", ["int32", array.shape], []], ["negative", [], [0]]], [1])
    assert plain.ask([negate, [RUN, [1, [9], [10]]]], READ, 10) == (-array).tobytes()


def test_failed_work_spares_the_session_and_a_wrong_message_ends_it(plain):
    nodes = [["input", ["float32", [2, 3]], []], ["input", ["int32", [1]], []], ["gather", [], [0, 1]]]
    uploads = [[UPLOAD, [1, "float32", [2, 3], MATRIX.tobytes()]], [UPLOAD, [2, "int32", [1], pack("<i", 2)]]]
    plain.ask([*uploads, bind(7, nodes, [2]), [RUN, [7, [1, 2], [3]]]], WAIT)
    with pytest.raises(Failed, match="IndexError"):
        plain.ask([], READ, 3)
    assert add_one(plain) == (2, 3, 4)
    with pytest.raises(Failed, match=r"ProtocolError.*no tensor 2"):
        plain.ask([[FREE, [[2, 77]]]], READ, 2)


def test_another_version_is_refused_with_both_named(pool):
    refused = pytest.raises(Failed, match=r"BackendUnavailable.*version 99.*version 2")
    with contextlib.closing(PlainClient()) as client, refused:
        client.open(pool.address, version=99)


def test_with_keys_it_computes_and_shares_tensors_with_our_client(folder):
    with Team(folder) as team:
        team.serve()
        keys = [read_key(f"{folder}/{name}") for name in ("alice.key", "alice.pub", "pool.pub")]
        with contextlib.closing(PlainClient(keys)) as plain, team.connect("bob"):
            plain.open(team.address, "cpu")
            assert add_one(plain) == (2, 3, 4)
            plain.publish("theirs", "int16", [2], pack("<2h", -5, 300), shared=True)
            tb.publish("ours", tb.lookup("theirs") * 2, shared=True)
            assert unpack("<2h", plain.ask([plain.attach(5, "ours")], READ, 5)) == (-10, 600)
