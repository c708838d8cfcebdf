"""The elementwise ops that fuse on a card, as CUDA C. Floats of 16 bits are computed as float, and then rounded."""

from tensorbroker_protocol.ops.dtypes import COMPLEX, INTEGERS, SIGNED
from tensorbroker_worker.backends.torch.compiler.steps import HALVES, WIDTHS, Step

TYPES = {
    **{f"int{bits}": f"signed {name}" for bits, name in ((8, "char"), (16, "short"), (32, "int"))},
    **{f"uint{bits}": f"unsigned {name}" for bits, name in ((8, "char"), (16, "short"), (32, "int"))},
    **{"int64": "long long", "uint64": "unsigned long long", "bool": "bool"},
    **dict.fromkeys(("float32", *HALVES), "float"),
    **{"float64": "double", "complex64": "Complex<float>", "complex128": "Complex<double>"},
}

PRELUDE = r"""
#define DEVICE static __device__ inline
typedef unsigned long long Wide;
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
template <class T, int N> struct alignas(sizeof(T) * N > 16 ? 16 : sizeof(T) * N) Pack { T at[N]; };
template <class T> struct Complex {
  T re, im;
  Complex() = default;
  __device__ Complex(T re, T im = 0) : re(re), im(im) {}
  template <class U> __device__ Complex(Complex<U> x) : re(x.re), im(x.im) {}
};
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; i++)
#define LOG2_E 1.44269504f
// From sm_90 on, a kernel of a graph starts while the last one is still running, and waits here. A thread must
// do that before it writes to memory, or reads what any kernel writes.
#if __CUDA_ARCH__ >= 900
#define AWAIT_LAST_KERNEL() asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory")
#else
#define AWAIT_LAST_KERNEL()
#endif
#ifdef __CUDACC__
#define TEAM 32
template <class T> DEVICE T across(T x, int distance) { return __shfl_xor_sync(~0u, x, distance); }
DEVICE float widen(float16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
DEVICE float16 to_float16(float x) { float16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y; }
DEVICE float power_of_two(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
#endif
template <class T> DEVICE T team_sum(T x) {
  for (int distance = TEAM / 2; distance; distance /= 2) x += across(x, distance);
  return x;
}
template <class T> DEVICE T team_max(T x) {
  for (int distance = TEAM / 2; distance; distance /= 2) { T y = across(x, distance); x = y > x ? y : x; }
  return x;
}
// The sum of what the lanes before this one have. `x` becomes that of all lanes.
template <class T> DEVICE T team_scan(T& x) {
  T before = 0;
  for (int distance = 1; distance < TEAM; distance *= 2) {
    T other = across(x, distance);
    before += threadIdx.x & distance ? other : 0;
    x += other;
  }
  return before;
}
DEVICE float widen(bfloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }
DEVICE bfloat16 to_bfloat16(float x) {
  unsigned bits = __float_as_uint(x);
  return bfloat16{(unsigned short)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
// It rounds as NumPy's does on a processor that can fuse a product and a sum.
template <class T> DEVICE Complex<T> times(Complex<T> a, Complex<T> b) {
  return {fma(a.re, b.re, -(a.im * b.im)), fma(a.re, b.im, a.im * b.re)};
}
// Smith's method, as in NumPy.
template <class T> DEVICE Complex<T> quotient(Complex<T> a, Complex<T> b) {
  if (b.re == 0 && b.im == 0) return {a.re / (T)fabs(b.re), a.im / (T)fabs(b.re)};
  if (!(fabs(b.re) >= fabs(b.im))) a = {a.im, -a.re}, b = {b.im, -b.re};
  T ratio = b.im / b.re, scale = 1 / (b.re + b.im * ratio);
  return {(a.re + a.im * ratio) * scale, (a.im - a.re * ratio) * scale};
}
template <class T> DEVICE Complex<T> complex_exp(Complex<T> x) {
  T size = exp(x.re), nan = x.im - x.im;
  if (x.im == 0) return {size, x.im};
  if (nan != 0 && x.re - x.re != 0) return size == 0 ? Complex<T>(0, 0) : Complex<T>(size, nan);
  if (size - size == 0) return {size * (T)cos(x.im), size * (T)sin(x.im)};
  size = exp(x.re / 3);  // a part may still be finite
  return {(T)cos(x.im) * size * size * size, (T)sin(x.im) * size * size * size};
}
DEVICE double gelu(double x) { return x * 0.5 * (erf(x * 0.7071067811865476) + 1); }
// As exact as the formula with erf, whose arithmetic would take longer than the loads and stores. The polynomial is
// a fit of log2 of the normal distribution's tail, and falls for ever.
DEVICE float gelu(float x) {
  const float terms[] = {-1.66233405e-6f, 2.70184853e-5f, -1.35256169e-4f, -2.41649729e-4f, 7.17706774e-3f,
                         -5.25593442e-2f, -0.459192313f, -1.15110649f, -1};
  float exponent = terms[0];
  EACH(n, 8) exponent = fma(exponent, (float)fabs(x), terms[n + 1]);
  float tail = power_of_two(exponent);
  return x * (x > 0 ? 1 - tail : tail);
}
template <class T> DEVICE T gelu_by_tanh(T x) {
  return x * (T)0.5 * (tanh((x + x * x * x * (T)0.044715) * (T)0.7978845608028654) + 1);
}
DEVICE long long check(long long x, const bool* flag, long long least, long long most) {
  if (x >= least && x <= most) return x < 0 ? x - least : x;
  *(bool*)flag = true;
  return 0;
}
template <class T> DEVICE long long search(const T* sorted, T x, long long count, long long stride, bool right) {
  long long low = 0;
  while (low < count) {
    long long middle = (low + count) / 2;
    if (sorted[middle * stride] < x || (right && sorted[middle * stride] == x)) low = middle + 1;
    else count = middle;
  }
  return low;
}
DEVICE void add_at(int* total, int x) { atomicAdd(total, x); }
DEVICE void add_at(long long* total, long long x) { atomicAdd((Wide*)total, (Wide)x); }
// Few updates raise a maximum, and a load takes less time than an atomic.
template <class T> DEVICE void max_at(T* most, T x) { if (*most < x) atomicMax(most, x); }
DEVICE Wide scramble(Wide key, Wide counter) {
  const int turns[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  unsigned keys[3] = {(unsigned)key, (unsigned)(key >> 32), (unsigned)(key ^ key >> 32) ^ 0x1BD11BDA};
  unsigned low = (unsigned)counter + keys[0], high = (unsigned)(counter >> 32) + keys[1];
  #pragma unroll
  for (int n = 0; n < 20; n++) {
    low += high;
    high = (high << turns[n % 8] | high >> (32 - turns[n % 8])) ^ low;
    if (n % 4 == 3) { low += keys[(n / 4 + 1) % 3]; high += keys[(n / 4 + 2) % 3] + n / 4 + 1; }
  }
  return low | (Wide)high << 32;
}
"""

