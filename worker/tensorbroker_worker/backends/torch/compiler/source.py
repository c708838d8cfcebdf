"""Writes a fused kernel. Sizes and strides are arguments, so shapes share text.

A thread holds a few packs of neighbouring elements in registers. In a kernel that works on rows, a team of threads,
which is a warp or for long rows the block, holds each row.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tensorbroker_protocol.ops.dtypes import COMPLEX, Spec
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.torch.compiler import expressions
from tensorbroker_worker.backends.torch.compiler.expressions import TYPES, loaded, stored_type, to_store
from tensorbroker_worker.backends.torch.compiler.steps import COUNTING, HALVES, ROW_OPS, WIDTHS, Operand, Step

THREADS = 128
LONGEST_ROW = 8192
BY_ADDRESS = {"check": 1, "pick": 0, "put": 0, "search": 0}  # the operand whose address each takes
_WARP = 32
# The longest row that one warp holds. A kernel that cannot fill the card takes as long as one of its threads does.
_WARPS_ROW, _WARPS_ROW_AMONG_FEW, _FEW_ELEMENTS = 1024, 256, 2**17
_LANES = 4  # elements in a pack, where rows are multiples of it
_NARROW_LANES = 8  # for results of 16 bits, whose packs are then as long as the widest load


class Kernel(NamedTuple):
    """Its argument is an array of 64-bit words: each result's address, each operand's, and `numbers`."""

    text: str
    name: str
    blocks: int
    offsets: tuple[int, ...]  # in bytes, of each operand in its base
    numbers: tuple[int, ...]
    seconds: float = 0.0  # of a product's arithmetic
    tasks_per_part: int = 0  # if it is so long that it runs in parts
    block: int = THREADS  # its count of threads


class Body(NamedTuple):
    """What some of a kernel's blocks do. It counts its words from RESULTS, OPERANDS and NUMBERS."""

    text: str
    name: str
    blocks: int
    results: tuple[tuple[int, Spec], ...]  # the first is its root
    in_place: bool  # if so, the root is its first operand
    operands: tuple[Operand, ...]
    numbers: tuple[int, ...]


def fused(bodies: Sequence[Body]) -> Step:
    """One kernel. None of the bodies reads what another stores, and one that writes in place is alone."""
    (value, spec), *extras = results = [x for body in bodies for x in body.results]
    operands, in_place = [x for body in bodies for x in body.operands], bodies[0].in_place
    result, operand, numbers, lines = 0, len(results) - in_place, list[int](), ["unsigned block = blockIdx.x;"]
    first_number = operand + len(operands)
    for body in bodies:
        firsts = f"const int RESULTS = {result}, OPERANDS = {operand}, NUMBERS = {first_number + len(numbers)};"
        numbers += body.numbers
        if body is bodies[-1]:
            lines += [firsts, body.text]
        else:
            blocks = f"given.at[{first_number + len(numbers)}]"
            lines += [f"if (block < {blocks}) {{", firsts, body.text, "return;", "}", f"block -= {blocks};"]
            numbers.append(body.blocks)
        result, operand = result + len(body.results), operand + len(body.operands)
    head = f'extern "C" __global__ void fused(Pack<long long, {first_number + len(numbers)}> given) {{'
    text = "\n".join([head, "AWAIT_LAST_KERNEL();", *lines, "}"])
    kernel = Kernel(
        (expressions.OVER_BLOCK if "block_" in text else "") + text,
        " | ".join([body.name for body in bodies]),
        sum([body.blocks for body in bodies]),
        tuple(x.view.offset * WIDTHS[x.dtype] for x in operands),
        tuple(numbers),
    )
    return Step(value, "fused", kernel, tuple(operands), spec, in_place, tuple(extras))


