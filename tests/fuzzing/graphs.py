"""Bytes to graphs at the edge of what the op rules accept. The client library would record few of them."""

import contextlib

import numpy as np

from tensorbroker_protocol import codec
from tensorbroker_protocol.ops.dtypes import ALL, Spec, scalar_width
from tensorbroker_protocol.ops.rules import OPS, REDUCTIONS, infer

EDGES = (0, 1, -1, 2, 2**31 - 1, 2**31, -(2**31), 2**32, 2**32 + 1, 2**40, 2**48, 2**63 - 1, -(2**63), 2**64 - 1)
# Ops and dtypes whose results are the same to the bit on every backend.
_EXACT_DTYPES = ("int32", "int32", "int64", "uint8", "bool")
_EXACT_OPS = (
    *("view", "view", "view", "view", "assign", "assign", "concat", "gather", "scatter", "scan", "sort", "argsort"),
    *(
        "reduce",
        "reduce",
        "matmul",
        "convolve",
        "pool",
        "iota",
        "scalar",
        "input",
        "cast",
        "add",
        "multiply",
        "maximum",
        "less",
        "where",
    ),
)
_LIGHT = 5000  # elements


class Choices:
    """Reads decisions from bytes, so that a small change of the bytes is a small change of what is built."""

    def __init__(self, data):
        self._data = iter(data)

    def below(self, count):
        return next(self._data, 0) % count

    def pick(self, options):
        return options[self.below(len(options))]

    def number(self, low, high):
        """Mostly from low to high, and now and then one at which some integer type ends."""
        return self.pick(EDGES) if self.below(16) == 15 else low + self.below(high - low + 1)

    def shape(self):
        if self.below(12) == 11:
            # Empty, so it is within every quota.
            return self.pick(((2**40, 0, 0), (0, 2**40), (2**33, 0), (0, 2**20, 2**20), (2**31, 0, 3)))
        return tuple(
            self.pick((2, 3, 4, 1, 0, 5, 8, 33, self.number(0, 4))) for _ in range(self.pick((2, 1, 3, 0, 4)))
        )


def is_light(nodes):
    """Summing a broadcast of 2**40 elements is valid, but would take the fuzzer's whole time."""
    return all(node.spec.size <= _LIGHT or node.spec.size > 2**24 for node in nodes) and all(
        nodes[operand].spec.size <= _LIGHT for node in nodes for operand in node.operands
    )


