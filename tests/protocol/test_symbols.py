"""Whatever is worked out with symbols is right at all the sizes that pass its guards."""

import itertools
import operator
import random

import pytest

from tensorbroker_protocol.errors import ProtocolError
from tensorbroker_protocol.ops.graph import pack_structure, parse_template
from tensorbroker_protocol.symbolic.formulas import Formulas, Guards, evaluate, value_of
from tensorbroker_protocol.symbolic.polynomials import TooComplex
from tensorbroker_protocol.symbolic.symbols import Symbols

STEPS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max),
    *(lambda a, b: a + 1 if a == b else b, lambda a, b: abs(a) if a <= b else -b, lambda a, b: b if a else 3),
]


def compute(seed, n, m):
    rng, values = random.Random(seed), [n, m, 2, 3, -5]
    for _ in range(5):
        values.append(rng.choice(STEPS)(rng.choice(values[::-1][:3] + values[:2]), rng.choice(values)))
    return values[-1]


def test_a_formula_holds_wherever_its_guards_do():
    others = 0
    for seed in range(400):
        scope = Symbols([9, 4])
        try:
            result = compute(seed, *scope.given)
        except (ZeroDivisionError, TooComplex):
            continue
        formulas = Formulas(scope)
        terms, guards = [formulas.term(x) for x in (result, scope.simplifier()(result))], Guards(scope)
        assert guards.hold([9, 4]), seed
        for sizes in filter(guards.hold, itertools.product(range(14), repeat=2)):
            values = evaluate(formulas.steps, sizes)
            assert [value_of(term, values) for term in terms] == [compute(seed, *sizes)] * 2, (seed, sizes)
            others += 1
    assert others > 20_000


def test_equal_formulas_need_no_guard():
    scope = Symbols([9, 4])
    n, m = scope.given
    assert (n * m * 6) // (2 * m) == 3 * n
    assert (n - 1) // 2 + 1 == (n + 1) // 2
    assert n * m >= n
    assert all(map(Guards(scope).hold, itertools.product(range(2, 9), repeat=2)))


def test_a_size_that_is_needed_as_a_number_is_fixed_and_its_line_is_named():
    scope = Symbols([9, 4])
    assert len(range(scope.given[0] + 1)) == 10
    assert [Guards(scope).hold(sizes) for sizes in ([9, 7], [8, 4])] == [True, False]
    assert scope.fixed[0].place.startswith("test_symbols.py:")


@pytest.mark.parametrize(
    ("shape", "formulas", "cause"),
    [
        (((1,),), [("size", 0, 0)], "earlier step"),
        (((0,),), [("add", (0,), 1)], "earlier step"),
        (((0,),), [("size", 32, 0)], "one of 32 sizes"),
        (((0,),), [("pow", 2, 2)], "neither arithmetic"),
        (("n",), [("size", 0, 0)], "must be a number"),
    ],
)
def test_a_bad_formula_is_refused(shape, formulas, cause):
    with pytest.raises(ProtocolError, match=cause):
        parse_template(pack_structure([("iota", ("int32", shape), ())], [0], formulas))
