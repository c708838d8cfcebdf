"""Streams of tokens, and a user's own loop over a decoder."""

import asyncio
from collections import Counter

import numpy as np
import onnx
import pytest

import tensorbroker as tb
from support.arrays import close
from support.decoders import POSITIONS, TOKENS, decoder, feed, greedy
from support.models import parsed, reference
from support.pools import frozen, kill, until

PROMPT = [5, 17, 3, 60, 41]


@pytest.mark.parametrize("grouped", [False, True])
def test_greedy_tokens_are_those_of_the_whole_text(client, grouped):
    model = tb.onnx.load(source := decoder(grouped))
    for prompt in (PROMPT, [7], list(range(90)) * 2 + list(range(73))):  # the last outgrows its room
        assert list(tb.generate(model, prompt, max_new_tokens=6)) == greedy(source, prompt, 6)
    assert client.stats().exact_sizes == {}
    assert until(lambda: client.memory().bytes == 0)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_wider_decoder_gives_the_same_tokens_with_default_settings(pool, backend, grouped):
    """At a width of 64, a step has some ops for the host and some for the device."""
    with tb.connect(pool.address, backend=backend):
        model = tb.onnx.load(source := decoder(grouped, depth=16))
        for prompt in (PROMPT, list(range(40)), list(range(41))):
            assert list(tb.generate(model, prompt, 6)) == greedy(source, prompt, 6, depth=16)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("tokens", "value"), [(slice(None), np.nan), (50, np.nan), (50, np.inf), (slice(None), -np.inf)]
)
def test_logits_that_have_no_finite_top_are_an_error(client, temperature, tokens, value):
    source, added = decoder(), np.zeros(TOKENS, "float32")
    added[tokens], source.graph.node[-1].output[0] = value, "products"
    source.graph.initializer.append(onnx.numpy_helper.from_array(added, "added"))
    source.graph.node.append(onnx.helper.make_node("Add", ["products", "added"], ["logits"]))
    with pytest.raises(ValueError, match="no token can be chosen"):
        next(tb.generate(tb.onnx.load(source), PROMPT, temperature=temperature))


def test_a_stream_needs_no_plan_or_buffer_for_each_token(wgsl):
    tokens = tb.generate(tb.onnx.load(decoder()), PROMPT, 40)
    seen = [(wgsl.stats().plans, wgsl.memory().device_bytes) for _ in tokens]
    assert len(set(seen[3:-1])) == 1


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.long_on_torch
def test_an_own_loop_may_branch_and_take_several_tokens(client, grouped):
    model = tb.onnx.load(source := decoder(grouped))

    def step(ids, ours=None, theirs=None):
        results, expected = model(feed(ids, ours)), reference(source, feed(ids, theirs))
        for result, array in zip(results, expected, strict=True):
            close(result, array, 1e-4, 1e-4)
        return list(results[1:]), expected[1:]

    start = step([PROMPT])
    first, second = step([[1]], *start), step([[2]], *start)
    step([[4, 9, 8]], *step([[3]], *first))
    second[0][1][:, :, 0] = second[1][1][:, :, 0] = 0
    step([[3]], *second)
    step([[3]], *first)
    step([[3]], first[1], first[1])
    step([[3], [4]], *step([PROMPT, PROMPT[::-1]]))