# For a row that all four warps of a block share.
OVER_BLOCK = """
template <class T> DEVICE Pack<T, 4> of_each_warp(T x) {
  __shared__ Pack<T, 4> given;
  __syncthreads();
  given.at[threadIdx.x / 32] = x;
  __syncthreads();
  return given;
}
template <class T> DEVICE T block_sum(T x) {
  Pack<T, 4> all = of_each_warp(team_sum(x));
  return (all.at[0] + all.at[1]) + (all.at[2] + all.at[3]);
}
template <class T> DEVICE T block_max(T x) {
  Pack<T, 4> all = of_each_warp(team_max(x));
  EACH(n, 4) x = all.at[n] > x ? all.at[n] : x;
  return x;
}
"""

# By a scatter's kind, of an address and a value.
PUTS = {"any": "*{0} = {1}", "sum": "add_at({0}, {1})", "max": "max_at({0}, {1})"}

_COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">"}
_MOVES = {**dict.fromkeys(("cast", "copy", "positive"), "{0}"), "where": "{0} ? {1} : {2}"}
_ANY = {
    **_MOVES,
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (_COMPARISONS | {"greater_equal": ">="}).items()},
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
}
_BITS = {"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}"}
_ARITHMETIC = {"add": "{0} + {1}", "subtract": "{0} - {1}", "multiply": "{0} * {1}", "square": "{0} * {0}"}
_LIBRARY = (
    "acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor log log10 log1p log2 sin sinh sqrt tan tanh"
)
_ON_BOOL = _ANY | _BITS | {"bitwise_invert": "!{0}", "add": "{0} | {1}", "multiply": "{0} & {1}"}
_ON_INTEGERS = {
    **_ANY,
    **_BITS,
    # Signed arithmetic that overflows is undefined in C.
    **{name: text.replace("{0}", "(Wide){0}", 1) for name, text in _ARITHMETIC.items()},
    "negative": "0 - (Wide){0}",
    "bitwise_invert": "~{0}",
    "bitwise_left_shift": "(Wide){1} < 64 ? (Wide){0} << {1} : 0",
    "bitwise_right_shift": "(Wide){1} < 64 ? {0} >> {1} : {0} >> 63 >> 1",
    "from_bfloat16": "__uint_as_float((unsigned){0} << 16)",
    "scramble": "scramble({0}, {1})",
}
_ON_FLOATS = {
    **_ANY,
    **_ARITHMETIC,
    **{name: f"{name}({{0}})" for name in (*_LIBRARY.split(), "trunc")},
    "abs": "fabs({0})",
    "atan2": "atan2({0}, {1})",
    "round": "rint({0})",
    "negative": "-{0}",
    "divide": "{0} / {1}",
    "reciprocal": "1 / {0}",
    "isnan": "{0} != {0}",
    "pow": "{1} == 2 ? {0} * {0} : {1} == 3 && sizeof({0}) == 4 ? {0} * {0} * {0} : pow({0}, {1})",
}
_ON_COMPLEX = {
    **_MOVES,
    # Two values are the arguments of the result's constructor.
    "add": "{0}.re + {1}.re, {0}.im + {1}.im",
    "subtract": "{0}.re - {1}.re, {0}.im - {1}.im",
    "negative": "-{0}.re, -{0}.im",
    "conj": "{0}.re, -{0}.im",
    "multiply": "times({0}, {1})",
    "square": "times({0}, {0})",
    "divide": "quotient({0}, {1})",
    "exp": "complex_exp({0})",
    "abs": "hypot({0}.re, {0}.im)",
    "real": "{0}.re",
    "imag": "{0}.im",
}

