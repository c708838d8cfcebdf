"""Polynomials with integer coefficients, over numbered atoms. Equal ones have the same spelling."""

from collections.abc import Iterable, Sequence
from math import gcd, prod
from typing import Any

Monomial = tuple[int, ...]  # its atoms, the highest first, each as often as its power
Polynomial = tuple[tuple[Monomial, int], ...]  # its terms, the highest degree first

MAX_TERMS = 256
MAX_DEGREE = 12


class TooComplex(ArithmeticError):
    """No real program's sizes come near the limits, which bound the work that one can cause."""


def collect(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    ordered = sorted((term for term in sums.items() if term[1]), key=lambda t: (len(t[0]), t[0]), reverse=True)
    if len(ordered) > MAX_TERMS or (ordered and len(ordered[0][0]) > MAX_DEGREE):
        raise TooComplex("a size is too long a formula")
    return tuple(ordered)


def constant(number: int) -> Polynomial:
    return (((), number),) if number else ()


def atom(number: int) -> Polynomial:
    return (((number,), 1),)


def add(a: Polynomial, b: Polynomial) -> Polynomial:
    return collect(a + b)


def subtract(a: Polynomial, b: Polynomial) -> Polynomial:
    return collect([*a, *((monomial, -coefficient) for monomial, coefficient in b)])


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    if len(a) * len(b) > 4 * MAX_TERMS:
        raise TooComplex("a size is too long a formula")
    return collect((tuple(sorted(m + n, reverse=True)), c * d) for m, c in a for n, d in b)


def divide(a: Polynomial, b: Polynomial) -> tuple[Polynomial, Polynomial]:
    """A quotient and a remainder, by long division, for as long as b's leading term divides what is left."""
    quotient: list[tuple[Monomial, int]] = []
    lead, factor = b[0]
    while a and not a[0][1] % factor and len(quotient) <= MAX_TERMS:
        rest = list(a[0][0])
        try:
            for part in lead:
                rest.remove(part)
        except ValueError:
            break
        quotient.append((tuple(rest), a[0][1] // factor))
        a = subtract(a, multiply(b, (quotient[-1],)))
    return collect(quotient), a


def split_constant(a: Polynomial) -> tuple[Polynomial, int]:
    return (a[:-1], a[-1][1]) if a and not a[-1][0] else (a, 0)


def content(a: Polynomial) -> int:
    """The greatest number that divides every coefficient."""
    return gcd(*(coefficient for _, coefficient in a))


def scaled_down(a: Polynomial, divisor: int) -> Polynomial:
    return collect((monomial, coefficient // divisor) for monomial, coefficient in a)


def value(a: Polynomial, atoms: Sequence[Any]) -> Any:
    return sum([prod([atoms[part] for part in monomial], start=coefficient) for monomial, coefficient in a])


def least(a: Polynomial, lows: Sequence[int]) -> int | None:
    """The least value, given each atom's, if the polynomial is seen never to fall as an atom rises."""
    shifted: list[tuple[Monomial, int]] = []
    for monomial, coefficient in a:
        term = constant(coefficient)
        for part in monomial:
            term = multiply(term, atom(part) + constant(lows[part]))
        shifted += term
    varying, lowest = split_constant(collect(shifted))
    return lowest if all(coefficient > 0 for _, coefficient in varying) else None
