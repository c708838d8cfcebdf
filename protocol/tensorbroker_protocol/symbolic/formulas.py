"""Sizes and guards as plain data: a list of steps, each a sum, product or quotient of numbers and earlier steps."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorbroker_protocol.symbolic.polynomials import Polynomial
from tensorbroker_protocol.symbolic.symbols import Size, Symbols, present

# A number, or the position of a step in a tuple of its own.
Term = int | tuple[int]

MAX_STEPS = 2**12
_LARGEST = 2**128
_OPERATORS = {"add": operator.add, "multiply": operator.mul, "floor_divide": operator.floordiv}
OPERATORS = frozenset({"size", *_OPERATORS})


class Formula(NamedTuple):
    """The op "size" gives the run's size number `left`."""

    op: str
    left: Any
    right: Any


def evaluate(steps: Sequence[Formula], sizes: Sequence[Any]) -> list[Any]:
    """Each step's value, for plain sizes or for symbols. Raises ArithmeticError."""
    values: list[Any] = []
    for op, left, right in steps:
        if op == "size":
            values.append(sizes[left])
            continue
        result = _OPERATORS[op](
            left if type(left) is int else values[left[0]], right if type(right) is int else values[right[0]]
        )
        if not -_LARGEST < (result if type(result) is int else present(result)) < _LARGEST:
            raise OverflowError("a size is too large")
        values.append(result)
    return values


def value_of(term: Term, values: Sequence[Any]) -> Any:
    return term if isinstance(term, int) else values[term[0]]


class Formulas:
    """Writes sizes as steps. With `renumber`, the steps take only the sizes that they need: those in `needed`."""

    def __init__(self, scope: Symbols, renumber: bool = False) -> None:
        self.steps: list[Formula] = []
        self.needed: list[int] = []
        self._scope = scope
        self._renumber = renumber
        self._places: dict[Formula, Term] = {}
        self._written: dict[Polynomial, Term] = {}

    def term(self, size: Any) -> Term:
        return self.polynomial(size.terms) if type(size) is Size else int(size)

    def polynomial(self, terms: Polynomial) -> Term:
        if terms not in self._written:
            total: Term = 0
            for monomial, coefficient in terms:
                product: Term = 1
                for factor in (*map(self._atom, monomial), coefficient):
                    product = (
                        factor
                        if product == 1
                        else product
                        if factor == 1
                        else self._add("multiply", product, factor)
                    )
                total = product if total == 0 else self._add("add", total, product)
            self._written[terms] = total
        return self._written[terms]

    def _atom(self, number: int) -> Term:
        if number >= self._scope.count:
            return self._add("floor_divide", *map(self.term, self._scope.quotients[number - self._scope.count]))
        if number not in self.needed:
            self.needed.append(number)
        return self._add("size", self.needed.index(number) if self._renumber else number, 0)

    def _add(self, op: str, left: Term, right: Term) -> Term:
        if (step := Formula(op, left, right)) not in self._places:
            self._places[step] = (len(self.steps),)
            self.steps.append(step)
        return self._places[step]


class Guards:
    """The decisions that have been taken on a trace's symbols."""

    def __init__(self, scope: Symbols) -> None:
        formulas = Formulas(scope)
        self.lows, self.highs = scope.lows[: scope.count], list(scope.highs)
        self._at_least = [(formulas.polynomial(terms), bound) for terms, bound in scope.at_least.items()]
        self._zero = [(formulas.polynomial(terms), is_zero) for terms, is_zero in scope.zero.items()]
        self._steps = formulas.steps

    def hold(self, sizes: Sequence[int]) -> bool:
        """Would every decision go the same way at these sizes?"""
        if not (all(map(operator.le, self.lows, sizes)) and all(map(operator.le, sizes, self.highs))):
            return False
        try:
            values = evaluate(self._steps, sizes)
        except ArithmeticError:
            return False
        return all(value_of(term, values) >= bound for term, bound in self._at_least) and all(
            (value_of(term, values) == 0) == is_zero for term, is_zero in self._zero
        )
