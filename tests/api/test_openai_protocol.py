"""What the API answers. The `openai` package checks each answer against the types of OpenAI's specification."""

import base64
import codecs
import json
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import tensorbroker as tb
from support import text_models
from support.api import HELLO, HELLO_IDS, WORDS, ServedApi, talker
from support.decoders import POSITIONS, decoder, greedy
from support.models import parsed
from support.scripted import scripted
from support.text_models import LINES, text_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # as OpenAI marks completions

CHAT, COMPLETIONS, EMBEDDINGS, RERANK = "/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank"
BODIES = {
    CHAT: {"model": "chat", "messages": HELLO, "max_tokens": 3, "temperature": 0},
    COMPLETIONS: {"model": "chat", "prompt": "w10", "max_tokens": 3, "temperature": 0},
    EMBEDDINGS: {"model": "embed", "input": "Simple is better"},
    RERANK: {"model": "rank", "query": "better", "documents": LINES[:5]},
}


@pytest.fixture(scope="module")
def served(private_home):
    folder = tempfile.mkdtemp(prefix="tb-", dir="/tmp")
    with ServedApi(folder) as api:
        with tb.connect(api.address, backend="cpu"):
            tb.publish("chat", talker())
            tb.publish("team/base", talker(chat_template=None, end_tokens=(0,)))
            tb.publish("embed", text_model())
            tb.publish("unit", text_model(normalize=True))
            tb.publish("rank", text_model("rerank"))
            tb.publish("table", np.ones(3))
            tb.publish("negate", tb.onnx.load(parsed("g (float[] x) => (float[] y) { y = Neg(x) }")))
        yield api
    shutil.rmtree(folder)


@pytest.fixture
def api(served):
    with tb.connect(served.address, backend="cpu"):
        yield served


def words(prompt, count):
    """By onnxruntime."""
    return [WORDS[token] for token in greedy(decoder(), prompt, count)]


def chat(api, **options):
    return api.openai.chat.completions.create(**{"model": "chat", "messages": HELLO, "max_tokens": 12} | options)


def said(api, **options):
    return chat(api, **options).choices[0].message.content


def refusal(api, path, **changes):
    status, answer = api.ask(path, BODIES[path] | changes)
    assert set(answer["error"]) == {"message", "type", "param", "code"}
    return status, answer["error"]


def test_the_models_are_those_of_text(api):
    listed = {model.id: model.task for model in api.openai.models.list()}
    assert listed == {
        "chat": "generate",
        "embed": "embed",
        "rank": "rerank",
        "team/base": "generate",
        "unit": "embed",
    }
    assert api.openai.models.retrieve("team/base").max_model_len == POSITIONS
    for name in ("absent", "table", "negate"):
        with pytest.raises(openai.NotFoundError, match="There are chat, team/base") as raised:
            chat(api, model=name)
        assert (raised.value.code, raised.value.param) == ("model_not_found", "model")
    assert "is for /v1/embeddings" in refusal(api, CHAT, model="embed")[1]["message"]
    assert "no chat template" in refusal(api, CHAT, model="team/base")[1]["message"]


def test_each_request_sees_what_is_published_now(api):
    def width():
        return len(
            api.openai.embeddings.create(model="changing", input="a", encoding_format="float").data[0].embedding
        )

    tb.publish("changing", text_model())
    assert width() == 24
    tb.publish("changing", text_model(truncate_dim=8))
    assert width() == 8
    tb.unpublish("changing")
    with pytest.raises(openai.NotFoundError):
        width()


def test_a_chat_has_its_text_its_reason_and_its_usage(api):
    answer = chat(api, temperature=0)
    (choice,) = answer.choices
    assert (answer.object, answer.model, answer.id[:9]) == ("chat.completion", "chat", "chatcmpl-")
    assert (choice.message.role, choice.message.content.split()) == ("assistant", words(HELLO_IDS, 12))
    assert (choice.finish_reason, choice.logprobs) == ("length", None)
    assert answer.usage.to_dict() == {"prompt_tokens": 4, "completion_tokens": 12, "total_tokens": 16}
    assert chat(api, max_tokens=None, max_completion_tokens=5).usage.completion_tokens == 5
    long = [{"role": "user", "content": "w10 " * (POSITIONS - 100)}]
    assert chat(api, messages=long, max_tokens=None).usage.total_tokens == POSITIONS


