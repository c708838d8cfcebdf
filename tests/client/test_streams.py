"""The life of a stream of tokens: unread, dropped, timed out, on loops and threads, across crashes and forks."""

import asyncio
import gc
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorbroker as tb
from support.decoders import decoder, greedy
from support.pools import frozen, kill, output_of, run_python, start_python, status, until, with_startup
from support.scripted import scripted
from tensorbroker_protocol.messages import compute

pytestmark = pytest.mark.filterwarnings("error::tensorbroker.FallbackWarning")

PROMPT = [5, 17, 3, 60, 41]
SEEDED = {"temperature": 6, "seed": 4, "frequency_penalty": 0.3, "logprobs": True}
AHEAD = 64


async def collect(stream):
    return [token async for token in stream]


def ids(tokens):
    return [token.id for token in tokens]


def test_streams_at_different_positions_share_steps(usual):
    model = tb.onnx.load(source := decoder())
    cases = [(PROMPT, 30), (PROMPT[:3], 12), (list(range(40)), 25), ([9, 9], 30)]

    async def main():
        return await asyncio.gather(*(collect(tb.generate_async(model, *case)) for case in cases))

    assert asyncio.run(main()) == [greedy(source, *case) for case in cases]
    assert usual.stats().generated_tokens == sum(count for _, count in cases)
    assert usual.stats().round_trips == 0


def test_an_unread_stream_stops_gives_up_its_pages_and_goes_on_later(usual):
    tokens = tb.generate(tb.onnx.load(source := decoder()), PROMPT, AHEAD + 10)
    first = next(tokens)
    until(lambda: (stats := usual.stats()).generated_tokens >= AHEAD and not stats.cache_bytes)
    assert usual.stats().generated_tokens == AHEAD
    assert [first, *tokens] == greedy(source, PROMPT, AHEAD + 10)
    assert usual.stats().generated_tokens == AHEAD + 10


def closed(model):
    next(tokens := tb.generate(model, PROMPT, None))
    tokens.close()
    return tokens


def dropped(model):
    for _ in tb.generate(model, PROMPT, None):
        break


