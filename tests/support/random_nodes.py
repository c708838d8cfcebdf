"""ONNX nodes with random attributes, odd sizes and axes of 1. A maker gives an op, its inputs and attributes."""

import numpy as np

MAKERS = []


class Dice:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = self.pick("float32", "float32", "float16")

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def some(self, count, *choices):
        return [self.pick(*choices) for _ in range(count)]

    def sizes(self, rank):
        return self.some(rank, 1, 1, 2, 3, 5, 7)

    def axis(self, rank):
        return int(self.rng.integers(-rank, rank))

    def floats(self, *shape):
        return np.asarray(self.rng.normal(size=shape), self.dtype)

    def any_floats(self, least_rank=1):
        return self.floats(*self.sizes(self.rng.integers(least_rank, 5)))

    def flags(self, *names):
        return {name: self.pick(0, 1) for name in names}


def maker(function):
    MAKERS.append(function)
    return function


@maker
def resize(d):
    x, mode = d.floats(1, 2, *d.some(2, 1, 2, 7, 12, 30)), d.pick("nearest", "nearest", "linear", "cubic")
    mapping = d.pick("asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners", "half_pixel_symmetric")
    attributes = {"mode": mode, "coordinate_transformation_mode": mapping}
    if mode == "nearest":
        attributes["nearest_mode"] = d.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    if d.pick(0, 1):
        return "Resize", [x, None, None, np.int64([1, 2, *d.some(2, 3, 9, 10, 21, 44)])], attributes
    scales = [d.pick(1 / 3, 0.6, 0.7, 1.2, 5 / 3, 3) if size > 6 else d.pick(1, 7 / 3, 3) for size in x.shape[2:]]
    return "Resize", [x, None, np.float32([1, 1, *scales])], attributes


def windows(d, rank):
    kernel = d.some(rank, 1, 2, 3)
    pads = [int(d.rng.integers(size)) for size in kernel * 2]
    return kernel, {"strides": d.some(rank, 1, 2, 3), "pads": pads}


@maker
def convolution(d):
    rank, group, op = d.pick(1, 2, 2, 3), d.pick(1, 1, 2), d.pick("Conv", "ConvTranspose")
    kernel, attributes = windows(d, rank)
    inputs, outputs = d.some(2, 1, 3)
    attributes |= {"group": group, "dilations": d.some(rank, 1, 1, 2)}
    weight = d.floats(*((outputs * group, inputs) if op == "Conv" else (inputs * group, outputs)), *kernel)
    x = d.floats(d.pick(1, 2), inputs * group, *d.some(rank, 5, 6, 9))
    return op, [x, weight, d.pick(None, d.floats(outputs * group))], attributes


@maker
def pool(d):
    rank, op = d.pick(1, 2), d.pick("MaxPool", "AveragePool", "LpPool")
    kernel, attributes = windows(d, rank)
    attributes |= d.flags("ceil_mode", *["count_include_pad"] * (op == "AveragePool"))
    return op, [d.floats(*d.sizes(2), *d.some(rank, 3, 4, 7))], attributes | {"kernel_shape": kernel}


@maker
def gemm(d):
    (m, k, n), attributes = d.sizes(3), d.flags("transA", "transB")
    a, b = d.floats(*(m, k)[:: 1 - 2 * attributes["transA"]]), d.floats(*(k, n)[:: 1 - 2 * attributes["transB"]])
    scale = d.pick(1, 200)  # whose products pass float16's range, until alpha brings them back
    c = d.pick(None, d.floats(n), d.floats(m, 1), d.floats())
    return "Gemm", [a * scale, b * scale, c], attributes | {"alpha": 1 / scale**2, "beta": d.pick(1.0, 0.5)}


