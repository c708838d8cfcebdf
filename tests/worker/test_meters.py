"""A worker's counts for each model, and their way into its reports."""

import numpy as np
import pytest

from tensorbroker_protocol.errors import Failure
from tensorbroker_protocol.messages import control
from tensorbroker_protocol.messages.figures import SECONDS_BOUNDS
from tensorbroker_protocol.messages.status import Usage
from tensorbroker_worker.scheduling import meters
from tensorbroker_worker.scheduling.counters import Counters
from tensorbroker_worker.serving.usage import model_usages


class Model:
    pass


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(meters, "perf_counter", lambda: now[0])
    return (now := [1000.0])


@pytest.mark.parametrize("size", [1, 2, 7, 300])
def test_a_batch_fills_the_buckets_that_its_calls_would_one_by_one(clock, size):
    meter, seconds = meters.Meter(b"", 0), 10 ** np.random.default_rng(size).uniform(-4, 2.5, size)
    meter.count_batch(list(clock[0] - seconds), started=clock[0] - 0.0001)
    counts = meter.take()
    assert counts.latency.counts == tuple(np.histogram(seconds, [0, *SECONDS_BOUNDS, np.inf])[0])
    assert (counts.latency.total, counts.queue_seconds) == pytest.approx((seconds.sum(), (seconds - 0.0001).sum()))
    assert (counts.batch_size.count, counts.batch_size.total) == (1, size)
    assert not meter.has_news and meter.take().latency.count == 0


def test_a_stream_has_one_wait_and_one_first_token_and_a_resumed_one_has_had_its_own(clock):
    meter = meters.Meter(b"", 0)
    for stream in ("new", "resumed", "late"):
        meter.open_stream(stream, 10, is_resumed=stream == "resumed")
    for _ in range(3):
        clock[0] += 1
        meter.count_step(["new", "resumed"])
        clock[0] += 1
        meter.count_tokens(["new", "resumed"], 2)
    meter.end_stream("new", None)
    meter.end_stream("late", Failure("Timeout", ""))
    counts = meter.take()
    assert (counts.started, counts.queue_seconds, counts.first_token.count, counts.first_token.total) == (
        2,
        2,
        1,
        2,
    )
    assert (counts.latency.total, counts.errors_by_reason()["timeout"], counts.generated_tokens) == (12, 1, 6)
    assert list(meter.streams) == ["resumed"]


def test_counts_outlast_their_model_and_a_report_stays_within_its_limit():
    counters, reported = Counters(), []
    for n in range(300):
        sizes = {f"{n:08}{k:08}": 1 for k in range(2000)}
        counters.meter_for(Model(), sizes).count_batch([0.0], 0.0)
    while counters.meters:
        usage = Usage(models=tuple(model_usages(counters.meters, [])))
        reported += control.read_request(
            control.TO_BROKER.encode([control.Alive(usage)]), control.MAX_REPORT_BYTES
        ).usage.models
    assert [model.counts.latency.count for model in reported] == [1] * 300
