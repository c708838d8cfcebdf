"""The unit of batching and of waiting is a call, not a client."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same, sample
from support.crowd import is_waiting
from support.pools import frozen, kill, until

LENGTHS = [5, 9, 6, 14, 11, 7, 16, 8]


def request(n):
    return sample((n, 16), seed=n)


def expected(n):
    return np.cumsum(request(n) @ sample((16, 16)), axis=0)


@pytest.fixture(params=["published", "own"])
def model(request, client):
    weights = (
        tb.publish("process", sample((16, 16))) if request.param == "published" else tb.asarray(sample((16, 16)))
    )
    compiled = tb.compile(lambda x: tb.cumulative_sum(x @ weights, axis=0))
    for n in (3, 4, 4):
        compiled(sample((n, 16))).numpy()
    return compiled


def reads_under_way(client):
    return len(client._session.connection.worker.channel._answers)


def test_threads_calls_share_a_batch(client, model):
    with ThreadPoolExecutor(len(LENGTHS)) as threads, frozen(client.worker.pid):
        futures = [threads.submit(lambda n=n: model(request(n)).numpy()) for n in LENGTHS]
        until(lambda: reads_under_way(client) == len(LENGTHS))
    for future, n in zip(futures, LENGTHS):
        np.testing.assert_array_equal(future.result(), expected(n))
    assert client.stats().merged_calls >= len(LENGTHS) // 2


@pytest.mark.parametrize("recorded_first", [False, True])
def test_gathered_reads_share_a_batch(client, model, recorded_first):
    async def gather():
        calls = (model(request(n)) for n in LENGTHS)
        with frozen(pid):
            reads = [result.numpy_async() for result in (list(calls) if recorded_first else calls)]
            tb.backends()  # by then the client's I/O thread has sent them all
        return await asyncio.gather(*reads)

    pid = client.worker.pid
    for actual, n in zip(asyncio.run(gather()), LENGTHS):
        np.testing.assert_array_equal(actual, expected(n))
    assert client.stats().merged_calls >= len(LENGTHS) // 2


def test_the_calls_of_one_eval_share_a_batch(client, model):
    results = [model(request(n)) for n in LENGTHS]
    tb.eval(*results)
    assert client.stats().merged_calls >= len(LENGTHS) // 2
    for result, n in zip(results, LENGTHS):
        same(result, expected(n))


def test_more_reads_at_once_than_the_credit_allows_each_get_their_own_answer_or_error(client):
    table, pick = tb.publish("picked", np.arange(1000)), tb.compile(tb.take)

    async def gather():
        reads = [pick(table, np.full(2 + n % 3, n if n % 50 else 1000)).numpy_async() for n in range(300)]
        return await asyncio.gather(*reads, return_exceptions=True)

    for n, result in enumerate(asyncio.run(gather())):
        assert result.tolist() == [n] * (2 + n % 3) if n % 50 else isinstance(result, IndexError)


def test_reads_under_way_survive_their_worker(serve):
    async def gather():
        with frozen(pid):
            reads = [(tb.asarray([n]) * 2).numpy_async() for n in range(10)]
            kill(pid)
        return await asyncio.gather(*reads)

    with tb.connect(serve().address, backend="cpu") as client:
        pid = client.worker.pid
        assert [array.item() for array in asyncio.run(gather())] == list(range(0, 20, 2))


def slow(client):
    size = {"cpu": 512, "software": 64, "gpu": 4096}[client.backend]
    x = mean = tb.full((size, size), 1 / size) + 0
    for _ in range(250):
        x = x @ mean
    return x


@pytest.mark.parametrize("how", ["threads", "asyncio"])
@pytest.mark.long_only("no_threshold")
def test_a_quick_call_overtakes_its_own_clients_slow_one(client, how):
    tb.eval(slow(client), tb.ones(5000) + 1)
    long, finished = slow(client), []

    async def race():
        waiting = asyncio.ensure_future(long.numpy_async())
        waiting.add_done_callback(lambda _: finished.append("slow"))
        assert (await (tb.ones(5000) + 2).numpy_async())[0] == 3
        finished.append("quick")
        await waiting

    if how == "asyncio":
        asyncio.run(race())
    else:
        thread = threading.Thread(target=lambda: (tb.eval(long), finished.append("slow")))
        thread.start()
        until(lambda: is_waiting(client) or finished)
        assert (tb.ones(5000) + 2).numpy()[0] == 3
        finished.append("quick")
        thread.join()
    assert finished == ["quick", "slow"]


def test_a_large_read_that_waits_leaves_room_for_its_clients_other_calls(pool):
    async def race():
        rows = tb.broadcast_to(tb.asarray(0.5), (4096, 2**22))
        endless = asyncio.ensure_future((rows @ rows.T).numpy_async())
        assert (await (tb.ones(5000) + 2).numpy_async(timeout=20))[0] == 3
        assert endless.cancel()

    with tb.connect(pool.address, backend="cpu"):
        asyncio.run(race())


def test_a_program_that_fits_in_order_fits_when_its_calls_could_all_start(pool, backend):
    with tb.connect(pool.address, backend=backend, memory_limit="16MiB", recover=False):
        x = tb.ones(2**20) + 0
        middle = tb.compile(lambda x, n: tb.cumulative_sum(x * n)[2**19], batch=False)
        totals = [middle(x, np.array(n, "float32")) for n in range(12)]
        tb.eval(totals)
        assert list(map(float, totals)) == [n * (2**19 + 1) for n in range(12)]


def test_shared_memory_is_not_reused_while_a_slow_call_has_yet_to_read_it(cpu):
    values = sample((512, 512))
    result = slow(cpu)[0, 0] * 512 + tb.asarray(values)

    async def race():
        waiting = asyncio.ensure_future(result.numpy_async())
        while not waiting.done():
            await (tb.asarray(np.full_like(values, 99))[0, :2] + 1).numpy_async()
        return waiting.result()

    np.testing.assert_array_equal(asyncio.run(race()), values + 1)
