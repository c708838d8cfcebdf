from collections import Counter
from math import inf
from types import SimpleNamespace

import pytest

from tensorbroker_worker.backends.interface import Lane
from tensorbroker_worker.backends.queue import Queue
from tensorbroker_worker.scheduling.shares import HEAD_START_SECONDS, Scheduler, Share

ALL_FREE = set(Lane)


def serve(scheduler, shares, slices):
    """Each share always wants the device, and a slice takes a millisecond."""
    order = []
    for _ in range(slices):
        for share in shares:
            if share not in scheduler.waiting:
                scheduler.ask(share, Lane.DEVICE, share)
        order.append(scheduler.pick(ALL_FREE))
        order[-1].charge(0.001)
    return order


def test_time_is_shared_by_weight():
    heavy, light = Share(3), Share(1)
    serve(Scheduler(), [heavy, light], 400)
    assert heavy.seconds / light.seconds == pytest.approx(3, rel=0.02)


def test_a_newcomer_goes_first_but_cannot_bank_its_idle_time():
    scheduler, flood, newcomer = Scheduler(), Share(1), Share(1)
    serve(scheduler, [flood], 1000)
    order = serve(scheduler, [flood, newcomer], 100)
    assert order[0] is newcomer
    assert order.count(newcomer) <= 51 + HEAD_START_SECONDS / 0.001


def test_a_busy_lane_does_not_hold_up_another():
    scheduler = Scheduler()
    scheduler.ask(Share(1), Lane.DEVICE, "device")
    scheduler.ask(Share(1), Lane.HOST, "host")
    assert [scheduler.pick({Lane.HOST}), scheduler.pick({Lane.HOST})] == ["host", None]


def test_work_that_must_be_alone_drains_the_lanes_and_then_keeps_them():
    scheduler, suspect, other = Scheduler(), Share(1), Share(1)
    other.charge(1)
    scheduler.ask(suspect, Lane.ALONE, "alone")
    scheduler.ask(other, Lane.HOST, "other")
    assert scheduler.pick({Lane.HOST}) is None
    assert [scheduler.pick(ALL_FREE), scheduler.pick(ALL_FREE)] == ["alone", None]
    scheduler.leave()
    assert scheduler.pick(ALL_FREE) == "other"


def test_a_withdrawn_request_is_not_picked():
    scheduler, share = Scheduler(), Share(1)
    scheduler.ask(share, Lane.DEVICE, "ticket")
    assert [scheduler.withdraw("ticket"), scheduler.pick(ALL_FREE)] == [True, None]


def test_a_clients_tickets_go_in_order_and_a_shared_one_goes_for_its_poorest_holder():
    scheduler, rich, poor = Scheduler(), Share(1), Share(1)
    rich.charge(0.001)
    for share, ticket in [(rich, "first"), (rich, "second"), (rich, "batch"), (poor, "batch")]:
        scheduler.ask(share, Lane.DEVICE, ticket)
    assert [scheduler.pick(ALL_FREE) for _ in range(4)] == ["batch", "first", "second", None]


class Streams(Queue):
    """A card on whose streams each slice takes its own time, however many are busy."""

    def __init__(self):
        super().__init__(0, 0, model_streams=2)
        self.running = {}

    def submit(self, share, lane, ticks):
        job = SimpleNamespace(share=share)
        self._follow(begun := self.begin(job, lane, share.charge))
        self.running.setdefault(share, []).append([begun, ticks, 0.0])

    def _ended(self):
        busy = [slices for slices in self.running.values() if slices]
        for slices in busy:
            slices[0][1:] = slices[0][1] - 1, slices[0][2] + 0.001 / len(busy)
        return [slices.pop(0)[::2] for slices in busy if not slices[0][1]]


def side_by_side(floods, ticks=4000):
    """Each flood is a share, a lane and the milliseconds of a slice. Returns the count of each one's slices."""
    card, started = Streams(), Counter()
    scheduler = Scheduler(lambda: min((job.share.weighted_seconds for job in card.rivals()), default=inf))
    for _ in range(ticks):
        card.poll()
        for _ in range(2 * len(floods)):
            for flood in floods:
                if flood not in scheduler.waiting and len(card.running.get(flood[0], ())) < 2:
                    scheduler.ask(*flood[:2], flood)
            if flood := scheduler.pick({lane for lane in (Lane.DEVICE, Lane.MODELS) if card.has_room(lane)}):
                card.submit(*flood)
                started[flood] += 1
    return [started[flood] for flood in floods]


@pytest.mark.parametrize(
    "lanes", [(Lane.MODELS, Lane.MODELS), (Lane.MODELS, Lane.DEVICE), (Lane.DEVICE, Lane.MODELS)]
)
def test_streams_overlap_fully_for_equals_and_still_share_time_by_weight(lanes):
    assert side_by_side([(Share(1), lanes[0], 1), (Share(1), lanes[1], 4)]) == pytest.approx([4000, 1000], rel=0.02)
    heavy, light = Share(3), Share(1)
    side_by_side([(heavy, lanes[0], 1), (light, lanes[1], 1)])
    assert heavy.seconds / light.seconds == pytest.approx(3, rel=0.05)


def test_a_flood_stops_until_a_slice_that_it_starves_has_ended():
    starved, flood = (Share(1), Lane.MODELS, inf), (Share(1), Lane.DEVICE, 1)
    assert side_by_side([starved, flood])[1] <= 4 * HEAD_START_SECONDS / 0.001
