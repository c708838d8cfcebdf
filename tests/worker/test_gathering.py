from tensorbroker_worker.scheduling.gathering import LULL_SECONDS, MAX_WAIT_SECONDS, Gathering

NOW = 0.02


def busy(callers):
    """Its last call came at NOW."""
    gathering = Gathering()
    for tick in range(201):
        gathering.note(tick % callers, NOW * tick / 200)
    return gathering


def test_one_or_two_clients_never_wait():
    assert busy(1).is_due(1, NOW, NOW)
    assert busy(2).is_due(1, NOW, NOW)


def test_a_crowds_calls_wait_for_all_of_it():
    assert not busy(12).is_due(11, NOW, NOW)
    assert busy(12).is_due(12, NOW, NOW)


def test_a_crowd_that_keeps_the_device_busy_goes_in_halves():
    gathering = busy(12)
    for _ in range(20):
        gathering.went(NOW, 0.0005, 0.001, loop_seconds=0.0006)
    assert not gathering.is_due(5, NOW, NOW)
    assert gathering.is_due(6, NOW, NOW)


def test_a_crowd_stays_whole_where_a_second_batch_costs_more_than_it_hides():
    gathering = busy(12)
    for _ in range(20):
        gathering.went(NOW, 0.001, 0.001, loop_seconds=0.00175)
    assert not gathering.is_due(6, NOW, NOW + 0.001)
    gathering.came_back(back := NOW + 0.0012)
    assert not gathering.is_due(6, NOW, back)
    assert gathering.is_due(6, NOW, back + 1.01 * LULL_SECONDS)


def test_calls_wait_only_while_more_come_and_not_for_long():
    gathering = busy(12)
    assert not gathering.is_due(2, NOW - 0.7 * MAX_WAIT_SECONDS, NOW + 0.9 * LULL_SECONDS)
    assert gathering.is_due(2, NOW, NOW + 1.01 * LULL_SECONDS)
    assert gathering.is_due(2, NOW - 1.01 * MAX_WAIT_SECONDS, NOW)


def test_a_crowd_that_has_left_delays_no_one():
    gathering = busy(12)
    gathering.note(0, 2 * NOW)
    assert gathering.is_due(1, 2 * NOW, 2 * NOW)
