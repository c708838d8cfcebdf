"""One client's stateless calls and streams on several workers. A frozen worker shows which work went elsewhere."""

import asyncio
import gc
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest

import tensorbroker as tb
from support.decoders import decoder, greedy
from support.network import Team, ready_at
from support.pools import frozen, kill, run_python, served_address, status, until, with_startup
from support.text_models import PROSE, embeddings, text_model
from tensorbroker_protocol.host import linux

pytestmark = pytest.mark.filterwarnings("error::tensorbroker.FallbackWarning", "error::RuntimeWarning")

WEIGHTS = np.arange(64, dtype="float32").reshape(8, 8)


def same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


@pytest.fixture(scope="module")
def three(private_home):
    with served_address("--no-gpu", "--cpu-workers", "3") as address:
        yield address


@pytest.fixture
def client(three):
    until(lambda: len(pids(three)) == 3 and not status(three).clients)
    with tb.connect(three, backend="cpu", timeout=30) as connected:
        yield connected


def pids(address):
    return {worker.pid for worker in status(address).workers if worker.state == "ready"}


def leased(address):
    return sorted(client.worker for client in status(address).clients)


def product(weights=WEIGHTS):
    published = tb.publish("w", weights)
    return tb.compile(lambda x: x @ published)


def rows(number, count=1):
    return np.full((count, 8), number, "float32")


def together(function, count, size=1):
    async def calls():
        return await asyncio.gather(*[function(rows(n, size)).numpy_async() for n in range(count)])

    same(np.stack(asyncio.run(calls())), np.stack([rows(n, size) @ WEIGHTS for n in range(count)]))


def answered_without(pid, function, count, expected, size=1):
    """Of `count` calls at once, so many end while this worker stands still, and the rest afterwards."""

    async def calls():
        with frozen(pid):
            tasks = [asyncio.create_task(function(rows(n, size)).numpy_async()) for n in range(count)]
            finished = asyncio.as_completed(tasks)
            for _ in range(expected):
                await next(finished)
            assert sum(task.done() for task in tasks) == expected
        for rest in finished:
            await rest
        return [task.result() for task in tasks]

    same(np.stack(asyncio.run(calls())), np.stack([rows(n, size) @ WEIGHTS for n in range(count)]))


@pytest.mark.parametrize("size", [1, 10_000], ids=["small", "in_shared_memory"])
def test_a_loops_first_calls_are_divided_evenly(client, three, size):
    answered_without(client.worker.pid, product(), 9, 6, size)
    assert leased(three) == ["cpu0", "cpu1", "cpu2"]
    assert (client.stats().round_trips, client.stats().recoveries) == (9, 0)


def test_threads_pass_over_a_worker_that_has_their_work_outstanding(client):
    function, home = product(), client.worker.pid
    with ThreadPoolExecutor(1) as threads, frozen(home):
        stuck = threads.submit(lambda: function(rows(1)).numpy())
        until(lambda: client._session.connection.worker.channel.reads)
        for number in range(5):
            same(function(rows(number)), rows(number) @ WEIGHTS)
        assert not stuck.done()
    same(stuck.result(), rows(1) @ WEIGHTS)


def test_calls_that_are_made_before_any_is_read_are_divided_and_run_once(client):
    published = tb.publish("w", WEIGHTS)
    function = tb.compile(lambda x: (x @ published, x + 1))
    with frozen(client.worker.pid):
        results = [function(rows(n, 5000)) for n in range(6)]
        for n in (1, 2):
            same(results[n][1], rows(n, 5000) + 1)
    same(tb.concat([first for first, _ in results]), np.concat([rows(n, 5000) @ WEIGHTS for n in range(6)]))
    # The join has fetched the first outputs of those two, where it might have had the home compute them.
    home, *further = [load.route.reader.round_trips for load in client._session.routes.loads]
    assert (home, sum(further) >= 4) == (1, True)


def test_an_op_may_read_a_result_that_is_on_another_worker(client):
    function = product()
    results = [function(rows(n)) for n in range(6)]
    again = [function(result) for result in results]
    results[1] += 1
    same(asyncio.run(tb.stack(again).numpy_async()), np.stack([rows(n) @ WEIGHTS @ WEIGHTS for n in range(6)]))
    same(results[1], rows(1) @ WEIGHTS + 1)


