"""The torch engine's code for a card, with no card: a C++ compiler builds its kernels, and threads run in turn."""

import ctypes
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

from tensorbroker_worker.backends.torch import cpu, engine
from tensorbroker_worker.backends.torch.compiler.expressions import PRELUDE
from tensorbroker_worker.backends.torch.kernels.tensors import fused_arguments

_FUNCTIONS = "acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 fabs floor log log10 log1p log2 rint"
_HEAD = """
#define __device__
#define __global__
#define prefetch(line)
template <class T> T atomicAdd(T* to, T x) { return (*to += x) - x; }
template <class T> void atomicMax(T* to, T x) { *to = *to < x ? x : *to; }
struct { unsigned x; } blockIdx, threadIdx;
#define __uint_as_float(x) __builtin_bit_cast(float, x)
#define power_of_two __builtin_exp2f
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define BOTH(name) \\
  template <class... T> float name(float x, T... y) { return __builtin_##name##f(x, y...); } \\
  template <class... T> double name(double x, T... y) { return __builtin_##name(x, y...); }
BOTH(atan2) BOTH(fma) BOTH(hypot) BOTH(pow)
""" + "".join(
    f"template <class T> T {name}(T x) {{ return __builtin_{name}(x); }}\n"
    for name in f"{_FUNCTIONS} sin sinh sqrt tan tanh trunc".split()
)
_HALVES = """
DEVICE float widen(float16 x) { return __builtin_bit_cast(_Float16, x); }
DEVICE float16 to_float16(float x) { return __builtin_bit_cast(float16, (_Float16)x); }
DEVICE Pack<float, 4> load_coherent(const float* from) { return *(const Pack<float, 4>*)from; }
DEVICE unsigned pair(float16, const float* x) { return to_float16(x[0]).bits | to_float16(x[1]).bits << 16; }
DEVICE unsigned pair(bfloat16, const float* x) { return to_bfloat16(x[0]).bits | to_bfloat16(x[1]).bits << 16; }
"""
_APART = """
#define TEAM 1
template <class T> T across(T x, int distance) { return x; }
template <class Given> void each(void (*kernel)(Given), long blocks, void* given) {
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (threadIdx.x = 0; threadIdx.x < BLOCK_THREADS; threadIdx.x++) kernel(*(Given*)given);
}
"""
_TOGETHER = Path(__file__).with_name("warps.h").read_text()
_LAUNCH = 'extern "C" void launch(long blocks, void* given) { each(fused, blocks, given); }'


@cache
def built(text, block):
    with tempfile.TemporaryDirectory() as folder:
        # An access that a card would fault on for its alignment traps here.
        flags = "-shared -fPIC -ffp-contract=off -fsanitize=alignment -fsanitize-undefined-trap-on-error -xc++ -"
        threads = _TOGETHER if "__syncthreads" in text or "__shfl_sync" in text else _APART
        source = f"#define BLOCK_THREADS {block}" + _HEAD + threads + PRELUDE + _HALVES + text + _LAUNCH
        subprocess.run(
            ["cc", *flags.split(), "-lm", "-o", f"{folder}/kernel.so"], input=source, text=True, check=True
        )
        return ctypes.PyDLL(f"{folder}/kernel.so").launch


def launch(step, *bases, values=None):
    result, given = fused_arguments(step, bases, {} if values is None else values, "cpu")
    kernel = step.attrs
    built(kernel.text, kernel.block)(ctypes.c_long(kernel.blocks), ctypes.c_void_p(given.buffer_info()[0]))
    return result


def install(monkeypatch):
    compiler, program = cpu.Cpu.compiler, engine.Program.__init__
    card = {"is_card": True, "has_bfloat16": True, "packs": False, "capability": 90}
    monkeypatch.setattr(
        cpu.Cpu, "compiler", lambda self: compiler(self)._replace(traits=self.traits._replace(**card))
    )
    monkeypatch.setattr(
        engine.Program, "__init__", lambda *given: program(*given, lambda step: partial(launch, step))
    )