def body_of(members: Sequence[Step], extras: Sequence[tuple[int, Spec]]) -> Body:
    """The last member is the result, and all operands have its shape. A fold's have one more axis, in front."""
    root, by_row = members[-1], [step.op for step in members if step.op in ROW_OPS]
    folds = root.op == "fold"
    names = {step.value: f"v{number}" for number, step in enumerate(members)}
    read = [x for step in members for x in step.operands if x.base not in names]
    loaded_leaves = list(dict.fromkeys([*root.operands[: root.in_place], *(x for x in read if x.base != COUNTING)]))
    leaves = [*loaded_leaves, *dict.fromkeys([x for x in read if x.base == COUNTING])]
    results = [] if root.in_place else [(value, x.dtype) for value, x in ((root.value, root.spec), *extras)]
    views = [View(shape[folds:], strides[folds:], offset) for _, _, (shape, strides, offset) in leaves]
    sizes, strides = _merged(root.spec.shape, views, bool(by_row))
    lanes = 1 if sizes[-1] % _LANES or root.in_place else _LANES
    if lanes > 1 and not by_row and all(dtype in HALVES for _, dtype in results):
        runs = [n for view, own in zip(views, strides) if own[-1] == 1 for n in (view.offset, *own[:-1])]
        lanes = lanes if any(n % _NARROW_LANES for n in (sizes[-1], *runs)) else _NARROW_LANES
    longest = _WARPS_ROW_AMONG_FEW if root.spec.size <= _FEW_ELEMENTS else _WARPS_ROW
    team, over = (_WARP, "team") if sizes[-1] <= longest else (THREADS, "block")
    threads = root.spec.size // sizes[-1] * team if by_row else root.spec.size // lanes
    reach = max([root.spec.size, threads, *(leaf.view.bounds()[1] for leaf in leaves)])
    index = "int" if reach < 2**31 - THREADS * _NARROW_LANES else "long long"
    numbers: list[int] = []

    def argument(number: int, kind: str = index) -> str:
        numbers.append(number)
        return f"({kind})given.at[NUMBERS + {len(numbers) - 1}]"

    packs = f"{-(-sizes[-1] // (lanes * team)) * team} / SHARERS" if by_row else 1
    lines = [f"const int SHARERS = {team // _WARP} * TEAM;"] if by_row else []
    lines.append(f"const int LANES = {lanes}, PACKS = {packs}, COUNT = LANES * PACKS;")
    lines.append(f"{index} unit = ({index})block * {THREADS} + threadIdx.x, length = {argument(sizes[-1])};")
    if by_row:
        lines.append(f"""
{index} row = unit / SHARERS, column[PACKS];
if (row >= {argument(root.spec.size // sizes[-1])}) return;
bool real[PACKS];
EACH(p, PACKS) {{
  column[p] = (p * SHARERS + unit % SHARERS) * LANES;
  real[p] = column[p] < length;
  if (!real[p]) column[p] = 0;
}}""")
    else:
        lines.append(f"""
if (unit >= {argument(threads)}) return;
{index} row = {f"(unsigned {index})(unit * LANES) / (unsigned {index})length" if len(sizes) > 1 else 0};
{index} column[1] = {{unit * LANES - row * length}};
const bool real[1] = {{true}};""")
    lines.append(f"unsigned {index} rest = row;")
    for axis in range(len(sizes) - 2, 0, -1):
        size = argument(sizes[axis])
        lines += [f"{index} i{axis} = rest % (unsigned {index}){size};", f"rest /= (unsigned {index}){size};"]
    lines.append(f"{index} i0 = rest;")

    if folds:
        lines.append(f"""
{TYPES[root.spec.dtype]} {names[root.value]}[COUNT] = {{}};
_Pragma("unroll 4") for (int k = 0; k < {argument(leaves[0].view.shape[0])}; k++) {{""")
    reads, places = {}, {}
    addressed = {step.operands[BY_ADDRESS[step.op]] for step in members if step.op in BY_ADDRESS}
    for number, (leaf, (*outer, inner)) in enumerate(zip(leaves, strides)):
        kind, name = stored_type(leaf.dtype), f"x{number}"
        at = "".join(f" + i{axis} * {argument(stride)}" for axis, stride in enumerate(outer) if stride)
        if turn := folds and leaf.view.strides[0]:
            at += f" + k * {argument(turn)}"
        start = f"((const {kind}*)given.at[OPERANDS + {number}]{at})"
        if leaf.base == COUNTING:
            element = f" + (column[n / LANES] + n % LANES) * {argument(inner)}" if inner else ""
            reads[leaf] = f"({kind})({argument(leaf.view.offset)}{at}{element})"
        elif (
            inner == 1
            and leaf not in addressed
            and not any(stride % lanes for stride in (turn, *outer, leaf.view.offset))
        ):
            pack = f"Pack<{kind}, LANES>"
            lines.append(f"{pack} {name}[PACKS]; EACH(p, PACKS) {name}[p] = *(const {pack}*)({start} + column[p]);")
            reads[leaf] = loaded(leaf.dtype, f"{name}[n / LANES].at[n % LANES]")
        else:
            lines.append(f"const {kind}* {name} = {start};")
            element = f"(column[n / LANES] + n % LANES) * {argument(inner)}" if inner else "0"
            places[leaf] = f"{name} + {element}"
            reads[leaf] = loaded(leaf.dtype, f"{name}[{element}]")
    for step in members:
        dtype, name = step.spec.dtype, names[step.value]
        given = [f"{names[x.base]}[n]" if x.base in names else reads[x] for x in step.operands]
        if step.op == "fold":
            lines += [f"EACH(n, COUNT) {name}[n] += {' * '.join(given)};", "}"]
            break
        if step.op == "put":
            moved = f" + {given[2]} * {argument(step.attrs.stride, 'long long')}" if given[2:] else ""
            target = f"({stored_type(dtype)}*)({places[step.operands[0]]}{moved})"
            store = expressions.PUTS[step.attrs.kind].format(target, to_store(dtype, given[1]))
            lines.append(f"EACH(n, COUNT) if (real[n / LANES]) {store};")
            break
        if step.op in BY_ADDRESS:
            given[BY_ADDRESS[step.op]] = places[step.operands[BY_ADDRESS[step.op]]]
            given += [argument(number, "long long") for number in step.attrs]
        lines.append(f"{TYPES[dtype]} {name}[COUNT];")
        if step.op in ROW_OPS:
            lines.append(expressions.over_row(step, given[0], name, over))
        else:
            kind = TYPES[dtype] if dtype in COMPLEX else f"({TYPES[dtype]})"
            value = f"{kind}({(expressions.template(step) or '').format(*given)})"
            lines.append(f"EACH(n, COUNT) {name}[n] = {loaded(dtype, to_store(dtype, value))};")
    for number, (stored, dtype) in enumerate(results):
        pack = f"Pack<{stored_type(dtype)}, LANES>"
        lines.append(f"""
EACH(p, PACKS) if (real[p]) {{
  {pack} result;
  EACH(n, LANES) result.at[n] = {to_store(dtype, f"{names[stored]}[p * LANES + n]")};
  (({pack}*)given.at[RESULTS + {number}])[(row * length + column[p]) / LANES] = result;
}}""")
    return Body(
        "\n".join(lines),
        ", ".join(by_row) or (root.op if folds or len(members) == 1 else "elementwise"),
        -(-threads // THREADS),
        ((root.value, root.attrs.base if root.in_place else root.spec), *extras),
        root.in_place,
        tuple(loaded_leaves),
        tuple(numbers),
    )


def _merged(shape: tuple[int, ...], views: Sequence[View], by_row: bool) -> tuple[list[int], list[list[int]]]:
    """The sizes and each view's strides, with neighbouring axes joined where all views step evenly."""
    sizes: list[int] = []
    strides: list[list[int]] = [[] for _ in views]
    for axis, size in enumerate(shape):
        is_row = by_row and axis == len(shape) - 1
        if size == 1 and not is_row:
            continue
        is_even = bool(sizes) and all(own[-1] == size * view.strides[axis] for own, view in zip(strides, views))
        sizes.append(size * sizes.pop() if is_even and not is_row else size)
        for own, view in zip(strides, views):
            own[len(sizes) - 1 :] = [view.strides[axis] * (size > 1)]
    return (sizes, strides) if sizes else ([1], [[0] for _ in views])