def test_padded_sequences_keep_their_own_ends_in_grouped_attention(cpu):
    model, mask = tb.onnx.load(source := decoder(grouped=True)), [[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]
    inputs = feed([PROMPT, PROMPT], None, mask)
    ours, theirs, mask = model(inputs)[1:], reference(source, inputs)[1:], [[*row, 1] for row in mask]
    close(model(feed([[1], [2]], ours, mask))[0], reference(source, feed([[1], [2]], theirs, mask))[0], 1e-4, 1e-4)


def test_streams_at_different_positions_share_steps(client):
    model = tb.onnx.load(source := decoder())
    cases = [(PROMPT, 30), (PROMPT[:3], 12), (list(range(40)), 25), ([9, 9], 30)]

    async def collect(prompt, count):
        return [token async for token in tb.generate_async(model, prompt, count)]

    async def together():
        return await asyncio.gather(*(collect(*case) for case in cases))

    async def in_step():
        """A worker that is quicker than its client would otherwise finish each step before the next has come."""
        streams = {n: tb.generate_async(model, *case) for n, case in enumerate(cases)}
        texts, channel = [[] for _ in cases], client._session.connection.worker.channel
        while streams := {n: stream for n, stream in streams.items() if len(texts[n]) < cases[n][1]}:
            with frozen(pid):
                steps = [asyncio.ensure_future(anext(stream)) for stream in streams.values()]
                async with asyncio.timeout(30):
                    while channel.reads < len(steps):
                        await asyncio.sleep(0.001)
                tb.backends()  # by then the client's I/O thread has sent them all
            for n, token in zip(streams, await asyncio.gather(*steps)):
                texts[n].append(token)
        return texts

    expected, pid = [greedy(source, *case) for case in cases], client.worker.pid
    assert asyncio.run(together()) == expected
    before = client.stats().merged_calls
    assert asyncio.run(in_step()) == expected
    assert client.stats().merged_calls - before >= 0.75 * sum(count for _, count in cases)


def test_clients_in_one_batch_see_nothing_of_one_another(pool, backend):
    source = decoder()
    with tb.connect(pool.address, backend=backend) as one, tb.connect(pool.address, backend=backend) as other:
        models = [tb.onnx.load(source, device=own.device) for own in (one, other)]
        pasts = [list(model(feed([prompt]))[1:]) for model, prompt in zip(models, (PROMPT, PROMPT * 3))]
        pasts[1][0][...] = pasts[1][1][...] = np.nan
        expected = reference(source, feed([[*PROMPT, 1]]))[0][:, -1:]

        async def both():
            with frozen(one.worker.pid):
                reads = [model(feed([[1]], past))[0].numpy_async() for model, past in zip(models, pasts)]
            return await asyncio.gather(*reads)

        tb.eval(pasts)
        for _ in range(10):
            ours, theirs = asyncio.run(both())
            np.testing.assert_allclose(ours, expected, 1e-4, 1e-4)
            assert np.isnan(theirs).all()
        assert one.stats().merged_calls >= 8


@pytest.mark.long_on_torch
def test_a_stream_survives_a_killed_worker(engine, backend, serve):
    with tb.connect(serve().address, backend=backend, host_threshold=0) as client:
        tokens = tb.generate(tb.onnx.load(source := decoder()), PROMPT, 12)
        first = [next(tokens) for _ in range(6)]
        kill(client.worker.pid)
        assert first + list(tokens) == greedy(source, PROMPT, 12)
        assert client.stats().recoveries == 1


def test_a_cache_gets_no_room_beyond_its_owners_limit(pool):
    with tb.connect(pool.address, backend="cpu", memory_limit=40_000):
        assert list(tb.generate(tb.onnx.load(source := decoder()), PROMPT, 5)) == greedy(source, PROMPT, 5)


def test_drawn_tokens_follow_the_models_probabilities(cpu):
    model, logits = tb.onnx.load(source := decoder()), reference(source, feed([PROMPT]))[0][0, -1]
    order = np.argsort(-logits)
    chances = np.exp(logits[order] / 8) / np.exp(logits / 8).sum()

    def drawn(count, **options):
        return Counter(next(tb.generate(model, PROMPT, temperature=8, seed=n, **options)) for n in range(count))

    counts = drawn(400, top_k=3)
    np.testing.assert_allclose(
        [counts[token] / 400 for token in order[:3]], chances[:3] / chances[:3].sum(), atol=0.07
    )
    assert set(counts) == set(order[:3])
    assert set(drawn(60, top_p=chances[:2].sum() - 1e-3)) == set(order[:2])
    texts = [list(tb.generate(model, PROMPT, 8, temperature=8, seed=seed)) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_a_stream_ends_after_an_end_token(cpu):
    model = tb.onnx.load(source := decoder())
    text = greedy(source, PROMPT, 8)
    for end in (text[3], [TOKENS, text[3]]):
        assert list(tb.generate(model, np.array([PROMPT]), eos_token_id=end)) == text[: text.index(text[3]) + 1]
    assert list(tb.generate(model, PROMPT, 0)) == []


@pytest.mark.parametrize(
    ("prompt", "options", "error", "cause"),
    [
        ("text", {}, TypeError, "tokenizer"),
        ([], {}, ValueError, "at least one token"),
        ([1.5], {}, TypeError, "integers"),
        ([PROMPT, PROMPT], {}, ValueError, "one prompt"),
        ([-1], {}, IndexError, "-1"),
        ([TOKENS], {}, IndexError, f"'input_ids' holds {TOKENS}"),
        ([1] * POSITIONS, {}, IndexError, f"'position_ids' holds {POSITIONS}"),
        (PROMPT, {"temperature": -1}, ValueError, "temperature"),
        (PROMPT, {"top_p": 0}, ValueError, "top_p"),
        (PROMPT, {"top_k": 1.5}, TypeError, "top_k"),
        (PROMPT, {"max_new_tokens": -1}, ValueError, "max_new_tokens"),
    ],
)
def test_mistakes_name_their_cause(cpu, prompt, options, error, cause):
    with pytest.raises(error, match=cause):
        list(tb.generate(tb.onnx.load(decoder()), prompt, **options))


def test_a_model_that_is_no_decoder_is_told_all_that_it_lacks(cpu):
    model = tb.onnx.load(parsed("m (float[n] x) => (float[n] y) { y = Relu(x) }"))
    with pytest.raises(tb.Unsupported, match=r"input_ids.*logits.*past_key_values.*inputs x.*optimum-cli"):
        tb.generate(model, PROMPT)


def test_a_text_needs_no_trace_after_a_lookup(cpu, monkeypatch):
    tb.publish("decoder", tb.onnx.load(source := decoder()))
    model = tb.lookup("decoder")
    monkeypatch.setattr("tensorbroker._models.model.run", None)
    assert list(tb.generate(model, PROMPT, 4)) == greedy(source, PROMPT, 4)
    tb.unpublish("decoder")
