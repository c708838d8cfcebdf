"""No call blocks an event loop, whatever the load or the pool's state.

A call that waited for a frozen worker would never return, or would raise Timeout on the wrong line.
"""

import asyncio
import contextlib
import gc
import queue
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest

import tensorbroker as tb
from support.arrays import same, sample
from support.decoders import decoder, greedy
from support.pools import frozen, is_gone, kill, run_python, until, with_startup
from tensorbroker._graph.origins import HostData
from tensorbroker._session import shared_memory
from tensorbroker._session.alarms import Alarms
from tensorbroker_protocol.messages import compute

IN_FLIGHT = compute.CREDIT_BYTES // compute.CALL_COST
double, add = tb.compile(lambda x: x * 2), tb.compile(lambda x, y: x + y)


def long_chain(n, own):
    x = tb.asarray([n])
    for _ in range(300):  # past the depth at which ops are sent
        x = x + 1
    return x


# Each makes a tensor whose first element is 2 * n + 300.
KINDS = {
    "stateless": lambda n, own: double(np.array([n + 150])),
    "on a private tensor": lambda n, own: add(np.array([2 * n]), own),
    "dependent": lambda n, own: add(double(double(np.array([0]))), add(np.array([2 * n]), own)),
    "large": lambda n, own: double(np.full(2**15, n + 150)),
    "eager": lambda n, own: tb.asarray([n]) * 2 + own,
    "a long chain": lambda n, own: long_chain(2 * n, own),
    "an upload": lambda n, own: (tb.asarray(np.full(2**15, 2 * n)) + own)[:1],
}


def channel(client):
    return client._session.connection.worker.channel


@pytest.fixture
def patient(pool):
    """A wait that blocks ends in an error, and does not hang the test."""
    with tb.connect(pool.address, backend="cpu", timeout=20) as client:
        yield client


@pytest.mark.parametrize("kind", KINDS)
def test_calls_to_a_frozen_worker_time_out_while_the_loop_goes_on(patient, kind):
    make, count = KINDS[kind], IN_FLIGHT + 50
    tb.eval(own := tb.asarray([300]))

    async def call(n):
        tensor = make(n, own)
        with pytest.raises(tb.Timeout, match=r"0\.2 s"):
            await tensor.numpy_async(timeout=0.2)
        return tensor

    async def main():
        with frozen(pid):
            tensors = await asyncio.gather(*map(call, range(count)))
        return await asyncio.gather(*[tensor.numpy_async() for tensor in tensors])

    pid = patient.worker.pid
    assert [array[0] for array in asyncio.run(main())] == [2 * n + 300 for n in range(count)]
    assert patient.stats().recoveries == 0


@pytest.mark.parametrize("has_shared_memory", [True, False])
def test_many_tasks_may_upload_more_in_one_turn_than_synchronous_code_may(patient, has_shared_memory):
    async def call(n):
        total = tb.asarray(np.full(2**18, n, "int32")).max()
        await asyncio.sleep(0)
        return total.numpy_async()

    async def main():
        with frozen(pid):
            reads = await asyncio.gather(*map(call, range(200)))
        return await asyncio.gather(*reads)

    pid = patient.worker.pid
    patient._session.connection.segments.enabled = channel(patient).shared_memory = has_shared_memory
    assert [int(array) for array in asyncio.run(main())] == list(range(200))


def test_calls_time_out_while_the_pool_is_away_and_are_answered_once_it_is_back(serve):
    pool = serve("--no-gpu")

    async def main():
        reads = [make(1, own).numpy_async(timeout=0.2) for make in KINDS.values()]
        waiting = [make(2, own).numpy_async() for make in KINDS.values()]
        assert {type(error) for error in await asyncio.gather(*reads, return_exceptions=True)} == {tb.Timeout}
        await asyncio.to_thread(pool.start)
        return await asyncio.gather(*waiting)

    with tb.connect(pool.address, backend="cpu") as client:
        tb.eval(own := tb.asarray([300]))
        pid = client.worker.pid
        pool.kill()
        until(lambda: is_gone(pid))
        assert [array[0] for array in asyncio.run(main())] == [304] * len(KINDS)


def test_every_waiting_call_hears_that_the_pool_is_gone_for_good(serve, monkeypatch):
    monkeypatch.setattr("tensorbroker._session.lease.RETURN_SECONDS", 0.2)

    async def main():
        return await asyncio.gather(*[double(sample(2)).numpy_async() for _ in range(500)], return_exceptions=True)

    with tb.connect((pool := serve("--no-gpu")).address, backend="cpu") as client:
        pid = client.worker.pid
        pool.kill()
        until(lambda: is_gone(pid))
        assert {type(error) for error in asyncio.run(main())} == {tb.WorkerLost}


