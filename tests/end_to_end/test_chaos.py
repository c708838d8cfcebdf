"""Clients compute known answers while any process may be killed, stopped or interrupted at random."""

import contextlib
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import psutil

import tensorbroker as tb
from support.pools import is_gone, output_of, start_python, status, until
from support.scripted import scripted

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
decoder, texts, stream, place = tb.lookup("decoder"), json.loads(sys.argv[4]), None, 0

def read_on():
    # A stream that an interrupt meets is over, and the next one starts from the beginning.
    global stream, place, text
    tokens, stream = stream, None
    if tokens is None or place == len(text):
        text, place = texts[seed := rng.randrange(len(texts))], 0
        tokens = tb.generate(decoder, [0], len(text), temperature=1, frequency_penalty=0.1, seed=seed)
    for place in range(place + 1, min(place + rng.randrange(40), len(text)) + 1):
        assert next(tokens) == text[place - 1]
    stream = tokens if rng.random() < 0.9 else None

def act(x, expected, held, shift):
    # An interrupted action changes nothing.
    n = np.array(rng.randrange(9), "int32")
    action = rng.choice([*range(5)] * 3 + [8]) if rng.random() < 0.97 else rng.choice([5, 5, 6, 6, 7])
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
print("right")
"""


HARMS = ["worker", "worker", "freeze", "pause", "client", "broker", "interrupt", "interrupt", "start-up"]


def test_no_wrong_value_no_hang_and_nothing_leaked(serve, folder, wgsl_backend, long):
    rng, pool = random.Random(0), serve("--stuck-timeout", "3")
    with tb.connect(pool.address, backend="cpu"):
        tb.publish("table", tb.reshape(tb.arange(40_000, dtype="int32"), (200, 200)) % 7)
        # Its logits are exact on any engine, and in any company.
        decoder = tb.publish("decoder", tb.onnx.load(scripted(np.linspace(0, 3, 64))))
        texts = [
            list(tb.generate(decoder, [0], 100, temperature=1, frequency_penalty=0.1, seed=n)) for n in range(3)
        ]

    def new_client(number):
        client = start_python(CLIENT, pool.address, ["cpu", wgsl_backend][number % 2], rng.randrange(10**6), texts)
        client.stdout.readline()
        return client

    def kill_client(client):
        for process in [client, *psutil.Process(client.pid).children()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        client.communicate()

    clients, seen = [new_client(number) for number in range(4)], set()
    try:
        for _ in range(1000 if long else 16):
            time.sleep(rng.uniform(0.2, 1.5))
            workers = [worker.pid for worker in status(pool.address).workers if worker.pid]
            seen.update(workers)
            number = rng.randrange(len(clients))
            assert [client.poll() for client in clients] == [None] * len(clients)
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
                    case "start-up":
                        pool.kill()
                        pool.start()
                        time.sleep(rng.random() / 4)
                        if starting := psutil.Process(pool.process.pid).children():
                            rng.choice(starting).kill()
                    case "broker":
                        pool.kill()
                        pool.start()
        assert [output_of(client) for client in clients] == ["right"] * len(clients)
    finally:
        for client in clients:
            client.kill()

    def holds_nothing():
        report = status(pool.address)
        return not report.clients and all(w.usage.bytes == w.usage.published_bytes for w in report.workers)

    until(holds_nothing)
    seen.update(child.pid for child in psutil.Process(pool.process.pid).children())
    pool.close()
    until(lambda: all(map(is_gone, seen)))
    assert [path.name for path in Path(folder).iterdir()] == ["pool.objects"]
    assert {path.suffix for path in Path(folder, "pool.objects").iterdir()} <= {
        "",
        ".msgpack",
        ".spare",
        ".safetensors",
    }