def collected(model):
    cycle = [tb.generate(model, PROMPT, None)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()


def cancelled(model):
    async def main():
        await anext(tokens := tb.generate_async(model, PROMPT, None))
        task = asyncio.ensure_future(collect(tokens))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return tokens

    loop = asyncio.new_event_loop()  # `asyncio.run` would close the stream itself
    try:
        return loop.run_until_complete(main())
    finally:
        loop.close()


def dropped_on_a_loop(model):
    async def main():
        async for _ in tb.generate_async(model, PROMPT, None):
            break

    asyncio.run(main())


@pytest.mark.parametrize("leave", [closed, dropped, collected, cancelled, dropped_on_a_loop])
def test_a_stream_that_is_left_is_stopped(cpu, leave, monkeypatch):
    monkeypatch.setattr("tensorbroker._session.streams.WINDOW", 10**4)  # so that nothing else would stop it
    _kept = leave(model := tb.onnx.load(scripted(range(64), context=10**4)))
    until(lambda: not cpu.stats().cache_bytes)
    assert cpu.stats().generated_tokens < 9000
    assert list(tb.generate(model, PROMPT, 2)) == [63, 63]


def test_streams_keep_no_model_once_they_are_over(cpu):
    model = weakref.ref(strong := tb.onnx.load(decoder()))
    list(tb.generate(strong, PROMPT, 2))
    dropped(strong)
    del strong
    assert model() is None


def test_more_streams_than_a_client_may_have_wait_their_turn(cpu, monkeypatch):
    model = tb.onnx.load(source := decoder())

    async def main():
        streams = [tb.generate_async(model, [n % 7], 2) for n in range(compute.MAX_STREAMS + 50)]
        with frozen(cpu.worker.pid):
            tasks = [asyncio.ensure_future(collect(stream)) for stream in streams]
            await asyncio.sleep(0)
        return await asyncio.gather(*tasks)

    expected = [greedy(source, [n], 2) for n in range(7)]
    assert list(tb.generate(model, [0], 2)) == expected[0]
    assert asyncio.run(main()) == [expected[n % 7] for n in range(compute.MAX_STREAMS + 50)]
    # One thread that reads them in turn must not wait for a place that an unread stream holds.
    monkeypatch.setattr(compute, "MAX_STREAMS", 2)
    in_turn = zip(*[tb.generate(model, PROMPT, AHEAD + 5) for _ in range(3)])
    assert list(in_turn) == [(token,) * 3 for token in greedy(source, PROMPT, AHEAD + 5)]


def test_threads_loops_and_calls_share_one_client(cpu):
    model = tb.onnx.load(decoder())
    expected = ids(tb.generate(model, PROMPT, 100, **SEEDED))
    ways = [
        lambda: ids(tb.generate(model, PROMPT, 100, **SEEDED)),
        lambda: ids(asyncio.run(collect(tb.generate_async(model, PROMPT, 100, **SEEDED)))),
        lambda: [int(tb.asarray(token.id) + 0) for token in tb.generate(model, PROMPT, 100, **SEEDED)],
    ]
    with ThreadPoolExecutor(9) as threads:
        assert list(threads.map(lambda way: way(), ways * 3)) == [expected] * 9


def test_a_timeout_is_for_the_whole_stream(cpu):
    model, pid = tb.onnx.load(source := decoder()), cpu.worker.pid
    expected = greedy(source, PROMPT, 4)
    assert list(tb.generate(model, PROMPT, 4, timeout=60)) == expected
    with frozen(pid):
        with pytest.raises(tb.Timeout, match=r"within 0\.1 s"):
            next(tb.generate(model, PROMPT, timeout=0.1))
        with pytest.raises(tb.Timeout, match=r"within 0\.1 s"):
            asyncio.run(collect(tb.generate_async(model, PROMPT, timeout=0.1)))
    with pytest.raises(tb.Timeout):  # each token comes in time, and a slow reader uses it up
        for _ in tb.generate(model, PROMPT, None, timeout=0.2):
            threading.Event().wait(0.002)
    until(lambda: not cpu.stats().cache_bytes)
    assert list(tb.generate(model, PROMPT, 4)) == expected


def test_closing_a_client_ends_its_streams(pool):
    with tb.connect(pool.address, backend="cpu") as client, ThreadPoolExecutor() as threads:
        model = tb.onnx.load(decoder())
        next(paused := tb.generate(model, PROMPT, None))
        until(lambda: client.stats().generated_tokens == AHEAD)
        with frozen(client.worker.pid):
            ways = [
                lambda: list(tb.generate(model, PROMPT)),
                lambda: asyncio.run(collect(tb.generate_async(model, [1]))),
            ]
            waiting = [threads.submit(way) for way in ways]
            until(lambda: len(client._session.streams._open) == 2)
            client.close()
            assert [type(each.exception(30)) for each in waiting] == [tb.Disposed] * 2
        with pytest.raises(tb.Disposed):
            list(paused)
    until(lambda: not [thread for thread in threading.enumerate() if thread.name.startswith("tensorbroker s")])


@pytest.mark.long_only("on_torch")
def test_streams_go_on_across_a_killed_worker(backend, serve, monkeypatch):
    monkeypatch.setattr("tensorbroker._session.streams.WINDOW", ahead := 8)  # so that short texts pause too
    with tb.connect(serve().address, backend=backend) as client:
        model, pid, count = tb.onnx.load(source := decoder()), client.worker.pid, 2 * ahead
        expected = list(tb.generate(model, PROMPT, count, **SEEDED))
        first = next(paused := tb.generate(model, PROMPT, count))
        until(lambda: client.stats().generated_tokens == count + ahead)

        async def main():
            seeded, unseeded = (tb.generate_async(model, PROMPT, count, **SEEDED | {"seed": x}) for x in (4, None))
            firsts = await asyncio.gather(anext(seeded), anext(unseeded))
            kill(pid)
            rests = await asyncio.gather(collect(seeded), collect(unseeded))
            return [[first, *rest] for first, rest in zip(firsts, rests)]

        seeded, unseeded = asyncio.run(main())
        assert ids(seeded) == ids(expected) and len(unseeded) == count
        assert [x.logprob for x in seeded] == pytest.approx([x.logprob for x in expected], abs=1e-2)
        assert [first, *paused] == greedy(source, PROMPT, count)
        assert client.stats().recoveries == 1


@pytest.mark.parametrize("fatal", ["stop - past > 1", "stop - past == 1"], ids=["its prompt", "its decoding"])
def test_a_stream_that_kills_workers_fails_alone(serve, folder, fatal):
    poison = f"""
    from tensorbroker_worker.scheduling.sequences.steps import Steps
    def start(self, step, *rest, usual=Steps.start):
        for sequence, past, stop in zip(step.sequences, step.pasts, step.stops):
            if sequence.sampling.seed == 13 and {fatal}:
                os._exit(1)
        return usual(self, step, *rest)
    Steps.start = start"""
    address = serve("--no-gpu", env=with_startup(folder, "serve", poison)).address
    with tb.connect(address, backend="cpu"):
        model = tb.onnx.load(source := decoder())

        async def main():
            streams = [tb.generate_async(model, PROMPT, 40, seed=seed) for seed in (1, 13, 2)]
            return await asyncio.gather(*map(collect, streams), return_exceptions=True)

        before, error, after = asyncio.run(main())
        assert isinstance(error, tb.WorkerLost) and "killed a worker while it ran alone" in str(error)
        assert before == after == greedy(source, PROMPT, 40)
    assert status(address).workers[0].restarts == 2


@pytest.fixture
def published(cpu):
    tb.publish("streaming", tb.onnx.load(decoder()))
    yield
    tb.unpublish("streaming")


def test_parent_and_child_each_go_on_with_a_stream_that_has_no_seed(pool, published):
    code = """
        client = tb.connect(sys.argv[1], backend="cpu")
        tokens, unread = (tb.generate(tb.lookup("streaming"), [5], 150, temperature=6) for _ in range(2))
        next(tokens), next(unread)
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        print(*tokens)
        assert child or client.stats().generated_tokens <= 149
    """
    childs, parents = run_python(code, pool.address).splitlines()
    assert childs == parents and len(parents.split()) == 149


def test_ctrl_c_costs_only_the_stream_that_it_meets(pool, published):
    code = """
        import select, signal
        client, armed, met = tb.connect(sys.argv[1], backend="cpu"), False, 0
        signal.signal(signal.SIGINT, lambda *_: signal.default_int_handler(0, None) if armed else None)
        sys.unraisablehook = lambda _: None
        expected = list(tb.generate(model := tb.lookup("streaming"), [5], 80))
        first = next(other := tb.generate(model, [5], 80))
        print()
        while met < 30:
            try:
                armed = True
                assert list(tb.generate(model, [5], 5)) == expected[:5]
                armed = False
            except KeyboardInterrupt:
                armed, met = False, met + 1
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        print([first, *other] == expected, client.stats().recoveries)
    """
    (process := start_python(code, pool.address)).stdout.readline()
    until(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
    assert output_of(process) == "True 0"
