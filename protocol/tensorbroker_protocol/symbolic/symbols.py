"""Sizes that are symbols.

A Size acts as the integer that it is now, and remembers its formula. Each decision that is taken on one leaves a
guard, so whatever was worked out with it is right for all sizes that pass the guards. Where Python needs a plain
number, as `range` does, the guard is that the size stays what it is.
"""

import math
import operator
import os
import sys
from collections.abc import Callable, Sequence
from math import gcd
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorbroker_protocol.symbolic import polynomials
from tensorbroker_protocol.symbolic.polynomials import Polynomial

# An axis of size 0 or 1 is never a symbol, since broadcasting and reductions treat those apart.
LEAST = 2
MOST = 2**48
_MAX_ATOMS = 1024


class Fixed(NamedTuple):
    """A symbol was needed as a plain number, at `place`, when the guards held it between `low` and `high`."""

    low: int
    high: int
    place: str


class Symbols:
    """One trace's sizes and guards. An atom is one of `given`, or the floor of a quotient. None is negative."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.open = True  # afterwards its sizes are plain numbers to any who kept one
        self.owner: Any = None  # for whoever makes operands of its sizes
        self.place: str | None = None  # what is being traced, where no line of the user's would say
        self.count = len(sizes)
        self.values = list(sizes)  # of each atom
        self.lows = [LEAST] * self.count  # of each atom
        self.highs = [MOST] * self.count  # of the given ones
        self.quotients: list[tuple[Any, Any]] = []  # the atoms after the given ones
        self.at_least: dict[Polynomial, int] = {}
        self.zero: dict[Polynomial, bool] = {}  # whether each must be zero, or must not
        self.fixed: dict[int, Fixed] = {}
        self.equals: dict[int, Any] = {}  # the given ones that the guards tie to others
        self._sizes: dict[Polynomial, Size] = {}
        self._known: dict[tuple[Any, Polynomial, Polynomial], Any] = {}
        self.given: list[Any] = [self.size(polynomials.atom(number)) for number in range(self.count)]

    def size(self, terms: Polynomial) -> Any:
        """An int if it is constant, and else the one Size that has this formula."""
        if not (terms and terms[0][0]):
            return terms[0][1] if terms else 0
        if terms not in self._sizes:
            self._sizes[terms] = Size(self, terms, polynomials.value(terms, self.values))
        return self._sizes[terms]

    def apply(self, op: str, a: Polynomial, b: Polynomial) -> Any:
        if (key := (op, a, b)) not in self._known:
            self._known[key] = self._floor(a, b) if op == "floor" else self.size(getattr(polynomials, op)(a, b))
        return self._known[key]

    def is_negative(self, size: Any) -> bool:
        if type(size) is not Size:
            return bool(size < 0)
        if (key := ("sign", size.terms, ())) not in self._known:
            self._known[key] = None
            self._require((-1 - size if size.value < 0 else size).terms)
        return bool(size.value < 0)

    def is_zero(self, size: Any) -> bool:
        if type(size) is not Size:
            return bool(size == 0)
        if (key := ("zero", size.terms, ())) not in self._known:
            self._known[key] = None
            if not size.value:
                self._equate(size)
            elif not self._is_at_least((size if size.value > 0 else -size).terms, 1):
                self.zero[size.terms] = False
        return not size.value

    def fix(self, size: "Size") -> None:
        for number in self.sources(size):
            if self.lows[number] < self.highs[number]:
                self.fixed[number] = Fixed(self.lows[number], self.highs[number], self.place or _callers_place())
                self.lows[number] = self.highs[number] = self.values[number]

    def sources(self, size: Any) -> set[int]:
        """The given sizes that one depends on."""
        found: set[int] = set()
        unvisited = [size]
        while unvisited:
            if type(item := unvisited.pop()) is Size:
                new = {part for monomial, _ in item.terms for part in monomial} - found
                found |= new
                unvisited += [x for part in new if part >= self.count for x in self.quotients[part - self.count]]
        return {part for part in found if part < self.count}

    def never_falls(self, size: Any) -> bool:
        """Is it seen not to shrink when a given size grows?"""
        if type(size) is not Size:
            return True
        parts = {part for monomial, _ in size.terms for part in monomial if part >= self.count}
        return polynomials.least(size.terms, self.lows) is not None and all(
            type(divisor) is int and self.never_falls(dividend)
            for dividend, divisor in (self.quotients[part - self.count] for part in parts)
        )

    def simplifier(self) -> Callable[[Any], Any]:
        """Rewrites a size without the symbols that the guards so far have fixed, or tied to others."""
        done: dict[int, Any] = {}

        def simplified(size: Any) -> Any:
            if type(size) is not Size:
                return size
            if id(size) not in done:
                atoms: Any = {part: atom(part) for monomial, _ in size.terms for part in monomial}
                done[id(size)] = polynomials.value(size.terms, atoms)
            return done[id(size)]

        def atom(part: int) -> Any:
            if part >= self.count:
                return operator.floordiv(*map(simplified, self.quotients[part - self.count]))
            if self.lows[part] == self.highs[part]:
                return self.lows[part]
            return simplified(self.equals[part]) if part in self.equals else self.given[part]

        return simplified

    def _is_at_least(self, terms: Polynomial, bound: int) -> bool:
        lowest = polynomials.least(terms, self.lows)
        return lowest is not None and lowest >= bound

    def _require(self, terms: Polynomial) -> None:
        """Add the guard that this is not negative."""
        if self._is_at_least(terms, 0):
            return
        varying, number = polynomials.split_constant(terms)
        factor = polynomials.content(varying)
        varying, bound = polynomials.scaled_down(varying, factor), -(number // factor)
        (monomial, sign), *others = varying
        if others or len(monomial) > 1 or (part := monomial[0]) >= self.count:
            self.at_least[varying] = max(bound, self.at_least.get(varying, bound))
        elif sign > 0:
            self.lows[part] = max(self.lows[part], bound)
        else:
            self.highs[part] = min(self.highs[part], -bound)

    def _equate(self, size: "Size") -> None:
        terms = polynomials.scaled_down(size.terms, polynomials.content(size.terms))
        self.zero[terms] = True
        for monomial, sign in terms:
            if len(monomial) == 1 and (part := monomial[0]) < self.count and abs(sign) == 1:
                rest = self.given[part] - sign * self.size(terms)
                if type(rest) is int:
                    self.lows[part] = self.highs[part] = rest
                elif part not in self.equals and self.never_falls(rest := self.simplifier()(rest)):
                    if part in self.sources(rest):
                        continue
                    self.equals[part] = rest
                    return

    def _floor(self, a: Polynomial, b: Polynomial) -> Any:
        dividend, divisor = self.size(a), self.size(b)
        if self.is_zero(divisor):
            raise ZeroDivisionError("integer division or modulo by zero")
        quotient, remainder = polynomials.divide(a, b)
        if not remainder:
            return self.size(quotient)
        if self.is_negative(divisor):
            return -dividend // -divisor
        if type(divisor) is Size:
            if type(dividend) is int and -divisor <= dividend < divisor:
                return -(dividend < 0)  # so that `-3 % n` is n - 3
            if self.is_negative(dividend):
                return -((divisor - 1 - dividend) // divisor)
            return self._quotient(dividend, divisor, 0)
        # Whole multiples of the divisor come out, so that (n - 1) // 2 + 1 and (n + 1) // 2 are one formula.
        whole = self.size(polynomials.scaled_down(a, divisor))
        rest = dividend - whole * divisor
        if type(rest) is int:
            return whole
        common = gcd(divisor, polynomials.content(polynomials.split_constant(rest.terms)[0]))
        terms, divisor = polynomials.scaled_down(rest.terms, common), divisor // common
        return whole + self._quotient(self.size(terms), divisor, polynomials.value(terms, self.lows) // divisor)

    def _quotient(self, dividend: Any, divisor: Any, low: int) -> Any:
        if (key := ("atom", terms_of(dividend), terms_of(divisor))) not in self._known:
            if len(self.values) >= _MAX_ATOMS:
                raise polynomials.TooComplex("the sizes have too many quotients")
            self.quotients.append((dividend, divisor))
            self.values.append(present(dividend) // present(divisor))
            self.lows.append(low)
            self._known[key] = self.size(polynomials.atom(len(self.values) - 1))
        return self._known[key]


def _callers_place() -> str:
    """The innermost line outside this library."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(("tensorbroker", "numpy")):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _plainly(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    """A method that works on the plain number."""
    if reflected:
        return lambda self, other: function(other, self.plain())
    return lambda self, *others: function(self.plain(), *others)


def _arithmetic(function: Callable[[Any, Any], Any], exact: str = "") -> tuple[Callable[[Any, Any], Any], ...]:
    """The methods for `self op other` and `other op self`. `exact` names the op where sizes give a size."""

    def method(self: "Varying", other: Any, reflected: bool) -> Any:
        if hasattr(other, "__array_namespace__") and not isinstance(other, np.ndarray | np.generic):
            return NotImplemented  # a tensor takes a size as it is
        mine, other = live(self), int(other) if isinstance(other, np.signedinteger) else live(other)
        a, b = (other, mine) if reflected else (mine, other)
        kinds = {type(a), type(b)}
        if mine is not self:
            return function(a, b)
        if not kinds <= {int, float, Size, Real} or (type(other) in VARYING and other.scope is not self.scope):
            return function(other, self.plain()) if reflected else function(self.plain(), other)
        if not kinds <= {int, Size} or function is operator.truediv:
            return Real(self.scope, function, (a, b))
        if exact:
            return self.scope.apply(exact, terms_of(a), terms_of(b))
        if function is operator.mod:
            return a - a // b * b
        if b < 0:
            return Real(self.scope, function, (a, b))
        return math.prod([a] * b) if type(b) is int and b <= polynomials.MAX_DEGREE else plain(a) ** plain(b)

    return lambda self, other: method(self, other, False), lambda self, other: method(self, other, True)


def _comparison(function: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    def method(self: "Varying", other: Any) -> Any:
        if not isinstance(other, int | float | complex | np.generic):
            return NotImplemented
        mine, other = live(self), int(other) if isinstance(other, np.integer | bool) else live(other)
        if type(mine) is not Size or type(other) not in (int, Size):
            return function(self.plain(), plain(other))
        difference = mine - other
        if function in (operator.eq, operator.ne):
            return self.scope.is_zero(difference) == (function is operator.eq)
        negative = self.scope.is_negative(difference if function in (operator.lt, operator.ge) else -difference)
        return negative == (function in (operator.lt, operator.gt))

    return method


class Varying:
    """A number that depends on symbols. `value` is what it is now."""

    __slots__ = ("scope", "value")
    scope: Symbols
    value: Any

    def plain(self) -> Any:
        """The value, with the guards that keep it so."""
        raise NotImplementedError

    if not TYPE_CHECKING:

        @property
        def __class__(self) -> type:
            return type(self.value)  # so `isinstance(x.shape[0], int)` holds in a traced function

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_") or not hasattr(type(self.value), name):
                raise AttributeError(f"{type(self.value).__name__!r} object has no attribute {name!r}")
            return getattr(self.plain(), name)

    __add__, __radd__ = _arithmetic(operator.add, "add")
    __sub__, __rsub__ = _arithmetic(operator.sub, "subtract")
    __mul__, __rmul__ = _arithmetic(operator.mul, "multiply")
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, "floor")
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __and__, __rand__ = _plainly(operator.and_), _plainly(operator.and_, True)
    __or__, __ror__ = _plainly(operator.or_), _plainly(operator.or_, True)
    __xor__, __rxor__ = _plainly(operator.xor), _plainly(operator.xor, True)
    __lshift__, __rlshift__ = _plainly(operator.lshift), _plainly(operator.lshift, True)
    __rshift__, __rrshift__ = _plainly(operator.rshift), _plainly(operator.rshift, True)
    __int__, __float__, __complex__, __round__ = _plainly(int), _plainly(float), _plainly(complex), _plainly(round)
    __floor__, __ceil__, __trunc__ = _plainly(math.floor), _plainly(math.ceil), _plainly(math.trunc)
    __hash__, __repr__, __format__ = map(_plainly, (hash, repr, format))

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.plain(), dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (self.plain(),)


class Size(Varying):
    __slots__ = ("terms",)

    def __init__(self, scope: Symbols, terms: Polynomial, value: int) -> None:
        self.scope, self.terms, self.value = scope, terms, value

    def plain(self) -> Any:
        if self.scope.open:
            self.scope.fix(self)
        return self.value

    __index__ = plain

    def __invert__(self) -> Any:
        return -1 - self


class Real(Varying):
    """A float that is worked out from sizes, such as `n ** -0.5`. It can be an operand, but never a size."""

    __slots__ = ("function", "operands")

    def __init__(self, scope: Symbols, function: Callable[..., Any], operands: tuple[Any, ...]) -> None:
        self.scope, self.function, self.operands = scope, function, operands
        self.value = function(*map(present, operands))

    def plain(self) -> Any:
        return self.function(*map(plain, self.operands))


VARYING = frozenset({Size, Real})


def terms_of(size: Any) -> Polynomial:
    return size.terms if type(size) is Size else polynomials.constant(size)


def present(number: Any) -> Any:
    """What it is now. This leaves no guard, so nothing but speed may depend on the answer."""
    return number.value if type(number) in VARYING else number


def plain(number: Any) -> Any:
    return number.plain() if type(number) in VARYING else number


def live(number: Any) -> Any:
    """One that has outlived its trace is a plain number."""
    return number.value if type(number) in VARYING and not number.scope.open else number


def index(number: Any) -> Any:
    """As `operator.index`, but a symbol stays one."""
    return live(number) if type(number) is Size else operator.index(number)


def real(function: Callable[..., float], *operands: Any) -> Any:
    """A function of numbers, which leaves no guard on those that are symbols."""
    scope = next((x.scope for x in map(live, operands) if type(x) in VARYING), None)
    return function(*map(plain, operands)) if scope is None else Real(scope, function, tuple(map(live, operands)))


def alike(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Are two shapes equal at all sizes? Unlike `==`, asking leaves no guard."""
    return list(map(terms_of, first)) == list(map(terms_of, second))


def exact_quotient(a: Any, b: Any) -> Any:
    """a / b if that is whole at all sizes, and else None."""
    quotient, remainder = polynomials.divide(terms_of(a), terms_of(b))
    if remainder:
        return None
    return (a if type(a) is Size else b).scope.size(quotient) if Size in (type(a), type(b)) else a // b
