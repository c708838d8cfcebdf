"""tb.text, with no PyTorch. Tokens are checked against the `tokenizers` library's own, and values against NumPy."""

import asyncio
import itertools
import os
import pickle
import signal
import threading
import time
from unittest import mock

import numpy as np
import pytest

import tensorbroker as tb
from support import text_models
from support.models import parsed
from support.pools import command, frozen, run_python
from support.text_models import FAMILIES, LINES, PROSE, embeddings, scores, text_model
from tensorbroker._models.text import TextSettings
from tensorbroker._session.read_ahead import ReadAhead
from tensorbroker._transport.channel import Channel
from tensorbroker.text._inputs import Inputs
from tensorbroker.text._tokenizer import Tokenizer

TEXTS = [*LINES, "", "  ", "Ünïcödé 😀 \x00", PROSE, *LINES[::-1]]


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


def awaited(function):
    return lambda *arguments, **options: asyncio.run(function(*arguments, **options))


@pytest.fixture(params=["blocking", "async"])
def embed(request):
    return tb.text.embed if request.param == "blocking" else awaited(tb.text.embed_async)


def test_rows_of_token_ids_are_embedded_as_they_are(cpu):
    model, (first, second) = text_model(), LINES[:2]
    ids = text_models.tokenizer().encode(second).ids
    np.testing.assert_allclose(tb.text.embed(model, [first, ids]), embeddings([first, second]), atol=1e-5)
    for wrong, error in (([1, -1], IndexError), ([2**40], IndexError), ([1] * 41, ValueError), ([1.5], TypeError)):
        with pytest.raises(error, match="text 1"):
            tb.text.embed(model, [first, wrong])


def test_embeddings_and_scores_are_in_the_texts_order(client):
    model, ranker, usage = text_model(), text_model("rerank"), tb.text.Usage()
    close(tb.text.embed(model, TEXTS, usage=usage), embeddings(TEXTS))
    assert usage.prompt_tokens == sum(map(len, text_models.tokenizer().encode_batch(TEXTS)))
    close(tb.text.rerank(ranker, LINES[3], TEXTS), scores(LINES[3], TEXTS))
    close(asyncio.run(tb.text.rerank_async(ranker, LINES[3], TEXTS[:3])), scores(LINES[3], TEXTS[:3]))


def test_one_text_no_texts_and_any_iterable_are_taken(cpu, embed):
    model = text_model()
    close(embed(model, LINES[1]), embeddings(LINES[1:2])[0])
    close(embed(model, []), np.zeros((0, 24), "float32"))
    close(embed(model, np.array(LINES)), embeddings(LINES))
    many = list(itertools.islice(itertools.cycle(TEXTS), 2500))
    close(embed(model, iter(many), timeout=100), embeddings(many))


def test_one_text_has_one_score_and_no_texts_have_none(cpu):
    ranker = text_model("rerank")
    close(tb.text.rerank(ranker, "", LINES[1]), scores("", LINES[1:2])[0])
    assert tb.text.rerank(ranker, "why", iter(())).shape == (0,)


def test_a_text_of_no_tokens_has_an_embedding_of_zeros_or_an_error(cpu):
    close(tb.text.embed(text_model(family="bytes"), ["a", ""])[1], np.zeros(24, "float32"))
    with pytest.raises(ValueError, match="text 1 has no tokens"):
        tb.text.embed(text_model(family="bytes", pooling=("cls",)), ["a", ""])


def test_a_prompt_is_the_default_or_named_or_given(cpu):
    model = text_model(prompts={"query": "why: ", "title": "of "}, default_prompt_name="title")
    for options, prompt in [({}, "of "), ({"prompt_name": "query"}, "why: "), ({"prompt": ""}, "")]:
        close(tb.text.embed(model, LINES[:2], **options), embeddings([prompt + line for line in LINES[:2]]))
    with pytest.raises(ValueError, match=r"no prompt named 'passage'. It has 'query', 'document', 'title'"):
        tb.text.embed(model, "a", prompt_name="passage")


