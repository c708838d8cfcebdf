"""The scheduler and the page table, driven by seeded events against a model device that reads through the table."""

import random
import zlib
from array import array
from collections import Counter, deque

import numpy as np
import pytest

from tensorbroker_protocol.messages.compute import IDS, Generate
from tensorbroker_protocol.ops.sequences import PAGE_TOKENS
from tensorbroker_worker.scheduling.calls import Caller
from tensorbroker_worker.scheduling.memory import Quota
from tensorbroker_worker.scheduling.sequences.inputs import table_of
from tensorbroker_worker.scheduling.sequences.pages import Pages
from tensorbroker_worker.scheduling.sequences.scheduler import Budget, Limits, Scheduler
from tensorbroker_worker.scheduling.sequences.sequence import Sequence
from tensorbroker_worker.scheduling.shares import Share

PAGE_BYTES, VOCABULARY, END = 100, 50, 7
AMPLE = Budget(2048, 2048)


def following(text):
    return zlib.crc32(array("i", text)) % VOCABULARY


def alone(prompt, most, ends=()):
    text = list(prompt)
    while len(text) < most and not (len(text) > len(prompt) and text[-1] in ends):
        text.append(following(text))
    return text


class Text(Sequence):
    endings = 0

    def __init__(self, owner, prompt, count, key=b"", ahead=10**6, ends=()):
        tokens, most = array("i", prompt).tobytes(), len(prompt) + count
        request = Generate(0, 0, (IDS,), (2,), tokens, len(prompt), most, len(prompt) + ahead, ends)
        super().__init__(request, owner, key, 0.0)
        self.key, self.expected = key, alone(prompt, most, ends)

    def end(self, failure):
        self.endings, self.failure = self.endings + 1, failure


def owner(weight=1, pages=None):
    return Caller(Share(weight), Quota(pages and pages * PAGE_BYTES, "this client"))


