"""How `generate` chooses a token from logits, on every engine."""

import asyncio

import numpy as np
import pytest
from scipy import special, stats

import tensorbroker as tb
from support.decoders import POSITIONS, TOKENS, decoder, feed
from support.models import reference
from support.pools import until
from support.scripted import scripted

pytestmark = pytest.mark.filterwarnings("error::tensorbroker.FallbackWarning")

PROMPT = [5, 17, 3, 60, 41]
LOGITS = np.random.default_rng(1).normal(0, 1.5, TOKENS).astype("float32")
FILTERS = [
    {"temperature": 1.7},
    {"temperature": 1, "top_k": 6},
    {"temperature": 1, "top_p": 0.6},
    {"temperature": 1, "min_p": 0.2},
    {"temperature": 1.5, "top_k": 30, "top_p": 0.8, "min_p": 0.15},
]


def together(*streams):
    async def collect(stream):
        return [token async for token in stream]

    async def main():
        return await asyncio.gather(*map(collect, streams))

    return asyncio.run(main())


def counts_of(model, long, **options):
    """Of the draws at several seeds and positions."""
    seeds = range(512 if long else 32)
    texts = together(*[tb.generate_async(model, [0], 16, seed=seed, **options) for seed in seeds])
    return np.bincount(np.ravel(texts), minlength=TOKENS)


def assert_drawn_from(counts, chances):
    assert not counts[chances == 0].any()
    expected = chances * counts.sum()
    often = expected >= 5
    assert counts[often].all()
    groups = [[*x[often], *([x[~often].sum()] if expected[~often].any() else [])] for x in (counts, expected)]
    assert stats.chisquare(*groups).pvalue > 1e-3


def test_each_filter_draws_from_what_transformers_keeps(usual, long):
    torch, library = pytest.importorskip("torch"), pytest.importorskip("transformers")
    warpers = {
        "temperature": lambda x: library.TemperatureLogitsWarper(float(x)),
        "top_k": library.TopKLogitsWarper,
        "top_p": library.TopPLogitsWarper,
        "min_p": library.MinPLogitsWarper,
    }
    model = tb.onnx.load(scripted(LOGITS))
    for options in FILTERS:
        processors = library.LogitsProcessorList([warpers[name](value) for name, value in options.items()])
        chances = processors(None, torch.tensor(LOGITS[None])).double().softmax(-1)[0].numpy()
        assert_drawn_from(counts_of(model, long, **options), chances)


def test_ties_go_to_the_lower_id(usual, long):
    chances = np.zeros(TOKENS)
    chances[50], chances[40:50], chances[51:61] = 0.4, 0.03, 0.03
    with np.errstate(divide="ignore"):
        model = tb.onnx.load(scripted(np.log(chances)))
    for options, kept in [({"top_p": 0.5}, [50, 40, 41, 42, 43]), ({"top_k": 3}, [50, 40, 41])]:
        allowed = np.where(np.isin(range(TOKENS), kept), chances, 0)
        assert_drawn_from(counts_of(model, long, temperature=1, **options), allowed / allowed.sum())
    assert list(tb.generate(model, [0], 2, logit_bias={50: -np.inf})) == [40, 40]


def test_a_repetition_penalty_and_a_bias_are_those_of_transformers(usual):
    torch, library = pytest.importorskip("torch"), pytest.importorskip("transformers")
    biases = {3: 4 - float(LOGITS[3]), 9: 3.5 - float(LOGITS[9]), int(LOGITS.argmax()): -1.0}
    bias = library.SequenceBiasLogitsProcessor({(token,): value for token, value in biases.items()})
    processors = library.LogitsProcessorList([bias, library.RepetitionPenaltyLogitsProcessor(1.8)])
    for logits in (LOGITS, LOGITS - 9):  # a negative one is multiplied
        text = list(PROMPT)
        for _ in range(16):
            text.append(int(processors(torch.tensor([text]), torch.tensor(logits[None])).argmax()))
        tokens = tb.generate(tb.onnx.load(scripted(logits)), PROMPT, 16, repetition_penalty=1.8, logit_bias=biases)
        assert [*PROMPT, *tokens] == text and len(set(text[len(PROMPT) :])) >= 3


def test_presence_and_frequency_count_only_what_was_generated(usual, monkeypatch):
    """The text is long enough to be opened again, which must not turn its first tokens into prompt."""
    monkeypatch.setattr("tensorbroker._session.streams.WINDOW", 16)
    model, prompt = tb.onnx.load(scripted(LOGITS)), [int(LOGITS.argmax())] * 3
    cases = [(0.9, 0), (0, 0.31), (1.1, -0.02)]
    streams = [tb.generate(model, prompt, 30, presence_penalty=x, frequency_penalty=y) for x, y in cases]
    firsts = [next(stream) for stream in streams]
    until(lambda: usual.stats().generated_tokens == 16 * len(cases))
    for (presence, frequency), first, stream in zip(cases, firsts, streams):
        counts, expected = np.zeros(TOKENS), []
        for _ in range(30):
            expected.append(token := (LOGITS - presence * (counts > 0) - frequency * counts).argmax())
            counts[token] += 1
        assert [first, *stream] == expected


def test_log_probabilities_are_the_models_own(usual):
    model = tb.onnx.load(source := decoder())
    options = {"temperature": 5, "top_k": 20, "seed": 1, "logit_bias": {2: 3}, "repetition_penalty": 1.5}
    pairs, plain = together(*[tb.generate_async(model, PROMPT, 8, logprobs=x, **options) for x in (True, False)])
    assert [pair.id for pair in pairs] == plain and {type(token) for token in plain} == {int}
    logits = reference(source, feed([PROMPT + plain]))[0][0, len(PROMPT) - 1 : -1]
    expected = special.log_softmax(logits, -1)[range(8), plain]
    np.testing.assert_allclose([pair.logprob for pair in pairs], expected, atol=2e-3)


def test_a_seeded_stream_repeats_alone_and_in_company(usual):
    model = tb.onnx.load(decoder())

    def stream(seed, prompt=PROMPT, temperature=6):
        return tb.generate_async(model, prompt, 12, temperature=temperature, top_p=0.95, seed=seed)

    (alone,) = together(stream(1))
    *_, again, other, unseeded, another = together(
        stream(1, [9] * 40), stream(3, [8], 0), stream(1), stream(2), stream(None), stream(None)
    )
    assert again == alone != other and unseeded != another


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_have_no_finite_top_fail_only_their_own_stream(usual, temperature):
    logits = np.tile(LOGITS, (POSITIONS, 1))
    logits[10], logits[20, 50], logits[30, 50], logits[40] = np.nan, np.nan, np.inf, -np.inf
    model = tb.onnx.load(scripted(logits))

    async def count(length):
        tokens = []
        with pytest.raises(ValueError, match="no token can be chosen"):
            async for token in tb.generate_async(model, [0] * length, temperature=temperature):
                tokens.append(token)
        return len(tokens)

    async def main():
        return await asyncio.gather(*map(count, (11, 19, 28, 37)))

    assert asyncio.run(main()) == [0, 2, 3, 4]
