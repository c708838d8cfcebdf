"""Random programs of views, writes, broadcasts and reductions, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import tensorbroker as tb
from support.arrays import same
from support.programs import MAKERS, RandomProgram


@pytest.mark.parametrize("part", range(4))
def test_random_programs(client, long, part):
    # Leaving kinds of step out makes the rest meet more often. Scalar arithmetic stays, since it always fits.
    @seed(part)
    @settings(max_examples=500 if long else 30, database=None)
    @given(st.integers(0, 10**9), st.integers(1, 16), st.sets(st.integers(0, len(MAKERS) - 1)))
    def check(number, length, left_out):
        makers = [maker for position, maker in enumerate(MAKERS) if position == 2 or position not in left_out]
        program = RandomProgram(number, length, makers)
        inputs = program.inputs(number)
        for actual, expected in zip(program(tb, *map(tb.asarray, inputs)), program(np, *inputs), strict=True):
            same(actual, expected)

    check()
