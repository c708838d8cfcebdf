"""Where the elements of one of the program's values lie in the packed graph.

Each axis is a product of digits. One that counts texts or tokens picks a row, and the constant ones pick an element
of that row. So an axis of (texts * tokens) or of (texts * heads) needs no copy, and nor does a transpose.
"""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from math import prod
from typing import Any, NamedTuple

from tensorbroker_protocol.ops.dtypes import Shape
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import Symbols, terms_of
from tensorbroker_worker.compiler.packing.builder import Level, Ref, Unpackable


class Role(IntEnum):
    """What a digit that counts texts or tokens does to a value."""

    BROADCAST = 0  # the value is the same all along it
    ROW = 1
    KEY = 2  # in a value for each pair of tokens, the second. The first is its ROW


class Digit(NamedTuple):
    level: Level  # TEXT or TOKEN, or SHARED for a constant
    size: int = 1  # of a constant
    role: Role = Role.BROADCAST


Axis = tuple[Digit, ...]  # the outermost first. No constant is 1, or lies beside another


class Value(NamedTuple):
    source: Any  # a Ref, or an expression of `pairs.py`
    view: View  # of one row, with the constant part of each axis
    axes: tuple[Axis, ...]

    @property
    def digits(self) -> list[Digit]:
        return [digit for axis in self.axes for digit in axis]

    @property
    def ref(self) -> Ref:
        if type(self.source) is not Ref:
            raise Unpackable("takes a value for each pair of tokens, outside attention")
        return self.source

    def stored(self, level: Level = Level.SHARED) -> Ref:
        """With rows of the view's shape, and at least at this level."""
        builder = self.ref.builder
        return builder.lifted(builder.viewed(self.ref, self.view), level)

    def permuted(self, order: Sequence[int]) -> "Value":
        return Value(self.source, self.view.permuted(order), tuple([self.axes[axis] for axis in order]))

    def widened(self, rank: int, at: int = 0) -> "Value":
        """With axes of size 1 at this place, up to a rank."""
        extra, (shape, strides, offset) = rank - len(self.axes), self.view
        view = View(
            (*shape[:at], *(1,) * extra, *shape[at:]), (*strides[:at], *(0,) * extra, *strides[at:]), offset
        )
        return Value(self.source, view, (*self.axes[:at], *((),) * extra, *self.axes[at:]))

    def spread(self) -> "Value":
        """With a row for each text and token that its axes count, even where it is the same in all."""
        levels = [digit.level for digit in self.digits]
        if levels.count(Level.TOKEN) > 1:
            raise Unpackable("takes a value for each pair of tokens, outside attention")
        axes = [tuple([d._replace(role=Role.ROW) if d.level else d for d in axis]) for axis in self.axes]
        return dense(self.stored(max(levels, default=Level.SHARED)), axes)


def dense(ref: Ref, axes: Iterable[Axis]) -> Value:
    """A value whose rows hold its elements in C order."""
    axes = tuple(axes)
    return Value(ref, View.of(constant_shape(axes)), axes)


def constant_shape(axes: Iterable[Axis]) -> Shape:
    return tuple([prod([digit.size for digit in axis]) for axis in axes])


def constant_axes(shape: Iterable[int]) -> tuple[Axis, ...]:
    return tuple([(Digit(Level.SHARED, size),) if size != 1 else () for size in shape])


def is_constant(*axes: Axis) -> bool:
    return not any(digit.level for axis in axes for digit in axis)


def is_tokens(axis: Axis) -> bool:
    return [digit.level for digit in axis] == [Level.TOKEN]


def rows_of(axes: Iterable[Axis]) -> list[Digit]:
    """The digits that count tokens, along which a value is not the same."""
    return [digit for axis in axes for digit in axis if digit.level == Level.TOKEN and digit.role]


def agreed(values: Sequence[Value], own: Sequence[int] | None = None) -> tuple[Axis, ...]:
    """The axes that broadcast, which are all but each value's `own` last."""
    counts = [len(x.axes) - count for x, count in zip(values, own or [0] * len(values))]
    axes: list[Axis] = [()] * max(counts)
    settled: set[int] = set()
    for x, count in zip(values, counts):
        for place, axis, size, stride in zip(range(-count, 0), x.axes, x.view.shape, x.view.strides):
            # An axis along which nothing changes fits any digits.
            if not any(digit.role for digit in axis) and (size == 1 or not stride):
                axes[place] = axes[place] or axis
            elif place not in settled:
                axes[place] = axis
                settled.add(place)
            elif [digit[:2] for digit in axis] == [digit[:2] for digit in axes[place]]:
                axes[place] = tuple(map(max, axis, axes[place]))
            else:
                raise Unpackable("joins axes that order their tokens in different ways")
    return checked(axes)


