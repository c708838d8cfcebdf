"""More models than a worker holds."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorbroker as tb
from support.decoders import decoder, greedy
from support.pools import until, usage

WIDTH = 512  # a layer takes 1 MiB
X = np.ones(WIDTH, "float32")


def model(number, layers=4):
    """A compiled function, and what it gives for X."""
    eye = np.roll(np.eye(WIDTH, dtype="float32"), number, 0)
    weights = tb.publish(f"m{number}", {f"w{n}": eye * (number + n) for n in range(layers)})
    call = tb.compile(lambda x: sum(x @ w for w in weights.values()))
    return call, X * sum(number + n for n in range(layers))


def is_right(pair):
    call, expected = pair
    return (call(X).numpy() == expected).all()


def test_ten_models_on_a_worker_that_holds_three_are_served_in_turn(serve, backend):
    with tb.connect(serve("--memory-limit", "14MiB").address, backend=backend, op_fallback=False):
        models = [model(number) for number in range(1, 11)]
        assert all(map(is_right, models * 2))


@pytest.mark.long_on_torch
def test_busy_models_that_do_not_fit_together_take_turns_and_none_starves(serve, backend):
    with tb.connect(serve("--memory-limit", "14MiB").address, backend=backend), ThreadPoolExecutor(12) as threads:
        models, calls = [model(number) for number in range(1, 7)], [0] * 12

        def keep_calling(number):
            try:
                while min(calls) < 5:
                    assert is_right(models[number // 2])
                    calls[number] += 1
            finally:
                calls[number] += 5  # or a failure would keep the others calling

        for done in [threads.submit(keep_calling, number) for number in range(12)]:
            done.result()


def test_the_model_that_one_client_used_longest_ago_leaves_first(serve, folder):
    with tb.connect(serve("--no-gpu", "--memory-limit", "14MiB").address, backend="cpu"):
        first = model(1)
        assert is_right(first)
        files = list(Path(folder).glob("pool.objects/*.safetensors"))
        others = [model(number) for number in range(2, 7)]
        assert len(files) == 4
        for file in files:
            file.rename(file.with_suffix(".away"))  # so that it could not come back
        assert all(is_right(other) and is_right(first) for other in others)


def test_a_busy_decoders_pages_give_way_to_another_model(serve):
    address, proto = serve("--no-gpu", "--memory-limit", "14MiB").address, decoder(depth=32)
    with tb.connect(address, backend="cpu") as client, ThreadPoolExecutor(1) as thread:
        writer, large, done = tb.onnx.load(proto), model(1, layers=9), threading.Event()

        async def write(seed):
            ids, texts = np.random.default_rng(seed).integers(90, size=200).tolist(), set()
            while not done.is_set():
                texts.add(tuple([token async for token in tb.generate_async(writer, ids, 20)]))
            return ids, texts

        async def write_all():
            return await asyncio.gather(*map(write, range(40)))

        writing = thread.submit(asyncio.run, write_all())
        try:
            until(lambda: usage(address, client.worker.pid).bytes > 6 * 2**20)
            assert is_right(large)
        finally:
            done.set()
        for ids, texts in writing.result()[::10]:
            assert texts == {tuple(greedy(proto, ids, 20, depth=32))}
