"""A step as the bytes that its graphs take. `compiler/packing/decoder.py` and `sampler.py` describe those."""

from array import array
from collections.abc import Sequence
from itertools import accumulate, chain
from operator import attrgetter, sub

import numpy as np

from tensorbroker_protocol.ops.dtypes import Array
from tensorbroker_protocol.sampling import keys_of
from tensorbroker_worker.scheduling.sequences.scheduler import Step

_temperature = attrgetter("sampling.temperature")


def table_of(step: Step, tokens: int, sequences: int) -> bytes:
    """For a body with these capacities. The list of pages ends where the step's does."""
    pasts, starts = step.pasts, [*accumulate(map(sub, step.stops, step.pasts), initial=0)]
    positions = pasts if len(step.ids) == len(pasts) else [*chain.from_iterable(map(range, pasts, step.stops))]
    starts += starts[-1:] * (sequences + 1 - len(starts))
    firsts = [*accumulate(map(len, step.tables[:-1]), initial=0)]
    vectors: list[Sequence[int]] = [step.ids, positions, step.followed, starts, pasts, firsts]
    sizes = (tokens, tokens, sequences, sequences + 1, sequences, sequences)
    padded = [array("i", vector).tobytes().ljust(4 * size, b"\0") for vector, size in zip(vectors, sizes)]
    return b"".join([*padded, *step.tables])


def options_of(step: Step, rows: int) -> list[bytes]:
    """The filters and the keys, for a head with so many rows. Rows of padding are greedy."""
    draws, keys = step.draws, b""
    if any(map(_temperature, draws)):
        keys = keys_of([x.sampling.seed for x in draws], step.places).tobytes()
    return [b"".join([x.filters for x in draws]).ljust(16 * rows, b"\0"), keys.ljust(8 * rows, b"\0")]


def adjustments_of(step: Step, vocabulary: int) -> tuple[Array, Array] | None:
    """The places of the logits that change, and a row of numbers for each."""
    places, numbers = [], []
    for row, sequence in enumerate(step.draws):
        if sequence.is_adjusted and (own := sequence.adjustments()).tokens.size:
            places.append(own.tokens + row * vocabulary)
            numbers.append(np.stack(own[1:], axis=1))
    return (np.concatenate(places), np.concatenate(numbers)) if places else None


def repeated(rows: Array, capacity: int) -> bytes:
    """Adjusting a logit again changes nothing, since each adjustment starts from the model's own."""
    return np.resize(rows, (capacity, *rows.shape[1:])).tobytes()
