"""Large arrays go through shared memory where they can, and by socket where they cannot."""

import os
from pathlib import Path

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same
from support.pools import until
from tensorbroker._graph.origins import HostData
from tensorbroker_protocol.host import linux
from tensorbroker_protocol.host.shared_memory import Segment, SegmentRef


def segments(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split("memfd:")[1] for line in lines if "memfd:tensorbroker" in line}


@pytest.mark.long_only("on_torch")
def test_segments_are_reused_and_then_given_back(serve, backend):
    listed, inherited = set(os.listdir("/dev/shm")), segments(os.getpid())
    with tb.connect(serve().address, backend=backend) as client:
        seen = set()
        for number in range(100):
            a = np.full(2**18, number, "float32")
            same(tb.asarray(a) + 1, a + 1)
            seen |= segments(client.worker.pid)
        assert 0 < len(seen) <= 8
        until(lambda: not segments(client.worker.pid) and segments(os.getpid()) <= inherited)
    assert not [name for name in set(os.listdir("/dev/shm")) - listed if "tensorbroker" in name]


def full(name, size):
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize("fault", ["full", "cannot be opened"])
@pytest.mark.parametrize("from_the_start", [True, False])
@pytest.mark.long_only("on_torch")
def test_without_shared_memory_arrays_go_by_socket(pool, backend, monkeypatch, fault, from_the_start):
    def break_it():
        if fault == "full":
            monkeypatch.setattr(linux, "create_sealed_memory", full)
        else:
            monkeypatch.setattr(Segment, "ref", lambda self: SegmentRef(os.getpid(), 0, self.name))

    if from_the_start:
        break_it()
    with tb.connect(pool.address, backend=backend):
        break_it()
        a = np.arange(5 * 2**22 + 3, dtype="int32")  # more than a client's credit
        same(tb.asarray(a) + 1, a + 1)


def test_a_result_that_lives_in_shared_memory_outlasts_later_transfers(client):
    """A CPU worker computes it straight into the segment that it is read from."""
    x = np.random.default_rng(0).random(2**20, "float32")
    single = tb.asarray(x) + 1
    single.numpy()[:] = 0
    chained = (tb.asarray(x) + 1) * 2
    np.testing.assert_array_equal(chained.numpy(), (x + 1) * 2)
    # As a snapshot does, drop the client's own copies.
    for tensor in (single, chained):
        tensor._node.payload.origin.data = HostData(tensor.numpy())
    for number in range(6):
        np.testing.assert_array_equal((tb.asarray(x) * number).numpy(), x * number)
    np.testing.assert_array_equal((single + chained).numpy(), (x + 1) + (x + 1) * 2)
