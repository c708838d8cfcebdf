"""Calls of each function that tensorbroker.numpy composes. They are evaluated with either module as `np`."""

import functools
import inspect

import numpy as np

# x, y: (m, n); z: (k, m, n); v, w: (n,); s: (n, n); all of the dtype under test. p is (n, n) and positive definite.
# g: x as floats, with NaN; b: a mask like x; i: indices into n; u: (n,) rising floats.
CALLS = """
array([x, y]) | array([[1, 2.5]], ndmin=3) | array(x, order="F").ravel("K") | asarray(x, float) | asanyarray([1, 2])
ascontiguousarray(x.T) | asfortranarray(x).flags.f_contiguous | copy(x) | astype(x, complex) | asarray_chkfinite(x)
from_dlpack(v) | full((2, 3), 1.5) | full((2, n), v) | full_like(x, 3) | zeros(3) | zeros((2, 3), int, "F").strides
zeros_like(x, shape=2) | ones(()) | ones_like(x, bool) | empty((2, 0)) | empty_like(x).shape | arange(5)
arange(1, 2, 0.25) | arange(9, 2, -2, dtype=x.dtype) | arange(stop=3) | linspace(0, 1, 7) | linspace(v, w, 4, False, True)
linspace(0, 9, 4, dtype=int) | logspace(0, 2, 5) | geomspace(1, 100, 5) | eye(3, 4, 1) | identity(3, int) | tri(3, 4, -1)
meshgrid(v, u[:2]) | meshgrid(v, w, indexing="ij", sparse=True) | indices((2, 3)) | fromfunction(lambda a, b: a * b, (2, 3))
vander(u, 3) | bartlett(6) | blackman(6) | hamming(5) | hanning(5) | mgrid[0:2, 1:2:3j] | ogrid[:2, :3] | mgrid[1:5]
r_[v, 0, 1:3] | c_[v, w] | array_split(x, 3, 1) | split(v, [1, 2]) | hsplit(x, [1]) | vsplit(x, [1]) | dsplit(z, [1])
broadcast_to(v, (2, n)) | broadcast_to(v, (2, n + 1)) | diagonal(z, 1, 2, 0) | expand_dims(x, (0, -1)) | flip(z, (0, 2))
fliplr(x) | flipud(x) | matrix_transpose(z) | moveaxis(z, 0, -1) | rollaxis(z, 2) | rot90(x, 3) | squeeze(x[None]) | squeeze(x, 0)
swapaxes(z, 0, 2) | transpose(z, (1, 0, 2)) | unstack(x, axis=1) | atleast_1d(1, v) | atleast_2d(v) | atleast_3d(x)
shape(x) | ndim(z) | size(x, 1) | iscomplexobj(x) | isrealobj(x) | result_type(x, 1.0) | can_cast(x, float) | common_type(u)
diag_indices_from(s) | tril_indices_from(s) | triu_indices_from(s, 1) | real(x) | imag(x) | isfortran(x.T)
shares_memory(x[0], x[1]) | may_share_memory(x, x.T) | reshape(z, (-1, n)) | reshape(x, (n, -1), "F") | reshape(x, 1000)
ravel(x, "F") | broadcast_arrays(x, v) | concatenate([x, y], 1) | concatenate((x, u), None) | concatenate([x, v])
stack([x, y], -1) | stack([x, v]) | hstack([v, w]) | hstack([x, y]) | vstack([x, v]) | dstack([x, y]) | column_stack([v, s])
append(x, 1) | append(x, y, 0) | block([[x, y], [v, w]]) | tile(v, (2, 2)) | repeat(x, 2) | repeat(x, i, 1) | resize(v, (3, 5))
roll(x, 1) | roll(z, (1, -2), (0, 2)) | pad(x, 1) | pad(v, (1, 2), constant_values=1) | pad(x, ((2, 1), (0, 7)), "reflect")
pad(v, 3, "symmetric") | delete(x, 1, 1) | delete(v, [0, -1]) | insert(x, 1, 1, 1) | insert(v, [0, 2], w[:2]) | tril(z) | triu(x, 1)
diag(v, -1) | diag(x, 1) | diagflat(x[:, :2]) | trim_zeros(v) | apply_along_axis(np.sort, 1, z) | apply_along_axis(np.sum, 0, x)
apply_over_axes(np.sum, z, [0, 2]) | sum(x) | sum(z, (0, 2), float, None, True) | sum(x, 0, where=b, initial=2) | sum(x, 2)
sum(x, 0, out=np.zeros(n, complex)) | prod(x, 1) | nansum(g, 0) | nanprod(g) | cumsum(x) | cumprod(x, 0) | nancumsum(g, 1) | nancumprod(g)
cumulative_sum(x, axis=1, include_initial=True) | cumulative_prod(v) | max(x) | amax(g, 0) | min(z, (0, 1), keepdims=True)
amin(x, 1, initial=0, where=b) | nanmax(g, 0) | nanmin(g) | argmax(x) | argmin(x, 0, keepdims=True) | nanargmax(g) | nanargmin(g, 1)
all(x, 0) | any(x) | ptp(g, 1) | count_nonzero(x, 0) | mean(x) | mean(z, (0, 1)) | var(x, 0, ddof=1) | std(x) | std(z, 1, None, None, 1)
nanmean(g, 0) | nanvar(g, 1, ddof=1) | nanstd(g) | average(x) | average(x, 1, u, True) | average(v, weights=u) | median(g, 0) | median(z + 0.0, (0, 2))
nanmedian(g, 1) | quantile(g, [0.1, 0.5], 1) | percentile(i, 30) | percentile(i, [[25, 75]], method="nearest") | quantile(u, 2)
nanquantile(g, 0.3, 0, keepdims=True) | nanpercentile(g, [0, 40, 100], method="midpoint") | bincount(i) | bincount(i, u, 9)
histogram(u, 4) | histogram(g, [-2, 0, 1, 4]) | histogram(i, 3, (0, 3), True, u) | histogram_bin_edges(i) | histogram2d(u, i, 3)
histogramdd(p[:, :2], (2, 3), density=True) | digitize(g, u) | digitize(u, u[::-1], True) | cov(x) | cov(x, y, False, ddof=0) | cov(v)
corrcoef(p) | corrcoef(u, u * u) | where(b, x, 1.5) | where(b, 1, 2.0) | where(b, x, v) | where(x) | clip(g, -1, u) | clip(i, None, 1)
select([b, ~b.T.T], [x, y], 1) | piecewise(u, [u < 2], [lambda t: -t, 1]) | take(x, i, 1) | take(x, 1) | take(v, i + n, mode="wrap")
take(v, [n]) | take_along_axis(x, i[None], 1) | choose(i % 2, [v, w]) | compress(b[0], x, 1) | nonzero(x) | flatnonzero(x) | extract(b, x)
argwhere(x) | copyto(x, y, where=b) | copyto(i, u) | put(x, [0, -1], v[:1]) | putmask(x, b, v) | place(x, b, v) | fill_diagonal(x, 1)
put_along_axis(x, i[None, :1], 1, 1) | sort(x) | sort(g, 0) | sort(x, None) | argsort(x, 0, "stable") | partition(u[::-1], 1)[1]
argpartition(u, 1)[1] | sort_complex(u) | lexsort((v, w)) | searchsorted(u, g, "right") | searchsorted(u, 2) | unique(g) | unique(i, True, True, True)
unique(b, return_counts=True, axis=1) | unique_all(i) | unique_counts(i) | unique_inverse(i) | sort(np.unique_values(i)) | isin(x, v) | setdiff1d(i, [1])
intersect1d(i, u) | union1d(i, u) | setxor1d(i, [0, 9]) | diag_indices(3) | tril_indices(3, 1) | triu_indices(3, 1, 4) | mask_indices(3, np.triu)
ix_(i, b[0] + True) | unravel_index(i, (n, 2)) | ravel_multi_index((i, i), (n, n)) | packbits(b, 1) | unpackbits(i.astype("uint8"), bitorder="little")
dot(x, v) | dot(v, w) | dot(x, z.mT) | dot(2, x) | dot(x, z[0, 0, 1:]) | inner(x, y) | tensordot(z, x) | vdot(x, y) | outer(x, v) | kron(x, v)
einsum("ij,kj->ik", g, p) | einsum("ii", p) | cross(p[:, :3], u[:3]) | trace(z, 0, 1, 2) | correlate(u, p[0, :2], "same") | correlate(u[:2], u, "same")
correlate(u[:3], u, "full") | convolve(v, u[:2], "same") | convolve(u[:2], v, "valid") | convolve(i, i) | isclose(x, y, atol=1) | isclose(g, g, equal_nan=True)
allclose(x, x) | array_equal(x, y) | array_equal(g, g, True) | array_equiv(v, x) | iscomplex(x) | isreal(x) | isposinf(g / 0) | isneginf(g / 0)
fix(g) | angle(g + 1j) | sinc(u) | round(g / 3, 1) | around(i * 7, -1) | nan_to_num(g / 0, nan=2) | real_if_close(u + 0j) | diff(x, 2)
diff(x, axis=0, prepend=x[:1]) | ediff1d(i, 1, [2]) | gradient(p) | gradient(u * u, u, edge_order=2) | gradient(i, 0.5, edge_order=2) | trapezoid(g, u)
trapezoid(i) | unwrap(u * 4) | interp(g, u, u * u) | interp(2, u, i, 9) | polyval(u, x) | polyadd(u, i[:2]) | polysub(i[:1], u) | polyder(u, 2) | polyfit(u, p[0], 1)
add.reduce(x) | multiply.accumulate(x, 1) | maximum.accumulate(g) | logical_or.reduce(x, None) | subtract.outer(u, x) | add.at(x, (0, i), v)
maximum.at(u, i, 3) | add(x, y, out=x, where=b) | multiply(x, 2, x) | add(u, 1, out=i) | add(x, y, dtype=complex) | less(x, 0.5) | matmul(z, s)
linalg.cholesky(p) | linalg.cholesky(-p) | linalg.det(p) | linalg.slogdet(p) | linalg.inv(p) | linalg.inv(p * 0) | linalg.inv(u) | linalg.solve(p, v)
linalg.eigh(p).eigenvalues | linalg.eigvalsh(np.triu(p), "U") | linalg.qr(p, "r") ** 2 | linalg.svd(p).S | linalg.svdvals(p[1:]) | linalg.pinv(p[1:])
linalg.matrix_rank(p[[0, 0, 1]]) | linalg.matrix_power(p, -2) | linalg.lstsq(p[:, :2], u) | linalg.norm(z) | linalg.norm(p, 1) | linalg.norm(x, 3, 1, True)
linalg.vector_norm(x) | linalg.matrix_norm(p, ord=2) | linalg.cond(p) | linalg.multi_dot([p, p, u]) | linalg.cross(u[:3], p[0, :3]) | linalg.diagonal(z)
linalg.trace(z) | linalg.matmul(p, u) | linalg.matrix_transpose(z) | linalg.outer(u, v) | linalg.tensordot(p, p) | linalg.vecdot(p, u)
fft.fft(x) | fft.ifft(x, 3, 0) | fft.rfft(i) | fft.irfft(u) | fft.hfft(u) | fft.ihfft(u) | fft.fft2(z) | fft.ifft2(x, norm="ortho") | fft.rfft2(p)
fft.irfft2(p) | fft.fftn(z) | fft.ifftn(z, axes=[0]) | fft.rfftn(p) | fft.irfftn(p) | fft.fftshift(x) | fft.ifftshift(x, 0) | fft.fftfreq(n, 0.5) | fft.rfftfreq(n)
split(v, [1, 3]) | take(x, [0, 9], 1, None, "clip") | vander(u, 3, True) | indices(k for k in (2, 3)) | size(x, np.array(1))
nanvar(g, 1, out=np.zeros(len(g))) | var(x, correction=1) | median([[4, np.inf], [-np.inf, 1]], 1) | nanmedian([4, np.nan, np.inf])
interp([0.5, 1.5, 2.5, np.nan], [0, 1, 2, 3], [-np.inf, -np.inf, 0, np.inf]) | real(1) | imag(1j) | fft.fftn(z, (2, 3), (0, 1))
einsum("ii->i", s).fill(1) | einsum("ji", x)[0].fill(1) | einsum("i...->...", z) | linalg.outer(x, v) | linalg.cross(p[:, :2], p[:, :2])
fft.fft(u, out=u) | lib.stride_tricks.as_strided(x[:, ::2], (2, 2), x[:, ::2].strides[::-1]) | lib.stride_tricks.as_strided(v, (2, 2)).fill(1)
"""
# These run in NumPy, at least when they are large.
RARE = """
np.zeros(2, "S3") | np.zeros_like(x, str) | np.ones(2, "U3") | np.empty(2, object) | np.eye(2, dtype="S3") | np.zeros(1, "U1,i4")
np.array(["a"], "T") | np.concatenate([i], dtype="U2", casting="unsafe") | np.zeros_like(np.array(["a"])) | np.var(u, dtype=complex)
x.astype(">f4").tobytes() | np.arange(3, dtype=">i2").tobytes() | np.frombuffer(b"abcd", ">i2").tobytes() | np.add(np.ones(n, ">f4"), u)
np.arange(0, 1, np.inf) | np.nanstd(x[:0], 0) | np.nanmax(g[:1, 1] + 0j) | np.pad(x, {1: (1, 2)}) | np.pad(u[0, ...], 1)
np.fft.rfftn(p, (2, 3), (0, 0)) | np.interp(0.5, u, u * 1j) | i.byteswap(True) | i.setfield(1, "int8") | i.astype("int8", casting="same_value")
x == "a" | np.ma.masked_greater(u, 1).sum() | (u + np.ma.masked_greater(u, 1)).sum() | (p * np.matrix(p)).sum()
np.polynomial.polynomial.polyval(u, p) | np.testing.assert_equal({0: x}, {0: x.copy()}) | list(map(float, np.nditer(u)))
u.__setitem__(..., i.astype(object))
"""
EXPRESSIONS = """
x / 2 | x * 2.5 | 2 ** u | x ** 2 | -u | abs(x) | x @ v | x == y | ~b | i // 2 | i % 2 << 1 | divmod(u, 2) | x + np.float32(1) | x + [1] | x + g
x.T.copy() | x.flatten("F") | x.astype(float) | x.sum(0) | x.mean(1, keepdims=True) | x.clip(0, 1) | u.round(1) | x.item(1) | x.tolist()
x.reshape(-1).sort() | x.fill(1) | x.flat[1:3] | x.T.flat.__setitem__(slice(None, None, 2), 1) | x.strides | x[::-1].base.shape | x.tobytes()
x[b] | x[0, i] | x[1, -1] | x[..., None, ::-2] | x[i[0] % 2] | x[9] | x.__setitem__(b, 1) | x.__setitem__((0, i), u[0]) | x[1:].__iadd__(x[:-1])
x.real.fill(0) | i.__iadd__(0.5) | list(v) | 1 in v | bool(x) | {u.sum(): 1} | range(i.max()) | repr(i) | str(b) | x.copy().resize(2, 2)
(next(f := x.flat), f.index, f.coords, f.copy()) | (setattr(x.flags, "writeable", False), x.fill(1)) | x.flags["C"] | bytes(x.data)
b.conj() | x.conjugate() | s.__imatmul__(v[:, None]) | u.__setitem__(0, "1.5") | np.hanning(np.uint8(5))
np.sum(np.full(4, 2**62), out=np.zeros(())) | np.nancumsum(np.full(4, 2**62), out=np.zeros(4))
"""


