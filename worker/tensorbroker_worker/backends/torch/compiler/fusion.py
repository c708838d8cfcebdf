"""Joins chains of elementwise steps, with their gathers, writes, norms and softmaxes, into one kernel each."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.torch.compiler import expressions
from tensorbroker_worker.backends.torch.compiler.source import BY_ADDRESS, LONGEST_ROW, fused
from tensorbroker_worker.backends.torch.compiler.steps import HALVES, ROW_OPS, Operand, Step

_MAX_OPS = 96
_MAX_LEAVES = 24
_MAX_AXES = 8


@dataclass(eq=False)
class _Group:
    root: Step
    members: list[Step] = field(default_factory=list)  # last first, with operands of the root's shape
    leaves: int = 1
    twin: tuple[int, str] | None = None


def fuse(steps: Sequence[Step], stored: Collection[int], decoders: Collection[int]) -> list[Step]:
    """A step joins the kernel that all of its readers are in, if they read each of its elements once, and alike.

    A fold may read a decoder's elements more than once, and a gather its indices.
    """
    wanted_by: dict[int, tuple[_Group, View] | None] = dict.fromkeys(stored)
    result: list[Step | _Group] = []
    for step in reversed(steps):
        step = _elementwise(step)
        group, operands = None, step.operands
        if step.op == "fold":
            result.append(group := _Group(step, [step], len(operands)))
        elif _fuses(step):
            group, view = (step.op != "put" and wanted_by.get(step.value)) or (None, View.of(()))
            has_room = group and len(group.members) < _MAX_OPS and group.leaves + len(operands) <= _MAX_LEAVES
            is_once = view.size == step.spec.size and not view.overlaps()
            is_cheap = is_once or _is_index(step) or (group and group.root.op == "fold" and step.value in decoders)
            if not (group and has_room and is_cheap and (operands := _spread(step, view))):
                result.append(group := _Group(step))
                operands = _spread(step, View.of(step.spec.shape))
            group.members.append(step._replace(operands=operands))
            group.leaves += len(operands) - 1
        else:
            result.append(step)
        for base, _, view in operands:
            use = None if group is None else (group, _plain(view))
            wanted_by[base] = use if wanted_by.get(base, use) == use else None
        if step.op in BY_ADDRESS:
            wanted_by[operands[BY_ADDRESS[step.op]].base] = None
    kept = _with_twins(result[::-1])
    return [fused(x.members[::-1], x.twin) if isinstance(x, _Group) else x for x in kept]


def _with_twins(items: Sequence[Step | _Group]) -> list[Step | _Group]:
    """A kernel whose result is wanted both wide and narrow writes both."""
    makers, kept = (
        {item.root.value: item for item in items if isinstance(item, _Group) and not item.root.in_place},
        [],
    )
    for item in items:
        if isinstance(item, _Group) and len(item.members) == 1 and item.root.op == "cast" and not item.twin:
            (x,), dtype = item.root.operands, item.root.spec.dtype
            maker = makers.get(x.base)
            if (
                maker
                and not maker.twin
                and dtype in HALVES
                and x.dtype == "float32"
                and x.view.covers(maker.root.spec.size)
            ):
                maker.twin = (item.root.value, dtype)
                del makers[item.root.value]
                continue
        kept.append(item)
    return kept


def _elementwise(step: Step) -> Step:
    """A write is a put of each element, whose attribute is its base's spec.

    A gather is a pick of each, so many strides beyond that of the table's first row.
    """
    if step.op == "assign" and _fits(spec := Spec(step.spec.dtype, step.attrs.shape)):
        base, value = step.operands
        return step._replace(op="put", attrs=step.spec, operands=(base._replace(view=step.attrs), value), spec=spec)
    if step.op != "gather" or not _fits(step.spec):
        return step
    table, rows = step.operands
    first = table._replace(view=table.view.sliced(-2, 0, 1))
    column = rows._replace(view=View((*rows.view.shape, 1), (*rows.view.strides, 0), rows.view.offset))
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
        whole = operand.view.broadcast(step.spec.shape)
        if (own := whole.reshaped(view.shape) if view.covers(whole.size) else view.through(whole)) is None:
            return ()
        operands.append(operand._replace(view=own))
    return tuple(operands)
