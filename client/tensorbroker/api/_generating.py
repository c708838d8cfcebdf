"""Chat and completions: from a request's parameters to streams of text."""

from typing import Any

import msgspec

from tensorbroker import text
from tensorbroker.api._choices import Choice, answer, stream
from tensorbroker.api._errors import Refusal
from tensorbroker.api._exchange import Exchange
from tensorbroker.api._forms import ChatForm, CompletionForm, Form
from tensorbroker.api._models import Served
from tensorbroker.api._parameters import Chat, Completion, Generating, each_text, unsupported

_MAX_PROMPTS = 2048
_MAX_COPIED_BYTES = 2**27  # since each choice has its own copy of the prompt
_ROLES = ("system", "developer", "user", "assistant")
_LEAST_TOP_P = 1e-30  # OpenAI allows 0, which leaves the likeliest token


async def chat(exchange: Exchange, body: dict[str, Any]) -> None:
    asked = Chat.of(body)
    exchange.take_places(asked.n)
    served = await exchange.models.find(asked.model, "generate")
    if not (template := served.settings.chat_template):
        raise Refusal(400, f"the model {asked.model} has no chat template. Use /v1/completions.", "model")
    messages = [_message(message, number, template) for number, message in enumerate(asked.messages)]
    most = min(filter(None, (asked.max_tokens, asked.max_completion_tokens)), default=None)
    options: dict[str, Any] = {"logprobs": asked.logprobs, "chat_template_kwargs": asked.chat_template_kwargs}
    texts = [text.chat_async(served.model, messages, most, **options, **own) for own in _options(asked, served)]
    await _respond(exchange, asked, ChatForm(asked.model), served, texts, asked.logprobs)


async def complete(exchange: Exchange, body: dict[str, Any]) -> None:
    asked = Completion.of(body)
    if asked.logprobs:
        raise unsupported("logprobs", "Give 0, for the log-probability of each chosen token and of no others.")
    prompts, logprobs = each_text("prompt", asked.prompt, _MAX_PROMPTS), type(asked.logprobs) is int
    exchange.take_places(asked.n * len(prompts))
    served = await exchange.models.find(asked.model, "generate")
    choices = _options(asked, served)
    texts = [
        text.complete_async(served.model, prompt, asked.max_tokens, logprobs=logprobs, **own)
        for prompt in prompts
        for own in choices
    ]
    await _respond(exchange, asked, CompletionForm(asked.model), served, texts, logprobs)


async def _respond(
    exchange: Exchange,
    asked: Generating,
    form: Form,
    served: Served,
    texts: list[text.AsyncTextStream],
    logprobs: bool,
) -> None:
    ends = _ends(asked, served)
    choices = [Choice(index, each, ends, logprobs, index % asked.n == 0) for index, each in enumerate(texts)]
    if asked.stream:
        await stream(exchange, form, choices, bool(asked.stream_options and asked.stream_options.include_usage))
    else:
        await answer(exchange, form, choices)


def _options(asked: Generating, served: Served) -> list[dict[str, Any]]:
    """For each of a prompt's choices. They differ in their seeds."""
    if asked.n > 1 and asked.n * len(msgspec.json.encode(asked)) > _MAX_COPIED_BYTES:
        raise Refusal(400, f"n is {asked.n}, which is too many choices for a prompt of this size", "n")
    shared = {
        "stop": list(filter(None, [asked.stop] if isinstance(asked.stop, str) else asked.stop)),
        "temperature": asked.temperature,
        "top_k": max(0, asked.top_k),
        "top_p": max(_LEAST_TOP_P, asked.top_p),
        "min_p": asked.min_p,
        "repetition_penalty": asked.repetition_penalty,
        "presence_penalty": asked.presence_penalty,
        "frequency_penalty": asked.frequency_penalty,
        "logit_bias": {int(token): bias for token, bias in asked.logit_bias.items()},
        "eos_token_id": _ends(asked, served),
    }
    return [shared | {"seed": None if asked.seed is None else (asked.seed + n) % 2**64} for n in range(asked.n)]


def _ends(asked: Generating, served: Served) -> frozenset[int]:
    return frozenset([*asked.stop_token_ids, *(() if asked.ignore_eos else served.settings.end_tokens)])


def _message(message: dict[str, Any], number: int, template: str) -> dict[str, Any]:
    """Clients send an answer's message back as it came, with its empty fields."""
    for name in ("tool_calls", "function_call", "audio"):
        if message.get(name):
            raise unsupported(f"messages[{number}].{name}", "Leave it out.")
    if (role := message.get("role")) not in _ROLES:
        place = f"messages[{number}].role"
        raise Refusal(400, f"{place} must be one of {', '.join(_ROLES)}, not {role!r:.60}", place)
    # It is OpenAI's newer word for "system", which few templates know.
    role = "system" if role == "developer" and role not in template else role
    return {name: message.get(name) for name in ("content", "name", "reasoning_content")} | {"role": role}