def test_a_streamed_chat_is_the_same_in_chunks(api):
    options = {"seed": 1, "max_tokens": 150, "logit_bias": {"4": 8, "5": 8}}
    first, *chunks, last, usage = chat(api, stream=True, stream_options={"include_usage": True}, **options)
    text = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert (text, WORDS[4] in text, WORDS[5] in text) == (said(api, **options), True, True)
    assert (first.choices[0].delta.role, last.choices[0].finish_reason) == ("assistant", "length")
    assert {(x.id, x.usage, x.choices[0].finish_reason) for x in chunks} == {(first.id, None, None)}
    assert (usage.choices, usage.usage.total_tokens) == ([], 154)
    status, events = api.ask(CHAT, BODIES[CHAT] | {"stream": True})
    assert (status, events.endswith("}\n\ndata: [DONE]\n\n"), "usage" in events) == (200, True, False)


def test_many_streams_at_once_each_get_their_own_text(api):
    def streamed(seed):
        return "".join(x.choices[0].delta.content or "" for x in chat(api, seed=seed, max_tokens=40, stream=True))

    with ThreadPoolExecutor(24) as threads:
        texts = list(threads.map(streamed, range(24)))
    model = tb.lookup("chat")
    assert texts == ["".join(tb.text.chat(model, HELLO, 40, temperature=1, seed=seed)) for seed in range(24)]


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 0.3},
        {"top_p": 0.3},
        {"top_k": 2},
        {"min_p": 0.6},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.2},
        {"logit_bias": {20: 100}},
        {"seed": 8},
        {"chat_template_kwargs": {"mood": "w50"}},
    ],
    ids=str,
)
def test_an_option_means_what_it_does_in_python(api, option):
    options = {"temperature": 2, "seed": 7} | option
    text = said(api, max_tokens=30, extra_body=options)
    assert text == "".join(tb.text.chat(tb.lookup("chat"), HELLO, 30, **options))
    assert text != said(api, max_tokens=30, temperature=2, seed=7)


def test_values_that_only_the_protocol_has_are_obeyed(api):
    expected = words(HELLO_IDS, 12)
    assert said(api, top_p=0).split() == expected
    assert said(api, seed=-5, extra_body={"top_k": -1}) == said(api, seed=2**64 - 5)
    assert len({said(api, temperature=2, max_tokens=30) for _ in range(3)}) == 3
    parts = [{"type": "text", "text": "w10 "}, {"type": "text", "text": "w11"}]
    assert said(api, temperature=0, messages=[{"role": "user", "content": parts}]).split() == expected
    earlier = chat(api, max_tokens=1, logit_bias={"30": 100}).choices[0].message.model_dump()
    messages = [{"role": "developer", "content": "w20"}, earlier]
    assert said(api, temperature=0, messages=messages).split() == words([1, 20, 3, 30, 3], 12)


def test_a_text_stops_at_a_string_or_at_an_end_token(api):
    whole = said(api, seed=3)
    stop = " ".join(whole.split()[5:7])
    for given in (stop, ["absent", "", stop]):
        (choice,) = chat(api, seed=3, stop=given).choices
        assert (choice.message.content, choice.finish_reason) == (whole[: whole.index(stop)], "stop")
    (choice,) = chat(api, logit_bias={"30": 100}, extra_body={"stop_token_ids": [30]}).choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")
    ending = {"model": "team/base", "prompt": "w10", "logit_bias": {"0": 100}}
    assert [x.choices[0].finish_reason for x in api.openai.completions.create(stream=True, **ending)] == ["stop"]
    assert api.openai.completions.create(**ending, extra_body={"ignore_eos": True}).usage.completion_tokens == 16