def tokens(family, max_length, side, texts, query=None):
    """With the most characters that were tokenised at once."""
    tokenizer = Tokenizer(text_models.tokenizer_json(family).encode())
    tokenizer._tokenizer = spy = mock.Mock(wraps=tokenizer._tokenizer)
    settings = TextSettings(task="embed", max_length=max_length, truncation_side=side)
    made = Inputs(tokenizer, settings, "", query).tokens(texts, 0)
    return made, max(len(text) for call in spy.mock_calls for text in call.args[0])


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_text_is_cut_as_the_library_cuts_it_without_being_read_whole(family, side):
    long = 2**17
    texts = [PROSE * 150, " " * long + PROSE + "\n" * long, "q" * long, "漢" * long, "is " + "é" * long + " it"]
    texts += [("better" + " " * 2**12) * 70, *[PROSE[start:] * 2 for start in range(30)]]
    made, most = tokens(family, 40, side, texts)
    expected = text_models.tokenizer(family, 40, side).encode_batch(texts)
    assert made == [(each.ids, each.type_ids) for each in expected]
    assert most < 0.7 * long


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_pair_is_cut_as_the_library_cuts_it(family, side):
    texts = ["is " * count for count in (0, 1, 4, 5, 6, 7, 11, 12, 13, 30, 170, 171)]
    for max_length, query in itertools.product((12, 13), texts):
        expected = text_models.tokenizer(family, max_length, side).encode_batch([(query, x) for x in texts])
        assert tokens(family, max_length, side, texts, query)[0] == [(x.ids, x.type_ids) for x in expected]


@pytest.mark.parametrize(
    ("texts", "options", "error", "message"),
    [
        (["a", "b\ud83d"], {}, ValueError, r"text 1 has the lone surrogate '\\ud83d' at position 1"),
        (["a", "\udc00" + PROSE * 9], {}, ValueError, "text 1 has the lone surrogate"),
        ("a", {"prompt": "\udc00"}, ValueError, "the prompt has the lone surrogate"),
        (["a", None], {}, TypeError, "text 1 is None, and each must be a string"),
        (b"a", {}, TypeError, "not bytes"),
        (None, {}, TypeError, "not NoneType"),
        ("a", {"prompt": "b", "prompt_name": "query"}, TypeError, "not both"),
        ("a", {"timeout": -1}, ValueError, "timeout"),
    ],
)
def test_bad_input_is_named(cpu, embed, texts, options, error, message):
    with pytest.raises(error, match=message):
        embed(text_model(), texts, **options)


def test_the_wrong_kind_of_model_says_what_to_do(cpu):
    with pytest.raises(tb.Unsupported, match=r"carries no tokenizer.*tb.transformers.load"):
        tb.text.embed(tb.onnx.load(parsed("g (float[N] x) => (float[N] y) { y = Neg(x) }")), "a")
    with pytest.raises(tb.Unsupported, match=r"use tb.text.rerank"):
        tb.text.embed(text_model("rerank"), "a")
    with pytest.raises(tb.Unsupported, match=r"use tb.text.embed"):
        tb.text.rerank(text_model(), "a", ["b"])
    with pytest.raises(TypeError, match=r"tb.lookup.*not str"):
        tb.text.embed("minilm", "a")


@pytest.mark.parametrize("count", [1, 5, 10**5])
def test_a_timeout_covers_all_the_texts(cpu, embed, count):
    model = text_model()
    embed(model, TEXTS)
    with frozen(cpu.worker.pid), pytest.raises(tb.Timeout, match=r"within 0.2 s"):
        embed(model, itertools.islice(itertools.cycle(LINES), count), timeout=0.2)
    with pytest.raises(tb.Timeout):
        embed(model, itertools.cycle(LINES), timeout=0.2)
    close(embed(model, LINES), embeddings(LINES))