@maker
def reduction(d):
    op, x = d.pick(*["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]), d.any_floats()
    return f"Reduce{op}", [x, d.pick(None, np.int64([d.axis(x.ndim)]))], d.flags("keepdims")


@maker
def along_an_axis(d):
    x = d.any_floats()
    return d.pick("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "Flatten"), [x], {"axis": d.axis(x.ndim)}


@maker
def norm(d):
    x, op = d.any_floats() * d.pick(1, 300), d.pick("LayerNormalization", "RMSNormalization")
    axis = d.axis(x.ndim)
    return op, [x, d.floats(*x.shape[axis:])], {"axis": axis, "epsilon": d.pick(1e-5, 0.1)}


@maker
def channel_norm(d):
    groups, op = d.pick(1, 2, 3), d.pick("GroupNormalization", "InstanceNormalization", "BatchNormalization")
    x = d.floats(d.pick(1, 2), channels := groups * d.pick(1, 2), *d.sizes(d.pick(1, 2)))
    weights = [abs(d.floats(channels)) for _ in range(4 if op == "BatchNormalization" else 2)]
    return op, [x, *weights], {"epsilon": 0.1} | ({"num_groups": groups} if op == "GroupNormalization" else {})


@maker
def affine_grid(d):
    rank, batch = d.pick(2, 3), d.pick(1, 2)
    size = np.int64([batch, 1, *d.some(rank, 2, 3, 5)])
    return "AffineGrid", [d.floats(batch, rank, rank + 1).astype("float32"), size], d.flags("align_corners")


@maker
def grid_sample(d):
    batch, mode = d.pick(1, 2), d.pick("linear", "nearest", "cubic")
    attributes = {"mode": mode, "padding_mode": d.pick("zeros", "border", "reflection"), **d.flags("align_corners")}
    return (
        "GridSample",
        [d.floats(batch, d.pick(1, 2), *d.some(2, 2, 3, 7)), d.floats(batch, *d.sizes(2), 2)],
        attributes,
    )


@maker
def pad(d):
    x, mode = d.any_floats(), d.pick("constant", "edge", "reflect", "wrap")
    pads = [int(d.rng.integers(size if mode in ("reflect", "wrap") else 3)) for size in x.shape * 2]
    return "Pad", [x, np.int64(pads), d.floats() if mode == "constant" else None], {"mode": mode}


@maker
def slice_of(d):
    x = d.any_floats()
    ends = [np.int64([d.pick(-9, -2, -1, 0, 1, 2, 9)]) for _ in range(2)]
    return "Slice", [x, *ends, np.int64([d.axis(x.ndim)]), np.int64([d.pick(-2, -1, 1, 1, 3)])], {}


@maker
def gather(d):
    x, op = d.any_floats(), d.pick("Gather", "GatherElements")
    size = x.shape[axis := d.axis(x.ndim)]
    shape = x.shape if op == "GatherElements" else d.sizes(d.pick(0, 1, 2))
    return op, [x, np.asarray(d.rng.integers(-size, size, shape))], {"axis": axis}


@maker
def scan(d):
    x = d.any_floats()
    return "CumSum", [x, np.array(d.axis(x.ndim))], d.flags("exclusive", "reverse")


@maker
def top(d):
    x = d.any_floats()
    count = d.rng.integers(1, x.shape[axis := d.axis(x.ndim)] + 1)
    return "TopK", [x, np.int64([count])], {"axis": axis, **d.flags("largest")}


@maker
def crop_or_pad(d):
    x = d.any_floats()
    return "CenterCropPad", [x, np.int64(d.sizes(x.ndim))], {}


@maker
def attention(d):
    batch, heads, queries, keys = d.sizes(4)
    inputs = [d.floats(batch, heads * d.pick(1, 2), queries, 4), *(d.floats(batch, heads, keys, 4) for _ in "kv")]
    return "Attention", [*inputs, d.pick(None, d.floats(queries, keys))], {"scale": d.pick(0.5, 1.0)}


@maker
def recurrent(d):
    op, gates = d.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    (steps, batch, width, hidden), direction = d.sizes(4), d.pick("forward", "reverse", "bidirectional")
    ways = 1 + (direction == "bidirectional")
    weights = [d.floats(ways, gates * hidden, size) / 2 for size in (width, hidden)]
    inputs = [d.floats(steps, batch, width), *weights, d.pick(None, d.floats(ways, 2 * gates * hidden))]
    return op, inputs, {"hidden_size": hidden, "direction": direction}


@maker
def activation(d):
    names = "Celu Elu Erf Gelu HardSigmoid HardSwish LeakyRelu Mish Selu Sigmoid Softplus Softsign Swish Tanh"
    op, x = d.pick(*names.split()), d.any_floats(0) * d.pick(1, 20)
    return op, [x.astype("float32") if op == "Celu" else x], {}  # which has no other dtype
