"""Writes the WGSL function that evaluates an expression at a point, and perhaps stores it."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.wgpu.codegen import arithmetic
from tensorbroker_worker.backends.wgpu.codegen.expression import (
    Anchor,
    Apply,
    Constant,
    Expression,
    Kernel,
    Load,
    Padded,
    Scalar,
    Staged,
)
from tensorbroker_worker.backends.wgpu.codegen.shader import Shader
from tensorbroker_worker.backends.wgpu.codegen.storage import WGSL_TYPES

LANES = range(4)


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each view


class Access:
    """The function takes one index for each of `parts`: a group of axes, counted through in C order.

    A matmul, for one, reads its left operand by (batch, row, depth), whatever axes make up each. Axes that
    no part names stay at 0. With a `wide` part, the function handles four neighbours along it at once.
    The sizes of a `fixed` part stand in the shader's text, so a constant index into it costs no division.
    """

    def __init__(
        self,
        expression: Expression,
        parts: Sequence[Sequence[int]],
        target: Load | None = None,
        fixed: int | None = None,
    ):
        self._expression = expression
        self._target = target
        self._fixed = fixed
        self._loads = expression.loads + ([target] if target else [])
        views = [load.view for load in self._loads]
        self._parts = [_merged(expression.shape, views, axes) for axes in parts]
        self.sizes = [prod(axis.size for axis in axes) for axes in self._parts]
        self.kind = WGSL_TYPES[expression.dtype]

    @staticmethod
    def storing(kernel: Kernel) -> "Access":
        """For a kernel's result, by flat index. The function's last argument is the anchor's value."""
        target = Load(kernel.result.dtype, kernel.target, kernel.output)
        return Access(kernel.result, [range(len(kernel.result.shape))], target)

    def divisible(self, part: int) -> bool:
        """Do four neighbours along this part always lie along one axis?"""
        return bool(self._parts[part]) and self._parts[part][-1].size % 4 == 0

    def contiguous(self, part: int) -> int:
        """How many of the buffers are read in order along this part."""
        return self._parts[part][-1].strides.count(1) if self._parts[part] else 0

    def run(self, part: int) -> int:
        """How many neighbours along this part lie along one axis."""
        return self._parts[part][-1].size if self._parts[part] else 1

    def transposition(self) -> tuple[int, int]:
        """The size of an outer axis along which a buffer lies in order, and of all inside it. Else zeros."""
        (axes,) = self._parts
        for number, axis in enumerate(axes[:-1]):
            if any(abs(here) == 1 and inner for here, inner in zip(axis.strides, axes[-1].strides)):
                return axis.size, prod(inside.size for inside in axes[number + 1 :])
        return 0, 0

    def may_overrun(self) -> bool:
        """May a last group of four run past the end? Buffers are padded, so an aligned one stays inside."""
        (axes,) = self._parts
        return (
            len(axes) == 1
            and all(self._aligned(view, 0) or not axes[0].strides[view] for view in range(len(self._loads)))
            and not any(
                isinstance(t, Apply) and arithmetic.can_fault(t.op, t.dtype) for t in self._expression.terms
            )
        )

    def define(self, shader: Shader, name: str, wide: int | None = None) -> None:
        terms = self._expression.terms
        lines, addresses = self._addresses(shader)
        shader.traffic += prod(self.sizes) * sum(load.buffer_id is not None for load in self._loads)
        arguments = [f"i{part}: u32" for part in range(len(self._parts))]
        leaves = []
        views = iter(range(len(self._loads)))
        for position, term in enumerate(terms):
            kind = WGSL_TYPES[term.dtype]
            if isinstance(term, Anchor):
                arguments.append(f"t{position}: {kind if wide is None else f'vec4<{kind}>'}")
            elif isinstance(term, Load):
                view = next(views)
                lines.append(f"let t{position} = {self._read(shader, view, addresses[view], wide)};")
            elif isinstance(term, Padded):
                own = [next(views) for _ in range(1 + len(term.coordinates))]
                lines.append(f"let t{position} = {self._read_padded(shader, term, own, addresses, wide)};")
            else:
                continue
            leaves.append(position)
        self._define_point(shader, f"{name}_point", leaves)

        def point(suffix: str) -> str:
            return f"{name}_point({', '.join(f't{leaf}{suffix}' for leaf in leaves)})"

        value = point("") if wide is None else f"vec4({', '.join(point(f'[{lane}]') for lane in LANES)})"
        if self._target is None:
            returns = f" -> {self.kind if wide is None else f'vec4<{self.kind}>'}"
            lines.append(f"return {value};")
        else:
            returns = ""
            lines += [f"let value = {value};", *self._write(shader, addresses[-1], wide)]
        shader.define(_function(f"{name}({', '.join(arguments)}){returns}", lines))

    def define_wide(self, shader: Shader, name: str, part: int) -> None:
        """Read four neighbours, whatever the part's size. Those past its end repeat the last one."""
        if self.divisible(part):
            self.define(shader, name, part)
            return
        self.define(shader, f"{name}_one")
        last = shader.size(self.sizes[part] - 1)
        indices = [f"i{number}" for number in range(len(self._parts))]
        reads = [
            f"{name}_one({', '.join([*indices[:part], f'min(i{part} + {lane}u, {last})', *indices[part + 1 :]])})"
            for lane in LANES
        ]
        signature = f"{name}({', '.join(f'{index}: u32' for index in indices)}) -> vec4<{self.kind}>"
        shader.define(_function(signature, [f"return vec4({', '.join(reads)});"]))

    def _define_point(self, shader: Shader, name: str, leaves: list[int]) -> None:
        """The arithmetic alone, on single values. What is the same all along a row is left to `<name>_row`."""
        terms = self._expression.terms
        lines: list[str] = []
        row_lines: list[str] = []
        by_row = self._row_terms()
        for position, term in enumerate(terms):
            match term:
                case Scalar(dtype, offset):
                    value = shader.scalar(dtype, offset)
                case Constant(dtype, number):
                    value = f"{WGSL_TYPES[dtype]}({shader.size(number)})"
                case Staged(dtype, number):
                    value = arithmetic.wrapped(f"stage{number}", dtype)
                case Apply(dtype, op, operands, node):
                    names = [f"t{operand}" for operand in operands]
                    if arithmetic.can_fault(op, dtype):
                        lines.append(f"if {WGSL_TYPES[dtype]}(0) > {names[1]} {{ {shader.fault(node)} }}")
                    value = arithmetic.apply(op, terms[operands[-1]].dtype, dtype, *names)
                case Load(_, _, buffer_id) if buffer_id in shader.workspace.packed:
                    value = f"leaf{position}"  # unpacking gives only values of its dtype
                case _:
                    value = arithmetic.wrapped(f"leaf{position}", term.dtype)
            if position in by_row:
                shader.define(f"var<private> {name}{position}: {WGSL_TYPES[term.dtype]};")
                row_lines.append(f"let t{position} = {value}; {name}{position} = t{position};")
                value = f"{name}{position}"
            lines.append(f"let t{position} = {value};")
        if by_row:
            shader.define(_function(f"{name}_row()", row_lines))
        arguments = ", ".join(f"leaf{leaf}: {WGSL_TYPES[terms[leaf].dtype]}" for leaf in leaves)
        shader.define(_function(f"{name}({arguments}) -> {self.kind}", [*lines, f"return t{len(terms) - 1};"]))

    def start_row(self, name: str) -> str:
        """In a kernel with stages, the statement that must come before a row's calls of the function."""
        return f"{name}_point_row();" if self._row_terms() else ""

    def _row_terms(self) -> set[int]:
        terms = self._expression.terms
        found: set[int] = set()
        for position, term in enumerate(terms if any(isinstance(term, Staged) for term in terms) else ()):
            derived = isinstance(term, Apply) and found.issuperset(term.operands)
            if derived or isinstance(term, Staged | Scalar | Constant):
                found.add(position)
        return found

    def _addresses(self, shader: Shader) -> tuple[list[str], list[str]]:
        """Lines that find the point's coordinates and its element in each view, and those elements' names."""
        lines = []
        sums = [[shader.size(load.view.offset)] for load in self._loads]
        for part, axes in enumerate(self._parts):
            rest = f"i{part}"
            for number in reversed(range(len(axes))):
                coordinate = rest
                if number:
                    size, divided = f"{axes[number].size}u", f"{rest} / {axes[number].size}u"
                    if part != self._fixed:
                        size, divided = shader.size(axes[number].size), shader.quotient(rest, axes[number].size)
                    outer = f"outer{part}_{number}"
                    coordinate = f"at{part}_{number}"
                    lines.append(f"let {outer} = {divided}; let {coordinate} = {rest} - {outer} * {size};")
                    rest = outer
                for terms, stride in zip(sums, axes[number].strides):
                    if stride:
                        terms.append(coordinate if stride == 1 else f"{coordinate} * {shader.size(stride)}")
        lines += [f"let element{view} = {' + '.join(terms)};" for view, terms in enumerate(sums)]
        return lines, [f"element{view}" for view in range(len(sums))]

    def _aligned(self, view: int, wide: int) -> bool:
        """Are four neighbours one vec4 of the buffer?"""
        inner = self._parts[wide][-1]
        others = [axis.strides[view] for axes in self._parts for axis in axes if axis is not inner]
        return inner.strides[view] == 1 and not any(n % 4 for n in (self._loads[view].view.offset, *others))

    def _neighbours(self, shader: Shader, view: int, address: str, wide: int) -> list[str]:
        stride = self._parts[wide][-1].strides[view]
        if not stride:
            return [address]
        step = "1u" if stride == 1 else shader.size(stride)
        return [f"{address} + {lane}u * {step}" for lane in LANES]

    def _read(self, shader: Shader, view: int, address: str, wide: int | None) -> str:
        dtype, _, buffer_id = self._loads[view]
        kind = WGSL_TYPES[dtype]
        if wide is not None and buffer_id is not None and self._aligned(view, wide):
            if buffer_id in shader.workspace.packed:
                return shader.four_packed(buffer_id, dtype, address)
            return f"{shader.buffer(buffer_id, f'vec4<{kind}>')}[{address} >> 2u]"
        elements = [address] if wide is None else self._neighbours(shader, view, address, wide)
        values = [f"{kind}({at})" if buffer_id is None else shader.element(buffer_id, dtype, at) for at in elements]
        return values[0] if wide is None else f"vec4({', '.join(values)})"

    def _read_padded(
        self, shader: Shader, term: Padded, views: list[int], addresses: list[str], wide: int | None
    ) -> str:
        """A coordinate before the start has wrapped, so one comparison covers both ends."""
        fill = shader.scalar(term.dtype, term.fill)
        bounds = [shader.size(bound) for _, bound in term.coordinates]
        places = [
            [addresses[v]] if wide is None else self._neighbours(shader, v, addresses[v], wide) for v in views
        ]
        values = []
        for lane in [0] if wide is None else LANES:
            element, *coordinates = (own[lane % len(own)] for own in places)
            inside = " & ".join(f"({bound} > {at})" for bound, at in zip(bounds, coordinates))
            value = shader.element(term.buffer_id, term.dtype, f"select(0u, {element}, {inside})")
            values.append(f"select({fill}, {value}, {inside})")
        return values[0] if wide is None else f"vec4({', '.join(values)})"

    def _write(self, shader: Shader, address: str, wide: int | None) -> list[str]:
        assert self._target is not None and self._target.buffer_id is not None
        view = len(self._loads) - 1
        if wide is not None and self._aligned(view, wide):
            return [
                f"{shader.buffer(self._target.buffer_id, f'vec4<{self.kind}>', True)}[{address} >> 2u] = value;"
            ]
        buffer = shader.buffer(self._target.buffer_id, self.kind, True)
        if wide is None:
            return [f"{buffer}[{address}] = value;"]
        elements = self._neighbours(shader, view, address, wide)
        return [f"{buffer}[{at}] = value[{lane}];" for lane, at in enumerate(elements)]


def _merged(shape: Sequence[int], views: Sequence[View], axes: Sequence[int]) -> list[_Axis]:
    """The axes, with neighbours joined where every view steps evenly across them. That saves divisions."""
    merged: list[_Axis] = []
    for axis in axes:
        size, strides = shape[axis], tuple(view.strides[axis] for view in views)
        if size == 1:
            continue
        if merged and merged[-1].strides == tuple(stride * size for stride in strides):
            size *= merged.pop().size
        merged.append(_Axis(size, strides))
    return merged


def _function(signature: str, lines: Sequence[str]) -> str:
    return "\n".join([f"fn {signature} {{", *(f"    {line}" for line in lines), "}"])
