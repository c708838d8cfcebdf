"""wgpu's buffers that a repeated run takes again are its own, although the pool puts off its bookkeeping."""

from unittest import mock

import pytest

from tensorbroker_worker.backends.wgpu.runtime.buffers import BufferPool


@pytest.fixture
def gpu():
    return mock.Mock(allocate=lambda size, usage: mock.Mock(size=size))


@pytest.fixture
def pool(gpu):
    return BufferPool(gpu, 2**20, 2**20, lambda count: None)


@pytest.fixture
def own(pool):
    buffers = pool.acquire_all([256, 512])
    pool.release_all(buffers, ())
    assert pool.acquire_again(buffers) is buffers
    return buffers


def test_no_other_run_gets_them(pool, own):
    others = [*pool.acquire_again(own), pool.acquire(256)]
    assert len({*own, *others}) == 5 and pool.used_bytes == 2 * 768 + 256
    pool.release_all(own, ())
    assert (pool.used_bytes, pool.free_bytes) == (768 + 256, 768)


def test_trimming_spares_them(pool, gpu, own):
    pool.trim(0)
    gpu.destroy.assert_not_called()
    pool.release_all(own, [None])
    pool.trim(0)
    assert gpu.destroy.call_count == 2 and set(own).isdisjoint(pool.acquire_again(own))


def test_one_that_is_kept_stays_in_use(pool, own):
    pool.release_all(own, [None, own[1]])
    again = pool.acquire_again(own)
    assert again[0] is own[0] and again[1] is not own[1] and pool.used_bytes == 768 + 512
