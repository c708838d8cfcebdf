"""The ways to combine many values into one, as WGSL."""

from typing import NamedTuple

import numpy as np

from tensorbroker_worker.backends.wgpu.codegen import arithmetic
from tensorbroker_worker.backends.wgpu.codegen.storage import HELD_AS, WGSL_TYPES

_OPS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


class Fold(NamedTuple):
    """One kind of reduction on one dtype. float16 is combined in float32, and rounded where it is next used."""

    kind: str
    dtype: str

    @property
    def acc_bytes(self) -> int:
        return HELD_AS[self.dtype].itemsize * (1 if self.kind in _OPS else 2)

    def combined(self, a: str, b: str) -> str:
        return arithmetic.apply(_OPS[self.kind], self._working, self._working, a, b)

    def identity(self) -> str:
        value = WGSL_TYPES[self.dtype]
        if self.kind in ("sum", "prod"):
            return f"{value}({int(self.kind == 'prod')})"
        if value == "f32":
            return "negated(infinity())" if self.kind.endswith("max") else "infinity()"
        limits = np.iinfo("uint8" if self.dtype == "bool" else self.dtype)
        if self.kind.endswith("min"):
            return f"{value}({limits.max}{'lu' if value == 'u64' else ''})"
        return f"{value}({limits.min + 1} - 1)"

    def code(self) -> str:
        """Defines the type Acc, and the functions empty, lift, combine and result."""
        value = WGSL_TYPES[self.dtype]
        if self.kind in _OPS:
            return f"""
alias Acc = {value};
fn empty() -> Acc {{ return {self.identity()}; }}
fn lift(value: {value}, position: u32) -> Acc {{ return value; }}
fn combine(a: Acc, b: Acc) -> Acc {{ return {self.combined("a", "b")}; }}
fn result(a: Acc) -> {value} {{ return a; }}"""
        beats = arithmetic.apply("greater" if self.kind == "argmax" else "less", self.dtype, "bool", "a", "b")
        nan_wins = "|| (is_nan(a) && !is_nan(b))" if value == "f32" else ""
        return f"""
struct Acc {{ value: {value}, position: u32 }}
fn empty() -> Acc {{ return Acc({self.identity()}, 0xffffffffu); }}
fn lift(value: {value}, position: u32) -> Acc {{ return Acc(value, position); }}
fn beats(a: {value}, b: {value}) -> bool {{ return {beats} != 0u {nan_wins}; }}
fn combine(a: Acc, b: Acc) -> Acc {{
    let second = beats(b.value, a.value) || (!beats(a.value, b.value) && a.position > b.position);
    return Acc(select(a.value, b.value, second), select(a.position, b.position, second));
}}
fn result(a: Acc) -> i64 {{ return i64(a.position); }}"""

    @property
    def _working(self) -> str:
        return "float32" if self.dtype == "float16" else self.dtype
