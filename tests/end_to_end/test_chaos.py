"""Clients and HTTP callers get known answers while any process may be killed, stopped or interrupted at random."""

import contextlib
import os
import random
import signal
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest

import tensorbroker as tb
from support import text_models
from support.api import HELLO, HELLO_IDS, WORDS, Api, api_processes, talker
from support.pools import best_device, is_gone, output_of, start_python, status, until
from support.scripted import scripted
from tensorbroker_protocol.host import linux

CLIENT = """
import json, random, select, signal
rng, armed = random.Random(int(sys.argv[3])), False
signal.signal(signal.SIGINT, lambda *_: signal.default_int_handler(0, None) if armed else None)
sys.unraisablehook = lambda _: None  # where an interrupt that meets a finaliser goes
print()
while True:  # the pool may be down just now
    try:
        tb.connect(sys.argv[1], backend=sys.argv[2], host_threshold=rng.choice([0, 1000]))
        break
    except tb.BackendUnavailable:
        pass
table = np.arange(40_000, dtype="int32").reshape(200, 200) % 7
weights = tb.lookup("table")
step = tb.compile(lambda x, n: (x @ weights + n) % 11)
x, expected = tb.asarray(table), table.copy()
row = np.ones((1, 200), "int32")
held, shift = weights, 0
decoder, texts, stream, place = tb.lookup("chat"), json.loads(sys.argv[4]), None, 0

def open_stream(seed):
    return tb.generate(decoder, [0], len(texts[seed]), temperature=1, frequency_penalty=0.1, seed=seed)

def read_on():
    # A stream that an interrupt meets is over, and the next one starts from the beginning.
    global stream, place, text
    tokens, stream = stream, None
    if tokens is None or place == len(text):
        text, place = texts[seed := rng.randrange(len(texts))], 0
        tokens = open_stream(seed)
    for place in range(place + 1, min(place + rng.randrange(40), len(text)) + 1):
        assert next(tokens) == text[place - 1]
    stream = tokens if rng.random() < 0.9 else None

def act(x, expected, held, shift):
    # An interrupted action changes nothing.
    n = np.array(rng.randrange(9), "int32")
    action = rng.choice([*range(5)] * 4 + [8, 9, 10]) if rng.random() < 0.97 else rng.choice([5, 5, 6, 6, 7])
    if action == 0:
        x, expected = step(x, n), (expected @ table + n) % 11
    elif action == 1:
        x, expected = x.copy(), expected.copy()
        x[int(n)] += 1
        expected[n] += 1
    elif action == 2:
        x, expected = (x + (expected + n)) % 5, (2 * expected + n) % 5
    elif action == 3:
        assert (step(row, n).numpy() == (row @ table + n) % 11).all()
    elif action == 4:
        assert int(x.sum()) == expected.sum()
    elif action == 5:  # others replace this name, so the version is soon held by this client alone
        held = tb.publish("version", table + (shift := rng.randrange(10**4)))
    elif action == 6:
        assert int(held.sum()) == (table + shift).sum()
    elif action == 8:
        read_on()
    elif action == 9:  # calls that are open together go to several workers, and so do streams
        for k, result in enumerate([step(row + k, n) for k in range(4)]):
            assert (result.numpy() == ((row + k) @ table + n) % 11).all()
    elif action == 10:
        for _, got, wanted in zip(range(n + 1), zip(*map(open_stream, range(len(texts)))), zip(*texts)):
            assert got == wanted
    return x, expected, held, shift, action

def child_agrees():
    if not (pid := os.fork()):
        os._exit(int(int((x + held).sum()) != (expected + table + shift).sum()))
    return os.waitpid(pid, 0)[1] == 0

checks = 0
while not (checks > 3 and select.select([0], [], [], 0)[0]):
    try:
        armed = True
        x, expected, held, shift, action = act(x, expected, held, shift)
        armed = False
    except KeyboardInterrupt:
        armed, action = False, None
    checks += action == 4
    assert action != 7 or child_agrees()
assert (x.numpy() == expected).all() and (held.numpy() == table + shift).all()
print("right", checks)
"""

