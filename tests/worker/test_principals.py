"""A key's sessions share its weight and its quota."""

import pytest

from tensorbroker_protocol.errors import OutOfMemory
from tensorbroker_protocol.messages.control import Principal
from tensorbroker_worker.backends.interface import Lane
from tensorbroker_worker.scheduling.shares import Scheduler
from tensorbroker_worker.serving import principals
from tensorbroker_worker.serving.principals import Account, KeyQuota, KeyShare


@pytest.fixture
def compete(monkeypatch):
    """Gives each share's part of 4,000 slices of a millisecond, all of which it wants."""
    clock = [0.0]
    monkeypatch.setattr(principals, "monotonic", lambda: clock[0])

    def run(shares):
        scheduler, won = Scheduler(), []
        for _ in range(4000):
            for share in shares:
                if share not in scheduler.waiting:
                    scheduler.ask(share, Lane.DEVICE, share)
            clock[0] += 0.001
            won.append(scheduler.pick(set(Lane)))
            won[-1].charge(0.001)
        return [won.count(share) / len(won) for share in shares]

    return run


def sessions(weight, *asked, busy=lambda: True):
    account = Account(Principal(b"", "alice", None, weight))
    return [KeyShare(account, each, busy) for each in asked]


def test_more_sessions_or_a_higher_weight_gain_a_key_nothing(compete):
    assert compete([*sessions(1, 1), *sessions(1, *[100] * 20)])[0] == pytest.approx(0.5, abs=0.02)


def test_the_operator_weighs_keys_and_a_key_weighs_its_own_sessions(compete):
    assert compete([*sessions(1, 1), *sessions(3, 2, 1)]) == pytest.approx([0.25, 0.5, 0.25], abs=0.02)


def test_a_keys_idle_sessions_leave_their_part_to_its_others(compete):
    other, own = sessions(1, 1), sessions(1, 1, 1, 1, busy=lambda: False)
    compete([*other, *own])
    other[0].weighted_seconds = own[0].weighted_seconds
    assert compete([*other, own[0]]) == pytest.approx([0.5, 0.5], abs=0.02)


def test_both_the_keys_and_the_clients_limit_hold_and_a_refusal_costs_nothing():
    account = Account(Principal(b"", "alice", 100))
    account.sessions = 2
    modest, greedy = KeyQuota(account, 30), KeyQuota(account, None)
    # One batch may hold both sessions, so neither is promised all of the room.
    assert (greedy.has_room(50), greedy.has_room(51)) == (True, False)
    with pytest.raises(OutOfMemory, match="this client"):
        modest.take(31)
    greedy.take(90)
    with pytest.raises(OutOfMemory, match="the key alice has 90 B"):
        modest.take(11)
    greedy.used -= 90
    assert (account.quota.used, modest.used, greedy.used) == (0, 0, 0)
