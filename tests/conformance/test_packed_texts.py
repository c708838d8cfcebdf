"""Text programs run on packed tokens, and each caller gets what it would get alone."""

import asyncio

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import tensorbroker as tb
from support.crowd import at_once, clients, is_waiting
from support.models import reference
from support.pools import frozen, until
from support.text_programs import WEIGHTS, WIDTH, WORDS, TextProgram, inputs


def gathered(client, calls):
    """Each call's value or error. They are made while the worker stands still."""

    async def read_all():
        with frozen(client.worker.pid):
            reads = asyncio.gather(*[call().numpy_async() for call in calls], return_exceptions=True)
            await asyncio.to_thread(until, lambda: is_waiting(client))
        return await reads

    return asyncio.run(read_all())


def encoder(xp, ids, mask, pooling):
    """Written as a user would, with its attention spelt out."""
    weights = {name: xp.asarray(x) for name, x in WEIGHTS.items()}
    x = weights["words"][ids] + weights["places"][xp.minimum(xp.arange(ids.shape[1]), 500)]
    query, key, value = (x @ weights["mix"][:, n * WIDTH : (n + 1) * WIDTH] for n in range(3))
    scores = xp.where(mask[:, None, :], query @ key.mT / WIDTH**0.5, np.float32(-1e9))
    x = x + softmax(xp, scores) @ value
    return pooling(xp, x, mask)


POOLINGS = {
    "none": lambda xp, x, mask: x,
    "mean": lambda xp, x, mask: (x * mask[..., None]).sum(1) / xp.astype(mask.sum(1, keepdims=True) + 1, x.dtype),
    "first": lambda xp, x, mask: x[:, 0],
    "last": lambda xp, x, mask: xp.take_along_axis(x, (mask.sum(1) - 1)[:, None, None], axis=1),
}


def texts(count, length, seed=0):
    ids, mask, *_ = inputs(count, length, seed + length)
    return ids, mask > 0


def traced(pooling="mean"):
    compiled = tb.compile(lambda ids, mask: encoder(tb, ids, mask, POOLINGS[pooling]))
    for shape in [(1, 3), (1, 4), (2, 3), (3, 4), (4, 6)]:
        compiled(*texts(*shape)).numpy()
    return compiled


def check(requests, results, pooling="mean"):
    for request, result in zip(requests, results, strict=True):
        np.testing.assert_allclose(result, encoder(np, *request, POOLINGS[pooling]), 1e-4, 1e-4)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_an_encoder_runs_packed_with_holes_and_batches_of_its_own(client, pooling):
    compiled = traced(pooling)
    requests = [texts(*shape) for shape in [(1, 9), (1, 31), (1, 2), (3, 17), (2, 5), (5, 8), (1, 20)]]
    before = client.stats()
    check(requests, gathered(client, [lambda x=x: compiled(*x) for x in requests]), pooling)
    after = client.stats()
    assert (after.packed_calls - before.packed_calls, after.unpacked) == (len(requests), {})
    assert after.merged_calls > before.merged_calls


def capped(xp, scores, mask):
    return softmax(xp, xp.where(mask, xp.tanh(scores / 0.5) * 0.5, np.float32(-1e30)))


def floored(xp, scores, mask):
    least = np.finfo("float32").min
    return softmax(xp, xp.maximum(scores + xp.where(mask, np.float32(0), least), least))


def zeros_for_nan(xp, scores, mask):
    weights = softmax(xp, xp.where(mask, scores, -np.inf))
    return xp.where(xp.isnan(weights), 0, weights)


def zeros_for_the_blind(xp, scores, mask):
    return xp.where(xp.any(mask, axis=-1, keepdims=True), softmax(xp, xp.where(mask, scores, -np.inf)), 0)


def softmax(xp, scores):
    powers = xp.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("weights_of", [capped, floored, zeros_for_nan, zeros_for_the_blind])
def test_scores_that_are_capped_floored_or_zeroed_run_packed(cpu, weights_of, causal):
    def attend(xp, x, mask):
        places, mask = xp.arange(x.shape[1]), mask[:, None, :]
        return weights_of(xp, x @ x.mT * 0.3, mask & (places <= places[:, None]) if causal else mask) @ x

    compiled = tb.compile(lambda x, mask: attend(tb, x, mask))
    for count, length in [(2, 5), (3, 7), (4, 9), (2, 12)]:
        x, mask = inputs(count, length, 0)[2], np.ones((count, length), bool)
        mask[0], mask[1, :2] = False, False  # so that some queries see no key
        before = cpu.stats().packed_calls
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(compiled(x, mask).numpy(), attend(np, x, mask), 1e-4, 1e-4)
    assert cpu.stats().packed_calls == before + 1, cpu.stats().unpacked


def test_a_very_long_text_and_ones_of_no_token_or_one_are_right_among_short_ones(client):
    compiled = traced("none")
    requests = [texts(1, length) for length in (5, 1, 2100, 12, 7)]
    before = client.stats().packed_calls
    check(requests, gathered(client, [lambda x=x: compiled(*x) for x in requests]), "none")
    assert client.stats().packed_calls - before == 4
    attend = tb.compile(lambda x: tb.nn.attention(x, x, x))
    features = [inputs(1, length, 0)[2] for length in (4, 0, 9, 6)]
    results = gathered(client, [lambda x=x: attend(x) for x in features])
    for x, result in zip(features, results):
        np.testing.assert_allclose(result, tb.nn.attention(x, x, x).numpy(), 1e-4, 1e-4)