def test_several_choices_differ_and_count_their_prompt_once(api):
    answer, texts = chat(api, n=3, seed=5, temperature=2), ["", "", ""]
    for chunk in chat(api, n=3, seed=5, temperature=2, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert ([choice.message.content for choice in answer.choices], len(set(texts))) == (texts, 3)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (4, 36)


def test_logprobs_are_those_of_the_chosen_tokens(api):
    tokens = list(tb.generate(tb.lookup("chat"), HELLO_IDS, 12, logprobs=True))
    whole = chat(api, temperature=0, logprobs=True, top_logprobs=0).choices[0].logprobs.content
    chunks = [chunk.choices[0].logprobs for chunk in chat(api, temperature=0, logprobs=True, stream=True)]
    for given in (whole, [each for chunk in chunks if chunk for each in chunk.content]):
        assert [(x.token, bytes(x.bytes).decode()) for x in given] == [(WORDS[x.id],) * 2 for x in tokens]
        assert [x.logprob for x in given] == pytest.approx([x.logprob for x in tokens], abs=1e-4)
    answer = api.openai.completions.create(model="chat", prompt=HELLO_IDS, max_tokens=3, temperature=0, logprobs=0)
    given = answer.choices[0].logprobs
    assert given.token_logprobs == pytest.approx([x.logprob for x in tokens[:3]], abs=1e-4)
    assert given.text_offset == [0, len(given.tokens[0]), len("".join(given.tokens[:2]))]


def test_a_completion_takes_each_form_of_prompt(api):
    def texts(prompt, **options):
        answer = api.openai.completions.create(model="chat", prompt=prompt, temperature=0, **options)
        return [choice.text.split() for choice in answer.choices], answer.usage.prompt_tokens

    first, second = words([10, 11], 16), words([12], 16)
    assert texts("w10 w11") == texts([10, 11]) == ([first], 2)
    assert texts(["w10 w11", "w12"]) == texts([[10, 11], [12]]) == ([first, second], 3)
    assert texts(["w10 w11", "w12"], n=2) == ([first, first, second, second], 3)
    assert texts("w10", max_tokens=0) == ([[]], 1)
    # The specification has no null for a chunk's reason, though OpenAI's own server sends one.
    events = api.ask(COMPLETIONS, BODIES[COMPLETIONS] | {"prompt": "w12", "max_tokens": 16, "stream": True})[1]
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events.split("\n\n")[:-2]]
    assert "".join(choice["text"] for choice in choices).split() == second
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["length"]


def test_embeddings_come_as_floats_or_base64_from_texts_or_tokens(api):
    expected, ids = text_models.embeddings(LINES), [x.ids for x in text_models.tokenizer().encode_batch(LINES)]
    for given in (LINES, ids):
        answer = api.openai.embeddings.create(model="embed", input=given, encoding_format="float")
        np.testing.assert_allclose([row.embedding for row in answer.data], expected, atol=1e-5)
        assert [row.index for row in answer.data] == list(range(len(LINES)))
        assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(map(len, ids))
    for given in (LINES[0], ids[0]):
        (row,) = api.ask(EMBEDDINGS, {"model": "embed", "input": given, "encoding_format": "base64"})[1]["data"]
        np.testing.assert_allclose(np.frombuffer(base64.b64decode(row["embedding"]), "<f4"), expected[0], atol=1e-5)
    with openai.OpenAI(base_url=api.url, api_key="none") as usual:  # which asks for base64 by itself
        vector = usual.embeddings.create(model="embed", input=LINES[0]).data[0].embedding
    np.testing.assert_allclose(vector, expected[0], atol=1e-5)


def test_fewer_dimensions_are_normalised_again_if_the_model_normalises(api):
    first = text_models.embeddings(LINES[:1])[0, :5]
    for model, expected in (("embed", first), ("unit", first / np.linalg.norm(first))):
        (row,) = api.ask(EMBEDDINGS, {"model": model, "input": LINES[0], "dimensions": 5})[1]["data"]
        np.testing.assert_allclose(row["embedding"], expected, atol=1e-5)