class Rig:
    """A step is computed when it is scheduled, in order as on a device, and its tokens are known a step later."""

    def __init__(self, pages, sequences=256, listed=10**6):
        self.scheduler = Scheduler(Pages(), Limits(sequences, listed, PAGE_BYTES))
        self.scheduler.pages.resize(pages)
        self.texts, self.flying, self.places, self.drawn = [], deque(), {}, []

    def add(self, *arguments, **options):
        self.texts.append(Text(*arguments, **options))
        self.scheduler.add(self.texts[-1])
        return self.texts[-1]

    def step(self, budget=AMPLE):
        step = self.scheduler.schedule(budget)
        assert len(step.ids) <= budget.tokens
        if step.sequences:
            self.flying.append((step, self.computed(step)))
        while len(self.flying) > bool(step.sequences):
            self.land()
        self.check()
        return step

    def land(self):
        step, tokens = self.flying.popleft()
        self.scheduler.update(step, tokens)
        self.scheduler.settle(step)

    def fail(self, are_suspect):
        self.scheduler.undo([step for step, _ in self.flying], are_suspect)
        self.flying.clear()

    def finish(self, most_steps, budget=AMPLE):
        for _ in range(most_steps):
            for text in self.texts:
                text.allowed = text.most
                self.scheduler.resume(text)
            self.step(budget)
            if all(text.has_ended for text in self.texts):
                return
        pytest.fail("a sequence starves")

    def computed(self, step):
        """From the very bytes that a device gets."""
        tokens, count = len(step.ids) + 3, len(step.sequences) + 2
        sizes = np.cumsum([tokens, tokens, count, count + 1, count, count])
        vectors = np.split(np.frombuffer(table_of(step, tokens, count), "int32"), sizes)
        ids, positions, followed, starts, pasts, firsts, pages = (x.tolist() for x in vectors)
        texts, written = {}, {}
        for number, sequence in enumerate(step.sequences):
            table = pages[firsts[number] :]
            places = [(table[p // PAGE_TOKENS], p % PAGE_TOKENS) for p in range(step.stops[number])]
            # Whatever is read was written for this key, at this position, after this very text.
            text = []
            for place in places[: pasts[number]]:
                key, before = self.places[place]
                assert key == sequence.key and before[:-1] == text
                text = before
            for row in range(starts[number], starts[number + 1]):
                assert positions[row] == len(text) and places[len(text)] not in written
                text = texts[row] = [*text, ids[row] if ids[row] >= 0 else self.drawn[-1 - ids[row]]]
                written[places[len(text) - 1]] = (sequence.key, text)
        self.places |= written
        if step.draws:
            self.drawn = [following(texts[row]) for row in followed[: len(step.draws)]]
        return self.drawn

    def check(self):
        scheduler, pages = self.scheduler, self.scheduler.pages
        assert pages.users == Counter(page for text in scheduler.running for page in text.table)
        assert sorted([*pages.users, *pages.free, *pages.cached]) == list(range(pages.capacity))
        assert len(scheduler.running) <= scheduler.limits.sequences
        assert sum(pages.users.values()) <= scheduler.limits.listed_pages
        waiting = [text for queue in scheduler.waiting.values() for text in queue]
        listed = Counter([*scheduler.running, *waiting, *scheduler.paused])
        assert listed == Counter(text for text in self.texts if not text.has_ended)
        held = Counter()
        for text in self.texts:
            assert list(text.tokens) == text.expected[: len(text.tokens)] and len(text.tokens) <= text.allowed
            assert text.endings == text.has_ended and bool(text.table) == (text in scheduler.running)
            held[text.owner] += len(text.table) * PAGE_BYTES
        for caller, size in held.items():
            assert caller.quota.used == caller.quota.temporary == caller.cache_bytes == size
            assert caller.quota.has_room(0)


def test_seeded_events_keep_every_invariant_and_every_text(long):
    totals = Counter()
    for seed in range(1500 if long else 30):
        rng = random.Random(seed)
        rig = Rig(rng.choice([9, 20, 200]), rng.choice([2, 5, 256]), rng.choice([12, 10**6]))
        owners = [owner(rng.choice([0.5, 1, 3]), rng.choice([None, None, 9])) for _ in range(3)]
        stems, stopped = [rng.choices(range(VOCABULARY), k=70) for _ in range(2)], set()
        for _ in range(150):
            event, pages = rng.random(), rig.scheduler.pages
            if event < 0.2:
                prompt = rng.choice(stems)[: rng.randint(1, 70)] + rng.choices(range(9), k=rng.randint(0, 3))
                options = {"key": rng.choice([b"a", b"b"]), "ahead": rng.choice([1, 5, 99]), "ends": (END,)}
                rig.add(rng.choice(owners), prompt, rng.randint(1, 50), **options)
            elif event < 0.23 and rig.texts:
                stopped.add(text := rng.choice(rig.texts))
                rig.scheduler.end(text)
            elif event < 0.5 and rig.texts:
                (text := rng.choice(rig.texts)).allowed += rng.randint(0, 9)
                rig.scheduler.resume(text)
            elif event < 0.52:
                rig.fail(rng.random() < 0.5)
            elif event < 0.55:
                pages.resize(max(9, max(pages.users, default=0) + 1, pages.capacity + rng.randint(-9, 9)))
            elif event < 0.65 and rig.flying:
                rig.land()
            rig.step(Budget(rng.choice([1, 3, 16, 64, 2048]), rng.choice([0.1, 20, 2048]), rng.choice([0, 0.05])))
        rig.finish(5000)
        for text in set(rig.texts) - stopped:
            assert (list(text.tokens), text.failure) == (text.expected, None)
        assert not rig.scheduler.pages.users
        totals.update(reused=sum(x.reused_tokens for x in owners), preempted=sum(x.preemptions for x in owners))
    assert totals["reused"] > 1000 and totals["preempted"] > 100


@pytest.mark.parametrize(("key", "reused"), [(b"alice", 3 * PAGE_TOKENS), (b"bob", 0)])
def test_a_second_turn_reuses_its_own_keys_pages_and_no_others(key, reused):
    rig = Rig(20)
    first = rig.add(owner(), range(40), 12, key=b"alice")
    rig.finish(20)
    second = rig.add(owner(), [*first.tokens, 1, 2], 3, key=key)
    rig.finish(20)
    assert second.owner.reused_tokens == reused and list(second.tokens) == second.expected


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt():
    rig, budget = Rig(200), Budget(2048, 64)
    stream = rig.add(owner(), [1], 100)
    rig.step(budget)
    lengthy = rig.add(owner(), [2] * 1000, 1)
    rig.step(budget)
    short = rig.add(owner(), [3] * 20, 1)
    assert short in rig.step(budget).draws
    while not lengthy.has_ended:
        step = rig.step(budget)
        assert stream in step.draws and len(step.ids) <= 1 + 64
    assert len(stream.tokens) < 22


def test_short_prompts_that_keep_coming_do_not_starve_a_long_one():
    rig, budget = Rig(900), Budget(2048, 64)
    lengthy = rig.add(owner(), [2] * 320, 1)
    for number in range(11):
        for part in range(4):
            rig.add(lengthy.owner, [number, part] * 15, 1)
        rig.step(budget)
    assert lengthy.has_ended


def test_one_owners_many_prompts_do_not_hold_up_anothers_longer_one():
    rig, budget, flood = Rig(900), Budget(2048, 64), owner()
    for number in range(40):
        rig.add(flood, [number] * 60, 1)
    other = rig.add(owner(), [41] * 64, 1)
    assert [other in rig.step(budget).draws for _ in range(2)] == [False, True]


def test_pages_that_a_failed_shrinking_lost_are_not_reused():
    rig = Rig(20)
    rig.add(owner(), range(49), 1)
    rig.finish(9)
    rig.scheduler.pages.forget_from(1)
    again = rig.add(owner(), range(49), 1)
    rig.finish(9)
    assert again.owner.reused_tokens == PAGE_TOKENS


@pytest.mark.parametrize("limits", [{"pages": 400, "sequences": 8}, {"pages": 17}], ids=["rows", "pages"])
def test_a_newcomer_gets_its_weights_part_of_a_full_decoder_at_once(limits):
    rig, flood, newcomer = Rig(**limits), owner(), owner(weight=3)
    for number in range(40):
        rig.add(flood, [number], 14)
    rig.step()
    for number in range(40):
        rig.add(newcomer, [number, number], 13)
    running = Counter(text.owner for text in rig.step().sequences)
    assert (running[flood], running[newcomer]) in [(2, 6), (3, 6)]
    rig.finish(400)


def test_an_owner_at_its_quota_holds_up_nobody_and_a_text_that_can_never_fit_is_refused():
    rig, modest = Rig(100), owner(pages=3)
    first, second, too_long = (rig.add(modest, [n] * length, 5) for n, length in enumerate([30, 30, 49]))
    other = rig.add(owner(), [9], 5)
    assert set(rig.step().sequences) == {first, other}
    rig.finish(30)
    assert list(second.tokens) == second.expected
    assert too_long.failure.kind == "OutOfMemory" and "49 tokens" in too_long.failure.message


def test_the_sequences_of_a_failed_step_go_alone_until_each_has_drawn():
    rig = Rig(100)
    texts = [rig.add(owner(), [n] * 5, 9) for n in range(3)]
    rig.step()
    rig.fail(are_suspect=True)
    steps = [rig.step().sequences for _ in range(7)]
    assert [step[0] for step in steps[:6:2]] == texts and list(map(len, steps)) == [1] * 6 + [3]