def test_closing_a_client_ends_its_waiting_calls(patient):
    async def main():
        with frozen(pid):
            reads = [double(sample(2)).numpy_async() for _ in range(2 * IN_FLIGHT)]
            await asyncio.to_thread(patient.close)
            return await asyncio.gather(*reads, return_exceptions=True)

    pid = patient.worker.pid
    assert {type(error) for error in asyncio.run(main())} == {tb.Disposed}


def test_a_thread_that_waits_for_credit_does_not_hold_up_the_loop(patient):
    def produce():
        x = tb.zeros(1)
        for _ in range(5000):
            x = add(x, np.ones(1, "float32"))
        totals.append(x.item())

    async def main():
        for make in KINDS.values():
            with pytest.raises(tb.Timeout, match=r"0\.01 s"):
                await make(1, own).numpy_async(timeout=0.01)

    tb.eval(own := tb.asarray([300]))
    totals, producer = [], threading.Thread(target=produce)
    with frozen(patient.worker.pid):
        producer.start()
        until(lambda: not channel(patient).has_credit())
        asyncio.run(main())
    producer.join()
    assert totals == [5000]


def test_any_number_of_calls_may_wait_and_they_go_out_together(cpu, monkeypatch):
    count, messages, encode = 30_000, [], compute.TO_WORKER.encode
    monkeypatch.setattr(compute.TO_WORKER, "encode", lambda records: messages.append(1) or encode(records))

    async def main():
        with frozen(pid):
            reads = [double(np.array([n])).numpy_async() for n in range(count)]
        return await asyncio.gather(*reads)

    pid = cpu.worker.pid
    assert [array[0] for array in asyncio.run(main())] == list(range(0, 2 * count, 2))
    assert len(messages) < count // 8


def test_a_loop_sends_its_calls_itself_and_some_before_its_turn_ends(cpu, monkeypatch):
    senders, encode = [], compute.TO_WORKER.encode

    def noting(records):
        senders.extend([threading.current_thread() for record in records if type(record) is compute.Call])
        return encode(records)

    async def main():
        reads = [double(np.array([n])).numpy_async() for n in range(40)]
        assert 1 < len(senders) < 40
        return await asyncio.gather(*reads)

    double(np.array([0])).numpy()
    cpu._session.background.stop()
    monkeypatch.setattr(compute.TO_WORKER, "encode", noting)
    assert [array[0] for array in asyncio.run(main())] == list(range(0, 80, 2))
    assert senders == [threading.current_thread()] * 40


def test_a_loop_that_spins_takes_its_answers_itself(cpu, monkeypatch):
    async def main():
        return [(await double(np.array([n])).numpy_async())[0] for n in range(20)]

    double(np.array([0])).numpy()
    cpu._session.background.stop()
    monkeypatch.setattr(type(channel(cpu)), "spin_seconds", 60)
    monkeypatch.setattr(asyncio.SelectorEventLoop, "call_soon_threadsafe", lambda *_: pytest.fail("by a thread"))
    assert asyncio.run(asyncio.wait_for(main(), 30)) == list(range(0, 40, 2))


@pytest.mark.parametrize("is_closed", [False, True])
def test_reads_end_although_the_loop_that_started_them_has_stopped(patient, is_closed):
    def start():
        reads.extend([double(np.array([n])).numpy_async() for n in range(5)])
        loop.stop()

    async def finish():
        return await asyncio.gather(*reads, return_exceptions=True)

    reads, loop = [], asyncio.new_event_loop()
    with frozen(patient.worker.pid):
        loop.call_soon(start)
        loop.run_forever()
        loop.close()
        if is_closed:
            patient.close()
    if is_closed:
        assert {type(error) for error in asyncio.run(finish())} == {tb.Disposed}
    else:
        assert [array[0] for array in asyncio.run(finish())] == [0, 2, 4, 6, 8]


def test_several_loops_and_threads_share_a_client(patient):
    async def task(first):
        return [(await double(np.array([n])).numpy_async())[0] for n in range(first, first + 100)]

    async def tasks(first):
        return np.concatenate(await asyncio.gather(*[task(first + 100 * n) for n in range(5)]))

    def work(number):
        if number % 3:
            return asyncio.run(tasks(500 * number))
        return [double(np.array([n])).item() for n in range(500 * number, 500 * number + 500)]

    with ThreadPoolExecutor(6) as threads:
        assert np.concatenate(list(threads.map(work, range(6)))).tolist() == list(range(0, 6000, 2))