def test_a_bad_index_fails_only_its_own_call(client):
    compiled, requests = traced(), [texts(1, length) for length in (5, 9, 12, 7)]
    requests[1][0][0, 3] = WORDS
    results = gathered(client, [lambda x=x: compiled(*x) for x in requests])
    assert type(results.pop(1)) is IndexError
    check(requests[:1] + requests[2:], results)


def test_a_program_that_mixes_tokens_with_no_rule_is_padded_and_its_op_is_named(client):
    compiled = tb.compile(lambda x: tb.sort(tb.nn.attention(x, x, x), axis=1))
    features = [inputs(1, length, 0)[2] for length in (4, 9, 6, 11, 5)]
    for x, result in zip(features, gathered(client, [lambda x=x: compiled(x) for x in features])):
        np.testing.assert_allclose(result, np.sort(tb.nn.attention(x, x, x).numpy(), axis=1), 1e-4, 1e-4)
    stats = client.stats()
    assert (stats.packed_calls, [*stats.unpacked]) == (0, ["sort runs along the tokens or the texts"])


def test_large_results_of_each_text_are_not_computed_for_many_that_are_absent(pool, backend):
    with tb.connect(pool.address, backend=backend, memory_limit="24MiB") as client:
        wide = np.linspace(0, 1, 2**19, dtype="float32")  # of which 16 rows would pass the limit
        compiled = tb.compile(lambda x: tb.nn.attention(x, x, x)[:, -1, :1] * wide)
        for x in [inputs(1, length, 0)[2] for length in (4, 9, 6)]:
            np.testing.assert_allclose(
                compiled(x).numpy(), tb.nn.attention(x, x, x).numpy()[:, -1, :1] * wide, 1e-4
            )
        assert client.stats().packed_calls == 2


def test_a_scalar_that_decides_a_window_is_not_taken_from_another_call(client):
    def windowed(x, reach):
        places = tb.arange(x.shape[1])
        return tb.nn.attention(x, x, x, abs(places[:, None] - places) <= reach)

    compiled = tb.compile(windowed)
    for reach in (2, 5, 2):
        for x in [inputs(1, length, 0)[2] for length in (9, 14, 12)]:
            np.testing.assert_allclose(compiled(x, reach).numpy(), windowed(x, reach).numpy(), 1e-4, 1e-4)
    assert client.stats().packed_calls >= 6


@pytest.mark.parametrize("part", range(3))
def test_random_text_programs_give_numpys_values(pool, backend, long, part):
    """With the default settings. The second caller's features hold NaN and infinities."""
    counts = [(1, 1, 1), (3, 3, 3), (2, 4, 3)][part]
    # The software adapter takes seconds to compile each program.
    seeds, packed = range(part, 300 if long else 9 if backend == "software" else 48, 3), 0
    with clients(pool.address, 3, backend=backend) as crowd:
        weights = [tb.publish("texts", WEIGHTS, device=client.device) for client in crowd]
        for seed in seeds:
            program = TextProgram(seed)
            compiled = tb.compile(lambda *given, program=program: program(tb, *given))

            def run(number, arrays, compiled=compiled):
                given = [tb.asarray(x, device=crowd[number].device) for x in arrays]
                tb.eval(results := compiled(weights[number], *given))
                return results

            for count, length in zip(counts * 2, (5, 7, 10, 8, 6, 9)):
                run(0, inputs(count, length, seed))
            before = crowd[0].stats().packed_calls
            for lengths, spoiled in [((13, 6, 21), None), ((40, 9, 300), None), ((11, 15, 8), 1)]:
                requests = [inputs(*sizes, seed, n == spoiled) for n, sizes in enumerate(zip(counts, lengths))]
                futures = at_once(crowd, lambda number, _, run=run, given=requests: run(number, given[number]))
                for number in {0, 1, 2} - {spoiled}:
                    for actual, expected in zip(futures[number].result(), program.expected(*requests[number])):
                        np.testing.assert_allclose(actual.numpy(), expected, 2e-3, 2e-3, err_msg=f"seed {seed}")
            packed += crowd[0].stats().packed_calls > before
        assert packed >= 0.6 * len(seeds)
        tb.unpublish("texts")


@pytest.fixture(scope="session", params=["plain", "optimised", "quantised"])
def minilm(request, tmp_path_factory):
    name = "model_quantized" if request.param == "quantised" else "model"
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")
    if request.param == "optimised":
        pytest.importorskip("torch")  # which onnxruntime's optimiser imports
        from onnxruntime.transformers import optimizer

        model = optimizer.optimize_model(path, "bert", num_heads=12, hidden_size=384)
        model.save_model_to_file(path := str(tmp_path_factory.mktemp("minilm") / "optimised.onnx"))
    return path, request.param


@pytest.mark.network
def test_the_published_minilm_runs_packed(pool, backend, minilm, long):
    (path, kind), rng = minilm, np.random.default_rng(0)
    if backend == "software" and kind != "plain" and not long:
        pytest.skip("--long runs it")
    with tb.connect(pool.address, backend=backend) as client:
        model, requests = tb.onnx.load(path), []
        for shape in [(2, 5), (3, 4), (2, 7)]:
            ids, mask = rng.integers(1000, 9000, shape), np.ones(shape, "int64")
            mask[-1, -2:] = 0
            requests.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
        for request, result in zip(requests, gathered(client, [lambda x=x: model(x) for x in requests])):
            (expected,) = reference(path, request)
            # A quantised model rounds to 256 steps, so a last bit that differs can move a value by a whole step.
            assert np.linalg.norm(result - expected) <= (0.1 if kind == "quantised" else 1e-4) * np.linalg.norm(
                expected
            )
        stats = client.stats()
        assert (stats.packed_calls, stats.unpacked, stats.exact_sizes) == (3, {}, {})
