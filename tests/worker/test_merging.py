"""Calls that wait for one program run as one, and each caller gets what it would get alone."""

import warnings

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import DEVICE_DTYPES, same, sample
from support.catalogue import CALLS, READING, operand, results_of
from support.crowd import at_once, clients, merged_calls
from support.layers import LAYERS, LINE, W, images
from support.programs import RandomProgram
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE
from tensorbroker_protocol.ops.graph import parse_template
from tensorbroker_protocol.ops.rules import OPS
from tensorbroker_worker.compiler.vmap import RULES


@pytest.fixture
def crowd(pool, backend, host_threshold):
    with clients(pool.address, 3, backend=backend, host_threshold=host_threshold) as connected:
        yield connected
        for client in connected:
            stats = client.stats()
            assert stats.fallbacks == {}
            assert host_threshold is None or (stats.dispatches > 0) == (client.engine != "numpy")


def put(client, array):
    return tb.asarray(array, device=client.device)


def test_every_op_has_a_rule():
    assert OPS.keys() - RULES.keys() == {"input", "scalar", "iota"}


def test_every_op_gives_each_caller_what_it_gives_alone(pool, backend):
    ops = set()
    layers = {
        name: lambda xp, x, function=function: function(
            xp.sin(x.sum() + images(2, 8, 4, 5)), *map(xp.asarray, (W, LINE))
        )
        for name, function in LAYERS.items()
        if name in ("residual", "encoder", "own filters", "softmax")
    }
    with (
        clients(pool.address, 3, backend=backend, host_threshold=0) as crowd,
        warnings.catch_warnings(action="ignore"),
    ):
        for name, function in (CALLS | layers).items():
            if name in READING:
                continue
            compiled = tb.compile(lambda x, function=function: results_of(function(tb, x)))
            inputs = [put(client, operand("float32", seed)) for seed, client in enumerate(crowd)]
            ops.update(
                node.op
                for node in parse_template(compiled(inputs[0])[0]._node.payload.program.structure).at().nodes
            )
            alone = [[result.numpy() for result in compiled(x)] for x in inputs]

            def call(number, client, compiled=compiled, inputs=inputs):
                return [result.numpy() for result in compiled(inputs[number])]

            before = merged_calls(crowd)
            for _ in range(5):
                for future, own in zip(at_once(crowd, call), alone):
                    for actual, expected in zip(future.result(), own, strict=True):
                        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, err_msg=name)
                if merged_calls(crowd) > before:
                    break
            assert merged_calls(crowd) > before, name
    assert OPS.keys() - ELEMENTWISE.keys() <= ops  # the elementwise table shares one rule


def test_random_programs_give_each_caller_its_own_result(crowd, long):
    merged = 0
    for seed in range(400 if long else 25):
        program = RandomProgram(seed)
        shared = program.inputs(9)[seed % 3]
        tb.publish("merging", shared)
        compiled = tb.compile(lambda *inputs, program=program: program(tb, *inputs))

        def inputs(number, seed=seed, program=program, shared=shared):
            return [shared if n == seed % 3 else x for n, x in enumerate(program.inputs(number))]

        tensors = [[put(client, x) for x in inputs(n)] for n, client in enumerate(crowd)]
        for own, client in zip(tensors, crowd):
            own[seed % 3] = tb.lookup("merging", device=client.device)
            tb.eval(compiled(*own))

        def call(number, client, compiled=compiled, tensors=tensors):
            results = compiled(*tensors[number])
            tb.eval(results)
            return results

        before = merged_calls(crowd)
        for number, future in enumerate(at_once(crowd, call)):
            for actual, expected in zip(future.result(), program(np, *inputs(number)), strict=True):
                same(actual, expected)
        merged += merged_calls(crowd) > before
    assert merged > 0.8 * (seed + 1)


def served(crowd, function, weights, requests, rounds=4):
    """Each round's futures. After the first rounds, a wgpu worker answers from a prebuilt submission."""
    tb.publish("served", weights)
    compiled = tb.compile(function)
    handles = [tb.lookup("served", device=client.device) for client in crowd]
    for number, handle in enumerate(handles):
        compiled(handle, requests(0, number))[0].numpy()
    for turn in range(rounds):

        def call(number, client, turn=turn):
            return [result.numpy() for result in compiled(handles[number], requests(turn, number))]

        yield turn, at_once(crowd, call)