def checked(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    axes = tuple(axes)
    if sum(digit.level == Level.TEXT for axis in axes for digit in axis) > 1:
        raise Unpackable("gives a value for each pair of texts")
    return axes


class Count(NamedTuple):
    """A size or a stride: a constant, times powers of the numbers of texts and of tokens."""

    constant: int
    texts: int = 0
    tokens: int = 0

    def times(self, digit: Digit, power: int = 1) -> "Count":
        if digit.level == Level.SHARED:
            return self._replace(constant=self.constant * digit.size if power > 0 else self.constant // digit.size)
        is_text = digit.level == Level.TEXT
        return Count(self.constant, self.texts + power * is_text, self.tokens + power * (not is_text))

    def has(self, level: Level) -> bool:
        return bool(self.texts if level == Level.TEXT else self.tokens)

    def axis(self, role: Role) -> Axis:
        varying = [Level.TEXT] * self.texts + [Level.TOKEN] * self.tokens
        return (*[Digit(level, 1, role) for level in varying], *constant_axes((self.constant,))[0])


class Sizes(NamedTuple):
    """Which of the program's symbols counts a call's texts, if any, and which counts a text's tokens."""

    texts: int | None
    tokens: int
    scope: Symbols

    def terms(self, size: Any) -> list[Count]:
        terms = [
            (Count(n, atoms.count(self.texts), atoms.count(self.tokens)), atoms) for atoms, n in terms_of(size)
        ]
        if any(count.texts + count.tokens < len(atoms) for count, atoms in terms):
            raise Unpackable("divides the number of tokens or of texts")
        return [count for count, _ in terms]

    def counted(self, size: Any) -> Count:
        if len(terms := self.terms(size)) > 1:
            raise Unpackable("adds tokens or leaves some out")
        return terms[0] if terms else Count(0)

    def axes(self, shape: Shape, role: Role) -> tuple[Axis, ...]:
        return checked(self.counted(size).axis(role) for size in shape)

    def shape(self, axes: Iterable[Axis]) -> Shape:
        symbols = {Level.TEXT: self.scope.given[self.texts or 0], Level.TOKEN: self.scope.given[self.tokens]}
        return tuple([prod([symbols.get(digit.level, digit.size) for digit in axis]) for axis in axes])


class Path(NamedTuple):
    """A view of a value, as digits."""

    axes: tuple[Axis, ...]
    view: View  # of the value's constant digits, with an axis for each of its own
    picks: list[tuple[Digit, int]]  # the varying digits that it fixes, and where. A negative place is from the end
    reverses: bool  # the tokens


class _Run(NamedTuple):
    """Constant digits that lie together, and the digit outside them."""

    unit: int
    size: int
    outer: Digit | None


def path_of(sizes: Sizes, view: View, base: Value) -> Path:
    """Raises Unpackable unless the view takes each of the base's varying digits whole, or at one place."""
    runs: dict[tuple[int, int], _Run] = {}  # by the powers in their stride, the innermost first
    unit, size = Count(1), 1
    for digit in [*reversed(base.digits), None]:
        if digit is not None and digit.level == Level.SHARED:
            size *= digit.size
            continue
        runs[unit[1:]] = _Run(unit.constant, size, digit)
        unit, size = unit._replace(constant=unit.constant * size).times(digit or Digit(Level.SHARED)), 1

    low, places = _origin(sizes.terms(view.offset), runs)
    high, offset = low.copy(), sum([low[key] * run.unit for key, run in runs.items()])
    axes: list[Axis] = []
    steps, reverses = list[tuple[int, int]](), False
    for length, distance in zip(view.shape, view.strides):
        if (left := sizes.counted(length)) == Count(1) or not (stride := sizes.counted(distance)).constant:
            axes.append(left.axis(Role.BROADCAST))
            steps.append((left.constant, 0))
            continue
        digits: list[Digit] = []
        at = len(steps)
        while left != Count(1):
            if (run := runs.get(key := stride[1:])) is None or stride.constant % run.unit:
                raise _shifted()
            if abs(step := stride.constant // run.unit) == run.size and run.outer and left.has(run.outer.level):
                digit = run.outer
                if places.pop(key, None) != -(step < 0) or (step < 0 and digit.level != Level.TOKEN):
                    raise _shifted()
                reverses |= step < 0 and bool(digit.role)
            else:
                count = run.size // step if any(left[1:]) else left.constant
                if count < 2 or left.constant % count:
                    raise _shifted()
                (high if step > 0 else low)[key] += step * (count - 1)
                steps.insert(at, (count, stride.constant))
                digit = Digit(Level.SHARED, count)
            digits.insert(0, digit)
            left, stride = left.times(digit, -1), stride.times(digit)
        axes.append(tuple(digits))
    if any(low[key] < 0 or high[key] >= run.size for key, run in runs.items()):
        raise _shifted()
    picks = [(outer, place) for key, place in places.items() if (outer := runs[key].outer) and outer.role]
    return Path(
        checked(axes), View(tuple([n for n, _ in steps]), tuple([n for _, n in steps]), offset), picks, reverses
    )


def _origin(
    offset: Sequence[Count], runs: dict[tuple[int, int], _Run]
) -> tuple[dict[tuple[int, int], int], dict[tuple[int, int], int]]:
    """A view's first element: its place in each run, and along the digit outside that run."""
    terms = {count[1:]: count.constant for count in offset}
    within, along, borrowed = {}, {}, 0
    for key, run in runs.items():
        steps, rest = divmod(terms.pop(key, 0), run.unit)
        # The last token is at `tokens - 1`, whose first term stands among those of the next run.
        along[key], within[key] = divmod(steps - borrowed, run.size)
        borrowed = int(along[key] < 0)
        if rest or (run.outer is None and along.pop(key)):
            raise _shifted()
    if terms:
        raise _shifted()
    return within, along


def _shifted() -> Unpackable:
    return Unpackable("shifts or regroups tokens or texts")