def test_each_call_times_out_at_its_own_time_whatever_becomes_of_the_others(patient):
    async def timed(seconds):
        started = time.monotonic()
        with pytest.raises(tb.Timeout):
            await double(sample(2)).numpy_async(timeout=seconds)
        return time.monotonic() - started

    async def main():
        with frozen(pid):
            tasks = [asyncio.ensure_future(timed(seconds)) for seconds in limits for _ in range(2)]
            patient_read = asyncio.ensure_future(double(sample(2)).numpy_async(timeout=1e308))
            await asyncio.sleep(0)
            for task in tasks[::2]:
                task.cancel()
            taken = await asyncio.gather(*tasks[1::2])
        return taken, await patient_read

    limits, pid = [0.05, 0.05, 0.051, 0.2, 0.1], patient.worker.pid
    double(sample(2)).numpy()
    taken, answer = asyncio.run(main())
    assert np.all(np.greater_equal(taken, limits))
    np.testing.assert_array_equal(answer, sample(2) * 2)


def test_a_waiting_call_leaves_few_objects_to_the_garbage_collector(patient):
    async def objects_for_each(wait):
        gc.collect()
        before, tasks = len(gc.get_objects()), [asyncio.ensure_future(wait()) for _ in range(4000)]
        await asyncio.sleep(0)
        gc.collect()
        count = len(gc.get_objects()) - before
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        return count / len(tasks)

    async def nothing():
        await asyncio.get_running_loop().create_future()

    async def call():
        await double(np.ones(2)).numpy_async(timeout=60)

    double(np.ones(2)).numpy()
    with frozen(patient.worker.pid):
        assert asyncio.run(objects_for_each(call)) - asyncio.run(objects_for_each(nothing)) < 10


def test_under_overload_the_calls_with_most_time_left_go_first(cpu, monkeypatch):
    sent, encode, now = [], compute.TO_WORKER.encode, [0.0]

    def noting(records):
        sent.extend([record.timeout for record in records if type(record) is compute.Call and record.timeout])
        return encode(records)

    async def main():
        with frozen(pid):
            reads = [double(sample(2)).numpy_async() for _ in range(IN_FLIGHT)]
            until(lambda: not channel(cpu).has_credit())
            reads += [double(sample(2)).numpy_async(timeout=seconds) for seconds in (150, 160, 1000, 500, 600)]
            now[0] = 100
        await asyncio.gather(*reads)

    pid = cpu.worker.pid
    monkeypatch.setattr(compute.TO_WORKER, "encode", noting)
    monkeypatch.setattr("tensorbroker._transport.deadline.monotonic", lambda: now[0])
    asyncio.run(main())
    assert sent == [900, 500, 400, 60, 50]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_that_the_worker_finds_too_late_is_not_sent_again(cpu, monkeypatch, is_async):
    double(sample(2)).numpy()
    monkeypatch.setattr("tensorbroker._transport.deadline.Deadline.left", lambda self: 1e-9)
    before, y = channel(cpu).sent, double(sample(2))
    with pytest.raises(tb.Timeout, match="too busy"):
        if is_async:
            monkeypatch.setattr(Alarms, "add", lambda *_: None)
            asyncio.run(y.numpy_async(timeout=60))
        else:
            y.numpy(timeout=60)
    assert channel(cpu).sent == before + 1


@pytest.mark.parametrize("recover", [True, False])
def test_a_long_chain_of_calls_may_wait(pool, recover):
    async def main():
        x = tb.zeros(1)
        with frozen(pid):
            for _ in range(10_000):
                x = add(x, np.ones(1, "float32"))
            read = x.numpy_async()
        return await read

    with tb.connect(pool.address, backend="cpu", timeout=60, recover=recover) as client:
        pid = client.worker.pid
        assert asyncio.run(main()).tolist() == [10_000]


def test_work_that_a_loop_never_reads_is_still_done(cpu):
    async def main():
        x = tb.zeros(1)
        with frozen(pid):
            for _ in range(5000):
                x = add(x, np.ones(1, "float32"))
            x = add(x, np.ones((2**15, 1), "float32"))
        return x

    pid = cpu.worker.pid
    x = asyncio.run(main())
    until(lambda: x._node.origin)
    assert set(x.numpy().ravel()) == {5001}


