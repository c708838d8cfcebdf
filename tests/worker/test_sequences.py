"""Streams on a real worker: memory that is short, neighbours that fail, and clients that break the protocol."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorbroker as tb
from support.decoders import POSITIONS, TOKENS, decoder, greedy
from support.pools import until, usage
from support.raw_sessions import raw_session
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.ops.graph import pack_structure
from tensorbroker_protocol.sampling import Sampling

PROTO = decoder()
WIDE = decoder(depth=64)  # its weights and state take 2.6 MiB, and a page 32 KiB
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


def test_a_stream_that_comes_while_pages_fill_its_quota_waits(pool):
    """Its prompt counts too, and the streams of two decoders leave no room for that."""
    with tb.connect(pool.address, backend="cpu", memory_limit=6 * PAGE_BYTES + 400):
        protos, ids = [PROTO, decoder(grouped=True)], prompt(0, 40)
        models, expected = [tb.onnx.load(proto) for proto in protos], greedy(PROTO, ids, 7)
        with ThreadPoolExecutor(3) as threads:
            texts = threads.map(lambda model: list(tb.generate(model, ids, 7)), models * 15)
        assert list(texts) == [expected] * 30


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
        until(lambda: usage(served.address, client.worker.pid).cache_bytes > 400_000)
        until(lambda: (now := usage(served.address, client.worker.pid)).bytes == now.published_bytes)
        assert tb.sum(tb.asarray(np.ones(200_000, "float32"))).item() == 200_000
        assert list(tb.generate(model, prompts[0], 30)) == texts[0]


def test_a_lone_text_may_take_more_than_half_of_what_is_free(serve):
    with tb.connect(serve("--no-gpu", "--memory-limit", "4600KiB").address, backend="cpu"):
        assert list(tb.generate(tb.onnx.load(WIDE), ids := prompt(0, 590), 2)) == greedy(WIDE, ids, 2, depth=64)


def test_a_text_that_a_worker_cannot_hold_is_refused_and_a_shorter_one_is_served(serve):
    with tb.connect(serve("--no-gpu", "--memory-limit", "3750KiB").address, backend="cpu"):
        model, ids = tb.onnx.load(WIDE), prompt(0, 590)
        with pytest.raises(tb.OutOfMemory, match=r"590 tokens needs 1\.1.* the worker"):
            list(tb.generate(model, ids, 2))
        assert list(tb.generate(model, ids[:9], 2)) == greedy(WIDE, ids[:9], 2, depth=64)


def test_a_neighbour_whose_step_fails_spoils_nobody(pool, backend):
    with tb.connect(pool.address, backend=backend):
        model, prompts = tb.onnx.load(PROTO), [prompt(0, 9), prompt(1, POSITIONS - 5), prompt(2, 30)]
        model._decoder.bound()
        model._decoder.context = None  # so that a position past the table reaches the device
        first, failed, last = together(model, prompts, 40)
        assert isinstance(failed, IndexError)
        assert [first, last] == [greedy(PROTO, ids, 40) for ids in prompts[::2]]


@pytest.mark.long_only("on_torch")
def test_two_decoders_and_array_work_share_a_worker(pool, backend):
    with tb.connect(pool.address, backend=backend), ThreadPoolExecutor() as threads:
        protos, ids = {8: PROTO, 16: decoder(depth=16)}, prompt(3, 12)
        models = [tb.onnx.load(proto) for proto in protos.values()]
        texts = [threads.submit(list, tb.generate(model, ids, 35)) for model in models]
        x = tb.asarray(np.ones((64, 64), "float32"))
        while not all(text.done() for text in texts):
            assert tb.sum(x @ x).item() == 64**3
        assert [text.result() for text in texts] == [greedy(x, ids, 35, depth) for depth, x in protos.items()]


# Token 0 is followed by 1, 1 by 2, and 2 by 0.
TABLE = np.roll(np.eye(3, dtype="float32"), 1, axis=1)
ENTRIES = [("input", ("float32", (3, 3)), ()), ("input", ("int32", ((0,),)), ()), ("gather", (), (0, 1))]
BIND = compute.Bind(0, pack_structure(ENTRIES, [2], [("size", 0, 0)]), merge=True)
GENERATE = compute.Generate(1, 0, (TABLE.tobytes(), compute.IDS), (5,), bytes(4), 1, 2, 2)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({}, None, None),
        ({"tokens": np.int32([3]).tobytes()}, "IndexError", "the prompt holds 3"),
        ({"tokens": np.int32([-1]).tobytes()}, "IndexError", "the prompt holds -1"),
        ({"sampling": Sampling(logit_bias=((3, 1.0),))}, "IndexError", "logit_bias holds 3"),
        ({"sampling": Sampling(temperature=np.nan)}, "ValueError", "temperature"),
        ({"tokens": b""}, "ProtocolError", "a prompt of int32"),
        ({"tokens": bytes(5)}, "ProtocolError", "a prompt of int32"),
        ({"prompt_length": 2}, "ProtocolError", "a prompt of int32"),
        ({"most": 2**40}, "ProtocolError", "tokens in all"),
        ({"sizes": ()}, "ProtocolError", "each of its sizes"),
        ({"sizes": (-4,)}, "ProtocolError", "each of its sizes"),
        ({"inputs": (compute.IDS, compute.IDS)}, "ProtocolError", "the others are constants"),
        ({"inputs": (bytes(4), compute.IDS)}, "ProtocolError", "all of its bytes"),
        ({"handle": 7}, "ProtocolError", "no handle 7"),
    ],
)
def test_a_wrong_stream_is_refused_with_its_cause(pool, changes, kind, message):
    with raw_session(pool, "cpu") as ask:
        answers = [ask(compute.TO_WORKER.encode([BIND, GENERATE.replace(**changes), compute.Wait(1)]))]
        while not isinstance(answers[-1], compute.Ended | compute.Closed):
            answers.append(ask(compute.TO_WORKER.encode([compute.Ping()])))
    if kind is None:
        assert compute.Tokens((1,), (1,)) in answers and answers[-1] == compute.Ended(1)
    else:
        assert answers[-1].failure.kind == kind and message in answers[-1].failure.message
