"""Assembles one shader. Sizes and scalars go into its uniform block, so its text serves every shape."""

from itertools import count
from typing import NamedTuple

from tensorbroker_protocol.ops.dtypes import ITEMSIZE, scalar_bytes
from tensorbroker_worker.backends.wgpu.codegen import library
from tensorbroker_worker.backends.wgpu.codegen.arithmetic import wrapped
from tensorbroker_worker.backends.wgpu.codegen.storage import WGSL_TYPES, unpacked

FAULT_BUFFER = -1  # one word: the position of a node that met a bad value, plus one
_MAX_GROUPS_PER_AXIS = 65535


class Dispatch(NamedTuple):
    code: str
    buffer_ids: tuple[int, ...]  # the buffer at each storage binding
    writable: tuple[bool, ...]
    words: tuple[int, ...]  # the uniform block. It ends with the first workgroup, the grid's width and the end
    scalar_words: tuple[tuple[int, int], ...]  # (word of the block, word of the run's scalars)
    grid: tuple[int, int]
    flops: int
    traffic: int  # elements read and written
    name: str = ""  # for profiles
    continues: bool = False  # is it a later part of the kernel before it?

    @property
    def seconds(self) -> float:
        """Its estimated time on a large GPU. A program's `pace` scales this to what is seen."""
        return 4e-6 + self.flops / 30e12 + self.traffic * 4 / 2e12

    def parts(self, seconds: float, least_groups: int) -> list["Dispatch"]:
        """Ranges of its workgroups, which never depend on one another. Each takes `seconds` or less, if it can."""
        groups = self.words[-1]
        step = max(least_groups, 1 << int(groups * seconds / self.seconds).bit_length() >> 1)
        if self.seconds <= seconds or groups <= step:
            return [self]
        parts = []
        for first in range(0, groups, step):
            count = min(step, groups - first)
            grid = _grid(count)
            parts.append(
                self._replace(
                    words=(*self.words[:-3], first, grid[0], first + count),
                    grid=grid,
                    flops=self.flops * count // groups,
                    traffic=self.traffic * count // groups,
                    continues=first > 0,
                )
            )
        return parts


