"""Calls of different sizes share a batch, and each caller gets what it would get alone."""

import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same, sample
from support.crowd import at_once, clients, merged_calls
from support.sized_programs import SizedProgram, inputs
from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.ops.graph import pack_structure, parse_template
from tensorbroker_worker.compiler import costs
from tensorbroker_worker.compiler.variants import Variant
from tensorbroker_worker.scheduling import shapes
from tensorbroker_worker.scheduling.plans import Choice, Plan, Plans
from tensorbroker_worker.scheduling.programs import Program
from tensorbroker_worker.scheduling.shapes import Shape


@pytest.fixture
def crowd(pool, backend, host_threshold):
    with clients(pool.address, 4, backend=backend, host_threshold=host_threshold) as connected:
        yield connected
        assert [client.stats().fallbacks for client in connected] == [{}] * 4


def together(crowd, compiled, requests):
    """Each client's results, or its error."""

    def call(number, client):
        tb.eval(results := compiled(*[tb.asarray(x, device=client.device) for x in requests[number]]))
        return results

    return [future.exception() or future.result() for future in at_once(crowd, call)]


def test_random_programs_at_random_lengths_give_each_caller_its_own_result(crowd, long):
    count, merged = 300 if long else 20, 0
    for seed in range(count):
        program, rng = SizedProgram(seed, length=4), random.Random(seed)
        compiled = tb.compile(lambda *arrays, program=program: program(tb, *arrays))
        lengths = [(rng.randrange(9, 17), rng.randrange(9, 17)) for _ in range(3)] + [(rng.randrange(4), 3)]
        requests, expected = [], []
        for number, sizes in enumerate(lengths):
            requests.append(inputs(*sizes, seed, spoiled=number == 1))
            try:
                with np.errstate(all="ignore"):
                    expected.append(program(np, *requests[-1]))
            except (ValueError, IndexError):
                with pytest.raises((ValueError, IndexError)):
                    tb.eval(compiled(*requests[-1]))
                requests[-1], expected[number:] = requests[0], expected[:1]
        compiled(*inputs(7, 6, seed))
        before = merged_calls(crowd)
        for _ in range(2):
            for results, own in zip(together(crowd, compiled, requests), expected):
                for actual, wanted in zip(results, own, strict=True):
                    np.testing.assert_array_equal(actual.numpy(), wanted, err_msg=f"seed {seed}")
        merged += merged_calls(crowd) > before
    assert merged >= 0.8 * count


def softmax(x):
    return np.exp(x - x.max(0)) / np.exp(x - x.max(0)).sum(0)


@pytest.mark.parametrize(
    ("ours", "numpys"),
    [(lambda x: x.mean(0), None), (lambda x: x.std(), None), (lambda x: tb.nn.softmax(x, 0), softmax)],
)
def test_a_neighbours_nan_and_length_reach_no_statistic(crowd, ours, numpys):
    compiled, arrays = tb.compile(ours), [sample((n, 3), seed=n) for n in (5, 13, 2, 8)]
    arrays[1][:] = [np.nan, np.inf, -np.inf]
    compiled(sample((3, 3)))
    for _ in range(3):
        for result, x in zip(together(crowd, compiled, [[x] for x in arrays]), arrays):
            with np.errstate(invalid="ignore"):
                np.testing.assert_allclose(result.numpy(), (numpys or ours)(x), rtol=1e-5, atol=1e-6)
    assert all(client.stats().merged_calls for client in crowd)


def test_an_index_is_checked_against_its_callers_own_size(crowd):
    take = tb.compile(lambda x, i: tb.take(x, i))
    take(sample(3), np.array([0, 0]))
    for bad in (1, 5, -6, 1):
        requests = [(sample(n), np.array([-1, bad if n == 5 else n - 2])) for n in (5, 6, 7, 8)]
        for result, (x, i) in zip(together(crowd, take, requests), requests):
            if i[1] in range(x.size):
                same(result, x[i])
            else:
                assert (type(result), str(result)) == (IndexError, "an index is out of range for an axis of size 5")
    assert merged_calls(crowd) > 0


@pytest.mark.parametrize("width", [3, 3000, 60_000])
def test_a_served_model_answers_each_length_with_its_own_rows(crowd, width):
    weights = sample(width)
    handles = [tb.publish("rows", weights, device=client.device) for client in crowd]
    model = tb.compile(lambda w, x: tb.cumulative_sum(x * w, axis=0))
    for turn in range(4):
        arrays = [sample((n, width), seed=turn) for n in (5, 6, 7, 8)]
        for handle, x in zip(handles, arrays):
            model(handle, x).numpy()
        for future, x in zip(at_once(crowd, lambda n, _, own=arrays: model(handles[n], own[n]).numpy()), arrays):
            np.testing.assert_array_equal(future.result(), np.cumsum(x * weights, axis=0), strict=True)
    assert merged_calls(crowd) > 0 or (width > 3000 and crowd[0].backend == "cpu")