def test_the_chunks_of_a_list_of_texts_use_every_worker(client, three):
    texts = [" ".join(PROSE.split()[: 1 + n % 12]) for n in range(60)]
    np.testing.assert_allclose(tb.text.embed(text_model(), texts), embeddings(texts), rtol=1e-4, atol=1e-5)
    assert len(leased(three)) == 3


def test_a_lone_caller_and_held_tensors_stay_on_one_worker(client, three):
    function, model = product(), tb.onnx.load(decoder())
    for number in range(5):
        same(function(function(rows(number))), rows(number) @ WEIGHTS @ WEIGHTS)
        tb.eval(kept := function(rows(number)))
        together(function, 1, 10_000)
    prompt = list(range(40))
    list(tb.generate(model, prompt + list(tb.generate(model, prompt, 3)), 3))
    assert client.stats().reused_tokens >= 32
    held = [tb.asarray(rows(n)) for n in range(6)]
    same(tb.stack([function(x) for x in [*held, kept]])[:6], np.stack([rows(n) @ WEIGHTS for n in range(6)]))
    assert len(leased(three)) == 1


def test_streams_are_divided_and_a_next_turn_goes_where_its_prefix_is(client, three):
    model = tb.onnx.load(source := decoder())
    prompts = [[n] * 40 for n in range(3)]
    streams = [tb.generate(model, prompt, 4) for prompt in prompts]
    texts = [[next(stream)] for stream in streams]
    assert len(leased(three)) == 3
    assert [text + list(rest) for text, rest in zip(texts, streams)] == [greedy(source, p, 4) for p in prompts]
    assert list(tb.generate(model, [*prompts[2], 1], 2)) == greedy(source, [*prompts[2], 1], 2)
    assert (client.stats().generated_tokens, client.stats().reused_tokens) == (14, 32)


@pytest.mark.parametrize("dies", ["home", "another"])
def test_a_dead_workers_calls_and_streams_go_on_and_its_successor_is_used(client, three, dies):
    function, model = product(), tb.onnx.load(source := decoder())
    streams = [tb.generate(model, [n], 70) for n in range(3)]
    texts = [[next(stream)] for stream in streams]
    before = pids(three)
    victim = client.worker.pid if dies == "home" else min(before - {client.worker.pid})

    async def calls():
        with frozen(victim):
            reads = asyncio.gather(*[function(rows(n)).numpy_async() for n in range(9)])
            kill(victim)
        return await reads

    same(np.stack(asyncio.run(calls())), np.stack([rows(n) @ WEIGHTS for n in range(9)]))
    assert [text + list(rest) for text, rest in zip(texts, streams)] == [greedy(source, [n], 70) for n in range(3)]
    assert client.stats().recoveries == 1
    until(lambda: together(function, 9) or leased(three) == ["cpu0", "cpu1", "cpu2"])
    (successor,) = pids(three) - before
    answered_without(successor, function, 9, 6)
    assert client.stats().recoveries == 1


def test_a_timeout_covers_a_call_on_another_worker_which_can_then_be_read(client, three):
    function, others = product(), pids(three) - {client.worker.pid}
    with ExitStack() as stack:
        for pid in others:
            stack.enter_context(frozen(pid))
        results = []

        async def calls():
            results.extend(function(rows(n)) for n in range(3))
            return await asyncio.gather(*[y.numpy_async(timeout=1) for y in results], return_exceptions=True)

        outcomes = asyncio.run(calls())
        assert [type(outcome) for outcome in outcomes] == [np.ndarray, tb.Timeout, tb.Timeout]
        with pytest.raises(tb.Timeout):
            results[1].numpy(timeout=0.1)
    same(results[2], rows(2) @ WEIGHTS)


def test_a_bad_index_is_raised_wherever_its_call_went(client):
    table = tb.publish("w", WEIGHTS)
    function = tb.compile(lambda ids: table[ids])
    for result in [function(np.array([99])) for _ in range(3)]:
        with pytest.raises(IndexError):
            result.numpy()


def test_every_worker_lets_go_of_dropped_weights_and_of_a_closed_client(client, three):
    together(function := product(), 6, 10_000)
    programs = [load.route.connection.worker.programs for load in client._session.routes.loads]
    assert [len(bound._handles) for bound in programs] == [1, 1, 1]
    del function
    gc.collect()
    until(lambda: not any(bound._handles for bound in programs))
    maps = [Path(f"/proc/{pid}/maps") for pid in pids(three)]
    until(lambda: not any("memfd:" in path.read_text() for path in maps))
    client.close()
    until(lambda: not leased(three))