class RandomGraph:
    """Every node that the rules accepted, of many that were tried."""

    def __init__(self, choices, exact):
        self._choices, self._exact = choices, exact
        self._dtypes = _EXACT_DTYPES if exact else sorted(ALL)
        self.entries, self.specs, self.arrays, self.scalars = [], [], [], b""
        self._add("input", (choices.pick(self._dtypes), (4, 6)), ())
        for _ in range(1 + choices.below(16)):
            with contextlib.suppress(ValueError, TypeError, IndexError):
                self._try(choices.pick(_EXACT_OPS if exact or choices.below(2) else list(OPS)))
        made = [index for index, (op, _, _) in enumerate(self.entries) if op not in ("input", "scalar")]
        self.outputs = [index for index in made if index == made[-1] or not choices.below(3)]

    def _add(self, op, attrs, operands):
        if any(self.specs[operand].size > _LIGHT for operand in operands):
            raise ValueError("too slow")
        # Through the codec, as a worker gets it.
        checked = codec.checked(codec.unpack(codec.pack(attrs)), OPS[op].attrs)
        spec = infer(op, checked, *(self.specs[operand] for operand in operands))
        if spec.size > _LIGHT and (op == "input" or spec.size <= 2**24):
            raise ValueError("too slow")
        rng = np.random.default_rng(self._choices.below(256))
        if op == "input":
            self.arrays.append((spec, self._content(rng, spec)))
        elif op == "scalar":
            self.scalars += self._content(rng, spec).ljust(scalar_width(spec.dtype), b"\0")
        self.entries.append((op, attrs, tuple(operands)))
        self.specs.append(spec)
        return len(self.specs) - 1

    def _content(self, rng, spec):
        if not self._exact and self._choices.below(2):
            return rng.bytes(spec.nbytes)
        return rng.integers(-2, self._choices.pick((2, 100)), spec.size).astype(spec.dtype).tobytes()

    def _operand(self):
        return len(self.specs) - 1 - self._choices.pick((0, 0, self._choices.below(len(self.specs))))

    def _like(self, spec):
        """An operand that fits: a view of an earlier node where the choices allow, and else an input."""
        with contextlib.suppress(ValueError, IndexError):
            source = self._operand()
            if self.specs[source].dtype == spec.dtype and self._choices.below(2):
                return self._add("view", self._view(spec.shape, self.specs[source].size), [source])
        return self._add("input", spec, ())

    def _view(self, shape, base):
        choices = self._choices
        strides = [choices.pick((1, 0, -1, 2, 6, 4, -6, choices.number(-8, 8))) for _ in shape]
        spans = [(size - 1) * stride for size, stride in zip(shape, strides)]
        first, last = -sum(s for s in spans if s < 0), base - 1 - sum(s for s in spans if s > 0)
        offset = choices.pick((first, last, first, last, first - 1, last + 1, choices.number(0, 8)))
        return shape, strides, min(max(offset, -(2**63)), 2**64 - 1)

    def _try(self, op):
        choices = self._choices
        x = self._operand()
        dtype, shape = spec = self.specs[x]
        axis = choices.number(0, max(0, len(shape) - 1))
        attrs, operands = (), [x]
        match op:
            case "input" | "iota":
                attrs, operands = (choices.pick(self._dtypes), choices.shape()), []
            case "scalar" | "cast":
                attrs, operands = (choices.pick(self._dtypes),), [x] * (op == "cast")
            case "view":
                attrs = self._view(choices.shape(), spec.size)
            case "assign":
                attrs = self._view(choices.shape(), spec.size)
                operands.append(self._like(Spec(dtype, attrs[0])))
            case "concat":
                other = tuple(choices.number(0, 3) if n == axis else size for n, size in enumerate(shape))
                attrs, operands = (axis,), [x, self._like(Spec(dtype, other)), *[x] * choices.below(2)]
            case "gather" | "scatter":
                count = choices.number(0, 5)
                operands.append(self._like(Spec(choices.pick(("int32", "int64")), (*shape[:-2], count))))
                if op == "scatter":
                    attrs = (choices.pick(("last", "last", "sum", "max")),)
                    operands.append(self._like(Spec(dtype, (*shape[:-2], count, *shape[-1:]))))
            case "scan":
                attrs = (choices.pick(("sum", "prod")), axis)
            case "reduce":
                attrs = (choices.pick(list(REDUCTIONS)), [n for n in range(len(shape)) if choices.below(2)])
            case "matmul" | "solve":
                operands.append(self._like(Spec(dtype, (*shape[:-2], *shape[-1:], choices.number(0, 5)))))
            case "searchsorted":
                attrs = (bool(choices.below(2)),)
                operands.append(self._like(Spec(dtype, (*shape[:-1], choices.number(0, 5)))))
            case "fft" | "ifft" | "rfft" | "irfft":
                attrs = (choices.number(0, 9),)
            case "normalise" | "softmax" | "gelu":
                flag, axes = bool(choices.below(2)), choices.pick(([axis], [len(shape) - 1], []))
                attrs = {"normalise": (axes, flag, 0.5), "softmax": (axes, flag), "gelu": (flag,)}[op]
            case "pool" | "convolve":
                rank = 1 + choices.below(2)
                *attrs, kernel = ([least + choices.below(3) for _ in range(rank)] for least in (1, 1, 0, 0, 1))
                if op == "pool":
                    attrs += [kernel, choices.pick(("max", "sum"))]
                else:
                    attrs.append(groups := choices.pick((1, shape[-rank - 1])))
                    operands.append(
                        self._like(Spec(dtype, (2 * groups, shape[-rank - 1] // (groups or 1), *kernel)))
                    )
            case "attention":
                keys, attrs = choices.number(1, 9), (choices.pick((0.5, 0.0, -1.0)), bool(choices.below(2)))
                operands += [
                    self._like(Spec(dtype, (keys, size))) for size in (shape[-1], choices.pick((shape[-1], 3)))
                ]
                operands += [self._like(Spec(choices.pick(("bool", dtype)), (1, keys)))] * choices.below(2)
            case "where":
                operands = [self._like(Spec("bool", shape)), x, self._like(spec)]
            case _ if choices.below(2):
                operands.append(self._operand() if choices.below(2) else self._like(spec))
        self._add(op, attrs, operands)
