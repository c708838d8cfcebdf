"""Text generation: on a card beside a bare engine, both in float16, and on the CPU beside transformers' batch.

These variables narrow a run on a card:
  DECODER_ROWS     of rates, sampling, first-token, second-turn and gap, with commas
  DECODER_STREAMS  the numbers of streams for the rates, with commas
  DECODER_SECONDS  the length of a round
  DECODER_SHAPE    "tiny" tries our side alone, on a CPU worker
"""

import asyncio
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import tensorbroker as tb
from benchmarks import decoders, streams
from benchmarks.decoders import Decoder, Text
from benchmarks.measure import Row, in_turns, interleaved, need, settle, start_measuring
from benchmarks.streams import LONG_PROMPT, Sides, Streams

ROUND_SECONDS = float(os.environ.get("DECODER_SECONDS", 0.3))
CHAT_STREAMS = 16
_ROUNDS = 5
_SAMPLING = {"temperature": 0.7, "top_p": 0.9}
_FIRST_TURN, _ANSWER, _QUESTION = 2000, 16, 32
_ARRIVING_PROMPT = 8000
_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CPU_STREAMS, _CPU_PROMPT, _CPU_TOKENS = 8, 32, 32
_BARE = "the bare engine"


class _Targets(NamedTuple):
    rates: Mapping[int, float]  # by the number of streams
    others: Mapping[str, float | None]


_SMALL = {
    "torch": _Targets({1: 0.85, 16: 0.8, 64: 0.8, 256: 0.8}, {"sampling": 0.85, "first-token": 2, "gap": 25}),
    "wgpu": _Targets({1: 0.4, 16: 0.15, 64: 0.15}, {"sampling": 0.85, "first-token": None, "gap": 100}),
}
_LARGE = _Targets({1: 0.9, 64: 0.9}, {"second-turn": 0.3})


def run(address: str) -> Iterator[Row]:
    return _rows(address, decoders.SMALL, _SMALL[os.environ["TENSORBROKER_ENGINE"]])


def run_large(address: str) -> Iterator[Row]:
    return _rows(address, decoders.LARGE, _LARGE)


def chosen(variable: str, default: list[Any]) -> list[str]:
    return os.environ[variable].split(",") if variable in os.environ else list(map(str, default))


def _rows(address: str, decoder: Decoder, targets: _Targets) -> Iterator[Row]:
    need("torch", "transformers")
    on_card = os.environ.get("DECODER_SHAPE") != "tiny"
    decoder, backend = (decoder, "gpu") if on_card else (decoders.TINY, "cpu")
    counts = list(map(int, chosen("DECODER_STREAMS", list(targets.rates))))
    others = {"sampling": _sampling, "first-token": _first_token, "second-turn": _second_turn, "gap": _gap}
    works = {"rates": partial(_rates, counts=counts, targets=targets.rates, on_card=on_card)}
    works |= {name: partial(work, target=targets.others.get(name)) for name, work in others.items()}
    works["first-token"] = partial(works["first-token"], on_card=on_card)
    wanted = [works[name] for name in chosen("DECODER_ROWS", ["rates", *targets.others])]
    with tb.connect(address, backend=backend, op_fallback=False), ExitStack() as stack:
        sides = streams.start(decoder, address, backend, [*counts, CHAT_STREAMS], stack)
        for count in counts:
            warm_up(sides.ours, count)
        start_measuring()
        for work in wanted:
            for row in work(sides):
                row.work = f"{decoder.name}, {row.work}"
                yield row


def warm_up(side: Streams, count: int) -> None:
    """Each size of step is planned when first met."""
    with side.running(count):
        settle(partial(side.rate, 2 * ROUND_SECONDS), limit=3)


def steady(rate: Callable[[], float]) -> float:
    settle(rate)
    return in_turns(rate, rounds=_ROUNDS)[0]


def rate_of(side: Streams, count: int, **options: float) -> float:
    with side.running(count, **options):
        return steady(partial(side.rate, ROUND_SECONDS))


def _rates(sides: Sides, counts: list[int], targets: Mapping[int, float], on_card: bool) -> Iterator[Row]:
    for count in counts:
        ours, work = rate_of(sides.ours, count), f"{count} stream{'s' * (count > 1)}"
        peer = rate_of(sides.bare, count) if on_card else np.nan
        sides.check(sides.ours.texts + sides.bare.texts)
        yield Row(work, "tokens/s", ours, _BARE, peer, ours / peer, targets.get(count) if on_card else None)


def _sampling(sides: Sides, target: float | None) -> Iterator[Row]:
    """The rounds are long, since a short one's rate depends more on its prompts' lengths than on sampling."""

    def rate(**options: float) -> float:
        with sides.ours.running(CHAT_STREAMS, **options):
            while not sides.ours.rate(ROUND_SECONDS):
                pass  # all streams start with a prompt, and that step may have no plan yet
            return sides.ours.rate(3 * ROUND_SECONDS)

    ours, greedy = in_turns(partial(rate, **_SAMPLING), rate, rounds=_ROUNDS, uncounted=1)
    yield Row(f"{CHAT_STREAMS} streams, sampled", "tokens/s", ours, "greedy", greedy, ours / greedy, target)


