"""More models than a worker holds."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

import tensorbroker as tb
from support.decoders import decoder, greedy
from support.pools import served_address, until

WIDTH = 512  # a layer takes 1 MiB
X = np.ones(WIDTH, "float32")


@pytest.fixture(scope="module")
def small_pool(private_home):
    with served_address("--no-gpu", "--memory-limit", "14MiB") as address:
        yield address


@pytest.fixture
def small(small_pool):
    with tb.connect(small_pool, backend="cpu", timeout=60) as connected:
        yield connected


def model(number, layers=4):
    """A compiled function, and what it gives for X."""
    eye = np.roll(np.eye(WIDTH, dtype="float32"), number, 0)
    weights = tb.publish(f"m{number}", {f"w{n}": eye * (number + n) for n in range(layers)})
    call = tb.compile(lambda x: sum(x @ w for w in weights.values()))
    return call, X * sum(number + n for n in range(layers))


def is_right(pair):
    call, expected = pair
    return (call(X).numpy() == expected).all()


@cache
def expected_text(depth, ids):
    return greedy(decoder(depth=depth), ids, 3, depth)


def writer(depth, seed, length):
    """A check that writes one text. At a depth of 96, weights and state take 5 MiB, and 300 tokens 0.9 MiB."""
    model, ids = tb.onnx.load(decoder(depth=depth)), np.random.default_rng(seed).integers(90, size=length)
    return lambda: list(tb.generate(model, ids, 3)) == expected_text(depth, tuple(ids))


def assert_none_starves(checks, times):
    """Each is repeated without a pause, until all have been made so often."""
    counts = [0] * len(checks)

    def keep_checking(number):
        try:
            while min(counts) < times:
                assert checks[number]()
                counts[number] += 1
        finally:
            counts[number] += times  # or a failure would keep the others going

    with ThreadPoolExecutor(len(checks)) as threads:
        list(threads.map(keep_checking, range(len(checks))))


def test_ten_models_on_a_worker_that_holds_three_are_served_in_turn(serve, backend):
    with tb.connect(serve("--memory-limit", "14MiB").address, backend=backend, op_fallback=False):
        models = [model(number) for number in range(1, 11)]
        assert all(map(is_right, models * 2))


@pytest.mark.long_only("on_torch")
def test_busy_models_that_do_not_fit_together_take_turns_and_none_starves(serve, backend):
    with tb.connect(serve("--memory-limit", "14MiB").address, backend=backend):
        assert_none_starves([partial(is_right, model(number)) for number in range(1, 7)] * 2, 5)


def test_decoders_whose_weights_fit_together_and_whose_pages_do_not_take_turns(small, long):
    writers = [writer(96, 0, 300), writer(96, 1, 300), writer(108, 2, 560)]
    assert_none_starves([*writers, partial(is_right, model(1, 7))], 8 if long else 1)


def test_a_model_that_needs_the_whole_worker_gets_a_busy_decoders_weights_and_pages(small):
    assert_none_starves([writer(96, 0, 300), writer(96, 1, 300), partial(is_right, model(2, 13))], 2)


@pytest.mark.parametrize("rows", [1250, 1600], ids=["pages", "weights_too"])
def test_a_calls_temporaries_get_a_busy_decoders_room(small, rows):
    """They take 6 or 10 MiB."""
    call, x = tb.compile(lambda x: tb.sum(tb.abs(x @ x.T) @ x)), np.ones((rows, 1), "float32")
    assert_none_starves([*[writer(96, seed, 300) for seed in range(3)], lambda: call(x).item() == rows**2], 2)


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


def test_a_busy_decoders_pages_give_way_to_another_model(small):
    proto = decoder(depth=32)
    with ThreadPoolExecutor(1) as thread:
        author, large, done = tb.onnx.load(proto), model(1, layers=9), threading.Event()

        async def write(seed):
            ids, texts = np.random.default_rng(seed).integers(90, size=200).tolist(), set()
            while not done.is_set():
                texts.add(tuple([token async for token in tb.generate_async(author, ids, 20)]))
            return ids, texts

        async def write_all():
            return await asyncio.gather(*map(write, range(40)))

        writing = thread.submit(asyncio.run, write_all())
        try:
            until(lambda: small.stats().cache_bytes > 5.5 * 2**20)
            assert is_right(large)
        finally:
            done.set()
        for ids, texts in writing.result()[::10]:
            assert texts == {tuple(greedy(proto, ids, 20, depth=32))}