@pytest.mark.parametrize("dtype", DEVICE_DTYPES)
def test_a_served_model_answers_each_request(crowd, dtype):
    weights = sample((5, 3))

    def model(w, x):
        scores = x.astype("int8").astype("float32") @ w  # small, so that the sums are exact in any order
        return scores, scores > 0, x[::-1].copy(), scores[:0] * 2, scores.argmax(axis=1)

    def request(turn, number):
        return sample((3, 5), dtype, seed=10 * turn + number)

    for turn, futures in served(crowd, model, weights, request):
        for number, future in enumerate(futures):
            for actual, expected in zip(future.result(), model(weights, request(turn, number)), strict=True):
                np.testing.assert_array_equal(actual, expected, strict=True)
    assert merged_calls(crowd) >= 6


def test_a_bad_input_fails_its_caller_only(crowd):
    table = sample((4, 2))

    def request(turn, number):
        return np.array([0, 99 if (turn, number) in ((1, 0), (4, 1)) else number])

    for turn, futures in served(crowd, lambda w, i: [tb.take(w, i, axis=0)], table, request, rounds=6):
        for number, future in enumerate(futures):
            if request(turn, number)[1] == 99:
                assert isinstance(future.exception(), IndexError)
            else:
                np.testing.assert_array_equal(future.result()[0], table[[0, number]])
    assert merged_calls(crowd) > 0


def test_callers_on_different_versions_of_the_weights_do_not_mix(crowd):
    handles = []
    for number, client in enumerate(crowd):
        handles.append(tb.publish("versions", np.full(4, number, "float32"), device=client.device))
    add = tb.compile(lambda w, x: w + x)
    for handle in handles:
        add(handle, sample(4)).numpy()
    for _ in range(3):
        for number, future in enumerate(at_once(crowd, lambda n, _: add(handles[n], sample(4)).numpy())):
            np.testing.assert_array_equal(future.result(), sample(4) + number)


def test_results_that_stay_on_the_worker_are_each_callers_own(crowd):
    step = tb.compile(lambda x: x * 2 + 1)
    states = [step(put(client, np.full(20_000, n, "float32"))) for n, client in enumerate(crowd)]
    tb.eval(states)

    def advance(number, client):
        states[number] = step(states[number])
        tb.eval(states[number])

    for _ in range(3):
        for future in at_once(crowd, advance):
            future.result()
    for number, (client, state) in enumerate(zip(crowd, states)):
        same(state, np.full(20_000, 16 * number + 15, "float32"))
        assert (client.memory().tensors, client.memory().bytes) == (1, 80_000)
    assert merged_calls(crowd) > 0


def test_batch_false_opts_out(crowd):
    double = tb.compile(lambda x: x * 2, batch=False)
    for _ in range(3):
        futures = at_once(crowd, lambda n, client: double(put(client, [float(n)])).tolist())
        assert [future.result() for future in futures] == [[0], [2], [4]]
    assert merged_calls(crowd) == 0


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_large_host_inputs_and_results_are_each_callers_own(crowd, dtype):
    reverse = tb.compile(lambda x: x[::-1] + 1)
    for turn in range(4):
        arrays = [sample(300_001, dtype, seed=10 * turn + number) for number in range(3)]
        tensors = [put(client, array) for client, array in zip(crowd, arrays)]
        for future, array in zip(at_once(crowd, lambda n, _, own=tensors: reverse(own[n]).numpy()), arrays):
            np.testing.assert_array_equal(future.result(), array[::-1] + 1)
    assert merged_calls(crowd) > 0


@pytest.mark.parametrize(("dtype", "size"), [("float32", 40_000), ("float32", 300_001), ("uint8", 200_001)])
def test_a_served_model_takes_and_gives_large_arrays_and_keeps_none(crowd, dtype, size):
    weights = sample(size, dtype, seed=99)

    def request(turn, number):
        return sample(size, dtype, seed=10 * turn + number)

    for turn, futures in served(crowd, lambda w, x: [x[::-1] + w], weights, request, rounds=5):
        for number, future in enumerate(futures):
            np.testing.assert_array_equal(future.result()[0], request(turn, number)[::-1] + weights, strict=True)
    assert merged_calls(crowd) >= 6
    assert [client.memory().tensors for client in crowd] == [0, 0, 0]


def test_a_large_result_that_is_not_read_at_once_serves_later_ops(client):
    weights, x = tb.publish("served", sample(50_000)), sample(50_000, seed=1)
    model = tb.compile(lambda x: x + weights)
    first, second = model(x), model(2 * x)
    same(second, 2 * x + sample(50_000))
    same(first + second, 3 * x + 2 * sample(50_000))
