"""Views and gathers of packed values, and the order in which a caller's elements come in and go out."""

from math import prod

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.compiler.packing.builder import INDEX, Builder, Level, Ref, Unpackable
from tensorbroker_worker.compiler.packing.values import (
    Axis,
    Count,
    Digit,
    Role,
    Sizes,
    Value,
    checked,
    constant_shape,
    dense,
    is_constant,
    path_of,
)


def viewed(sizes: Sizes, view: View, x: Value) -> Value:
    counts = [(sizes.counted(size), stride) for size, stride in zip(view.shape, view.strides)]
    if is_constant(*x.axes) and any(any(n[1:]) and sizes.counted(stride).constant for n, stride in counts):
        return _table_rows(sizes, view, x)
    axes, digits, picks, reverses = path_of(sizes, view, x)
    if reverses:
        builder = x.ref.builder
        rows = builder.clipped(builder.stop(Level.TEXT) - 1 - builder.positions, builder.rows(Level.TOKEN))
        x = x._replace(source=builder.gathered(builder.flat(x.ref), rows))
    for digit, place in picks:
        x = _picked(x, digit.level, place)
    if (own := digits.through(x.view)) is None:
        x, own = dense(x.stored(), x.axes), digits
    if (joined := own.reshaped(constant_shape(axes))) is None:
        return dense(x.ref.builder.viewed(x.ref, own), axes)
    return Value(x.source, joined, axes)


def _picked(x: Value, level: Level, place: int) -> Value:
    """One token of each text, or one text of each call. Its axes stay as they were."""
    builder, outer = x.ref.builder, Level(level - 1)
    if x.ref.level != level:
        raise Unpackable("takes one of a call's texts")
    rows = (builder.start(outer) if place >= 0 else builder.stop(outer)) + place
    return x._replace(source=builder.gathered(builder.flat(x.ref), builder.clipped(rows, builder.rows(level))))


def _table_rows(sizes: Sizes, view: View, table: Value) -> Value:
    """As many of a weight's rows as there are tokens, such as the embeddings of positions."""
    builder, axes, steps = table.ref.builder, list[Axis](), list[tuple[Level, int]]()
    lengths = [sizes.counted(size) for size in view.shape]
    offset, *strides = (sizes.counted(n) for n in (view.offset, *view.strides))
    strides = [Count(0) if length == Count(1) else stride for length, stride in zip(lengths, strides)]
    for length, stride in zip(lengths, strides):
        axes.append(length.axis(Role.ROW if stride.constant else Role.BROADCAST))
        steps += [(digit.level, stride.constant * length.constant) for digit in axes[-1] if digit.role]
    if table.ref.level or len(steps) > 1 or steps[0][1] < 0 or any(any(n[1:]) for n in (offset, *strides)):
        raise Unpackable("shifts or regroups tokens or texts")
    ((level, step),) = steps
    row = View(constant_shape(axes), tuple([stride.constant for stride in strides]), offset.constant)
    count = (table.view.size - 1 - row.bounds()[1]) // step + 1
    rows = builder.viewed(table.stored(), View((count, *row.shape), (step, *row.strides), row.offset))
    indices = builder.clipped(numbered(builder, level), count)
    return dense(builder.gathered(builder.reshaped(rows, (count, row.size)), indices), checked(axes))


def numbered(builder: Builder, level: Level) -> Ref:
    """Each token's number in its text, or each text's in its call."""
    return builder.positions if level == Level.TOKEN else builder.text_numbers


def size_of(builder: Builder, digit: Digit) -> Ref:
    return builder.size(Level(digit.level - 1)) if digit.level else builder.number(digit.size)


def size_of_all(builder: Builder, digits: Axis) -> Ref:
    total = size_of(builder, digits[0])
    for digit in digits[1:]:
        total = total * size_of(builder, digit)
    return total


def raveled(builder: Builder, digits: Axis) -> Ref:
    """Each element's number in C order, in rows that hold the constant digits."""
    width = prod([digit.size for digit in digits])
    elements, unit, index = builder.add("iota", Spec(INDEX, (width,))), width, None
    for digit in digits:
        unit //= digit.size
        own = numbered(builder, digit.level) if digit.level else elements // unit % digit.size
        index = own if index is None else index * size_of(builder, digit) + own
    assert index is not None
    return index