def _grid(groups: int) -> tuple[int, int]:
    rows = -(-groups // _MAX_GROUPS_PER_AXIS)
    return -(-groups // rows), rows


class Traits(NamedTuple):
    """What the generator must know of an adapter."""

    dtypes: frozenset[str]
    max_binding: int
    max_shared: int
    max_threads: int
    max_loads: int
    software: bool
    tuned_work: float  # the least that is worth timing a product's tilings for
    fused_fma: bool = False
    exact_halves: bool = False


class Workspace:
    """What a subgraph's kernels share: the adapter's traits, and the scratch buffers that they ask for."""

    def __init__(self, traits: Traits, packed: frozenset[int] = frozenset()) -> None:
        self.traits = traits
        self.packed = packed  # the buffers that hold several elements in a word
        self.scratch_bytes: dict[int, int] = {FAULT_BUFFER: 4}
        self._slots = count(FAULT_BUFFER - 1, -1)

    def scratch(self, size: int) -> int:
        buffer_id = next(self._slots)
        self.scratch_bytes[buffer_id] = size
        return buffer_id


class Shader:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.traffic = 0
        self._definitions: list[str] = []
        self._bindings: dict[tuple[int, str, bool], str] = {}
        self._words = [0]
        self._scalar_words: list[tuple[int, int]] = []

    def define(self, code: str) -> None:
        self._definitions.append(code)

    def size(self, value: int) -> str:
        """A u32 that can change without a compile. Negative strides wrap, as the index arithmetic does."""
        self._words.append(value % 2**32)
        return f"p.w{len(self._words) - 1}"

    def real(self, value: float) -> str:
        """An f32 that can change without a compile."""
        return f"bitcast<f32>({self.size(int.from_bytes(scalar_bytes(value, 'float32'), 'little'))})"

    def quotient(self, index: str, size: int) -> str:
        """Divide an index below 2^31. A GPU cannot, but a product with the reciprocal is exact."""
        if size < 2 or "int64" not in self.workspace.traits.dtypes:
            return f"({index} / {self.size(size)})"
        bits = (size - 1).bit_length()
        reciprocal = self.size(-(-(2 ** (31 + bits)) // size))
        return f"(u32((u64({index}) * u64({reciprocal})) >> 32u) >> {self.size(bits - 1)})"

    def scalar(self, dtype: str, offset: int) -> str:
        kind = WGSL_TYPES[dtype]
        words = []
        for word in range(int(kind[1:]) // 32):
            self._scalar_words.append((len(self._words), offset // 4 + word))
            words.append(self.size(0))
        if dtype == "bool":
            return f"u32(({words[0]} & 0xffu) != 0u)"
        if dtype == "float16":
            return f"from_half({words[0]})"
        bits = words[0] if len(words) == 1 else f"u64({words[0]}) | (u64({words[1]}) << 32u)"
        return wrapped(f"bitcast<{kind}>({bits})", dtype)

    def buffer(self, buffer_id: int, element: str, writable: bool = False) -> str:
        return self._bindings.setdefault((buffer_id, element, writable), f"buffer{len(self._bindings)}")

    def element(self, buffer_id: int, dtype: str, index: str) -> str:
        if buffer_id not in self.workspace.packed:
            return f"{self.buffer(buffer_id, WGSL_TYPES[dtype])}[{index}]"
        return unpacked(dtype, f"{self.buffer(buffer_id, 'u32')}[({index}) >> {3 - ITEMSIZE[dtype]}u]", index)

    def four_packed(self, buffer_id: int, dtype: str, index: str) -> str:
        """From an index that is a multiple of four, in one read."""
        if ITEMSIZE[dtype] == 1:
            words = [f"{self.buffer(buffer_id, 'u32')}[{index} >> 2u]"] * 4
        else:
            words = [f"{self.buffer(buffer_id, 'vec2<u32>')}[{index} >> 2u].{half}" for half in "xxyy"]
        return f"vec4({', '.join(unpacked(dtype, word, f'{lane}u') for lane, word in enumerate(words))})"

    def fault(self, node: int) -> str:
        """A statement that marks a node as failed. Which of several writers wins does not matter."""
        return f"{self.buffer(FAULT_BUFFER, 'u32', writable=True)}[0] = {self.size(node + 1)};"

    def finish(self, body: str, threads: int, groups: int, flops: int = 0) -> Dispatch:
        """`body` runs with `group`, the workgroup's number, and `thread`, the place within it."""
        columns, rows = _grid(groups)
        main = f"""
@compute @workgroup_size({threads})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {{
    let group = {self.size(0)} + id.y * {self.size(columns)} + id.x;
    if group >= {self.size(groups)} {{ return; }}
{body}
}}"""
        code = "\n".join([*self._definitions, main])
        fields = "".join(f", w{word}: u32" for word in range(1, len(self._words)))
        header = [
            f"const FUSED = {str(self.workspace.traits.fused_fma).lower()};",
            f"const EXACT_HALVES = {str(self.workspace.traits.exact_halves).lower()};",
            f"struct Parameters {{ zero: u32{fields} }}",
            "@group(0) @binding(0) var<uniform> p: Parameters;",
        ]
        for binding, ((_, element, writable), name) in enumerate(self._bindings.items(), 1):
            access = "read_write" if writable else "read"
            header.append(f"@group(0) @binding({binding}) var<storage, {access}> {name}: array<{element}>;")
        return Dispatch(
            code="\n".join([*header, library.needed_by(code), code]),
            buffer_ids=tuple(buffer_id for buffer_id, _, _ in self._bindings),
            writable=tuple(writable for _, _, writable in self._bindings),
            words=tuple(self._words),
            scalar_words=tuple(self._scalar_words),
            grid=(columns, rows),
            flops=flops,
            traffic=self.traffic,
        )
