"""Where tensors are, byte for byte."""

import gc
import tracemalloc

import numpy as np
import psutil
import pytest

import tensorbroker as tb
from support.arrays import same
from support.pools import until, usage

PRODUCT = np.float32([[9, 12, 15], [19, 26, 33]])


def small_product():
    x, w = tb.asarray([[2.0, 4.0], [6.0, 8.0]]), tb.asarray([[1.0, 2, 3], [4, 5, 6]])
    return x, w, (x * 0.5) @ w


def test_small_work_puts_no_byte_on_the_device(pool, wgsl_backend):
    with tb.connect(pool.address, backend=wgsl_backend) as client:
        tensors = small_product()
        same(tensors[2], PRODUCT)
        memory, stats = client.memory(), client.stats()
        assert (memory.tensors, memory.bytes, memory.device_bytes, memory.used_buffers) == (3, 64, 0, 0)
        assert (stats.dispatches, stats.fallbacks) == (0, {})


def test_without_a_threshold_small_work_runs_on_the_device(wgsl):
    tensors = small_product()
    same(tensors[2], PRODUCT)
    memory = wgsl.memory()
    assert (memory.tensors, memory.bytes, memory.used_buffers) == (3, 64, 3)
    assert memory.device_bytes >= 64
    assert wgsl.stats().dispatches > 0


def test_an_upload_takes_device_memory_at_first_use(wgsl):
    x = tb.asarray(np.ones(2**18, "float32"))
    tb.eval(x)
    assert (wgsl.memory().bytes, wgsl.memory().device_bytes) == (2**20, 0)
    tb.eval(x + 1)
    assert (wgsl.memory().bytes, wgsl.memory().device_bytes) == (2**20, 2**20)


def test_as_many_buffers_are_kept_for_reuse_as_were_in_use(serve, wgsl_backend):
    with tb.connect(serve().address, backend=wgsl_backend, host_threshold=0) as client:
        x = tb.ones(4)
        tensors = [x + float(number) for number in range(5000)]
        tb.eval(tensors)
        same(tensors[-1], np.full(4, 5000, "float32"))
        del tensors
        assert client.memory().free_buffers >= 5000


def test_a_freed_buffer_is_reused(serve, wgsl_backend):
    with tb.connect(serve().address, backend=wgsl_backend) as client:

        def buffers():
            memory = client.memory()
            return memory.used_buffers, memory.free_buffers

        x = tb.asarray(np.ones(5000, "float32"))
        y = x + 1
        assert buffers() == (2, 0)
        del y
        assert buffers() == (1, 1)
        z = x * 3
        assert buffers() == (2, 0)
        same(z, np.full(5000, 3, "float32"))


def test_a_recycled_buffer_never_shows_its_old_content(pool, wgsl):
    tb.eval(tb.full(5000, 7.0) + 1)
    wgsl.memory()
    with tb.connect(pool.address, backend=wgsl.backend, host_threshold=0):
        same(tb.empty(5000), np.zeros(5000, "float32"))


@pytest.mark.long_only("on_torch")
def test_ten_thousand_rounds_leave_nothing(serve, backend):
    data = np.ones(2000, "float32")
    with tb.connect(serve().address, backend=backend, host_threshold=0) as client:
        kept = tb.asarray(data)
        worker = psutil.Process(client.worker.pid)

        def rounds(count):
            for number in range(count):
                assert (tb.asarray(data) * float(number) + kept).numpy()[-1] == number + 1
            memory = client.memory()
            gc.collect()
            return memory, worker.memory_info().rss, tracemalloc.get_traced_memory()[0]

        tracemalloc.start()
        try:
            start, end = rounds(1500), rounds(10_000)
        finally:
            tracemalloc.stop()
    assert end[0] == start[0]
    assert end[0].tensors == 1
    assert end[1] - start[1] < 2**21
    assert end[2] - start[2] < 2**18


def test_an_idle_client_still_frees(serve):
    pool = serve()
    with tb.connect(pool.address, backend="cpu") as client:
        x = tb.ones(2**20) + 1
        tb.eval(x)
        pid = client.worker.pid
        until(lambda: usage(pool.address, pid).bytes == 2**22)
        del x
        until(lambda: usage(pool.address, pid).bytes == 0)


def test_a_calls_host_inputs_count_against_the_quota_while_it_runs(pool, backend):
    total = tb.compile(lambda x: x.sum())
    with tb.connect(pool.address, backend=backend, memory_limit="6MiB") as client:
        for _ in range(4):
            assert float(total(np.ones(2**20, "float32"))) == 2**20
        held = tb.asarray(np.ones(2**20, "float32"))
        tb.eval(held)
        with pytest.raises(tb.OutOfMemory):
            float(total(np.ones(2**20, "float32")))
        del held
        assert float(total(np.ones(2**20, "float32"))) == 2**20
        assert client.memory().bytes == 0