def test_work_that_a_loop_never_reads_goes_to_the_next_worker(serve):
    async def main():
        return add(double(np.ones(2**15)), np.ones(1))

    with tb.connect(serve("--no-gpu").address, backend="cpu") as client:
        kill(client.worker.pid)
        channel(client).broken = True
        x = asyncio.run(main())
        until(lambda: x._node.origin)
        assert set(x.numpy()) == {3}


def test_a_forked_childs_first_call_does_not_wait_for_its_lease(serve):
    code = """
    import asyncio, signal
    tb.connect(sys.argv[1], backend="cpu", timeout=20)
    weights, own = tb.publish("w", np.full(2**15, 2)), tb.ones(1, dtype="int64") + 1
    scale = tb.compile(lambda x, y: x * weights * y)
    async def main():
        os.kill(int(sys.argv[2]), signal.SIGSTOP)
        try:
            y = scale(np.ones(2**15, "int64"), own)
            print(type((await asyncio.gather(y.numpy_async(timeout=0.1), return_exceptions=True))[0]).__name__)
        finally:
            os.kill(int(sys.argv[2]), signal.SIGCONT)
        print(*set(await y.numpy_async()))
    asyncio.run(scale(np.ones(2**15, "int64"), own).numpy_async())
    if not os.fork():
        asyncio.run(main())
        os._exit(0)
    os.wait()
    """
    pool = serve("--no-gpu")
    assert run_python(code, pool.address, pool.process.pid).split() == ["Timeout", "4"]


@pytest.mark.parametrize("step", [add, lambda x, batch: x + batch], ids=["compiled", "eager"])
def test_synchronous_code_inside_a_loop_still_waits_so_its_memory_is_bounded(serve, step):
    async def cell():
        x = tb.zeros(30_000)
        for _ in range(6000):  # 720 MB of inputs
            x = step(x, np.ones(30_000, "float32"))
        return x

    with tb.connect(serve("--no-gpu").address, backend="cpu") as client:
        tracemalloc.start()
        x = asyncio.run(cell())
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 400e6
        tb.eval(x)
        kill(client.worker.pid)
        same(x, np.full(30_000, 6000, "float32"))


