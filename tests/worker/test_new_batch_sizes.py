"""No caller waits while a new size of batch is planned and tuned."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import sample
from support.crowd import at_once, clients, merged_calls
from support.pools import until
from tensorbroker_worker.scheduling.shapes import callers_worth_padding, most_on_host

# In the worker, every plan counts as slow to make, and one for more than one caller waits for a file.
SLOW_TUNING = """
import os, sys, time
if "--adapter" in sys.orig_argv:
    from tensorbroker_worker.scheduling.plans import Plans

    def wait():
        while not os.path.exists(os.environ["TUNED"]):
            time.sleep(0.01)

    async def make(self, job, family, shape, sized, usual=Plans._make):
        if shape.callers > 1:
            await job.lanes.tasks.in_thread(wait)
        return await usual(self, job, family, shape, sized)

    Plans._make, Plans.is_slow_to_make = make, lambda *_: True
"""


@pytest.mark.parametrize("resident", [False, True], ids=["host inputs", "inputs on the worker"])
def test_callers_are_served_meanwhile_and_merged_afterwards(serve, wgsl_backend, tmp_path, resident):
    (tmp_path / "sitecustomize.py").write_text(SLOW_TUNING)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    pool = serve(env={"PYTHONPATH": path, "TUNED": str(tmp_path / "tuned")})
    weights = sample((64, 64))
    # The mask's arithmetic is small, so a lone call does it on the host.
    model = tb.compile(lambda w, x, mask: (x @ w) * (1 - mask))
    with clients(pool.address, 3, backend=wgsl_backend, timeout=60) as crowd:
        handles = [tb.publish("weights", weights, device=client.device) for client in crowd]
        requests = [(sample((2, 64), seed=n), sample((2, 1), seed=n)) for n in range(3)]
        given = [[tb.asarray(x, device=c.device) if resident else x for x in r] for c, r in zip(crowd, requests)]

        def call(number, client):
            return model(handles[number], *given[number]).numpy()

        def merged_after_a_round():
            for future, (x, mask) in zip(at_once(crowd, call), requests):
                np.testing.assert_array_equal(future.result(), (x @ weights) * (1 - mask))
            return merged_calls(crowd)

        for number in range(3):
            call(number, None)
        assert [merged_after_a_round() for _ in range(4)] == [0] * 4
        (tmp_path / "tuned").touch()
        until(merged_after_a_round)


def test_a_result_too_large_for_the_short_path_goes_the_ordinary_way(capfd, serve, wgsl_backend):
    column = sample((2100, 1))
    model = tb.compile(lambda w, x: w * x)
    with tb.connect(serve().address, backend=wgsl_backend, host_threshold=0):
        weights = tb.publish("column", column)
        for seed in range(4):
            row = sample(1024, seed=seed)
            np.testing.assert_array_equal(model(weights, row).numpy(), column * row)
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("waiting", "each", "taken"), [(3, 0.1, 3), (3, 5, 2), (4, 5, 4), (13, 0.3, 13), (13, 0.4, 12), (1, 5, 1)]
)
def test_a_batch_is_not_padded_where_spare_rows_take_longer_than_another_run(waiting, each, taken):
    assert callers_worth_padding(waiting, SimpleNamespace(seconds=(1, each))) == taken


@pytest.mark.parametrize(("each", "most"), [(100, 2), (6, 6), (1, 48), (0, 64)])
def test_a_batch_on_the_host_grows_only_while_its_fixed_cost_shows(each, most):
    assert most_on_host(SimpleNamespace(seconds=(1, each))) == most