# Over the elements `{x}` that a thread has of a row, of which some are not `real`.
_NORM = """{{
  {kind} total = 0, squares = 0;
  EACH(n, COUNT) if (real[n / LANES]) total += {x};
  {kind} mean = {centred} ? {over}_sum(total) / length : 0;
  EACH(n, COUNT) {{ {v}[n] = {x} - mean; if (real[n / LANES]) squares += {v}[n] * {v}[n]; }}
  {kind} scale = 1 / sqrt({over}_sum(squares) / length + ({kind}){epsilon!r});
  EACH(n, COUNT) {v}[n] *= scale;
}}"""
_SOFTMAX = """{{
  {kind} top = __uint_as_float(0xff800000), total = 0;
  EACH(n, COUNT) if (real[n / LANES] && {x} > top) top = {x};
  top = {over}_max(top);
  EACH(n, COUNT) {{ {v}[n] = exp({x} - top); if (real[n / LANES]) total += {v}[n]; }}
  total = {over}_sum(total);
  total = {log} ? log(total) : 1 / total;
  EACH(n, COUNT) {v}[n] = {log} ? {x} - top - total : {v}[n] * total;
}}"""
_TOTALS = {
    "sum": """{{
  {kind} total = 0;
  EACH(n, COUNT) if (real[n / LANES]) total += {x};
  total = {over}_sum(total);
  EACH(n, COUNT) {v}[n] = total;
}}""",
    "max": """{{
  {kind} top = __uint_as_float(0xff800000), spoilt = 0;
  EACH(n, COUNT) if (real[n / LANES]) {{ if ({x} > top) top = {x}; else if ({x} != {x}) spoilt = {x}; }}
  top = {over}_max(top), spoilt = {over}_sum(spoilt);
  EACH(n, COUNT) {v}[n] = spoilt == 0 ? top : spoilt;
}}""",
}


def is_atomic(kind: str, dtype: str) -> bool:
    """Can a card's threads combine a row's updates, with the same result in any order?"""
    return kind in PUTS and dtype in ("int32", "int64")


def over_row(step: Step, x: str, name: str, over: str) -> str:
    """`over` is "team" or "block", whichever holds the row."""
    attrs = {field: int(value) if type(value) is bool else value for field, value in step.attrs._asdict().items()}
    text = _TOTALS[step.attrs.kind] if step.op == "total" else _NORM if step.op == "normalise" else _SOFTMAX
    return text.format_map(attrs | {"kind": TYPES[step.spec.dtype], "x": x, "v": name, "over": over})


def template(step: Step) -> str | None:
    """None if the step does not fuse."""
    dtypes = [step.spec.dtype, *(operand.dtype for operand in step.operands)]
    if not all(dtype in TYPES for dtype in dtypes) or (dtypes[0] in HALVES and dtypes[-1] == "float64"):
        return None
    dtype = dtypes[-1]
    if step.op == "check":
        return "check({0}, {1}, {2}, {3})"
    if step.op == "search":
        return "search({0}, {1}, {2}, {3}, {4})"
    if step.op == "gelu":
        return "gelu_by_tanh({0})" if step.attrs.tanh else "gelu({0})"
    if step.op == "pick":
        return loaded(dtypes[0], "({0})[{1} * {2}]")
    if dtype in COMPLEX:
        return None if step.op == "cast" and dtypes[0] not in COMPLEX else _ON_COMPLEX.get(step.op)
    text = (_ON_BOOL if dtype == "bool" else _ON_INTEGERS if dtype in INTEGERS else _ON_FLOATS).get(step.op)
    if text is not None and step.op == "bitwise_right_shift":
        return text.replace("{0}", "(long long){0}" if dtype in SIGNED else "(Wide){0}")
    if step.op == "cast" and dtypes[0] in INTEGERS and dtype not in INTEGERS and WIDTHS[dtypes[0]] < 8:
        return "(long long){0}"  # a card saturates where processors wrap
    return text


def stored_type(dtype: str) -> str:
    return dtype if dtype in HALVES else TYPES[dtype]


def loaded(dtype: str, text: str) -> str:
    return f"widen({text})" if dtype in HALVES else text


def to_store(dtype: str, text: str) -> str:
    return f"to_{dtype}({text})" if dtype in HALVES else text
