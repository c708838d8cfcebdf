"""Which sequences run, and which of their tokens go into the next step. It has no I/O, and keeps no clock.

A step is scheduled before the last one's tokens are known, but never more than one ahead. Steps run in order, so a
page may go to another sequence while a step that was scheduled earlier still uses it.
"""

from array import array
from bisect import insort
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from operator import attrgetter
from typing import NamedTuple

from tensorbroker_protocol.errors import Failure, OutOfMemory
from tensorbroker_protocol.host.sizes import format_size
from tensorbroker_protocol.ops.sequences import PAGE_TOKENS
from tensorbroker_protocol.sampling import NO_TOKEN, NO_TOKEN_REASON
from tensorbroker_worker.scheduling.calls import Caller
from tensorbroker_worker.scheduling.sequences.pages import Pages
from tensorbroker_worker.scheduling.sequences.sequence import Sequence, pages_for

_NO_TOKEN = Failure.of(ValueError(NO_TOKEN_REASON))
_turn = attrgetter("turn")


class Limits(NamedTuple):
    sequences: int  # that run at once
    listed_pages: int  # in their tables together
    page_bytes: int


class Budget(NamedTuple):
    """A step's tokens, and the work of its prompts. A token at position `p` is `1 + p * key_cost` of work."""

    tokens: int
    work: float
    key_cost: float = 0.0


class Step:
    def __init__(self) -> None:
        # For each sequence: its table, which is another object after a preemption, and the range of its new tokens.
        self.sequences: list[Sequence] = []
        self.tables: list[array[int]] = []
        self.pasts: list[int] = []
        self.stops: list[int] = []
        self.ids = array("i")  # an id below 0 is `-1 - n`, for the last step's draw number `n`
        self.draws: list[Sequence] = []
        self.followed: list[int] = []  # for each draw, a place in `ids`
        self.places: list[int] = []  # and the position of the token that is drawn
        self.wanted_tokens = 0  # what it would have had, but for its budget of tokens

    def add(self, sequence: Sequence, tokens: int) -> None:
        past, ids = sequence.computed, self.ids
        stop = sequence.computed = past + tokens
        self.sequences.append(sequence)
        self.tables.append(sequence.table)
        self.pasts.append(past)
        self.stops.append(stop)
        if past < len(sequence.tokens):
            ids += sequence.tokens[past:stop]
        else:
            ids.append(-1 - sequence.draw)
        if stop == sequence.length:
            sequence.draw, sequence.length = len(self.draws), stop + 1
            self.draws.append(sequence)
            self.followed.append(len(ids) - 1)
            self.places.append(stop)


