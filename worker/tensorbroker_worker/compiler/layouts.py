"""Where a padded tensor keeps its real elements.

Each axis is a product of factors, and an element's index along it is one digit for each. Padding raises the factors
and keeps the digits. Most axes have one factor, so their real elements come first. An image that has been flattened
has two, height and width, and so needs no copy to be flattened or restored.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from tensorbroker_protocol.ops.dtypes import Shape
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic import polynomials
from tensorbroker_protocol.symbolic.symbols import Size, exact_quotient, terms_of

Factors = tuple[Any, ...]  # the outermost first
Layout = tuple[Factors, ...]  # one for each axis


def varies(size: Any) -> bool:
    return type(size) is Size


def is_one(size: Any) -> bool:
    """At all sizes, so that asking leaves no guard."""
    return not varies(size) and size == 1


def plain(shape: Shape) -> Layout:
    return tuple([(size,) for size in shape])


def grouped(factors: Iterable[Any]) -> Factors:
    """The fewest factors that mean the same. A constant has no padding, so it joins the factor before it."""
    groups: list[Any] = []
    for factor in factors:
        if groups and not varies(factor):
            groups[-1] *= factor
        elif not is_one(factor):
            groups.append(factor)
    return tuple(groups) or (1,)


def flattened(layout: Iterable[Factors]) -> Factors:
    return grouped(chain(*layout))


def same(first: Factors, second: Factors) -> bool:
    """Do two axes of one size have the same factors?"""
    return len(first) == len(second) and (len(first) == 1 or first == second)


def aligned(view: View, base: Layout) -> Layout | None:
    """The layout of a view that is right as it stands, with the bucket's sizes in its formulas. Else None.

    That is so if it starts at constant digits of the base, each of its axes moves them by constant steps, and no
    digit carries. It is not so for `x[-1]` or a flip, which start at a digit that depends on the true size.
    """
    groups = flattened(base)
    units = View.of(groups).strides
    if (origin := _digits(view.offset, units)) is None:
        return None
    low: list[Any] = list(origin)
    high: list[Any] = list(origin)
    layout = []
    for size, stride in zip(view.shape, view.strides):
        factors: list[Any] = []
        while not is_one(size):
            if (steps := _digits(stride, units)) is None:
                return None
            factor, size = _innermost(size, steps, groups)
            for digit, step in enumerate(steps):
                (high if step > 0 else low)[digit] += step * (factor - 1)
            factors.insert(0, factor)
            stride *= factor
        layout.append(grouped(factors))
    carries = any(first < 0 or last >= group for first, last, group in zip(low[1:], high[1:], groups[1:]))
    return None if carries else tuple(layout)


def _digits(distance: Any, units: Factors) -> list[int] | None:
    """Constants whose products with the units add up to the distance."""
    digits, rest = [], terms_of(distance)
    for unit in units:
        quotient, rest = polynomials.divide(rest, terms_of(unit))
        varying, digit = polynomials.split_constant(quotient)
        if varying:
            return None
        digits.append(digit)
    return digits


def _innermost(size: Any, steps: list[int], groups: Factors) -> tuple[Any, Any]:
    """Split an axis that runs through a whole digit and on into the next: its part in that digit, and the rest."""
    moved = [digit for digit, step in enumerate(steps) if step]
    if len(moved) == 1 and (digit := moved[0]) and steps[digit] > 0:
        inner = exact_quotient(groups[digit], steps[digit])
        if inner is not None and (outer := exact_quotient(size, inner)) is not None:
            return inner, outer
    return size, 1
