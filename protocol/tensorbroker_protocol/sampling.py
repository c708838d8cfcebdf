"""How a token is chosen from logits. A draw depends on a seed and a position alone, so company cannot change it."""

from collections import Counter
from collections.abc import Sequence
from math import inf, isfinite
from typing import NamedTuple

import numpy as np

from tensorbroker_protocol.ops.dtypes import Array
from tensorbroker_protocol.records import Record

NO_TOKEN = -1
NO_TOKEN_REASON = (
    "no token can be chosen, since the model's logits hold NaN, or their largest is infinite. "
    "Check its weights, and if it has float16, that its values fit that type."
)
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_FLOAT32 = np.finfo("float32")


class Adjustments(NamedTuple):
    """A token's logit gains its bias, is divided by its penalty (multiplied, if negative) and loses its charge."""

    tokens: Array
    biases: Array
    penalties: Array
    charges: Array


class Sampling(Record):
    """The options have the meaning that transformers gives them, and OpenAI for presence and frequency."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int = 0

    def check(self) -> None:
        for name, is_right, wanted in (
            ("temperature", 0 <= self.temperature < inf, "a number from 0 up"),
            ("top_k", self.top_k >= 0, "0 or more"),
            ("top_p", 0 < self.top_p <= 1, "more than 0 and at most 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("repetition_penalty", 0 < self.repetition_penalty < inf, "a number above 0"),
            ("presence_penalty", isfinite(self.presence_penalty), "a finite number"),
            ("frequency_penalty", isfinite(self.frequency_penalty), "a finite number"),
            ("seed", 0 <= self.seed < 2**64, "from 0 to 2**64 - 1"),
        ):
            if not is_right:
                raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r}")
        for token, bias in self.logit_bias:
            if not (0 <= token < 2**31 and bias < inf):
                raise ValueError(f"logit_bias takes token ids and numbers below infinity, not {token}: {bias}")

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    def filters(self) -> Array:
        """A row for `draw`. A temperature above 0 stays a normal number, which no GPU flushes to zero."""
        temperature = self.temperature and min(max(self.temperature, 1e-30), float(_FLOAT32.max))
        return np.array([temperature, min(self.top_k, 2**24), max(self.top_p, 1e-30), self.min_p], "float32")

    def adjustments(self, repeated: set[int], counts: Counter[int]) -> Adjustments:
        """`repeated` are the tokens of the prompt and those generated, and `counts` counts the latter."""
        biases = dict(self.logit_bias)
        penalised = repeated if self.repetition_penalty != 1 else counts.keys() if self.has_penalties else set()
        tokens = [*penalised, *(biases.keys() - penalised)]
        times = np.array([counts.get(token, 0) for token in tokens])
        return Adjustments(
            np.array(tokens, "int32"),
            np.array([biases.get(token, 0) for token in tokens] if biases else np.zeros(len(tokens)), "float32"),
            np.where(np.arange(len(tokens)) < len(penalised), self.repetition_penalty, 1).astype("float32"),
            (self.presence_penalty * (times > 0) + self.frequency_penalty * times).astype("float32"),
        )


def keys_of(seeds: Sequence[int], positions: Sequence[int]) -> Array:
    """A row for `draw` for each seed, at the position of the token that is drawn. The mix is SplitMix64's."""
    keys = _mixed64(np.array(seeds, "uint64")) + np.array(positions, "uint64") * np.uint64(_GOLDEN_RATIO)
    return _mixed64(keys).view("uint32").reshape(-1, 2)


def draw(logits: Array, filters: Array, key: Array) -> int:
    """One row of the op `sample`. NO_TOKEN if any logit is NaN, or the largest is infinite.

    Tokens rank by their logits, and those that tie by their ids, the lower first. At temperature 0 the first is
    taken. Otherwise the first `top_k` stay, then the fewest of those that have `top_p` of their probability, and
    then those that are at least `min_p` times as likely as the first. These race, each with exponential noise. A
    last bit of difference in the logits rarely changes the winner, whereas it would shift a whole running total.
    """
    temperature, top_k, top_p, min_p = filters
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        return NO_TOKEN
    if not temperature:
        return best
    with np.errstate(all="ignore"):
        tokens = np.arange(logits.size)
        if 0 < top_k < logits.size:
            tokens = _first(logits, np.partition(logits, -int(top_k))[-int(top_k)], int(top_k))
        if top_p < 1:
            ranked = np.sort(kept := logits[tokens])[::-1]
            totals = np.exp((ranked - logits[best]) / temperature).cumsum(dtype="float64")
            last = int(np.searchsorted(totals, top_p * totals[-1]))
            tokens = tokens[_first(kept, ranked[last], last + 1)]
        scores = (logits[tokens] - logits[best]) / temperature
        scores[np.exp(scores) < min_p] = -inf
        return int(tokens[(scores - np.log(_noise(tokens, key))).argmax()])


def _first(logits: Array, least: float, count: int) -> Array:
    """The places of the first so many in rank, the last of which has the logit `least`."""
    kept = logits > least
    kept[np.flatnonzero(logits == least)[: count - np.count_nonzero(kept)]] = True
    return np.flatnonzero(kept)


def _noise(tokens: Array, key: Array) -> Array:
    """Exponential, in float32. Winners have small values, and those keep all of their bits."""
    bits = _mixed32(_mixed32(tokens.astype("uint32") ^ key[0]) + key[1])
    uniform = np.minimum((bits.astype("float32") + 0.5) * 2.0**-32, 1 - _FLOAT32.epsneg)
    noise: Array = -np.log1p(-uniform)
    return noise


def _mixed32(x: Array) -> Array:
    """MurmurHash3's finaliser."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    mixed: Array = x ^ x >> 16
    return mixed


def _mixed64(x: Array) -> Array:
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    mixed: Array = x ^ x >> 31
    return mixed
