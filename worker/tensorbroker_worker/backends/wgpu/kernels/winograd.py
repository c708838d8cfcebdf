"""The three transforms of `backends/winograd.py`. A thread has one square of one channel, or one filter."""

from collections.abc import Sequence
from itertools import product
from math import prod

from tensorbroker_protocol.ops.dtypes import Array
from tensorbroker_protocol.ops.layers import Convolution
from tensorbroker_worker.backends import winograd
from tensorbroker_worker.backends.wgpu.codegen.access import LANES, Access
from tensorbroker_worker.backends.wgpu.codegen.expression import Expression, Kernel
from tensorbroker_worker.backends.wgpu.codegen.shader import Dispatch, Shader, Workspace
from tensorbroker_worker.backends.wgpu.kernels.pointwise import each_element
from tensorbroker_worker.backends.winograd import NUMBERS, SIDE, SQUARE

_PLACES = list(product(range(SQUARE), repeat=2))
_TAPS = list(product(range(3), repeat=2))


def filters(workspace: Workspace, kernel: Kernel) -> list[Dispatch]:
    shader, w = Shader(workspace), Access(kernel.operands[0], [[0, 1], [2], [3]])
    w.define(shader, "filter_at")
    body = f"""
    {" ".join(f"let w{i}_{j} = filter_at(element, {i}u, {j}u);" for i, j in _TAPS)}
    {_transformed(winograd.OF_FILTERS, "w")}
    {_stored(shader, kernel)}"""
    return [each_element(shader, w.sizes[0], False, body)]


def pixels(workspace: Workspace, kernel: Kernel) -> list[Dispatch]:
    assert kernel.anchor is not None
    shader, attrs, (_, channels, count) = Shader(workspace), kernel.anchor.attrs, kernel.anchor.spec.shape
    images, _, *sides = _define_pixel(shader, kernel.operands[0], attrs)
    body = f"""
    {_square(shader, images, winograd.result_sides(attrs, sides), count)}
    {" ".join(f"let x{i}_{j} = pixel(image, channel, top + {i}u, left + {j}u);" for i, j in _PLACES)}
    {_transformed(winograd.OF_PIXELS, "x")}
    {_stored(shader, kernel)}"""
    return [each_element(shader, channels * count, False, body)]


def sums(workspace: Workspace, kernel: Kernel) -> list[Dispatch]:
    """A transform would spread an infinity or a NaN over its whole square, so such a square is summed plainly."""
    assert kernel.anchor is not None
    shader, (products, x, w), store = Shader(workspace), kernel.operands, Access.storing(kernel)
    (_, outputs, count), (height, width) = products.shape, kernel.anchor.spec.shape[-2:]
    images, channels, *_ = _define_pixel(shader, x, kernel.anchor.attrs)
    Access(w, [[0], [1], [2], [3]]).define(shader, "filter_at")
    shader.traffic = 0
    Access(products, [[0], [1, 2]]).define(shader, "sum_at")
    is_wide = width % SIDE == 0 and store.divisible(0)
    store.define(shader, "store", 0 if is_wide else None)
    rows, columns = shader.size(height), shader.size(width)
    each = (f"if {columns} > left + {j}u {{ store(first + {j}u, values[{j}]); }}" for j in LANES)
    shader.define(f"""
fn put(first: u32, left: u32, values: vec4<f32>) {{
    {"store(first, values);" if is_wide else " ".join(each)}
}}""")
    results = (f"let row{i} = vec4({', '.join(f'y{i}_{j}' for j in LANES)});" for i in LANES)
    sizes = [f"(bitcast<vec4<u32>>(row{i}) & vec4(0x7fffffffu))" for i in LANES]
    terms = " + ".join(
        f"filter_at(channel, k, {i}u, {j}u) * pixel(image, k, top + i + {i}u, left + j + {j}u)" for i, j in _TAPS
    )
    body = f"""
    {_square(shader, images, (height, width), count)}
    if square != element - channel * {shader.size(count)} {{ return; }}
    let first = ((image * {shader.size(outputs)} + channel) * {rows} + top) * {columns} + left;
    {" ".join(f"let m{i}_{j} = sum_at({i * SQUARE + j}u, element);" for i, j in _PLACES)}
    {_transformed(winograd.OF_SUMS, "m")}
    {" ".join(results)}
    if all(vec4(0x7f800000u) > max(max({sizes[0]}, {sizes[1]}), max({sizes[2]}, {sizes[3]}))) {{
        {" ".join(f"if {rows} > top + {i}u {{ put(first + {i}u * {columns}, left, row{i}); }}" for i in LANES)}
        return;
    }}
    for (var i = 0u; min({SIDE}u, {rows} - top) > i; i++) {{
        var row = vec4(0.0);
        for (var j = 0u; j < {SIDE}u; j++) {{
            var total = 0.0;
            for (var k = 0u; {shader.size(channels)} > k && !is_nan(total); k++) {{ total += {terms}; }}
            row = vec4(row.yzw, total);
        }}
        put(first + i * {columns}, left, row);
    }}"""
    return [each_element(shader, outputs * count, False, body)]


def _define_pixel(shader: Shader, x: Expression, attrs: Convolution) -> list[int]:
    """`pixel(image, channel, row, column)`, counted in the padded image. Returns those four sizes, unpadded."""
    outer = len(x.shape) - 3
    access = Access(x, [range(outer), [outer], [outer + 1], [outer + 2]])
    access.define(shader, "image_at")
    before, sides = (f"vec2({', '.join(map(shader.size, pair))})" for pair in (attrs.before, access.sizes[2:]))
    shader.define(f"""
fn pixel(image: u32, channel: u32, row: u32, column: u32) -> f32 {{
    // A place before the start has wrapped, so one comparison covers both ends.
    let place = vec2(row, column) - {before};
    let inside = min(place, {sides} - 1u);
    return select(0.0, image_at(image, channel, inside.x, inside.y), all(place == inside));
}}""")
    return access.sizes


def _square(shader: Shader, images: int, results: Sequence[int], count: int) -> str:
    """Statements that split `element` into `channel` and `square`, and that into `image`, `top` and `left`."""
    down, across = (-(-side // SIDE) for side in results)
    return f"""let channel = {shader.quotient("element", count)};
    let square = min(element - channel * {shader.size(count)}, {shader.size(images * down * across - 1)});
    let band = {shader.quotient("square", across)};
    let image = {shader.quotient("band", down)};
    let top = (band - image * {shader.size(down)}) * {SIDE}u;
    let left = (square - band * {shader.size(across)}) * {SIDE}u;"""


def _transformed(matrix: Array, source: str) -> str:
    formulas = winograd.formulas(matrix, source + "{}_{}", "half{}_{}", "y{}_{}")
    return "\n    ".join(f"let {name} = {formula};" for name, formula in formulas)


def _stored(shader: Shader, kernel: Kernel) -> str:
    Access.storing(kernel).define(shader, "store")
    step = shader.size(prod(kernel.result.shape) // NUMBERS)
    return " ".join(f"store(element + {i * SQUARE + j}u * {step}, y{i}_{j});" for i, j in _PLACES)
