"""Joins chains of elementwise steps, with their gathers, writes, norms and softmaxes, into one kernel each."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorbroker_protocol.ops.dtypes import INTEGERS, Spec
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.torch.compiler import expressions
from tensorbroker_worker.backends.torch.compiler.source import BY_ADDRESS, LONGEST_ROW, Body, body_of, fused
from tensorbroker_worker.backends.torch.compiler.steps import COUNTING, HALVES, ROW_OPS, Operand, Put, Step, whole

_MAX_OPS = 96
_MAX_LEAVES = 24
_MAX_AXES = 8
_MAX_EXTRAS = 6
_MAX_BODIES = 3
# On integers, these take next to no time.
_LIGHT = frozenset(
    ["bitwise_and", "add", "subtract", "multiply", "cast", "where", "maximum", "minimum", "less", "greater_equal"]
)


@dataclass(eq=False)
class _Group:
    root: Step
    members: list[Step] = field(default_factory=list)  # last first, with operands of the root's shape
    leaves: int = 1
    extras: list[tuple[int, Spec]] = field(default_factory=list)  # the members that are stored too


class _Use(NamedTuple):
    """How a value is read by the first kernel that reads it."""

    earliness: int
    group: _Group | None  # None if that kernel cannot compute it
    view: View
    is_only: bool


def fuse(
    steps: Sequence[Step], kept: Collection[int], pinned: Collection[int], decoders: Collection[int]
) -> list[Step]:
    """A step joins the first kernel that reads it, if that reads each of its elements once, and always alike.

    The kernel stores it too if it is `kept` or has later readers, as a residual sum has beside its norm. A `pinned`
    step stays where it is. A fold may read a decoder's elements more than once, and a gather its indices.
    """
    uses = dict.fromkeys(kept, unused := _Use(-1, None, View.of(()), False))
    result: list[Step | _Group] = []
    earliness: dict[_Group | None, int] = {}
    steps = _with_early_narrowing(_without_stops(list(map(_elementwise, steps)), kept, pinned))
    cheap = _shifted_inputs(steps)
    for step in reversed(steps):
        group, operands = None, step.operands
        if step.op == "fold":
            result.append(group := _Group(step, [step], len(operands)))
        elif _fuses(step):
            use = unused if step.op == "put" or step.value in pinned else uses.get(step.value, unused)
            if (
                (group := use.group)
                and _may_join(step, use, group, decoders, cheap)
                and (operands := _spread(step, use.view))
            ):
                group.extras += [] if use.is_only else [(step.value, step.spec)]
            else:
                result.append(group := _Group(step))
                operands = _spread(step, View.of(step.spec.shape))
            group.members.append(step._replace(operands=operands))
            group.leaves += len(operands) - 1
        else:
            result.append(step)
        own = earliness.setdefault(group, len(result)) if group else len(result)
        for number, (base, _, view) in enumerate(operands):
            use = _Use(own, None if BY_ADDRESS.get(step.op) == number else group, _plain(view), True)
            uses[base] = _earlier(uses.get(base, use), use)
    return _side_by_side([body_of(x.members[::-1], x.extras) if isinstance(x, _Group) else x for x in result[::-1]])


def _side_by_side(parts: Sequence[Step | Body]) -> list[Step]:
    """Neighbours that do not read each other share a launch, if they read one value, or the later is a mere cast.

    So attention's queries, keys and values take one. Any two would do, but each pair is one more kernel to compile.
    """
    launches: list[Step | list[Body]] = []
    for part in parts:
        if isinstance(part, Step):
            launches.append(part)
        elif launches and isinstance(bodies := launches[-1], list) and _may_share(bodies, part):
            bodies.append(part)
        else:
            launches.append([part])
    return [fused(x) if isinstance(x, list) else x for x in launches]


def _may_share(bodies: Sequence[Body], later: Body) -> bool:
    if len(bodies) >= _MAX_BODIES or later.in_place or bodies[0].in_place:
        return False
    read = {x.base for x in later.operands if x.base >= 0}  # which leaves out the scalars and the flags
    is_apart = read.isdisjoint([value for body in bodies for value, _ in body.results])
    return is_apart and (later.name == "cast" or not read.isdisjoint([x.base for x in bodies[-1].operands]))


def _shifted_inputs(steps: Sequence[Step]) -> set[int]:
    """The sums of an input and a number, such as a norm's `1 + weight`. One costs no more than its load."""
    made = {step.value for step in steps}
    return {
        step.value
        for step in steps
        if step.op == "add"
        and not any(x.base in made for x in step.operands)
        and any(x.view.size == 1 for x in step.operands)
    }


def _earlier(known: _Use, use: _Use) -> _Use:
    if known.earliness != use.earliness:
        return (known if known.earliness > use.earliness else use)._replace(is_only=False)
    return known if (known.group, known.view) == (use.group, use.view) else known._replace(group=None)


def _may_join(step: Step, use: _Use, group: _Group, decoders: Collection[int], cheap: Collection[int]) -> bool:
    if len(group.members) >= _MAX_OPS or group.leaves + len(step.operands) > _MAX_LEAVES:
        return False
    if (folds := group.root.op == "fold") and step.op in ROW_OPS:
        return False
    if not use.is_only:
        can_store = not (folds or group.root.in_place) and len(group.extras) < _MAX_EXTRAS
        return can_store and use.view.covers(step.spec.size)
    is_once = use.view.size == step.spec.size and not use.view.overlaps()
    # A thread works out just once what is the same for all of its elements.
    is_light = step.op in _LIGHT and step.operands[-1].dtype in INTEGERS
    is_shared = is_light and [stride for _, stride in use.view.runs()[-1:]] == [0]
    return is_once or is_shared or _is_index(step) or step.value in cheap or (folds and step.value in decoders)


