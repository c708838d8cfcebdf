"""Kernels in which each thread makes its own elements: fused elementwise chains, copies and gathers."""

from tensorbroker_worker.backends.wgpu.access import Access
from tensorbroker_worker.backends.wgpu.expression import Kernel
from tensorbroker_worker.backends.wgpu.shader import Dispatch, Shader, Workspace

_THREADS = 256


def elementwise(workspace: Workspace, kernel: Kernel, output_size: int) -> Dispatch:
    shader = Shader(workspace)
    store = Access.storing(kernel)
    (size,) = store.sizes
    wide = store.divisible(0) or (size == output_size and store.may_overrun())
    store.define(shader, "store", 0 if wide else None)
    return _each_element(shader, size, wide, "store(element);", flops=size * len(kernel.result.terms))


def gather(workspace: Workspace, kernel: Kernel) -> Dispatch:
    shader = Shader(workspace)
    batch = range(len(kernel.operands[1].shape) - 1)
    table = Access(kernel.operands[0], [batch, [len(batch)], [len(batch) + 1]])
    indices = Access(kernel.operands[1], [batch, [len(batch)]])
    store = Access.storing(kernel)
    wide = table.divisible(2) and store.divisible(0)
    indices.define(shader, "index_at")
    store.define(shader, "store", 0 if wide else None)
    written = shader.traffic
    table.define(shader, "table_at", 2 if wide else None)
    shader.traffic = written + store.sizes[0]
    rows, columns, count = map(shader.size, (table.sizes[1], table.sizes[2], indices.sizes[1]))
    kind = indices.kind
    body = f"""
    let pick = element / {columns};
    let batch = pick / {count};
    var row = index_at(batch, pick - batch * {count});
    if {kind}(0) > row {{ row += {kind}({rows}); }}
    if {kind}(0) > row || row >= {kind}({rows}) {{
        {shader.fault(kernel.anchor_index)}
        row = {kind}(0);
    }}
    store(element, table_at(batch, u32(row), element - pick * {columns}));"""
    return _each_element(shader, store.sizes[0], wide, body, flops=0)


def _each_element(shader: Shader, size: int, wide: bool, body: str, flops: int) -> Dispatch:
    width = 4 if wide else 1
    main = f"""
    let element = (group * {_THREADS}u + thread) * {width}u;
    if element >= {shader.size(size)} {{ return; }}
    {body}"""
    return shader.finish(main, _THREADS, -(-size // (_THREADS * width)), flops)