def test_a_forked_child_spreads_with_leases_of_its_own(three):
    code = """
        from tensorbroker._transport.broker_link import BrokerLink, control
        tb.connect(sys.argv[1], backend="cpu")
        w = tb.publish("w", np.float32([1, 2]))
        f = tb.compile(lambda x: x * w)
        def check(results):
            assert [y.tolist() for y in results] == [[n, 2 * n] for n in range(6)]
        def start():
            return [f(np.float32([n, n])) for n in range(6)]
        inherited = start()
        if (child := os.fork()) == 0:
            check(inherited)
            check(start())
            clients = BrokerLink(sys.argv[1]).ask(control.GetStatus(), 10).clients
            print(len({client.worker for client in clients if client.pid == os.getpid()}))
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        check(inherited)
    """
    assert run_python(code, three) == "3"


def test_a_call_that_kills_a_further_worker_is_blamed_and_not_tried_at_home(serve, folder):
    poison = "import numpy; numpy.atanh = lambda x: os._exit(1)"
    address = serve("--no-gpu", "--cpu-workers", "2", env=with_startup(folder, "serve", poison)).address
    with tb.connect(address, backend="cpu"):
        healthy, fatal = product()(rows(1)), tb.compile(tb.atanh)(rows(0))
        for _ in range(2):
            with pytest.raises(tb.WorkerLost, match="killed a worker while it ran alone"):
                fatal.numpy()
        same(healthy, rows(1) @ WEIGHTS)
    assert sum(worker.restarts for worker in status(address).workers) == 2


def test_clients_that_hold_little_move_to_a_worker_that_comes_back(serve):
    address = serve("--no-gpu", "--cpu-workers", "2").address
    with ExitStack() as stack:
        clients = [stack.enter_context(tb.connect(address, backend="cpu")) for _ in range(6)]
        held = [tb.ones(2**19 if n < 2 else 4, dtype="float32", device=c.device) for n, c in enumerate(clients)]

        def workers():
            for tensor in held:
                assert float(tb.max(tensor) + 1) == 2
            return [client.worker.pid for client in clients]

        tb.eval(held[0])
        (victim, survivor, *_) = workers()
        kill(victim)
        assert set(workers()) == {survivor}
        requests = [client.stats() for client in clients]
        placed = until(lambda: (now := workers()).count(survivor) <= 4 and now)
        assert placed[:2] == [survivor] * 2
        for client, before in zip(clients, requests):
            assert client.stats().recoveries == before.recoveries
            assert client.stats().device_seconds > before.device_seconds


def test_work_that_a_further_worker_cannot_take_is_done_at_home(folder):
    """Over TCP, with keys: one joined worker is too small, and another cannot be reached."""
    with Team(folder) as team:
        team.serve("--cpu-workers", "1")
        with team.connect("alice", timeout=30) as client:
            ready_at(team.join("--device", "cpu", "--memory-limit", "2MiB"))
            function = product()
            until(lambda: together(function, 4, 5000) or len(team.status().clients) == 2)
            assert {row.key for row in team.status().clients} == {"alice"}
            together(function, 4, 100_000)
            model = tb.onnx.load(source := decoder(depth=96))
            streams = [tb.generate(model, [n], 2) for n in range(2)]
            assert list(zip(*streams)) == list(zip(*[greedy(source, [n], 2, depth=96) for n in range(2)]))
            with socket.socket() as deaf:
                deaf.bind(("127.0.0.1", 0))
                advertised = f"127.0.0.1:{deaf.getsockname()[1]}"
                ready_at(team.join("--device", "cpu", "--advertise", advertised, "--listen", "127.0.0.1"))
                until(lambda: together(function, 6) or client._session.connection.leases._shunned)
            assert client.stats().recoveries == 0


def test_cpu_workers_divide_the_hosts_cores(client, three):
    limits = linux.thread_limits(max(1, linux.usable_cores() // 3))
    given = {name: os.environ[name] for name in limits if name in os.environ}
    for pid in pids(three):
        assert {name: value for name, value in psutil.Process(pid).environ().items() if name in limits} == (
            given or limits
        )
