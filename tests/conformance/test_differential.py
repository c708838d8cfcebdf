"""Random programs with the default settings, at several sizes, alone and in batches, against NumPy."""

import numpy as np
import pytest

import tensorbroker as tb
from support.crowd import at_once, clients, merged_calls
from support.mixed_programs import WEIGHTS, MixedProgram, inputs

ALONE = (40, 41, 9, 24, 47)
TOGETHER = ((41, 41, 41), (44, 9, 27))


@pytest.mark.parametrize("part", range(4))
def test_mixed_programs_give_numpys_values(pool, backend, long, part):
    # The software adapter takes seconds to compile each program.
    seeds, batched = range(part, 240 if long else 8 if backend == "software" else 32, 4), 0
    with clients(pool.address, 3, backend=backend) as crowd:
        weights = [tb.publish("differential", WEIGHTS, device=client.device) for client in crowd]
        for seed in seeds:
            program = MixedProgram(seed)
            compiled = tb.compile(lambda *given, program=program: program(tb, *given))

            def run(function, number, n, seed=seed):
                given = [tb.asarray(x, device=crowd[number].device) for x in inputs(n, seed)]
                tb.eval(results := function(weights[number], *given))
                return results

            def check(results, n, how, program=program, seed=seed):
                for actual, expected in zip(results, program.expected(inputs(n, seed)), strict=True):
                    message = f"seed {seed}, {how}, at n = {n}:\n{program}"
                    np.testing.assert_allclose(actual.numpy(), expected, 1e-3, 1e-4, err_msg=message)

            check(run(lambda *given, program=program: program(tb, *given), 0, ALONE[0]), ALONE[0], "op by op")
            for n in ALONE:
                check(run(compiled, 0, n), n, "compiled")
            before = merged_calls(crowd)
            for sizes in TOGETHER:
                futures = at_once(crowd, lambda number, _, f=compiled, sizes=sizes: run(f, number, sizes[number]))
                for future, n in zip(futures, sizes):
                    check(future.result(), n, f"in a batch of {sizes}")
            batched += merged_calls(crowd) > before
        assert batched >= 0.8 * len(seeds)
        assert (crowd[0].stats().dispatches > 0) == (crowd[0].engine != "numpy")
        tb.unpublish("differential")