HARMS = ["worker"] * 3 + ["interrupt"] * 2 + ["freeze", "pause", "client", "api", "broker", "start-up"]
PARTS = ["wgpu"] * 8 + ["torch"] * 2  # of 100 faults each, which can run side by side
DRAWS = {"temperature": 1, "frequency_penalty": 0.1}
SEEDS = 3


class Callers(Api):
    """A request may fail only if the API's process was killed during it. A worker's death is only a delay."""

    def __init__(self, url, completions, chats):
        super().__init__(url)
        self.counts, self.is_over = Counter(), False
        self._completions, self._chats = completions, chats
        self._turns = 0  # of the outages, so it is odd during one

    @contextlib.contextmanager
    def outage(self, pool):
        doomed = api_processes(pool.process.pid)
        self._turns += 1
        try:
            yield doomed
            until(lambda: all(is_gone(process.pid) for process in doomed))
        finally:
            self._turns += 1

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def call_until_over(self, seed):
        rng, kinds = random.Random(seed), [self.chat, self.complete, self.embed, self.rerank]
        while not self.is_over:
            turns = self._turns
            if not self.is_listening():  # a pool's port opens only once its API has started
                time.sleep(0.05)
                continue
            try:
                (kind := rng.choice(kinds))(rng)
                self.counts[kind.__name__] += 1
            except Exception as error:
                was_hit = turns % 2 or turns != self._turns
                if not was_hit or isinstance(error, AssertionError | openai.APITimeoutError):
                    raise
                self.counts["cut off"] += 1
        for kind in kinds:
            until(self.is_listening, 120)
            kind(rng)

    def chat(self, rng):
        """Its caller may hang up."""
        seed, text, most = rng.randrange(SEEDS), "", rng.choice([1, 50, 10_000])
        asked = {"model": "chat", "messages": HELLO, "max_tokens": 100, "seed": seed, "timeout": 120}
        with self.openai.chat.completions.create(**asked, **DRAWS, stream=True) as chunks:
            for chunk in chunks:
                text += chunk.choices[0].delta.content or ""
                assert self._chats[seed].startswith(text)
                if len(text) > most:
                    return
        assert (text, chunk.choices[0].finish_reason) == (self._chats[seed], "length")

    def complete(self, rng):
        asked = {"model": "chat", "prompt": [0], "max_tokens": 100, "seed": 0, "n": (n := rng.randint(1, SEEDS))}
        choices = self.openai.completions.create(**asked, **DRAWS, timeout=120).choices
        assert [choice.text.strip() for choice in choices] == self._completions[:n]

    def embed(self, rng):
        texts = rng.sample(text_models.LINES, rng.randint(1, 8))
        rows = self.openai.embeddings.create(model="embed", input=texts, encoding_format="float", timeout=120).data
        np.testing.assert_allclose([row.embedding for row in rows], text_models.embeddings(texts), atol=1e-5)

    def rerank(self, rng):
        query, *texts = rng.sample(text_models.LINES, rng.randint(2, 8))
        body = {"model": "rank", "query": query, "documents": texts}
        results = self.openai.post("/rerank", body=body, cast_to=object, options={"timeout": 120})["results"]
        scores = [row["relevance_score"] for row in sorted(results, key=lambda row: row["index"])]
        np.testing.assert_allclose(scores, text_models.scores(query, texts), atol=1e-5)


