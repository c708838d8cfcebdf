"""The ways in and out: host arrays, numbers, printing, threads and event loops."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same
from support.pools import frozen


def test_every_way_of_reading_works_wherever_the_data_is(client):
    x = tb.asarray([1.5, 2.5]) * 2
    assert str(x) == "[3. 5.]"
    assert repr(x + 1) == "Tensor([4., 6.], dtype=float32)"
    assert (float(x[0] + 1), int(x[1]), bool(x[0] > 4), f"{x.sum():.2f}") == (4.0, 5, False, "8.00")
    assert np.asarray(x - 1).tolist() == (x - 1).tolist() == asyncio.run((x - 1).numpy_async()).tolist() == [2, 4]


@pytest.mark.parametrize("size", [4, 2000, 100_000])
def test_a_second_read_is_from_the_cache_and_each_caller_owns_its_array(client, size):
    x = tb.ones(size) + 1
    for tensor in (x, x[::2]):
        tensor.numpy()[:] = 0
        trips = client.stats().round_trips
        assert (tensor.numpy() == 2).all()
        assert client.stats().round_trips == trips
    x += 1
    assert (x.numpy() == 3).all()


@pytest.mark.parametrize("size", [4, 2**18])
@pytest.mark.parametrize("xp", [tb, tb.numpy])
def test_an_array_that_is_not_writeable_keeps_its_values(cpu, xp, size):
    x = xp.ones(size) + 1
    read = [x.numpy(writeable=False), asyncio.run(x.numpy_async(writeable=False)), x[::2].numpy(writeable=False)]
    assert size == 4 or np.shares_memory(*read[:2])
    for number in range(5):  # each would take the memory of an earlier result
        x[:] = number
        assert (x.numpy() == number).all()
    cpu.close()
    for array in read:
        assert array.size >= size // 2 and (array == 2).all()
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True


def test_asarray_has_its_copy_before_it_returns(client):
    ones = np.ones(262_144, "float32")
    with frozen(client.worker.pid):
        x = tb.asarray(ones)
        ones[:] = 0
    assert float(tb.sum(x)) == 262_144


@pytest.mark.parametrize("order", "CF")
def test_strided_host_arrays(client, order):
    whole = np.arange(16, dtype="float32").reshape(4, 4).copy(order)
    same(tb.asarray(whole[1:3, 1:3]) + 0, np.float32([[5, 6], [9, 10]]))
    same(tb.asarray(whole)[1:3, 1:3], np.float32([[5, 6], [9, 10]]))


def test_python_numbers_get_default_dtypes_and_arrays_keep_theirs(cpu):
    values = [1.5, [1, 2], [True], 1j, np.ones(2), np.float16(1), [np.float64(1)], np.ones(2, ">i2")]
    names = ["float32", "int64", "bool", "complex64", "float64", "float16", "float64", "int16"]
    assert [tb.asarray(value).numpy().dtype.name for value in values] == names


def test_threads_each_get_their_own_answers(client):
    def work(number):
        return [(tb.asarray([number]) + 1).tolist() for _ in range(200)]

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(work, range(8))) == [[[number + 1]] * 200 for number in range(8)]


def test_threads_can_share_pending_tensors(client):
    with ThreadPoolExecutor(4) as threads:
        for _ in range(50):
            shared = tb.ones(3000) * 2
            sums = threads.map(lambda n, shared=shared: float(tb.sum(shared + n)), range(4))
            assert list(sums) == [3000 * (2 + n) for n in range(4)]


def test_an_async_read_works_on_a_loop_without_add_reader(client):
    class Proactor(asyncio.SelectorEventLoop):
        def add_reader(self, *arguments):
            raise NotImplementedError

    async def read_all():
        return await asyncio.gather(*((tb.asarray([n]) + 1).numpy_async() for n in range(20)))

    with asyncio.Runner(loop_factory=Proactor) as runner:
        assert [array.item() for array in runner.run(read_all())] == list(range(1, 21))


def test_an_async_read_leaves_its_loop_free_and_can_be_cancelled(client):
    async def main():
        x = tb.asarray([1.0, 2.0]) + 1
        with frozen(pid):
            waiting = asyncio.ensure_future(x.numpy_async())
            assert not (await asyncio.wait([waiting], timeout=0.05))[0]
            waiting.cancel()
            with pytest.raises(tb.Timeout):
                await (x * 2).numpy_async(timeout=0.05)
        return await (x + 1).numpy_async()

    pid = client.worker.pid
    assert asyncio.run(main()).tolist() == [3, 4]


def test_a_late_reply_does_not_answer_the_next_request(client):
    slow = tb.asarray([7.0, 7.0]) * 3
    with frozen(client.worker.pid), pytest.raises(tb.Timeout, match=r"0\.05 s"):
        slow.numpy(timeout=0.05)
    same(tb.asarray([1.0, 2.0]) + 1, np.float32([2, 3]))
    same(slow, np.float32([21, 21]))


def test_large_results_are_sent_while_the_program_goes_on_recording(wgsl):
    x = tb.broadcast_to(tb.ones(2**11, dtype="int64") + 1, (2**11, 2**11))
    sums = [tb.sum(x * n, axis=1) for n in range(12)]
    assert 0 < wgsl.stats().dispatches < 12
    assert [int(total[0]) for total in sums] == [2**12 * n for n in range(12)]
    assert wgsl.memory().bytes < 2**20  # no product was stored


def test_host_arrays_as_people_have_them(client, tmp_path):
    a = np.arange(60_000, dtype="int32").reshape(200, 300)
    np.save(tmp_path / "a.npy", a)
    arrays = [np.load(tmp_path / "a.npy", mmap_mode="r"), a[::-3, 1::2], np.broadcast_to(a[0], (2, 300)), a[:0]]
    for value in [*arrays, a[0, 0], np.array(a[1, 1]), [a[0], a[1]], a.astype(">i4"), memoryview(a)]:
        same(tb.asarray(value) + 1, np.asarray(value) + 1)


def test_dlpack_in_both_directions(client):
    x = tb.from_dlpack(np.arange(6, dtype="float32").reshape(2, 3).T) + 1
    for options in ({}, {"device": "cpu", "copy": True}):
        assert np.from_dlpack(x, **options).tolist() == [[1, 4], [2, 5], [3, 6]]
    with pytest.raises(BufferError, match="without a copy"):
        np.from_dlpack(x, copy=False)


def test_a_repeated_small_read_follows_its_inputs_its_scalars_and_its_faults(pool, backend):
    """From its second time, the worker answers it on arrival."""
    with tb.connect(pool.address, backend=backend):
        held = tb.asarray([10, 20, 30])
        tb.eval(held)
        for turn, index in enumerate([0, 1, 2, 7, 1]):
            picked = tb.take(held, tb.asarray([index])) + turn
            if index > 2:
                with pytest.raises(IndexError):
                    picked.numpy()
            else:
                assert picked.tolist() == [10 * (index + 1) + turn]