@pytest.mark.parametrize("batch", [True, False])
def test_repeated_calls_find_their_plan_ready(client, batch):
    weights = tb.publish("ready", sample((8, 8)))
    model = tb.compile(lambda x: (x @ weights).max(axis=0), batch=batch)

    def serve():
        for n in (5, 9, 14, 23):
            same(model(sample((n, 8))), (sample((n, 8)) @ sample((8, 8))).max(axis=0))
        return client.stats()

    before, after = [serve(), serve()][1], serve()
    assert (after.ready_calls - before.ready_calls, after.compiles, after.repeated_plans) == (4, before.compiles, 0)


def test_a_lone_caller_on_the_cpu_runs_new_sizes_exactly_and_with_no_new_plan(serve):
    with tb.connect(serve().address, backend="cpu", memory_limit=4 * 33_000 * 3) as client:
        negate = tb.compile(lambda x: -x[::-1])
        for n in (32_800, 32_801, 32_802):
            same(negate(sample(n)), -sample(n)[::-1])
        before = client.stats().plans
        for n in range(32_803, 32_900, 10):  # the bucket of 40,960 would not fit the quota
            same(negate(sample(n)), -sample(n)[::-1])
        assert client.stats().plans == before


@pytest.fixture
def at():
    """The program, at any number of rows, of rows times a matrix of width 1,024."""
    entries = [("input", ("float32", shape), ()) for shape in [((0,), 1024), (1024, 1024)]] + [
        ("matmul", (), (0, 1))
    ]
    template = parse_template(structure := pack_structure(entries, [2], [("size", 0, 0)]))
    program = Program(structure, template, costs.DEVICE)
    program.variants.append(Variant(template, [5]))
    yield lambda rows: program.at((rows,))


@pytest.mark.parametrize(
    ("rows", "members", "bucket"),
    [([9, 30, 17], [0, 1, 2], 32), ([9, 5000, 17, 4900], [0, 2], 20), ([5000, 9, 17, 4900], [0, 3], 5120)],
)
def test_a_batch_is_split_where_padding_costs_more_than_a_run(at, rows, members, bucket):
    assert shapes.batch_with_first(list(map(at, rows))) == (members, at(bucket))


@pytest.mark.parametrize(
    ("wanted", "ready", "chosen"),
    [
        ((32, 6), [(32, 1), (32, 8), (32, 12)], (32, 8)),
        ((32, 6), [(32, 1), (32, 2), (32, 4)], (32, 4)),
        ((1024, 2), [(1024, 1), (1024, 48)], (1024, 1)),
        ((32, 4), [(24, 4), (64, 4), (128, 4)], (64, 4)),
        ((32, 4), [(24, 4)], None),
    ],
)
def test_a_ready_plan_stands_in_while_the_right_one_is_made(at, wanted, ready, chosen):
    def shape(rows, callers):
        return Shape((rows,), callers, at(rows).variant)

    plans = [Plan(None, shape(*pair), at(pair[0])) for pair in ready]
    plan = shapes.stand_in(plans, shape(*wanted), at(wanted[0]), whole=False)
    assert (plan and plan.shape) == (chosen and shape(*chosen))


@pytest.mark.parametrize(
    ("ready_rows", "seconds_to_plan", "is_slow", "stands_in"),
    [(5120, 1, False, True), (5120, 0, False, False), (16384, 1, False, False), (16384, 0, True, True)],
    ids=["close", "quicker to plan", "over twice as long", "slow to plan"],
)
def test_a_plan_that_is_quick_to_make_is_waited_for(at, ready_rows, seconds_to_plan, is_slow, stands_in):
    wanted, shape = (Shape((rows,), 1, at(rows).variant) for rows in (4096, ready_rows))
    ready = Plan(None, shape, at(ready_rows))
    family = SimpleNamespace(plans={shape: ready}, stand_ins=Cache(1), seconds_to_plan=seconds_to_plan)
    plans = Plans(None, SimpleNamespace(host=None, device=None, quota=SimpleNamespace(limit=2**30)), None)
    plans._cache.put(ready, ready)
    with mock.patch.object(plans, "miss") as miss:
        found = plans.stand_in(Choice(family, wanted, at(4096), None), is_slow, None)
    assert (found, miss.called) == (ready if stands_in else None, stands_in)