def test_reranking_gives_the_best_first(api):
    scores = text_models.scores("better", LINES[:5])
    order, answer = np.argsort(-scores).tolist(), api.ask(RERANK, BODIES[RERANK])[1]
    assert [(x["index"], x["document"]["text"]) for x in answer["results"]] == [(n, LINES[n]) for n in order]
    np.testing.assert_allclose([x["relevance_score"] for x in answer["results"]], scores[order], atol=1e-5)
    pairs = text_models.tokenizer().encode_batch([("better", line) for line in LINES[:5]])
    assert answer["usage"]["total_tokens"] == sum(map(len, pairs))
    options = {"documents": [{"text": line} for line in LINES[:5]], "top_n": 2, "return_documents": False}
    options["max_tokens_per_doc"] = 4096  # which is Cohere's default, and more than the model takes
    best = api.ask("/v2/rerank", BODIES[RERANK] | options)[1]["results"]
    assert [(x["index"], "document" in x) for x in best] == [(n, False) for n in order[:2]]
    assert api.ask(RERANK, BODIES[RERANK] | {"documents": []})[1]["results"] == []


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        (CHAT, "tools", [{"type": "function", "function": {"name": "find"}}]),
        (CHAT, "tool_choice", "required"),
        (CHAT, "response_format", {"type": "json_object"}),
        (CHAT, "top_logprobs", 2),
        (CHAT, "store", True),
        (CHAT, "reasoning_effort", "high"),
        (CHAT, "temprature", 1),
        (CHAT, "temperature", 2.5),
        (CHAT, "temperature", "hot"),
        (CHAT, "temperature", 10**400),
        (CHAT, "max_tokens", 0),
        (CHAT, "max_tokens", True),
        (CHAT, "n", 129),
        (CHAT, "stop", [3]),
        (CHAT, "stop", "\ud83d"),
        (CHAT, "logit_bias", {"word": 1}),
        (CHAT, "logit_bias", {"1": 101}),
        (CHAT, "stream_options", {"include_obfuscation": True}),
        (CHAT, "stream_options", {"other": 1}),
        (CHAT, "messages", []),
        (CHAT, "messages", None),
        (CHAT, "messages", "Hello"),
        (CHAT, "messages", [{"role": "tool", "content": "w10"}]),
        (CHAT, "messages", [{"role": ["user"], "content": "w10"}]),
        (CHAT, "messages", [{"role": "assistant", "tool_calls": [{"id": "1"}]}]),
        (CHAT, "messages", [{"role": "user", "content": "cut \ud83d"}]),
        (CHAT, "model", None),
        (CHAT, "model", "\udc00"),
        (COMPLETIONS, "echo", True),
        (COMPLETIONS, "suffix", "w11"),
        (COMPLETIONS, "best_of", 2),
        (COMPLETIONS, "logprobs", 1),
        (COMPLETIONS, "prompt", ["w10", 11]),
        (COMPLETIONS, "prompt", [-1]),
        (EMBEDDINGS, "input", []),
        (EMBEDDINGS, "input", ["a"] * 2049),
        (EMBEDDINGS, "input", ["a", None]),
        (EMBEDDINGS, "dimensions", 25),
        (EMBEDDINGS, "encoding_format", "int8"),
        (RERANK, "documents", [{"title": "a"}]),
        (RERANK, "documents", ["a " * 1000 + "\ud83d"]),
        (RERANK, "max_tokens_per_doc", 5),
        (RERANK, "top_n", -1),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_parameter_that_cannot_be_obeyed_is_refused_by_its_name(served, path, name, value):
    status, error = refusal(served, path, **{name: value})
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert (error["param"].partition("[")[0], name in error["message"]) == (name, True)


@pytest.mark.parametrize("stream", [False, True])
def test_what_the_model_cannot_take_is_a_400_even_for_a_stream(served, stream):
    for path, changes, cause in (
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        (CHAT, {"messages": [{"role": "user"}]}, 'no "content"'),
        (CHAT, {"logit_bias": {"97": 1}}, "logit_bias holds 97"),
        (COMPLETIONS, {"prompt": [97]}, "holds 97"),
        (COMPLETIONS, {"prompt": ""}, "at least one token"),
        (COMPLETIONS, {"prompt": ["w10", "w10 " * 601]}, "601 tokens"),
    ):
        status, error = refusal(served, path, stream=stream, **changes)
        assert (status, cause in error["message"]) == (400, True), error
    assert error["code"] == "context_length_exceeded"


def test_a_failure_in_the_middle_of_a_stream_is_an_event_that_clients_raise(api):
    logits = np.zeros((POSITIONS, len(WORDS)))
    logits[:, 20], logits[200] = 30, np.nan
    tb.publish("failing", talker(scripted(logits)))
    chunks = chat(api, model="failing", max_tokens=300, stream=True)
    assert (next(chunks).choices[0].delta.role, next(chunks).choices[0].delta.content[:3]) == ("assistant", "w20")
    with pytest.raises(openai.APIError, match="logits hold NaN"):
        list(chunks)
    tb.unpublish("failing")