def taken(x: Ref, digits: Axis, width: int, indices: Ref, outer: Ref | None = None) -> Ref:
    """Parts of `width` elements of x, whose indices count along these digits. In the padding they may be any.

    Constant digits that lie outside those have their indices in `outer`.
    """
    builder, parts = x.builder, prod(x.row_shape) // width
    level = max(indices.level, builder.call)
    rest, part, unit = builder.lifted(indices, level), builder.number(0), 1
    text = builder.start(level) if level == Level.CALL else builder.owner(level, Level.TEXT)
    position = builder.number(0)
    for number, digit in reversed([*enumerate(digits)]):
        own, rest = (rest % size_of(builder, digit), rest // size_of(builder, digit)) if number else (rest, rest)
        if digit.level == Level.SHARED:
            part, unit = part + own * unit, unit * digit.size
        elif digit.role and digit.level == Level.TEXT:
            text = builder.start(Level.CALL) + own
        elif digit.role:
            position = own
    part = part if outer is None else part + outer * unit
    text = builder.clipped(text, builder.rows(Level.TEXT))
    if x.level == Level.TOKEN:
        row = builder.gathered(builder.start(Level.TEXT), text) + position
    else:
        row = text if x.level == Level.TEXT else builder.owner(level, Level.CALL) if x.level else builder.number(0)
    count = builder.rows(x.level) * parts if x.level else parts
    places = builder.lifted(builder.clipped(row * parts + part, count), level)
    places = builder.viewed(places, View.of(places.row_shape).broadcast(indices.row_shape))
    return builder.gathered(builder.add("view", View.of((count, width)), x), places)


def _layout(axes: tuple[Axis, ...]) -> tuple[Axis, int] | None:
    """For elements that do not already lie row by row: their digits, but for an innermost width, and that width."""
    digits = [digit for axis in axes for digit in axis]
    width = 1
    while digits and digits[-1].level == Level.SHARED:
        width *= digits.pop().size
    levels = [digit.level for digit in digits]
    return None if Level.SHARED not in levels and levels == sorted(levels) else (tuple(digits), width)


def level_of(builder: Builder, axes: tuple[Axis, ...]) -> Level:
    """Of an input or an output, which has as many rows as it has texts or tokens."""
    levels = sorted([digit.level for axis in axes for digit in axis if digit.level])
    whole = [level for level in (Level.TEXT, Level.TOKEN) if level > builder.call]
    if levels != whole[: len(levels)]:
        raise Unpackable("has a value for each pair of tokens, or one row of tokens for several texts")
    return levels[-1] if levels else builder.call


def _first_row(builder: Builder, level: Level) -> Ref:
    """Of each call."""
    first = builder.start(builder.call)
    if level == Level.TOKEN and builder.call == Level.CALL:
        starts = builder.boundaries(Level.TEXT)
        return builder.gathered(builder.add("view", View.of((*starts.spec.shape, 1)), starts), first)
    return first


def entering(x: Ref, axes: tuple[Axis, ...]) -> Value:
    """An input holds each call's elements in that call's C order."""
    if (layout := _layout(axes)) is None:
        return dense(x, axes)
    builder, (digits, width) = x.builder, layout
    parts = prod(x.row_shape) // width
    count = builder.rows(x.level) * parts
    places = builder.clipped(_first_row(builder, x.level) * parts + raveled(builder, digits), count)
    return dense(builder.gathered(builder.add("view", View.of((count, width)), x), places), axes)


def leaving(x: Value) -> Ref:
    builder, x = x.ref.builder, x.spread()
    level = level_of(builder, x.axes)
    if x.ref.level > level:  # it is the same for all of a call's texts
        x = _picked(x, x.ref.level, 0)
    if (layout := _layout(x.axes)) is None:
        return builder.flat(builder.lifted(x.ref, level))
    digits, width = layout
    parts = x.view.size // width
    indices = (builder.counted(level) - _first_row(builder, level)) * parts + builder.add(
        "iota", Spec(INDEX, (parts,))
    )
    return taken(x.ref, digits, width, indices)