def each(text):
    return [call for line in text.strip().splitlines() for call in line.split(" | ")]


def calls():
    return [f"np.{call}" for call in each(CALLS)] + each(EXPRESSIONS)


_signature = functools.cache(inspect.signature)


class Respelt:
    """A module whose functions are called as `respell` rewrites their bound arguments."""

    def __init__(self, module, real, respell):
        self._module, self._real, self._respell = module, real, respell

    def __getattr__(self, name):
        found, real = getattr(self._module, name), getattr(self._real, name)
        if inspect.ismodule(real):
            return Respelt(found, real, self._respell)
        if not callable(real) or isinstance(real, type | np.ufunc):
            return found

        def function(*positional, **named):
            try:
                bound = _signature(real).bind(*positional, **named)
            except (TypeError, ValueError):  # some are written in C, and have none that is true
                return found(*positional, **named)
            positional, named = self._respell(bound)
            return found(*positional, **named)

        return function


def by_name(bound):
    kinds = {name: parameter.kind.name for name, parameter in bound.signature.parameters.items()}
    if "VAR_POSITIONAL" in kinds.values():
        return bound.args, bound.kwargs
    bound.apply_defaults()
    named = {name: x for name, x in bound.arguments.items() if kinds[name] == "POSITIONAL_OR_KEYWORD"}
    return [x for name, x in bound.arguments.items() if kinds[name] == "POSITIONAL_ONLY"], named | bound.kwargs