@pytest.mark.parametrize(
    ("step", "size"),
    [(add, 2**18), (lambda x, batch: double(x + batch), 30_000)],
    ids=["a call", "an op and a call"],
)
def test_synchronous_code_inside_a_loop_waits_for_a_frozen_worker(pool, step, size):
    async def cell():
        x = tb.zeros(size)
        for _ in range(100 * 2**20 // size):  # 400 MiB of inputs
            x = step(x, np.ones(size, "float32"))

    with tb.connect(pool.address, backend="cpu", timeout=0.5) as client:
        with frozen(client.worker.pid), pytest.raises(tb.Timeout):
            asyncio.run(cell())
        until(lambda: not (client._session.sender._deferred or channel(client).unsettled))
        assert client.stats().recoveries == 0


def test_a_first_call_on_a_thread_leaves_the_loop_serving(patient):
    entered, released = threading.Event(), threading.Event()

    @tb.compile
    def slow(x):
        if x.ndim == 2:
            entered.set()
            released.wait(30)
        return x + 1

    async def main():
        first = asyncio.ensure_future(asyncio.to_thread(lambda: slow(np.ones((1, 1))).numpy()))
        await asyncio.to_thread(entered.wait)
        served = [await function(np.ones(n)).numpy_async() for function in (double, slow) for n in (2, 9)]
        assert not first.done()
        released.set()
        return [*served, await first]

    for n in (2, 3):
        slow(np.ones(n)).numpy()
    assert {value for array in asyncio.run(main()) for value in array.flat} == {2}


def test_streams_and_lookups_time_out_while_the_loop_goes_on(serve):
    async def collect():
        return [token async for token in tb.generate_async(model, [5, 17, 3], 4)]

    async def main():
        with frozen(pid), frozen(pool.process.pid):
            tasks = [start() for start in (lambda: tb.lookup_async("absent"), collect) for _ in range(200)]
            return await asyncio.gather(*tasks, return_exceptions=True)

    with tb.connect((pool := serve("--no-gpu")).address, backend="cpu", timeout=2) as client:
        model, pid = tb.onnx.load(source := decoder()), client.worker.pid
        assert {type(error) for error in asyncio.run(main())} == {tb.Timeout}
        assert asyncio.run(collect()) == greedy(source, [5, 17, 3], 4)


def test_work_that_kills_workers_fails_only_its_own_read(serve, folder):
    async def main():
        healthy = tb.ones(3) + 1
        return await asyncio.gather(
            tb.atanh(healthy).numpy_async(), double(sample(2)).numpy_async(), return_exceptions=True
        )

    poison = "import numpy; numpy.atanh = lambda x: os._exit(1)"
    with tb.connect(serve("--no-gpu", env=with_startup(folder, "serve", poison)).address, backend="cpu"):
        fatal, innocent = asyncio.run(main())
    assert isinstance(fatal, tb.WorkerLost) and "killed a worker" in str(fatal)
    np.testing.assert_array_equal(innocent, sample(2) * 2)


@pytest.mark.parametrize("first_gives_up", [False, True])
def test_reads_of_a_calls_several_results_share_one_run(cpu, monkeypatch, first_gives_up):
    several, sent, encode = tb.compile(lambda x: [x * n for n in range(4)]), [], compute.TO_WORKER.encode

    async def main():
        with frozen(pid):
            results = several(np.array([3]))
            first = results[0].numpy_async(timeout=0.1 if first_gives_up else None)
            reads = [result.numpy_async() for result in results]
            until(lambda: not cpu._session.async_reads._waiting)
            if first_gives_up:
                with pytest.raises(tb.Timeout):
                    await first
        if not first_gives_up:
            await first
        return await asyncio.gather(*reads)

    pid = cpu.worker.pid
    monkeypatch.setattr(compute.TO_WORKER, "encode", lambda records: sent.extend(records) or encode(records))
    assert [array[0] for array in asyncio.run(main())] == [0, 3, 6, 9]
    assert sum(type(record) in (compute.Call, compute.Run) for record in sent) == 1 + first_gives_up


def test_a_large_result_is_made_room_for_and_copied_off_the_loop(patient, monkeypatch):
    entered, released, copiers = threading.Event(), threading.Event(), []
    make, copy = shared_memory.Segment, HostData.copy

    def slowly(size):
        if size >= 2**23:
            entered.set()
            assert released.wait(10)
        return make(size)

    async def main():
        large = add(np.ones((2**10, 1)), np.ones(2**10))
        read = large.numpy_async()
        await asyncio.to_thread(entered.wait)
        other = double(np.ones(2**15))  # whose input needs a segment too
        released.set()
        return await read, await large.numpy_async(), await other.numpy_async()

    monkeypatch.setattr(shared_memory, "Segment", slowly)
    monkeypatch.setattr(HostData, "copy", lambda data: copiers.append(threading.current_thread()) or copy(data))
    assert [np.unique(array).tolist() for array in asyncio.run(main())] == [[2]] * 3
    assert len(copiers) == 3 and threading.current_thread() not in copiers


def test_a_read_that_times_out_between_two_attempts_does_not_cost_the_lease(pool, monkeypatch):
    def freezing(records):
        if any(type(record) is compute.Purge for record in records):
            stack.enter_context(frozen(pid))
            now[0] = 100
        return encode(records)

    async def main():
        with stack, pytest.raises(tb.Timeout):
            await add(tb.ones((2**10, 1)), np.ones(2**10, "float32")).numpy_async(timeout=1)

    now, stack, encode = [0], contextlib.ExitStack(), compute.TO_WORKER.encode
    with tb.connect(pool.address, backend="cpu", memory_limit="1MiB") as client:
        pid = client.worker.pid
        monkeypatch.setattr(compute.TO_WORKER, "encode", freezing)
        monkeypatch.setattr("tensorbroker._transport.deadline.monotonic", lambda: now[0])
        asyncio.run(main())
        assert client.stats().recoveries == 0


def test_any_number_of_a_sessions_runs_may_wait_on_a_few_threads(patient):
    text = '<ir_version: 10, opset_import: ["": 20]> m (int64[1] x) => (int64[1] y) { y = Neg(x) }'
    session, answers = tb.onnx.InferenceSession(onnx.parser.parse_model(text).SerializeToString()), queue.Queue()

    async def main():
        for n in range(300):
            session.run_async(None, {"x": np.array([n])}, lambda y, n, error: answers.put((n, y[0][0], error)), n)

    before = threading.active_count()
    with frozen(patient.worker.pid):
        asyncio.run(main())
        assert threading.active_count() - before <= 64
    assert sorted(answers.get(timeout=60) for _ in range(300)) == [(n, -n, "") for n in range(300)]