def _without_stops(steps: Sequence[Step], kept: Collection[int], pinned: Collection[int]) -> list[Step]:
    """Any number of kernels can widen what they load, and count, so neither needs a stop in memory for them."""
    sources: dict[int, Operand] = {}
    read, result = set(kept), []
    for step in steps:
        if not sources.keys().isdisjoint([x.base for x in step.operands]) and _fuses(step):
            operands = tuple(
                [
                    sources[x.base]._replace(view=x.view)
                    if x.base in sources and n != BY_ADDRESS.get(step.op)
                    else x
                    for n, x in enumerate(step.operands)
                ]
            )
            step = step._replace(operands=operands)
        if step.op == "iota" and step.spec.dtype in ("int32", "int64"):
            sources[step.value] = whole(COUNTING, step.spec)
        elif (x := _converted(step, HALVES, ("float32",))) and step.value not in pinned:
            sources[step.value] = x
        read.update([x.base for x in step.operands])
        result.append(step)
    return [step for step in result if step.value in read or step.value not in sources]


def _with_early_narrowing(steps: Sequence[Step]) -> list[Step]:
    """A narrow copy comes right after the value that it is made of, and in its shape, so one kernel makes both."""
    made: dict[int, list[Step]] = {}
    for step in steps:
        x = _converted(step, ("float32",), HALVES)
        if x and x.base in made and (maker := made[x.base][0]).spec.size == step.spec.size and _fuses(maker):
            spec = Spec(step.spec.dtype, maker.spec.shape)
            made[x.base].append(step._replace(operands=(whole(x.base, maker.spec),), spec=spec))
        else:
            made[step.value] = [step]
    return [step for some in made.values() for step in some]


def _converted(step: Step, sources: Collection[str], targets: Collection[str]) -> Operand | None:
    """The operand of a cast between such dtypes, if each element keeps its place."""
    if step.op != "cast" or step.spec.dtype not in targets:
        return None
    (x,) = step.operands
    return x if x.dtype in sources and x.view.covers(step.spec.size) else None


def _elementwise(step: Step) -> Step:
    """A write is a put of each element, and so is a scatter whose order does not matter.

    A gather is a pick of each, so many strides beyond that of the table's first row. A search among one row of
    integers has their count and stride, and its side.
    """
    if step.op == "searchsorted" and step.operands[0].dtype in INTEGERS and _fits(step.spec):
        row, values = step.operands
        if row.view.size == (count := row.view.shape[-1]) > 0:
            attrs: tuple[Any, ...] = (count, row.view.strides[-1], int(step.attrs.right))
            return step._replace(
                op="search", attrs=attrs, operands=(row._replace(view=View((), (), row.view.offset)), values)
            )
    if step.op == "assign" and _fits(spec := Spec(step.spec.dtype, step.attrs.shape)):
        base, value = step.operands
        return step._replace(
            op="put", attrs=Put(step.spec), operands=(base._replace(view=step.attrs), value), spec=spec
        )
    is_put = step.op == "scatter" and step.attrs.kind != "last"
    spec = Spec(step.spec.dtype, step.operands[-1].view.shape) if is_put else step.spec
    if not ((is_put or step.op == "gather") and _fits(spec)):
        return step
    table, rows, *updates = step.operands
    first = table._replace(view=table.view.sliced(-2, 0, 1))
    column = rows._replace(view=View((*rows.view.shape, 1), (*rows.view.strides, 0), rows.view.offset))
    if is_put:
        attrs = Put(step.spec, table.view.strides[-2], step.attrs.kind)
        return step._replace(op="put", attrs=attrs, operands=(first, *updates, column), spec=spec)
    return step._replace(op="pick", attrs=(table.view.strides[-2],), operands=(first, column))


def _is_index(step: Step) -> bool:
    """A check, or indices plus an offset."""
    return step.op == "check" or (step.op, step.spec.dtype, step.operands[-1].view.shape) == ("add", "int64", ())


def _fits(spec: Spec) -> bool:
    return spec.size > 0 and sum(size > 1 for size in spec.shape) <= _MAX_AXES


def _fuses(step: Step) -> bool:
    if not _fits(step.spec):
        return False
    if step.op in ROW_OPS:
        return step.spec.shape[-1] <= LONGEST_ROW
    return step.op == "put" or expressions.template(step) is not None


def _plain(view: View) -> View:
    return view._replace(strides=tuple([stride * (size > 1) for size, stride in zip(view.shape, view.strides)]))


def _spread(step: Step, view: View) -> tuple[Operand, ...]:
    """The operands, with an element for each of this view of the step. Empty if it cannot be computed so."""
    if step.op in ROW_OPS:
        length, (*outer, inner) = step.spec.shape[-1], _plain(view).strides or (0,)
        if (*view.shape[-1:], inner) != (length, length > 1) or any(n % length for n in (view.offset, *outer)):
            return ()
    operands = []
    for operand in step.operands:
        full = operand.view.broadcast(step.spec.shape)
        if (own := full.reshaped(view.shape) if view.covers(full.size) else view.through(full)) is None:
            return ()
        operands.append(operand._replace(view=own))
    return tuple(operands)
