"""Which tokens `generate` gives, what it refuses, and a user's own loop over a decoder."""

import asyncio
import warnings

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import close
from support.decoders import POSITIONS, TOKENS, decoder, feed, greedy
from support.models import parsed, reference
from support.pools import frozen, until
from support.scripted import without_pages

pytestmark = pytest.mark.filterwarnings("error::tensorbroker.FallbackWarning")

PROMPT = [5, 17, 3, 60, 41]


@pytest.mark.parametrize("grouped", [False, True])
def test_greedy_tokens_are_those_of_the_whole_text(client, grouped):
    model = tb.onnx.load(source := decoder(grouped))
    for prompt in (PROMPT, [7], list(range(90)) * 2 + list(range(73))):  # the last takes several pages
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


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.long_only("on_torch")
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


def test_a_stream_ends_after_an_end_token(cpu):
    model = tb.onnx.load(source := decoder())
    text = greedy(source, PROMPT, 8)
    for end in (text[3], [TOKENS, text[3]]):
        assert list(tb.generate(model, np.array([PROMPT]), eos_token_id=end)) == text[: text.index(text[3]) + 1]
    assert list(tb.generate(model, PROMPT, 0)) == []


def test_a_stream_ends_with_the_context(cpu):
    model = tb.onnx.load(source := decoder())
    prompt = (PROMPT * POSITIONS)[: POSITIONS - 3]
    assert list(tb.generate(model, prompt, None)) == greedy(source, prompt, 3)
    assert list(tb.generate(model, [*prompt, 1, 2, 3])) == greedy(source, [*prompt, 1, 2, 3], 1)


@pytest.mark.parametrize("generate", [tb.generate, tb.generate_async])
def test_mistakes_are_refused_at_once_and_name_their_cause(cpu, generate):
    tb.generate(model := tb.onnx.load(decoder()), PROMPT)  # the trace finds an ONNX file's context
    for prompt, options, error, cause in [
        ("text", {}, TypeError, "tokenizer"),
        ([], {}, ValueError, "at least one token"),
        ([1.5], {}, TypeError, "integers"),
        ([PROMPT, PROMPT], {}, ValueError, "one prompt"),
        ([-1], {}, IndexError, "-1"),
        ([TOKENS + 1], {}, IndexError, f"prompt holds {TOKENS + 1}.* {TOKENS} tokens"),
        ([1] * (POSITIONS + 1), {}, ValueError, f"{POSITIONS + 1} tokens.*context has {POSITIONS}"),
        (PROMPT, {"temperature": -1}, ValueError, "temperature"),
        (PROMPT, {"temperature": "hot"}, ValueError, "temperature"),
        (PROMPT, {"temperature": 10**400}, ValueError, "temperature"),
        (PROMPT, {"top_p": 0}, ValueError, "top_p"),
        (PROMPT, {"top_k": 1.5}, TypeError, "top_k"),
        (PROMPT, {"min_p": 1.5}, ValueError, "min_p"),
        (PROMPT, {"repetition_penalty": 0}, ValueError, "repetition_penalty"),
        (PROMPT, {"presence_penalty": np.nan}, ValueError, "presence_penalty"),
        (PROMPT, {"frequency_penalty": np.inf}, ValueError, "frequency_penalty"),
        (PROMPT, {"logit_bias": [(1, 2.0)]}, TypeError, "logit_bias is a dict"),
        (PROMPT, {"logit_bias": {"1": 2.0}}, TypeError, "key of logit_bias"),
        (PROMPT, {"logit_bias": {1: np.nan}}, ValueError, "logit_bias"),
        (PROMPT, {"logit_bias": {TOKENS: 1}}, IndexError, f"logit_bias holds {TOKENS}"),
        (PROMPT, {"eos_token_id": range(200_000)}, ValueError, "eos_token_id takes at most"),
        (PROMPT, {"seed": -1}, ValueError, "seed"),
        (PROMPT, {"timeout": 0}, ValueError, "timeout"),
        (PROMPT, {"logprobs": 5}, TypeError, "logprobs"),
        (PROMPT, {"max_new_tokens": -1}, ValueError, "max_new_tokens"),
    ]:
        with pytest.raises(error, match=cause):
            generate(model, prompt, **options)
    with pytest.raises(TypeError, match=r"tb\.lookup.*not str"):
        generate("chat", PROMPT)


def test_numbers_too_large_for_a_message_mean_no_limit(cpu):
    model, large = tb.onnx.load(source := decoder()), 10**30
    options = {"top_k": large, "seed": large, "timeout": 1e300, "temperature": 1e-300}
    (first,) = greedy(source, PROMPT, 1)
    assert list(tb.generate(model, PROMPT, large, eos_token_id=[large, first], **options)) == [first]


def test_a_model_that_is_no_decoder_is_told_all_that_it_lacks(cpu):
    model = tb.onnx.load(parsed("m (float[n] x) => (float[n] y) { y = Relu(x) }"))
    with pytest.raises(tb.Unsupported, match=r"input_ids.*logits.*inputs x.*optimum-cli"):
        tb.generate(model, PROMPT)


def test_a_text_needs_no_trace_after_a_lookup(cpu, monkeypatch):
    tb.publish("decoder", tb.onnx.load(source := decoder()))
    model = tb.lookup("decoder")
    monkeypatch.setattr("tensorbroker._models.model.run", None)
    assert list(tb.generate(model, PROMPT, 4)) == greedy(source, PROMPT, 4)
    tb.unpublish("decoder")


@pytest.mark.parametrize("grouped", [False, True])
def test_a_decoder_that_cannot_have_pages_gives_the_same_tokens_with_one_warning(cpu, grouped):
    usual, model = tb.onnx.load(source := decoder(grouped)), tb.onnx.load(without_pages(source))
    options = {"temperature": 4, "top_p": 0.95, "seed": 3, "logit_bias": {7: 9.0}, "logprobs": True}
    options |= {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 2}

    async def collect():
        return [token async for token in tb.generate_async(model, PROMPT, 20, **options)]

    with warnings.catch_warnings(record=True, action="always") as warned:
        text = list(tb.generate(model, PROMPT, 6))
        drawn = asyncio.run(collect())
    assert text == greedy(source, PROMPT, 6)
    assert [(x.category, x.filename) for x in warned] == [(tb.FallbackWarning, __file__)]
    assert "loop runs in the client" in str(warned[0].message) and "scan" in str(warned[0].message)
    assert cpu.stats().generated_tokens == 0
    np.testing.assert_allclose(drawn, list(tb.generate(usual, PROMPT, 20, **options)), atol=1e-3)
    assert list(tb.generate(model, PROMPT, eos_token_id=text[1])) == text[:2]
    with frozen(cpu.worker.pid), pytest.raises(tb.Timeout, match=r"within 0\.1 s"):
        list(tb.generate(model, PROMPT, timeout=0.1))
