"""What each request may hold. A parameter is obeyed, or has no bearing on the answer, or is refused by its name."""

import difflib
import re
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from msgspec import Meta

from tensorbroker.api._errors import Refusal

_Count = Annotated[int, Meta(ge=0)]
_Positive = Annotated[int, Meta(ge=1)]
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Token = Annotated[int, Meta(ge=0, lt=2**31)]
_TokenKey = Annotated[str, Meta(pattern=r"^[0-9]{1,9}\Z")]
_Bias = Annotated[float, Meta(ge=-100, le=100)]
_Stop = Annotated[str, Meta(max_length=1000)]
# One text or several, each as a string or as token ids.
Texts = str | Annotated[list[str | _Token | list[_Token]], Meta(min_length=1)]

# These are for bills, logs and caches, and change no answer.
_HARMLESS = {
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "user",
}
_PATH = re.compile(r" - at (`key` in )?`\$\.(.*)`$")


class Parameters(msgspec.Struct, kw_only=True):
    model: str

    # The parameters that are not obeyed, each with the values that ask for nothing.
    NEUTRAL: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @classmethod
    def of(cls, body: dict[str, Any]) -> Self:
        """A null is a parameter that was left out."""
        given = {}
        for name, value in body.items():
            if value is None or name in _HARMLESS:
                continue
            if name in cls.__struct_fields__:
                given[name] = _whole_characters(name, value)
            elif value not in cls.NEUTRAL.get(name, ()):
                raise cls._not_obeyed(name)
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            if (path := _PATH.search(message := str(error))) is not None:
                problem = message[: path.start()].replace("`", "")
                raise Refusal(400, f"{path[2]} is wrong. {problem}.", re.split(r"\W", path[2])[0]) from None
            missing = next(x.name for x in msgspec.structs.fields(cls) if x.required and x.name not in given)
            raise Refusal(400, f"{missing} is missing", missing, "missing_required_parameter") from None

    @classmethod
    def _not_obeyed(cls, name: str) -> Refusal:
        if name in cls.NEUTRAL:
            allowed = " or ".join([msgspec.json.encode(value).decode() for value in cls.NEUTRAL[name]])
            return unsupported(name, f"Leave it out{', or give ' * bool(allowed)}{allowed}.")
        name = name[:100]
        near = "".join([f" Did you mean {x}?" for x in difflib.get_close_matches(name, cls.__struct_fields__, 1)])
        return Refusal(400, f"the parameter {name} is unknown.{near}", name, "unknown_parameter")


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None
    continuous_usage_stats: Literal[False] | None = None


class Generating(Parameters, kw_only=True):
    """The defaults and ranges are OpenAI's, and from `top_k` on, vLLM's."""

    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=64)] = ""
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: _Fraction = 1.0
    seed: int | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: Annotated[dict[_TokenKey, _Bias], Meta(max_length=1024)] = {}
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: _Fraction = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    stop_token_ids: Annotated[list[_Token], Meta(max_length=1024)] = []
    ignore_eos: bool = False

    NEUTRAL: ClassVar[dict[str, tuple[Any, ...]]] = {
        "best_of": (1,),
        "echo": (False,),
        "response_format": ({"type": "text"},),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "min_tokens": (0,),
        "priority": (0,),
        "use_beam_search": (False,),
    }


class Chat(Generating, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=10_000)]
    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    logprobs: bool = False
    chat_template_kwargs: dict[str, Any] | None = None

    NEUTRAL: ClassVar[dict[str, tuple[Any, ...]]] = Generating.NEUTRAL | {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "top_logprobs": (0,),
        "modalities": (["text"],),
        "reasoning_effort": (),
        "verbosity": ("medium",),
        "store": (False,),
        "audio": (),
        "moderation": (),
        "prediction": (),
        "web_search_options": (),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
    }


class Completion(Generating, kw_only=True):
    prompt: Texts
    max_tokens: _Count = 16
    logprobs: _Count | Literal[False] | None = None  # how many other tokens to give at each place

    NEUTRAL: ClassVar[dict[str, tuple[Any, ...]]] = Generating.NEUTRAL | {"suffix": ("",)}


class Embedding(Parameters, kw_only=True):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Positive | None = None
    prompt_name: str | None = None

    NEUTRAL: ClassVar[dict[str, tuple[Any, ...]]] = {"priority": (0,), "truncate_prompt_tokens": (-1,)}


class Document(msgspec.Struct):
    text: str


class Reranking(Parameters, kw_only=True):
    query: str
    documents: Annotated[list[str | Document], Meta(max_length=10_000)]
    top_n: _Count = 0
    return_documents: bool = True
    max_tokens_per_doc: _Positive | None = None

    NEUTRAL: ClassVar[dict[str, tuple[Any, ...]]] = Embedding.NEUTRAL | {
        "max_chunks_per_doc": (1,),
        "rank_fields": ([], ["text"]),
    }


def unsupported(name: str, remedy: str) -> Refusal:
    return Refusal(400, f"this server does not support {name}. {remedy}", name, "unsupported_parameter")


def each_text(name: str, texts: Any, most: int) -> list[Any]:
    """Strings, or else lists of token ids."""
    if isinstance(texts, str):
        return [texts]
    if len(kinds := set(map(type, texts))) > 1:
        raise Refusal(400, f"{name} holds strings, or token ids, or lists of token ids, and not a mixture", name)
    if int not in kinds and len(texts) > most:
        raise Refusal(400, f"{name} holds {len(texts)} texts, and a request takes at most {most}", name)
    return [texts] if int in kinds else texts


def _whole_characters(name: str, value: Any) -> Any:
    """JavaScript leaves half of an emoji where it cuts a string, and JSON can carry that."""
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError as error:
        half = f"\\u{ord(error.object[error.start]):04x}"
        raise Refusal(400, f"{name} holds the lone surrogate {half}, which is half of a character", name) from None
    except RecursionError:
        raise Refusal(400, f"{name} is nested too deeply", name) from None
    return value
