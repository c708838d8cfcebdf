"""Streams of tokens from a decoder. Each step is an ordinary call, so the worker batches those of all streams."""

import contextlib
import operator
from collections.abc import AsyncIterator, Generator, Iterable, Iterator
from math import inf
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbroker._graph import tracing
from tensorbroker._tensor import scopes
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.ops.dtypes import Array

if TYPE_CHECKING:
    from tensorbroker._models.model import Model

_INPUTS = ("input_ids", "attention_mask", "position_ids", "use_cache_branch")
_EXPORT = "Export it with `optimum-cli export onnx --task text-generation-with-past`."
_NO_TOP = (
    "no token can be chosen, since the model's logits hold NaN, or their largest is infinite. "
    "Check its weights, and if it has float16, that its values fit that type."
)
_TRACED_TOKENS = 11
_NUMBERS = (int, float, np.integer, np.floating)

_Step = tuple[list[Array], Any, bool]  # the inputs, the cache, and whether only the last logits are wanted


def generate(
    model: "Model",
    prompt_ids: Any,
    max_new_tokens: int = 64,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    eos_token_id: int | Iterable[int] | None = None,
) -> Iterator[int]:
    """The ids of the tokens that follow a prompt, each as soon as it is known.

    At temperature 0 each is the likeliest. Otherwise it is drawn from the `top_k` likeliest, and of those, from the
    fewest that are together as likely as `top_p`. The stream ends after a token that is an `eos_token_id`.
    """
    stream = _Stream(model, prompt_ids, max_new_tokens, _Sampler(temperature, top_k, top_p, seed), eos_token_id)

    def tokens() -> Generator[int]:
        while stream.left:
            yield stream.choose(stream.advance(stream.next_step()).numpy())

    return tokens()


def generate_async(
    model: "Model",
    prompt_ids: Any,
    max_new_tokens: int = 64,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    eos_token_id: int | Iterable[int] | None = None,
) -> AsyncIterator[int]:
    """Like `generate`, for `async for`."""
    import asyncio  # it is slow to import, and whoever calls this has it already

    stream = _Stream(model, prompt_ids, max_new_tokens, _Sampler(temperature, top_k, top_p, seed), eos_token_id)

    async def tokens() -> AsyncIterator[int]:
        while stream.left:
            step = stream.next_step()
            if not stream.decoder.is_traced(*step):
                with _explained():
                    await asyncio.to_thread(stream.decoder.trace_ahead, *step)
            yield stream.choose(await stream.advance(step).numpy_async())

    return tokens()


def trace_ahead(model: "Model") -> None:
    """Spare a decoder's first text the time that tracing takes. Whatever is wrong is for a stream to report."""
    if model._decoder is not None and tracing.current() is None:
        with contextlib.suppress(Exception):
            _Stream(model, [0] * _TRACED_TOKENS, 0, _Sampler(0, None, None, None), None).trace_ahead()


class _Sampler:
    def __init__(self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None) -> None:
        if not (isinstance(temperature, _NUMBERS) and 0 <= temperature < inf):
            raise ValueError(f"temperature must be a number from 0 up, not {temperature!r}")
        if not (top_p is None or (isinstance(top_p, _NUMBERS) and 0 < top_p <= 1)):
            raise ValueError(f"top_p must be more than 0 and at most 1, not {top_p!r}")
        self.is_greedy = not temperature
        self._temperature, self._top_p = temperature, top_p
        self._top_k = None if top_k is None else _count("top_k", top_k)
        self._random = np.random.default_rng(None if seed is None else _count("seed", seed))

    def draw(self, logits: Array) -> int:
        if not np.isfinite(top := logits.max()):
            raise ValueError(_NO_TOP)
        tokens = np.arange(logits.size)
        if self._top_k and self._top_k < logits.size:
            tokens = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype("float64") - top) / self._temperature)
        if self._top_p is not None and self._top_p < 1:
            ordered = np.sort(weights)[::-1]
            totals = ordered.cumsum()
            weights[weights < ordered[np.searchsorted(totals, self._top_p * totals[-1])]] = 0
        totals = weights.cumsum()
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], side="right")])