@pytest.fixture
def port():
    """It stays bound, so that no other socket is given it while the pool is down."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # as OpenAI marks completions
@pytest.mark.parametrize(
    ("part", "engine"), [*enumerate(PARTS)], indirect=["engine"], ids=[f"{n}-on_{x}" for n, x in enumerate(PARTS)]
)
@pytest.mark.long_only(*map(str, range(1, len(PARTS))))
def test_no_wrong_value_no_hang_and_nothing_leaked(serve, folder, port, engine, part, long):
    rng, pool = random.Random(part), serve("--stuck-timeout", "3", "--cpu-workers", "2", "--api", str(port))
    with tb.connect(pool.address, backend="cpu"):
        tb.publish("table", tb.reshape(tb.arange(40_000, dtype="int32"), (200, 200)) % 7)
        tb.publish("embed", text_models.text_model())
        tb.publish("rank", text_models.text_model("rerank"))
        # Its logits are exact on any engine, and in any company.
        decoder = tb.publish("chat", talker(scripted(np.linspace(0, 3, 64))))
        texts, chats = (
            [list(tb.generate(decoder, prompt, 100, **DRAWS, seed=n)) for n in range(SEEDS)]
            for prompt in ([0], HELLO_IDS)
        )
    spelt = ([" ".join(WORDS[token] for token in text) for text in each] for each in (texts, chats))
    callers, backends = Callers(f"http://127.0.0.1:{port}/v1", *spelt), ["cpu", best_device(pool.address)]

    def new_client(number):
        client = start_python(CLIENT, pool.address, backends[number % 2], rng.randrange(10**6), texts)
        client.stdout.readline()
        return client

    def kill_a_starting_worker():
        """Or the probe. A pool whose API cannot start gives up, as it should."""
        broker = psutil.Process(pool.process.pid)
        until(broker.children)
        time.sleep(rng.random() / 4)
        if starting := [x for x in broker.children() if any("tensorbroker_worker" in word for word in x.cmdline())]:
            rng.choice(starting).kill()

    def has_spread():
        return len({row.worker for row in status(pool.address).clients if row.pid == clients[0].pid}) == 2

    def kill_client(client):
        for process in [client, *psutil.Process(client.pid).children()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        client.communicate()

    clients, seen = [new_client(number) for number in range(4)], set()
    threads = ThreadPoolExecutor()
    calling = [threads.submit(callers.call_until_over, rng.random()) for _ in range(2)]
    try:
        until(lambda: has_spread() and callers.counts, 60)
        for _ in range(1000 // len(PARTS) if long else 16):
            time.sleep(rng.uniform(0.2, 1.5))
            workers = [worker.pid for worker in status(pool.address).workers if worker.pid]
            seen.update((pid, linux.process_key(pid)) for pid in workers)  # ids are used again in a long run
            number = rng.randrange(len(clients))
            assert [client.poll() for client in clients] == [None] * len(clients)
            assert not [each.result() for each in calling if each.done()]
            with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
                match rng.choice(HARMS):
                    case "worker" if workers:
                        os.kill(rng.choice(workers), signal.SIGKILL)
                    case "freeze" if workers:
                        os.kill(rng.choice(workers), signal.SIGSTOP)
                    case "pause":
                        victim = rng.choice([clients[number].pid, pool.process.pid])
                        os.kill(victim, signal.SIGSTOP)
                        time.sleep(rng.random())
                        os.kill(victim, signal.SIGCONT)
                    case "client":
                        kill_client(clients[number])
                        clients[number] = new_client(number)
                    case "interrupt":
                        for _ in range(10):
                            clients[number].send_signal(signal.SIGINT)
                            time.sleep(rng.random() / 50)
                    case "api":
                        with callers.outage(pool) as doomed:
                            for process in doomed:
                                process.kill()
                    case "broker" | "start-up" as harm:
                        with callers.outage(pool):
                            pool.kill()
                            pool.launch()
                            try:
                                if harm == "start-up":
                                    kill_a_starting_worker()
                            finally:
                                pool.wait_until_serving()
        callers.is_over = True
        outputs = [output_of(client).split() for client in clients]
        assert [output[0] for output in outputs] == ["right"] * len(clients)
        for each in calling:
            each.result()
        print(f"HTTP: {dict(callers.counts)}. The last clients' checks: {[output[1] for output in outputs]}")
    finally:
        callers.is_over = True
        threads.shutdown(wait=False)
        for client in clients:
            client.kill()

    def holds_nothing():
        report = status(pool.address)
        is_api_alone = all(row.program == "api" for row in report.clients)
        return is_api_alone and all(w.usage.bytes == w.usage.published_bytes for w in report.workers)

    until(holds_nothing)
    seen.update((x.pid, linux.process_key(x.pid)) for x in psutil.Process(pool.process.pid).children())
    pool.close()
    until(lambda: not any(linux.is_running(*process) for process in seen))
    assert [path.name for path in Path(folder).iterdir()] == ["pool.objects"]
    assert {path.suffix for path in Path(folder, "pool.objects").iterdir()} <= {
        "",
        ".msgpack",
        ".spare",
        ".safetensors",
    }
