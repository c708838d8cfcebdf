"""What a caller gives `generate`, checked where it is given."""

import operator
import secrets
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from tensorbroker._session.streams import StreamDeadline
from tensorbroker_protocol.codec import MAX_ITEMS
from tensorbroker_protocol.host.values import named, parse_positive
from tensorbroker_protocol.messages.compute import MAX_CONTEXT
from tensorbroker_protocol.ops.dtypes import Array
from tensorbroker_protocol.sampling import Sampling

_ID_LIMIT = 2**31
_REALS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


class Options(NamedTuple):
    max_new_tokens: int
    sampling: Sampling
    ends: tuple[int, ...] | None  # None: the model's own
    logprobs: bool
    deadline: StreamDeadline


def checked_options(given: Mapping[str, Any]) -> Options:
    """From `generate`'s arguments, by name. The timeout starts now.

    A missing seed is chosen here, so that a stream that is opened again makes the same draws.
    """
    count, timeout, logprobs = given["max_new_tokens"], given["timeout"], given["logprobs"]
    sampling = Sampling(
        **{name: _real(name, given[name]) for name in _REALS if given[name] is not None},
        top_k=0 if given["top_k"] is None else min(_count("top_k", given["top_k"]), _ID_LIMIT),
        logit_bias=_biases(given["logit_bias"]),
        seed=secrets.randbits(64) if given["seed"] is None else _count("seed", given["seed"]) % 2**64,
    )
    sampling.check()
    if not isinstance(logprobs, bool | np.bool_):
        raise TypeError(f"logprobs is True or False, not {logprobs!r:.60}")
    return Options(
        MAX_CONTEXT if count is None else _count("max_new_tokens", count),
        sampling,
        _ends(given["eos_token_id"]),
        bool(logprobs),
        StreamDeadline(None if timeout is None else named("timeout", parse_positive, timeout)),
    )


def checked_prompt(ids: Any) -> Array:
    if isinstance(ids, str | bytes):
        raise TypeError("a prompt is token ids, not text: use tb.text.complete, or the model's tokenizer")
    array = np.asarray(ids)
    if not array.size:
        raise ValueError("a prompt needs at least one token: start with the model's first, such as bos_token_id")
    if array.dtype.kind not in "iu":
        raise TypeError(f"a prompt's token ids are integers, not {array.dtype}")
    if array.ndim > 2 or (array.ndim == 2 and len(array) > 1):
        raise ValueError(
            f"a stream has one prompt, and this has shape {array.shape}. Streams that run at once are batched."
        )
    if array.min() < 0 or array.max() >= _ID_LIMIT:
        raise IndexError(
            f"the prompt holds {array.min() if array.min() < 0 else array.max()}, which is no token's id"
        )
    return array.astype("int32").ravel()


def _ends(given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    ends = {_count("eos_token_id", token) for token in (given if np.iterable(given) else [given])}
    _check_length("eos_token_id", len(ends))
    return tuple(sorted(token for token in ends if token < _ID_LIMIT))


def _biases(given: Any) -> tuple[tuple[int, float], ...]:
    if given is None:
        return ()
    if not isinstance(given, Mapping):
        raise TypeError(f"logit_bias is a dict from token ids to numbers, not {type(given).__name__}")
    _check_length("logit_bias", len(given))
    return tuple([(_count("a key of logit_bias", n), _real("a value of logit_bias", x)) for n, x in given.items()])


def _check_length(name: str, length: int) -> None:
    if length > MAX_ITEMS:
        raise ValueError(f"{name} takes at most {MAX_ITEMS} tokens, not {length}")


def _real(name: str, value: Any) -> float:
    try:
        if isinstance(value, Real):
            return float(value)
    except OverflowError:
        pass
    raise ValueError(f"{name} must be a number, not {value!r:.60}")


def _count(name: str, value: Any) -> int:
    try:
        if (number := operator.index(value)) >= 0:
            return number
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r:.60}") from None
    raise ValueError(f"{name} must be 0 or more, not {number}")
