from tensorbroker_worker.gathering import PATIENCE_SECONDS, Gathering


def busy(callers, until):
    gathering = Gathering()
    for tick in range(round(until / 1e-4)):
        gathering.note(tick % callers, tick * 1e-4)
    return gathering


def test_one_or_two_clients_never_wait():
    assert busy(1, 0.01).is_due(1, 0.01, 0.01)
    assert busy(2, 0.01).is_due(1, 0.01, 0.01)


def test_a_crowds_calls_wait_for_part_of_it_but_not_for_long():
    gathering = busy(12, 0.01)
    assert not gathering.is_due(2, 0.01, 0.01)
    assert gathering.is_due(8, 0.01, 0.01)
    assert gathering.is_due(1, 0.01, 0.01 + 1.01 * PATIENCE_SECONDS)


def test_a_crowd_that_has_left_delays_no_one():
    gathering = busy(12, 0.01)
    gathering.note(0, 0.02)
    assert gathering.is_due(1, 0.02, 0.02)