class Scheduler:
    """A sequence runs, waits, or is paused until its reader catches up. Only one that runs has pages.

    When not all can run, each owner's part goes by its weight. Within an owner the oldest go first, and the newest
    is preempted: it gives up its pages and waits, and its tokens are computed again unless they are still cached.
    """

    def __init__(self, pages: Pages, limits: Limits) -> None:
        self.pages, self.limits = pages, limits
        self.running: dict[Sequence, None] = {}
        self.waiting: dict[Caller, list[Sequence]] = {}  # the oldest first
        self.paused: set[Sequence] = set()
        self.blocked: Sequence | None = None  # the one whose turn it is, if the cache has no room for it
        self._counts: Counter[Caller] = Counter()  # of running sequences
        self._listed = 0
        self._suspects: dict[Sequence, None] = {}  # that are running
        self._turns = count()

    def add(self, sequence: Sequence) -> None:
        sequence.turn = next(self._turns)
        self._put_aside(sequence)

    def resume(self, sequence: Sequence) -> None:
        """It may be allowed more tokens than it was."""
        if sequence in self.paused:
            self.paused.remove(sequence)
            self._put_aside(sequence)

    def end(self, sequence: Sequence, failure: Failure | None = None) -> None:
        if not sequence.has_ended:
            sequence.has_ended = True
            self.blocked = None if sequence is self.blocked else self.blocked
            self._take_out(sequence)
            sequence.end(failure)

    def all_waiting(self) -> Iterator[Sequence]:
        return chain.from_iterable(self.waiting.values())

    def wanted_pages(self) -> int:
        """At most how many more pages the next step would take."""
        entering = islice(self.all_waiting(), self.limits.sequences - len(self.running))
        return len(self.running) + sum([pages_for(sequence.length) + 1 for sequence in entering])

    def schedule(self, budget: Budget) -> Step:
        """One token for each sequence that is decoding, and chunks of prompts."""
        running, step = self.running, Step()
        for sequence in [x for x in running if x.computed == len(x.table) * PAGE_TOKENS and _may_draw(x)]:
            self._extend(sequence)
        self._admit()
        prompts = []
        for sequence in islice(self._suspects, 1) if self._suspects else running:
            if sequence.computed + 1 < sequence.length:
                prompts.append(sequence)
            elif _may_draw(sequence):
                step.wanted_tokens += 1
                if step.wanted_tokens <= budget.tokens:
                    step.add(sequence, 1)
        if prompts:
            _add_chunks(step, prompts, budget)
        return step

    def update(self, step: Step, tokens: Iterable[int]) -> list[int]:
        """A step has been computed. Returns the numbers of the draws that their owners are to be told.

        Call `settle` once they have been.
        """
        for sequence, table, stop in zip(step.sequences, step.tables, step.stops):
            if stop // PAGE_TOKENS > sequence.named and table is sequence.table:
                prefixes = sequence.prefixes(full := stop // PAGE_TOKENS)
                for number in range(sequence.named, full):
                    self.pages.name(table[number], prefixes[number])
                sequence.named = full
        told = []
        for number, (sequence, token) in enumerate(zip(step.draws, tokens)):
            if token == NO_TOKEN:
                self.end(sequence, _NO_TOKEN)
            elif not sequence.has_ended:
                sequence.tokens.append(token)
                told.append(number)
        if self._suspects and step.draws and len(step.sequences) == 1 and not step.draws[0].is_isolated:
            step.draws[0].is_suspect = False
            self._suspects.pop(step.draws[0], None)
        return told

    def settle(self, step: Step) -> None:
        """End the sequences that have their last token, and pause those that are as far ahead as they may be."""
        for sequence in step.draws:
            tokens = sequence.tokens
            if tokens[-1] in sequence.ends or len(tokens) >= sequence.most:
                self.end(sequence)
            elif len(tokens) >= sequence.allowed and not sequence.has_ended:
                self._take_out(sequence)
                self._put_aside(sequence)

    def undo(self, steps: Iterable[Step], are_suspect: bool) -> None:
        """These steps have failed, or followed one that did. Suspects go alone, to find the cause."""
        for sequence in {sequence: None for step in steps for sequence in step.sequences if not sequence.has_ended}:
            self._take_out(sequence)
            sequence.length, sequence.is_suspect = len(sequence.tokens), sequence.is_suspect or are_suspect
            self._put_aside(sequence)

    def preempt_all(self) -> None:
        while self.running:
            self._preempt(next(iter(self.running)).owner)

    def _put_aside(self, sequence: Sequence) -> None:
        if len(sequence.tokens) >= sequence.allowed:
            self.paused.add(sequence)
        else:
            insort(self.waiting.setdefault(sequence.owner, []), sequence, key=_turn)

    def _take_out(self, sequence: Sequence) -> None:
        owner = sequence.owner
        if sequence in self.running:
            del self.running[sequence]
            self._suspects.pop(sequence, None)
            self._counts[owner] -= 1
            if not self._counts[owner]:
                del self._counts[owner]
            self.pages.release(sequence.table)
            self._refund(owner, len(sequence.table))
            sequence.table, sequence.computed, sequence.named = array("i"), 0, 0
        elif sequence in self.paused:
            self.paused.remove(sequence)
        else:
            self.waiting[owner].remove(sequence)
            if not self.waiting[owner]:
                del self.waiting[owner]

    def _preempt(self, owner: Caller) -> None:
        newest = max([sequence for sequence in self.running if sequence.owner is owner], key=_turn)
        owner.preemptions += 1
        self._take_out(newest)
        self._put_aside(newest)

    def _load(self, owner: Caller, more: int = 0) -> float:
        return (self._counts[owner] + more) / owner.share.weight

    def _busiest(self) -> Caller:
        return max(sorted(self.running, key=_turn, reverse=True), key=lambda x: self._load(x.owner)).owner

    def _extend(self, sequence: Sequence) -> None:
        """Give it one more page, or preempt it."""
        while sequence in self.running:
            if not self._has_room(1, 1):
                self._preempt(self._busiest())
            elif self._charge(sequence.owner, 1) is not None:
                self._preempt(sequence.owner)
            else:
                return sequence.table.append(self.pages.take())

    def _admit(self) -> None:
        """The least served owner's oldest sequence goes next. While the cache lacks room for it, none overtakes."""
        passed: set[Caller] = set()
        self.blocked = None
        while owners := self.waiting.keys() - passed:
            owner = min(owners, key=lambda owner: (self._load(owner), self.waiting[owner][0].turn))
            if (sequence := self.waiting[owner][0]).length > len(sequence.tokens):
                return  # its last draw is still on the device
            if (found := self._room_for(sequence)) is None:
                self.blocked = sequence
                return
            if (lack := self._charge(owner, needed := pages_for(sequence.length))) is None:
                self._start(sequence, found)
            elif owner.quota.may_gain_room(needed * self.limits.page_bytes):
                passed.add(owner)
            else:
                self.end(sequence, Failure.of(OutOfMemory(f"{self.need_of(sequence)}: {lack}")))

    def need_of(self, sequence: Sequence) -> str:
        size = format_size(pages_for(sequence.length) * self.limits.page_bytes)
        return f"a stream of {sequence.length:,} tokens needs {size} for its keys and values"

    def _room_for(self, sequence: Sequence) -> list[int] | None:
        """Its cached pages, if it fits. Owners that would still have more than its own make way for it."""
        needed, reusable, pages = pages_for(sequence.length), (sequence.length - 1) // PAGE_TOKENS, self.pages
        while True:
            if len(self.running) < self.limits.sequences:
                found = pages.find(islice(sequence.prefixes(reusable), reusable))
                # Each running sequence keeps a page to grow into, or the newcomer would soon be preempted.
                if self._has_room(needed - sum(map(pages.users.__contains__, found)) + len(self.running), needed):
                    return found
            most = max([self._load(owner, -1) for owner in self._counts], default=0)
            if most < self._load(sequence.owner, 1) or needed > pages.capacity:
                return None
            self._preempt(max(self._counts, key=lambda owner: self._load(owner, -1)))

    def _has_room(self, pages: int, listed: int) -> bool:
        return pages <= self.pages.available and self._listed + listed <= self.limits.listed_pages

    def _start(self, sequence: Sequence, found: list[int]) -> None:
        self._take_out(sequence)
        self.pages.share(found)
        new = [self.pages.take() for _ in range(pages_for(sequence.length) - len(found))]
        sequence.table = array("i", found + new)
        sequence.named, sequence.computed = len(found), len(found) * PAGE_TOKENS
        sequence.owner.reused_tokens += sequence.computed
        self.running[sequence] = None
        self._counts[sequence.owner] += 1
        if sequence.is_suspect:
            self._suspects[sequence] = None

    def _charge(self, owner: Caller, pages: int) -> OutOfMemory | None:
        """An owner pays for each page that its sequences list, shared or not. Its other work may wait for them."""
        try:
            owner.quota.take(size := pages * self.limits.page_bytes)
        except OutOfMemory as lack:
            return lack
        owner.quota.temporary += size
        owner.cache_bytes += size
        self._listed += pages
        return None

    def _refund(self, owner: Caller, pages: int) -> None:
        size = pages * self.limits.page_bytes
        owner.quota.used -= size
        owner.quota.temporary -= size
        owner.cache_bytes -= size
        self._listed -= pages


def _may_draw(sequence: Sequence) -> bool:
    return sequence.length < min(sequence.most, sequence.allowed)


def _add_chunks(step: Step, prompts: list[Sequence], budget: Budget) -> None:
    """The oldest prompt is sure of half of the work, so that none starves.

    The rest goes first to those that would end first if each owner divided its fair part among its prompts. So a
    short prompt waits neither for a long one nor for another owner's many.
    """
    work, room, chunks = budget.work, budget.tokens - len(step.ids), dict.fromkeys(prompts, 0)
    counts = Counter([sequence.owner for sequence in prompts])

    def cost_of(sequence: Sequence) -> float:
        return 1 + (sequence.computed + chunks[sequence]) * budget.key_cost

    def left_of(sequence: Sequence) -> int:
        return sequence.length - sequence.computed - chunks[sequence]

    oldest = min(prompts, key=_turn)
    by_end = sorted(prompts, key=lambda x: left_of(x) * counts[x.owner] / x.owner.share.weight)
    half = min(left_of(oldest), room, max(1, min(int(work / 2 / cost_of(oldest)), room // 2)))
    work, room = work - half * cost_of(oldest), room - half
    chunks[oldest] = half
    step.wanted_tokens += half
    for sequence in by_end:
        wanted = min(left_of(sequence), max(0, int(work / cost_of(sequence))))
        taken = min(wanted, room)
        work, room = work - wanted * cost_of(sequence), room - taken
        chunks[sequence] += taken
        step.wanted_tokens += wanted
    for sequence, tokens in chunks.items():
        if tokens:
            step.add(sequence, tokens)