class _Stream:
    def __init__(self, model: "Model", prompt: Any, count: int, sampler: _Sampler, ends: Any) -> None:
        from tensorbroker._models.model import Model
        from tensorbroker._models.narrow import held_as

        if not isinstance(model, Model):
            raise TypeError(f"tokens come from what tb.onnx.load or tb.lookup gives, not {type(model).__name__}")
        if (model._blueprint.graph.text or {}).get("task") == "generate":
            raise Unsupported(
                "a decoder from tb.transformers.load has no key-value cache, so it cannot generate. It gives the "
                f"logits of whole texts, as model(input_ids, position_ids). {_EXPORT}"
            )
        if lacking := _lacking(model):
            raise Unsupported(f"this model cannot generate. It needs: {'; '.join(lacking)}. {_EXPORT}")
        assert model._decoder is not None
        self.left = _count("max_new_tokens", count)
        self.decoder, self._sampler, self._new, self._seen = model._decoder, sampler, _prompt(prompt), 0
        ends = () if ends is None else ends if np.iterable(ends) else [ends]
        self._ends = {_count("eos_token_id", token) for token in ends}
        self._ports = [model.inputs[n] for n in self.decoder.ports.inputs]
        _, dtype, shape = model.inputs[self.decoder.ports.past[0]]
        self._cache = self.decoder.empty((1, *(shape or ())[1:]), held_as(dtype or "float32"))

    def next_step(self) -> _Step:
        return self._inputs(self._new, self._seen), self._cache, self._new.size > 1

    def advance(self, step: _Step) -> Tensor:
        """Start the next step. Its token is chosen from what this gives."""
        decoder, total = self.decoder, self._seen + self._new.size
        with _explained():
            outputs, best, self._cache = decoder.step(*step)
        if best is None or decoder.ports.logits is None:
            raise Unsupported(f"this model's logits do not have the axes batch, position and token. {_EXPORT}")
        self._seen = total
        scopes.exempt([self._cache])
        return best if self._sampler.is_greedy else outputs[decoder.ports.logits]

    def trace_ahead(self) -> None:
        prompt, count = self._new, self._new.size
        self.decoder.trace_ahead(self._inputs(prompt, 0), self._cache, True)
        self.decoder.trace_ahead(self._inputs(prompt[:, :1], count), self._cache.repeat(1 + count, 0), False)

    def _inputs(self, new: Array, seen: int) -> list[Array]:
        total = seen + new.size
        values = (new, np.ones((1, total), bool), np.arange(seen, total)[None], np.array([seen > 0]))
        return [values[_INPUTS.index(name)].astype(dtype or "int64") for name, dtype, _ in self._ports]

    def choose(self, result: Array) -> int:
        token = int(result.item()) if self._sampler.is_greedy else self._sampler.draw(result.ravel())
        if token < 0:
            raise ValueError(_NO_TOP)
        self._new, self.left = np.array([[token]]), 0 if token in self._ends else self.left - 1
        return token


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """Says why a model whose step cannot be traced cannot generate."""
    from tensorbroker._models.decoder import Irregular

    try:
        yield
    except Irregular:
        raise Unsupported(f"this model's present is not its past and the new positions. {_EXPORT}") from None
    except tracing.NeedsValue as need:
        raise Unsupported(f"{need}. {_EXPORT}") from None


def _lacking(model: "Model") -> list[str]:
    inputs, lacking = [port.name for port in model.inputs], []
    if "input_ids" not in inputs:
        lacking.append("an input named input_ids")
    if "logits" not in [port.name for port in model.outputs]:
        lacking.append("an output named logits")
    if model._decoder is None:
        lacking.append(
            "inputs past_key_values.N.key and .value of four axes, each with an output present.N.key or .value"
        )
    else:
        shapes = {(shape[1], shape[3]) for n in model._decoder.ports.past if (shape := model.inputs[n].shape)}
        if [tuple(map(type, sizes)) for sizes in shapes] != [(int, int)]:
            lacking.append("one fixed number of heads, and one depth, for all of its past")
    if others := [name for name in inputs if name not in _INPUTS and not name.startswith("past_key_values.")]:
        lacking.append(f"to do without the inputs {', '.join(others)}")
    return lacking


def _prompt(ids: Any) -> Array:
    if isinstance(ids, str | bytes):
        raise TypeError("a prompt is token ids, not text: pass it through the model's tokenizer")
    array = np.array(ids if isinstance(ids, list | tuple) else np.asarray(ids))
    if not array.size:
        raise ValueError("a prompt needs at least one token: start with the model's first, such as bos_token_id")
    if array.dtype.kind not in "iu":
        raise TypeError(f"a prompt's token ids are integers, not {array.dtype}")
    if array.ndim > 2 or (array.ndim == 2 and len(array) > 1):
        raise ValueError(
            f"a stream has one prompt, and this has shape {array.shape}. Streams that run at once are batched."
        )
    if array.min() < 0 or array.max() >= 2**31:
        raise IndexError(
            f"the prompt holds {array.min() if array.min() < 0 else array.max()}, which is no token's id"
        )
    return array.reshape(1, -1)


def _count(name: str, value: Any) -> int:
    try:
        if (number := operator.index(value)) >= 0:
            return number
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    raise ValueError(f"{name} must be 0 or more, not {number}")