def test_texts_of_many_lengths_go_in_one_message_and_leave_no_read_behind(cpu):
    model, texts = text_model(), [" ".join(["flat"] * count) for count in range(1, 9)]
    tb.text.embed(model, texts)
    cpu.stats()  # which sends the frees that are waiting
    with mock.patch.object(Channel, "_send_message", autospec=True, side_effect=Channel._send_message) as send:
        close(tb.text.embed(model, texts), embeddings(texts))
    assert send.call_count == 1
    with frozen(cpu.worker.pid), pytest.raises(tb.Timeout):
        tb.text.embed(model, texts, timeout=0.05)
    assert cpu._session.connection.worker.channel.reads == 0


def test_texts_that_were_asked_of_a_worker_that_dies_go_to_the_next(serve):
    with tb.connect(serve("--no-gpu").address, backend="cpu") as client:
        model, pid, ask = text_model(), client.worker.pid, ReadAhead.ask
        tb.text.embed(model, LINES)
        os.kill(pid, signal.SIGSTOP)
        with mock.patch.object(ReadAhead, "ask", lambda *given: ask(*given) or os.kill(pid, signal.SIGKILL)):
            close(tb.text.embed(model, LINES), embeddings(LINES))
        assert client.stats().recoveries == 1


def test_a_timeout_covers_the_fetching_of_the_tokenizer(serve, embed):
    pool = serve("--no-gpu")
    with tb.connect(pool.address, backend="cpu"), mock.patch("tensorbroker.text._carried._tokenizers") as known:
        model, known.get.return_value, started = text_model(), None, time.monotonic()
        with frozen(pool.process.pid), pytest.raises(tb.Timeout):
            embed(model, "a", timeout=0.2)
        assert time.monotonic() - started < 5


def test_an_event_loop_leaves_slow_steps_to_threads(cpu):
    from tensorbroker._programs.recording import Recording

    model, threads = text_model(max_length=41), []

    def noted(function):
        return lambda *arguments: threads.append(threading.current_thread()) or function(*arguments)

    async def embed_all():
        return await asyncio.gather(*[tb.text.embed_async(model, LINES * 2) for _ in range(3)])

    with (
        mock.patch.object(Tokenizer, "ids", noted(Tokenizer.ids)),
        mock.patch.object(Recording, "__init__", noted(Recording.__init__)),
    ):
        close(asyncio.run(embed_all())[2][:3], embeddings(LINES[:3]))
    assert len(threads) > 3 and threading.main_thread() not in threads


def test_the_tokenizer_outlasts_a_restart_and_a_pickle_and_no_worker_gets_it(serve, pools, folder):
    code = """
    import pickle
    from tensorbroker_protocol.messages import objects

    fetched, get = [], objects.StoreLink.get
    objects.StoreLink.get = lambda *given: fetched.append(given[-1].size) or get(*given)
    with tb.connect(sys.argv[1], backend="cpu") as client:
        model = tb.lookup("embedder") if sys.argv[2] == "lookup" else pickle.load(open(sys.argv[2], "rb"))
        assert int(sys.argv[3]) not in fetched
        print(*tb.text.embed(model, ["Flat is better than nested."])[0])
        tb.text.embed(model, "again")
        assert fetched.count(int(sys.argv[3])) == 1 and "torch" not in sys.modules
        pickle.dumps(model)
        from support.pools import until, usage
        assert until(lambda: usage(sys.argv[1], client.worker.pid).bytes) == 400 * 24 * 4
    """
    pool, size = serve("--no-gpu"), len(text_models.tokenizer_json("wordpiece").encode())
    with tb.connect(pools("wgpu").address, backend="cpu"):
        model = text_model()
        with tb.connect(pool.address, backend="cpu"), open(f"{folder}/model", "wb") as file:
            pickle.dump(tb.publish("embedder", model), file)
    command("stop", "--address", pool.address)
    pool.start()
    tests = f"sys.path.append({text_models.__file__.removesuffix('support/text_models.py')!r})\n"
    for source in ("lookup", f"{folder}/model"):
        printed = run_python(f"\n    {tests}{code}", pool.address, source, size)
        close(np.array(printed.split(), "float32"), embeddings(["Flat is better than nested."])[0])