def by_position(bound):
    bound.apply_defaults()
    count = next((n for n, x in enumerate(bound.args) if x is np._NoValue), len(bound.args))
    return bound.args[:count], dict([*bound.arguments.items()][count : len(bound.args)]) | bound.kwargs


def with_arrays(module):
    """Each sequence of integers becomes an array."""

    def array(x):
        return module.array(x) if type(x) in (list, tuple) and set(map(type, x)) == {int} else x

    return lambda bound: ([*map(array, bound.args)], {name: array(x) for name, x in bound.kwargs.items()})


def arrays(seed, dtype):
    rng = np.random.default_rng(seed)
    k, m, n = rng.integers([1, 2, 4], [3, 5, 7]).tolist()

    def some(*shape):
        values = rng.integers(-3, 4, shape) + (1j * rng.integers(-2, 3, shape) if "complex" in dtype else 0)
        return (values > 0 if dtype == "bool" else values).astype(dtype)

    g, p = rng.integers(-8, 9, (m, n)) / 2, rng.random((n, n))
    g[0, 1] = g[1, 2] = np.nan
    made = {"x": some(m, n), "y": some(m, n), "z": some(k, m, n), "v": some(n), "w": some(n), "s": some(n, n)}
    others = {"b": rng.random((m, n)) < 0.5, "i": rng.integers(n, size=n), "u": rng.integers(1, 4, n).cumsum() / 2}
    return made | others | {"g": g, "p": p @ p.T + np.eye(n)}
