"""Which of the waiting calls go together, and at what shape. Nothing here waits or keeps a clock."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import NamedTuple, Protocol, TypeVar

from tensorbroker_worker.compiler.packing.rewrite import Packing
from tensorbroker_worker.compiler.variants import Variant
from tensorbroker_worker.scheduling.programs import SizedProgram

# The number of callers is rounded up to one of these, which bounds the plans.
BATCH_SIZES = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64)
MAX_CALLERS = BATCH_SIZES[-1]
# Callers' own inputs and outputs are copied, which stops paying when they are large.
MAX_COPIED_BYTES = 2**25
# An answer's bytes count this many times, since all of a batch's should fit in one staging buffer.
ANSWER_WEIGHT = 4
_MASKING = 1.1  # what a padded run costs beside an exact one of the same size
_UNSEEN_PART = 0.03


class Shape(NamedTuple):
    """What a plan is made for. Inputs are given by position."""

    sizes: tuple[int, ...]
    callers: int = 1
    padding: Variant | Packing | None = None  # the rewrite that lets it serve smaller sizes
    private: tuple[int, ...] = ()  # the inputs that differ between callers
    donated: tuple[int, ...] = ()  # the inputs that may be written to
    is_capacity: bool = False  # its program serves smaller sizes as it is, like a decoder's step


exactly = lru_cache(1024)(Shape)  # cached, since making a tuple is a noticeable part of a lone call's time
at_most = lru_cache(1024)(partial(Shape, is_capacity=True))


class Ready(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def sized(self) -> SizedProgram: ...


R = TypeVar("R", bound=Ready)


def batch_size(callers: int) -> int:
    return BATCH_SIZES[bisect_left(BATCH_SIZES, callers)] if callers <= MAX_CALLERS else callers


def callers_worth_padding(callers: int, sized: SizedProgram) -> int:
    """All of them, or else a batch that is full, if spare rows would take longer than another run."""
    once, each = sized.seconds
    if (batch_size(callers) - callers) * each <= once:
        return callers
    return BATCH_SIZES[bisect_left(BATCH_SIZES, callers) - 1]


def most_callers(copied_bytes: int) -> int:
    """The largest batch that pays, if each call brings and takes this many bytes."""
    return BATCH_SIZES[max(1, bisect_left(BATCH_SIZES, MAX_COPIED_BYTES // max(1, copied_bytes) + 1)) - 1]


def most_on_host(sized: SizedProgram) -> int:
    """The batch past which a run's fixed cost no longer shows. A larger one only makes its first calls late."""
    once, each = sized.seconds
    return next((size for size in BATCH_SIZES[1:] if once <= _UNSEEN_PART * size * each), MAX_CALLERS)


def seconds(shape: Shape, sized: SizedProgram) -> float:
    once, each = sized.seconds
    return (once + shape.callers * each) * (_MASKING if shape.padding else 1)


def batch_with_first(by_sizes: Sequence[SizedProgram]) -> tuple[list[int], SizedProgram | None]:
    """The calls that go with the first, and their bucket. They are split where padding costs more than a run."""
    first = by_sizes[0]
    if first.bucket is None:
        return [n for n, sized in enumerate(by_sizes) if sized.sizes == first.sizes], None
    members: dict[tuple[int, ...], list[int]] = {}
    buckets = []
    for number, sized in enumerate(by_sizes):
        if sized.variant is first.variant and (bucket := sized.bucket) is not None:
            if bucket.sizes not in members:
                buckets.append(bucket)
            members.setdefault(bucket.sizes, []).append(number)
    buckets.sort(key=lambda bucket: bucket.seconds[1])
    total, largest = sum(map(len, members.values())), buckets[-1]
    once, each = largest.seconds
    wasted = batch_size(total) * each - sum([len(members[b.sizes]) * b.seconds[1] for b in buckets])
    is_chain = all(map(SizedProgram.covers, buckets[1:], buckets))  # as the buckets of one varying size are
    if wasted <= once and (is_chain or all(map(largest.covers, buckets))):
        return sorted(chain(*members.values())), largest
    # Dynamic programming: best[n] has the least time for the first n buckets, and their last run's start and size.
    best: list[tuple[float, int, SizedProgram]] = [(0.0, 0, first)]
    for end, last in enumerate(buckets):
        options, count = [], 0
        whole: SizedProgram | None = last
        for start in range(end, -1, -1):
            if whole is None or (not is_chain and (whole := buckets[start].join(whole)) is None):
                break
            count += len(members[buckets[start].sizes])
            once, each = whole.seconds
            options.append((best[start][0] + once + batch_size(count) * each, start, whole))
        best.append(min(options, key=lambda option: option[0]))
    end = len(buckets)
    while True:
        _, start, whole = best[end]
        together = sorted([number for bucket in buckets[start:end] for number in members[bucket.sizes]])
        if together[0] == 0:
            return together, whole
        end = start


def runs(own: Shape, wanted: Shape) -> float:
    """How many runs of a plan it takes to do the work of one of the wanted shape."""
    if isinstance(wanted.padding, Packing):
        return max(1, wanted.sizes[0] / own.sizes[0], wanted.sizes[1] / own.sizes[1])
    return max(1, wanted.callers / own.callers)


def stand_in(ready: Iterable[R], shape: Shape, sized: SizedProgram, whole: bool) -> R | None:
    """The plan that serves callers of this shape soonest. Unless it must take them `whole`, it may take fewer."""

    def serves(plan: R) -> bool:
        own = plan.shape
        if isinstance(shape.padding, Packing):
            # No text is longer than all of a plan's tokens, so such a bound on their length is no obstacle.
            is_long_enough = own.padding is shape.padding and own.sizes[2] >= min(own.sizes[0], shape.sizes[2])
            return plan.sized.covers(sized) if whole else is_long_enough
        if (
            own.donated
            or (whole and own.callers < shape.callers)
            or (own.callers > 1 and own.private != shape.private)
        ):
            return False
        if own.padding or own.is_capacity:
            return plan.sized.covers(sized)
        return shape.padding is None and own.sizes == shape.sizes

    def whole_time(plan: R) -> float:
        return seconds(plan.shape, plan.sized) * runs(plan.shape, shape)

    return min(filter(serves, ready), key=whole_time, default=None)