def _turn(model: Any, prompt: list[int], count: int = 1) -> tuple[float, Text]:
    """The seconds to its first token, and the text."""
    started, tokens = time.perf_counter(), tb.generate(model, prompt, count)
    first = next(tokens)
    return time.perf_counter() - started, Text(prompt, [first, *tokens])


def _settle_on(seconds: Callable[[], float]) -> None:
    """For work that is much shorter than a round, since a few calls say nothing of plans that are being made."""

    def rate() -> float:
        end, times = time.perf_counter() + ROUND_SECONDS, [seconds()]
        while time.perf_counter() < end:
            times.append(seconds())
        return 1 / statistics.mean(times)

    settle(rate)


def _first_token(sides: Sides, target: float | None, on_card: bool) -> Iterator[Row]:
    rng = np.random.default_rng()

    def seconds() -> float:
        return _turn(sides.model, decoders.prompt(rng, LONG_PROMPT))[0]

    _settle_on(seconds)
    sides.check([_turn(sides.model, decoders.prompt(rng, LONG_PROMPT), _ANSWER)[1]])
    ours = in_turns(seconds, rounds=_ROUNDS, uncounted=1)[0] * 1e3
    peer = in_turns(sides.bare_first_token, rounds=_ROUNDS, uncounted=2)[0] * 1e3 if on_card else np.nan
    work = f"the first token after {LONG_PROMPT:,}"
    yield Row(work, "ms", ours, _BARE, peer, ours / peer, at_most=target if on_card else None)


def _second_turn(sides: Sides, target: float | None) -> Iterator[Row]:
    rng, texts = np.random.default_rng(), []

    def first() -> float:
        seconds, text = _turn(sides.model, decoders.prompt(rng, _FIRST_TURN), _ANSWER)
        texts[:] = [text]
        return seconds * 1e3

    def second() -> float:
        seconds, text = _turn(sides.model, texts[0].prompt + texts[0].tokens + decoders.prompt(rng, _QUESTION), 4)
        texts.append(text)
        return seconds * 1e3

    _settle_on(lambda: first() + second())
    earlier, later = in_turns(first, second, rounds=_ROUNDS)
    sides.check(texts)
    work = f"a second turn on {_FIRST_TURN:,}: its first token"
    yield Row(work, "ms", later, "the first turn's", earlier, later / earlier, at_most=target)


def _gap(sides: Sides, target: float | None) -> Iterator[Row]:
    rng = np.random.default_rng()

    def arrival() -> float:
        return _turn(sides.model, decoders.prompt(rng, _ARRIVING_PROMPT))[0]

    with sides.ours.running(CHAT_STREAMS):
        _settle_on(arrival)
        gap = sides.ours.longest_gap_during(lambda: [arrival() for _ in range(_ROUNDS)]) * 1e3
    sides.check(sides.ours.texts)
    work = f"the longest gap beside prompts of {_ARRIVING_PROMPT:,}"
    yield Row(work, "ms", gap, None, None, gap, at_most=target)


def run_on_cpu(address: str) -> Iterator[Row]:
    """In float32. One event loop has all streams, and each round has new prompts."""
    need("torch", "transformers")
    import torch
    import transformers

    module, rng = (
        transformers.AutoModelForCausalLM.from_pretrained(_SMOLLM, dtype="float32"),
        np.random.default_rng(0),
    )
    texts: list[Text] = []

    def prompts() -> list[list[int]]:
        return [decoders.prompt(rng, _CPU_PROMPT) for _ in range(_CPU_STREAMS)]

    def batch() -> None:
        ids, counts = torch.tensor(prompts()), {"min_new_tokens": _CPU_TOKENS, "max_new_tokens": _CPU_TOKENS}
        module.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **counts)

    with tb.connect(address, backend="cpu"), asyncio.Runner() as runner:
        model = tb.publish("decoder", tb.transformers.load(f"hf://{_SMOLLM}", precision="highest"))

        async def stream(prompt: list[int]) -> Text:
            return Text(prompt, [x async for x in tb.generate_async(model, prompt, _CPU_TOKENS, eos_token_id=())])

        async def gather() -> None:
            texts[:] = await asyncio.gather(*map(stream, prompts()))

        # Each side's threads spin for a while after its last call, and would take the other's cores.
        seconds = interleaved(lambda: runner.run(gather()), batch, rounds=_ROUNDS, pause=0.2)
    for text in texts:
        decoders.check_greedy(module, text)
    ours, peer = sum(len(text.tokens) for text in texts) / seconds[0], _CPU_STREAMS * _CPU_TOKENS / seconds[1]
    yield Row(f"SmolLM2, {_CPU_STREAMS} streams", "tokens/s", ours, "transformers' batch", peer, ours / peer, 0.7)
