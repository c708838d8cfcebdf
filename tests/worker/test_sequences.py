"""Streams on a real worker: memory that is short, neighbours that fail, and clients that break the protocol."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorbroker as tb
from support.decoders import POSITIONS, TOKENS, decoder, greedy
from support.pools import until, usage

PROTO = decoder()
PAGE_BYTES = 4096  # 16 tokens of 2 layers, each with 2 keys and 2 values of 8 floats


def prompt(seed, length):
    return np.random.default_rng(seed).integers(TOKENS, size=length).tolist()


def together(model, prompts, count):
    async def text(ids):
        return [token async for token in tb.generate_async(model, ids, count)]

    async def texts():
        return await asyncio.gather(*map(text, prompts), return_exceptions=True)

    return asyncio.run(texts())


def test_more_streams_than_a_quota_has_pages_for_take_turns(pool, backend):
    with tb.connect(pool.address, backend=backend, memory_limit=7 * PAGE_BYTES) as client:
        prompts = [prompt(seed, 10) for seed in range(6)]
        assert together(tb.onnx.load(PROTO), prompts, 45) == [greedy(PROTO, ids, 45) for ids in prompts]
        stats = client.stats()
        assert stats.preemptions > 0 and (stats.generated_tokens, stats.cache_bytes) == (6 * 45, 0)
        assert client.memory().bytes == 0


def test_a_stream_that_outgrows_its_quota_says_so_and_keeps_its_tokens(pool):
    with tb.connect(pool.address, backend="cpu", memory_limit=3 * PAGE_BYTES) as client:
        tokens = []
        with pytest.raises(tb.OutOfMemory, match=r"33 tokens needs 12 KiB .* this client"):
            tokens.extend(tb.generate(tb.onnx.load(PROTO), ids := prompt(0, 20), 100))
        assert tokens == greedy(PROTO, ids, 13) and client.memory().bytes == 0


def test_more_streams_than_a_step_has_rows_all_end(cpu):
    prompts = [prompt(seed, 3) for seed in range(5)]
    assert together(tb.onnx.load(PROTO), prompts * 120, 6) == [greedy(PROTO, ids, 6) for ids in prompts] * 120


def test_a_small_worker_serves_all_streams_and_gives_an_idle_cache_to_other_work(serve):
    served = serve("--no-gpu", "--memory-limit", "1MiB")
    with tb.connect(served.address, backend="cpu") as client:
        model, prompts = tb.onnx.load(PROTO), [prompt(seed, 150) for seed in range(24)]
        texts = together(model, prompts, 30)
        assert texts[::8] == [greedy(PROTO, ids, 30) for ids in prompts[::8]]
        assert texts == [list(tb.generate(model, ids, 30)) for ids in prompts]
        until(lambda: usage(served.address, client.worker.pid).bytes > 400_000)
        assert tb.sum(tb.asarray(np.ones(200_000, "float32"))).item() == 200_000
        assert list(tb.generate(model, prompts[0], 30)) == texts[0]


def test_a_lone_text_may_take_most_of_a_worker_and_one_that_cannot_fit_is_refused(serve):
    wide = decoder(depth=128)  # a page has 64 KiB, and the weights take 7 MiB
    served = serve("--no-gpu", "--memory-limit", "10MiB")
    with tb.connect(served.address, backend="cpu"):
        model, ids = tb.onnx.load(wide), prompt(0, 300)
        assert list(tb.generate(model, ids, 2)) == greedy(wide, ids, 2, depth=128)
        with pytest.raises(tb.OutOfMemory, match=r"590 tokens needs 2\.3"):
            list(tb.generate(model, prompt(1, 590), 2))
        assert list(tb.generate(model, ids[:9], 2)) == greedy(wide, ids[:9], 2, depth=128)


def test_a_neighbour_whose_step_fails_spoils_nobody(pool, backend):
    with tb.connect(pool.address, backend=backend):
        model, prompts = tb.onnx.load(PROTO), [prompt(0, 9), prompt(1, POSITIONS - 5), prompt(2, 30)]
        model._decoder.bound()
        model._decoder.context = None  # so that a position past the table reaches the device
        first, failed, last = together(model, prompts, 40)
        assert isinstance(failed, IndexError)
        assert [first, last] == [greedy(PROTO, ids, 40) for ids in prompts[::2]]


def test_two_decoders_and_array_work_share_a_worker(pool, backend):
    with tb.connect(pool.address, backend=backend), ThreadPoolExecutor() as threads:
        protos, ids = {8: PROTO, 16: decoder(depth=16)}, prompt(3, 12)
        models = [tb.onnx.load(proto) for proto in protos.values()]
        texts = [threads.submit(list, tb.generate(model, ids, 70)) for model in models]
        x = tb.asarray(np.ones((64, 64), "float32"))
        while not all(text.done() for text in texts):
            assert tb.sum(x @ x).item() == 64**3
        assert [text.result() for text in texts] == [greedy(x, ids, 70, depth) for depth, x in protos.items()]
