"""Kernels in which each thread makes its own elements: fused elementwise chains, copies, gathers and scatters."""

from tensorbroker_worker.backends.wgpu.codegen.access import Access
from tensorbroker_worker.backends.wgpu.codegen.expression import Kernel
from tensorbroker_worker.backends.wgpu.codegen.shader import Dispatch, Shader, Workspace

_THREADS = 256
_TILE = 32


def elementwise(workspace: Workspace, kernel: Kernel, output_size: int) -> Dispatch:
    shader = Shader(workspace)
    store = Access.storing(kernel)
    (size,) = store.sizes
    wide = store.divisible(0) or (size == output_size and store.may_overrun())
    store.define(shader, "store", 0 if wide else None)
    flops = size * len(kernel.result.terms)
    rows, columns = store.transposition()
    if min(rows, columns) >= _TILE:
        return _in_tiles(shader, size, rows, columns, wide, flops)
    return each_element(shader, size, wide, "store(element);", flops)


def gather(workspace: Workspace, kernel: Kernel) -> list[Dispatch]:
    shader = Shader(workspace)
    batch = range(len(kernel.operands[1].shape) - 1)
    table = Access(kernel.operands[0], [batch, [len(batch)], [len(batch) + 1]])
    indices = Access(kernel.operands[1], [batch, [len(batch)]])
    store = Access.storing(kernel)
    wide = table.divisible(2) and store.divisible(0)
    store.define(shader, "store", 0 if wide else None)
    written = shader.traffic
    table.define(shader, "table_at", 2 if wide else None)
    shader.traffic = written + store.sizes[0]
    columns = shader.size(table.sizes[2])
    body = f"""
    let pick = element / {columns};
    {_checked_row(shader, kernel, indices, table.sizes[1])}
    store(element, table_at(batch, u32(row), element - pick * {columns}));"""
    return [each_element(shader, store.sizes[0], wide, body)]


def scatter(workspace: Workspace, kernel: Kernel) -> list[Dispatch]:
    """Into a buffer that holds the base. Each named row learns its last update, so one thread writes it."""
    batch = range(len(kernel.operands[0].shape) - 1)
    indices = Access(kernel.operands[0], [batch, [len(batch)]])
    updates = Access(kernel.operands[1], [batch, [len(batch)], [len(batch) + 1]])
    (batches, count, columns), rows = updates.sizes, kernel.target.shape[-2]
    winners = workspace.scratch(4 * batches * rows)

    def at_each_index(kind: str, statement: str) -> Dispatch:
        shader = Shader(workspace)
        winner = f"{shader.buffer(winners, kind, writable=True)}[batch * {shader.size(rows)} + u32(row)]"
        body = f"let pick = element; {_checked_row(shader, kernel, indices, rows)} {statement.format(winner)}"
        return each_element(shader, batches * count, False, body)

    write = Shader(workspace)
    store = Access.storing(kernel)
    wide = updates.divisible(2) and store.divisible(0)
    store.define(write, "store", 0 if wide else None)
    write.traffic = 0
    updates.define(write, "update_at", 2 if wide else None)
    width = write.size(columns)
    written = f"""
    let pick = element / {width};
    {_checked_row(write, kernel, indices, rows)}
    let line = batch * {write.size(rows)} + u32(row);
    let column = element - pick * {width};
    if {write.buffer(winners, "u32")}[line] == place + 1u {{
        store(line * {width} + column, update_at(batch, place, column));
    }}"""
    return [
        at_each_index("u32", "{} = 0u;"),
        at_each_index("atomic<u32>", "atomicMax(&{}, place + 1u);"),
        each_element(write, batches * count * columns, wide, written),
    ]


def store(workspace: Workspace, kernel: Kernel) -> list[Dispatch]:
    assert kernel.anchor is not None
    shader, (operand,) = Shader(workspace), kernel.operands
    source = Access(operand, [range(len(operand.shape))])
    source.define(shader, "source")
    Access.storing(kernel).define(shader, "store")
    state = shader.buffer(kernel.anchor.operands[0], source.kind, writable=True)
    body = f"let value = source(element); {state}[element] = value; store(element, value);"
    return [each_element(shader, source.sizes[0], False, body)]


def _checked_row(shader: Shader, kernel: Kernel, indices: Access, length: int) -> str:
    """Statements that split `pick` into `batch` and `place`, and read the index there into `row`."""
    indices.define(shader, "index_at")
    rows, count, kind = shader.size(length), shader.size(indices.sizes[1]), indices.kind
    return f"""
    let batch = pick / {count};
    let place = pick - batch * {count};
    var row = index_at(batch, place);
    if {kind}(0) > row {{ row += {kind}({rows}); }}
    if {kind}(0) > row || row >= {kind}({rows}) {{
        {shader.fault(kernel.anchor_index)}
        row = {kind}(0);
    }}"""


def each_element(shader: Shader, size: int, wide: bool, body: str, flops: int = 0) -> Dispatch:
    width = 4 if wide else 1
    main = f"""
    let element = (group * {_THREADS}u + thread) * {width}u;
    if element >= {shader.size(size)} {{ return; }}
    {body}"""
    return shader.finish(main, _THREADS, -(-size // (_THREADS * width)), flops)


def _in_tiles(shader: Shader, size: int, rows: int, columns: int, wide: bool, flops: int) -> Dispatch:
    """A warp takes 8 rows by 4 threads, so it uses whole store sectors in both directions."""
    width = 4 if wide else 1
    tile_columns = _THREADS // _TILE * width
    down, across = -(-rows // _TILE), -(-columns // tile_columns)
    height, length, tiles_down, tiles_across = map(shader.size, (rows, columns, down, across))
    main = f"""
    let band = group / {tiles_across};
    let layer = band / {tiles_down};
    let row = (band - layer * {tiles_down}) * {_TILE}u + thread % 8u + thread / 32u % 4u * 8u;
    let first_column = (group - band * {tiles_across}) * {tile_columns}u;
    let column = first_column + (thread / 8u % 4u + thread / 128u * 4u) * {width}u;
    if {height} > row && {length} > column {{ store((layer * {height} + row) * {length} + column); }}"""
    return shader.finish(main, _THREADS, size // (rows * columns) * down * across, flops)