def test_a_large_prompt_is_not_copied_for_many_choices(served):
    status, error = refusal(served, CHAT, n=128, messages=[{"role": "user", "content": "w10 " * 2**19}])
    assert (status, error["param"]) == (400, "n")


def test_tokens_that_an_encoder_cannot_take_are_refused(served):
    for ids, cause in (([1, 50_000], "holds 50000"), ([1] * 41, "41 tokens")):
        status, error = refusal(served, EMBEDDINGS, input=ids)
        assert (status, cause in error["message"]) == (400, True)


def test_each_parameter_of_the_openai_package_is_known_and_may_be_null(served):
    types = openai.types
    for path, parameters in {
        CHAT: types.chat.completion_create_params.CompletionCreateParamsStreaming,
        COMPLETIONS: types.completion_create_params.CompletionCreateParamsStreaming,
        EMBEDDINGS: types.EmbeddingCreateParams,
    }.items():
        names = parameters.__annotations__
        assert served.ask(path, dict.fromkeys(names) | BODIES[path])[0] == 200
        for name in names:
            answer = served.ask(path, BODIES[path] | {name: [[[]]]})[1]
            assert answer.get("error", {}).get("code") != "unknown_parameter", name


def test_neutral_values_and_metadata_change_nothing(api):
    neutral = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "store": False, "stop": []}
    neutral |= {"user": "ann", "metadata": {"run": "1"}, "n": 1, "logit_bias": {}, "logprobs": False}
    assert said(api, temperature=0, **neutral).split() == words(HELLO_IDS, 12)


@pytest.mark.parametrize(
    ("content_type", "encoding"),
    [
        ("application/json", "utf-8-sig"),
        ("application/json", "utf-16"),
        ("application/json", "utf-16-be"),
        ("application/json; charset=utf-8", "utf-16"),
        ('Application/JSON;Charset="UTF8"', "utf-8"),
        ("application/json; charset=ISO-8859-1", "latin-1"),
        ("application/json; charset=windows-1252", "cp1252"),
    ],
)
def test_a_body_may_come_in_any_usual_encoding(served, content_type, encoding):
    body = json.dumps(BODIES[RERANK] | {"documents": ["café"]}, ensure_ascii=False, indent=2).replace("\n", "\r\n")
    status, answer = served.ask(RERANK, body.encode(encoding), {"Content-Type": content_type})
    assert (status, answer["results"][0]["document"]["text"]) == (200, "café")


def test_a_body_that_cannot_be_read_is_explained(served):
    good = json.dumps(BODIES[EMBEDDINGS]).encode()
    for body, headers, expected, cause in (
        (good, {"Content-Type": None}, 415, "is missing"),
        (good, {"Content-Type": "text/plain"}, 415, "text/plain"),
        (good, {"Content-Type": "application/x-www-form-urlencoded"}, 415, "Send application/json"),
        (good, {"Content-Type": "application/json; charset=punycode"}, 415, "punycode"),
        (good, {"Content-Encoding": "gzip"}, 415, "uncompressed"),
        (good.replace(b"Simple", b"caf\xe9"), {}, 400, "not UTF-8"),
        (b"", {}, 400, "not JSON"),
        (codecs.BOM_UTF8, {}, 400, "not JSON"),
        (good[:-1], {}, 400, "not JSON"),
        (good[:-1] + b', "dimensions": NaN}', {}, 400, "NaN"),
        (good[:-1] + b', "\\ud800": 1}', {}, 400, "unknown"),
        (b"[]", {}, 400, "JSON object"),
        (b"[" * 10**6, {}, 400, "too deeply"),
    ):
        status, answer = served.ask(EMBEDDINGS, body, headers)
        assert (status, cause in answer["error"]["message"]) == (expected, True), answer


def test_a_wrong_route_gets_the_right_ones(served):
    for path, body, expected in (("/v1/responses", {}, 404), ("/chat/completions", {}, 404), (CHAT, None, 405)):
        status, answer = served.ask(path, body)
        assert (status, CHAT in answer["error"]["message"]) == (expected, True)
