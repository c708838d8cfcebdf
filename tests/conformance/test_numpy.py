"""tensorbroker.numpy beside NumPy: values, dtypes, shapes, writes and errors."""

import itertools
import re
import warnings
from pathlib import Path

import numpy as np
import pandas
import pytest

import tensorbroker as tb
import tensorbroker.numpy as tnp
from support.arrays import same, sample
from support.local_work import maybe_change_sides, never_keep
from support.numpy_calls import RARE, Respelt, arrays, by_name, by_position, calls, each, with_arrays
from tensorbroker.numpy._dispatch import COMPOSED
from tensorbroker_protocol.ops.dtypes import NAMES

DTYPES = ["float64", "int32", "float32", "bool", "complex128", "uint8"]
ERRORS = (np.linalg.LinAlgError, IndexError, ValueError, TypeError, ArithmeticError)
PAGE = Path(__file__).parents[2] / "docs" / "numpy.md"


def outcome(module, call, given):
    """The result or the kind of error, the arguments afterwards, and whether NumPy had to step in."""
    names = {name: module.array(array) for name, array in given.items()}
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = plain(eval(call, {"np": module, "n": len(given["v"]), **names}), module)
        except ERRORS as error:
            result = next(kind for kind in ERRORS if isinstance(error, kind))
    after = [np.asarray(x) for name, x in names.items() if re.search(rf"\b{name}\b", call)]
    return result, after, any("ran in NumPy" in str(warning.message) for warning in caught)


def plain(value, module):
    if isinstance(value, list | tuple):
        return [plain(item, module) for item in value]
    if isinstance(value, tb.Tensor) or (isinstance(value, np.ndarray) and value.dtype in NAMES):
        assert type(value) is module.ndarray
    return np.asarray(value) if isinstance(value, tb.Tensor) else value


def assert_alike(ours, theirs):
    assert type(ours) is type(theirs), f"{ours!r:.60} for {theirs!r:.60}"
    if isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    elif isinstance(theirs, np.ndarray | np.generic) and theirs.dtype.kind in "fc":
        steps = 200 * np.finfo(theirs.dtype).eps if theirs.dtype != "float16" else 4e-3
        np.testing.assert_allclose(ours, theirs, max(steps, 1e-9), max(steps, 1e-9), strict=True)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


def differences(chosen, seed, dtype, modules=(tnp, np), may_fall_back=False):
    given, found = arrays(seed, dtype), []
    for call in chosen:
        try:
            (*ours, fell_back), (*theirs, _) = (outcome(module, call, given) for module in modules)
            assert_alike(ours, theirs)
            assert may_fall_back or not fell_back or dtype != "float64" or isinstance(theirs[0], type), (
                "it fell back"
            )
        except Exception as error:
            found.append(f"{call} of {dtype}: {type(error).__name__} {' '.join(str(error).split())[:200]}")
    return found


@pytest.mark.parametrize(
    ("host_threshold", "may_keep"),
    [(0, False), (3, False), (3, True), (1000, True)],
    ids=["on the worker", "mixed", "kept", "here"],
)
def test_every_composed_function_does_what_numpys_does(pool, host_threshold, may_keep, long, monkeypatch):
    if not may_keep:
        never_keep(monkeypatch)
    with tb.connect(pool.address, backend="cpu", host_threshold=host_threshold):
        kinds = DTYPES * 4 if long else DTYPES[: 2 if host_threshold else None]
        wrong = [text for seed, dtype in enumerate(kinds) for text in differences(calls(), seed, dtype)]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("host_threshold", [0, 3, 1000], ids=["on the worker", "mixed", "here"])
def test_rare_dtypes_and_arguments_give_what_numpy_gives(pool, host_threshold):
    with tb.connect(pool.address, backend="cpu", host_threshold=host_threshold):
        wrong = differences(each(RARE), 0, "float64", may_fall_back=True)
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("host_threshold", [0, 1000], ids=["on the worker", "here"])
def test_arguments_may_be_given_by_name_by_position_or_as_arrays(pool, host_threshold):
    given, wrong = arrays(0, "float64"), []
    with tb.connect(pool.address, backend="cpu", host_threshold=host_threshold):
        for respellings in ([by_name] * 2, [by_position] * 2, [with_arrays(tnp), with_arrays(np)]):
            modules = [Respelt(module, np, respell) for module, respell in zip((tnp, np), respellings)]
            taken = [call for call in calls() if not isinstance(outcome(modules[1], call, given)[0], type)]
            assert len(taken) > 300
            wrong += differences(taken, 0, "float64", modules, may_fall_back=True)
    assert not wrong, "\n".join(wrong)


def _near_2_to_60(xp, name, array):
    return xp.array(
        array if name not in "xyzvws" else (array + 2**60).astype("uint64" if name in "yv" else "int64")
    )


ARGUMENTS = {
    "host arrays": lambda xp, name, array: array,
    "shared arrays": lambda xp, name, array: xp.asarray(array),
    "the other byte order": lambda xp, name, array: array.astype(array.dtype.newbyteorder()),
    "masked arrays": lambda xp, name, array: array if name in "bip" else np.ma.masked_equal(array, 1),
    "matrices": lambda xp, name, array: np.matrix(array) if array.ndim == 2 else array,
    "pandas": lambda xp, name, array: {1: pandas.Series, 2: pandas.DataFrame}.get(array.ndim, np.array)(array),
    "mixed 64-bit integers": _near_2_to_60,
}
# NumPy lets these results be written to, though that is deprecated or of no use.
_WRITTEN_ONLY_IN_NUMPY = ("broadcast_arrays", "ix_")


def _elements(value):
    if isinstance(value, list | tuple):
        return list(map(_elements, value))
    return [np.ma.getmaskarray(value), value.filled(0)] if np.ma.isMaskedArray(value) else np.array(value)


def _overwrite(value):
    if isinstance(value, list | tuple):
        list(map(_overwrite, value))
    elif isinstance(value, np.ndarray) and value.flags.writeable:
        value[...] = 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ARGUMENTS)
def test_other_kinds_of_argument_give_numpys_results_and_views(pool, kind):
    """Each result is then written to, which must reach the arguments just where it does in NumPy."""

    def run(xp, call):
        hosts = {name: array.copy() for name, array in given.items()}
        names = {name: ARGUMENTS[kind](xp, name, array) for name, array in hosts.items()}
        found = _elements(result := eval(call, {"np": xp, "n": len(given["v"]), **names}))
        _overwrite(None if any(name in call for name in _WRITTEN_ONLY_IN_NUMPY) else result)
        return [found, _elements([*names.values(), *hosts.values()])]

    given, wrong, compared = arrays(1, "int64" if "integers" in kind else "float64"), [], 0
    with tb.connect(pool.address, backend="cpu", host_threshold=0):
        for call in calls():
            try:
                expected = run(np, call)
            except Exception:
                continue
            try:
                compared += 1
                assert_alike(run(tnp, call), expected)
            except Exception as error:
                wrong.append(f"{call}: {type(error).__name__} {' '.join(str(error).split())[:200]}")
    assert compared > 250 and not wrong, "\n".join(wrong)


@pytest.mark.filterwarnings("ignore::tensorbroker.FallbackWarning")
@pytest.mark.parametrize(
    "statement",
    [
        *("1 / x", "x / x", "x /= 0", "np.log(x)", "np.sqrt(x - 1)", "np.exp(x - 1000)", "x.astype(int) // 0"),
        *("(x + 1e308).sum()", "np.cumprod(x + 9)", "(x + 1e300).astype('float32')", "np.var(x + np.inf)"),
        "np.divide(1, x, out=x)",
    ],
)
def test_an_error_state_is_obeyed_at_any_size(cpu, statement):
    for xp in (np, tnp):
        names = {"np": xp, "x": xp.zeros(4000)}
        with xp.errstate(all="raise"):
            assert (xp.sinc(names["x"]) * 2).sum() == 8000
            with pytest.raises(FloatingPointError):
                exec(statement, names)


def test_a_long_signal_is_convolved_by_one_tap(usual):
    signal, tap = sample(5000), np.float32([3])
    same(tnp.convolve(signal, tap), signal * 3)
    same(tb.nn.conv1d(tb.asarray(signal)[None, None], tb.asarray(tap)[None, None]), signal[None, None] * 3)


def test_windows_that_were_copied_before_a_write_keep_their_sums(usual):
    def sums(xp, wait):
        wait(signal := xp.array(sample(80_000)) + 0)
        windows = xp.lib.stride_tricks.sliding_window_view(signal[:5000], 5).copy()
        signal[:5000] = 9
        wait(result := (windows * xp.array(sample(5, seed=1))).sum(-1), signal)
        return result

    same(sums(tnp, tb.eval), sums(np, lambda *_: None))


@pytest.mark.filterwarnings("ignore::tensorbroker.FallbackWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("spoilt", [np.nan, np.inf, -np.inf])
def test_a_convolution_has_no_terms_past_the_ends(pool, backend, spoilt, monkeypatch):
    never_keep(monkeypatch)
    with tb.connect(pool.address, backend=backend):
        for sizes, place in [((5000, 10_000), -1), ((6000, 7), 0), ((6, 6000), 2), ((4500, 70), -1)]:
            for side, name, mode in itertools.product((0, 1), ("convolve", "correlate"), ("full", "same")):
                given = [sample(size, seed=size) for size in sizes]
                given[side][place] = spoilt
                if min(sizes) < 100 or (side, name, mode) == (0, "convolve", "full"):
                    same(getattr(tnp, name)(*given, mode), getattr(np, name)(*given, mode))
        given = [sample(9), np.float32([1, spoilt, 2, 3])]
        same(tb.compile(lambda a, v: tnp.convolve(a, v))(*map(tnp.array, given)), np.convolve(*given))


@pytest.mark.filterwarnings("ignore::tensorbroker.FallbackWarning")
@pytest.mark.parametrize("dtype", ["float32", "int32", "complex64"])
def test_long_convolutions_and_repeated_indices(pool, backend, dtype):
    signal, places = (sample(50_000) * (1 + 2j if dtype == "complex64" else 1)).astype(dtype), sample(5000, "int8")
    with tb.connect(pool.address, backend=backend):
        for name, taps in itertools.product(("convolve", "correlate"), (signal[:3], signal[:300])):
            same(getattr(tnp, name)(signal, taps, "same"), getattr(np, name)(signal, taps, "same"))
        for name, shape in [("add", (9,)), ("subtract", (9, 3)), ("maximum", (9, 2, 2))]:
            ours, theirs = (xp.ones(shape, dtype) for xp in (tnp, np))
            for xp, target in ((tnp, ours), (np, theirs)):
                getattr(xp, name).at(target, xp.array(places), np.resize(signal, (5000, *shape[1:])))
            same(ours, theirs)


def test_signed_and_unsigned_integers_are_compared_exactly(pool, backend):
    signed, unsigned = np.arange(-10, 4990) + 2**60, np.arange(0, 50, 10, dtype="uint64") + 2**60
    signed[:2], unsigned[0] = (-1, 5), 2**64 - 1
    with tb.connect(pool.address, backend=backend):
        same(tnp.isin(signed, unsigned), [n in unsigned.tolist() for n in signed.tolist()])
        same(tnp.isin(unsigned, signed, invert=True), [n not in signed.tolist() for n in unsigned.tolist()])
        for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
            for pair in itertools.permutations([signed[:, None], unsigned]):
                same(getattr(tb, name)(*map(tb.asarray, pair)), getattr(np, name)(*pair))


@pytest.mark.filterwarnings("ignore::tensorbroker.FallbackWarning")
def test_they_do_so_on_a_device(pool, engine, backend, long):
    with tb.connect(pool.address, backend=backend, host_threshold=0):
        wrong = differences(calls()[:: 1 if long or backend != "software" else 8], 1, "float32")
    assert not wrong, "\n".join(wrong)


def test_every_ufunc_promotes_and_computes_as_numpys_does(pool):
    wrong = []
    with tb.connect(pool.address, backend="cpu", host_threshold=0):
        for real in [real for real in COMPOSED if isinstance(real, np.ufunc)]:
            forms = ["(x)", "(g)"] if real.nin == 1 else ["(x, v)", "(x, 2)", "(1.5, x)", "(g, v)", "(i, v)"]
            chosen = [f"np.{real.__name__}{form}" for form in forms]
            wrong += [text for seed, dtype in enumerate(DTYPES) for text in differences(chosen, seed, dtype)]
    assert not wrong, "\n".join(wrong)


def composed_names(module):
    return sorted(name for name in module.__all__ if callable(x := getattr(module, name)) and x in COMPOSED)


def test_all_names_are_there_and_the_docs_say_where_each_runs(request):
    rows, tried = ["| Module | On the worker | In NumPy, with a warning |", "|---|---|---|"], " ".join(calls())
    for real, ours in ((np, tnp), (np.linalg, tnp.linalg), (np.fft, tnp.fft), (np.random, tnp.random)):
        assert [name for name in real.__all__ if not hasattr(ours, name)] == []
        if real is not np.random:
            there = composed_names(real)
            functions = {
                name: x for name in real.__all__ if callable(x := getattr(real, name)) and not isinstance(x, type)
            }
            rest = sorted(
                name for name, x in functions.items() if name not in there and getattr(ours, name) is not x
            )
            names = {
                getattr(functions[name], "__name__", name)
                for name in there
                if not isinstance(functions[name], np.ufunc)
            }
            assert [name for name in names if f".{name}(" not in tried] == []
            rows.append(f"| `{real.__name__}` | {' '.join(there)} | {' '.join(rest)} |")
    assert len(composed_names(np)) >= 250
    before, table = PAGE.read_text().split(rows[0])
    version = "for NumPy {}.{}.".format(*np.__version__.split("."))
    if request.config.getoption("--write-docs"):
        before, table = re.sub(r"for NumPy \d+\.\d+\.", version, before), "\n".join(["", *rows[1:], ""])
        PAGE.write_text(before + rows[0] + table)
    if version in before:
        assert PAGE.read_text() == before + "\n".join(rows) + "\n"
    else:  # another release of NumPy has some other names
        documented, found = table.split(), " ".join(rows[1:]).split()
        assert [word for word in documented if word in found] == [word for word in found if word in documented]


@pytest.mark.parametrize("host_threshold", [0, 5, 1000])
def test_random_writes_through_random_views_show_everywhere(pool, host_threshold, long):
    """Values move between this process and the worker on the way."""
    with tb.connect(pool.address, backend="cpu", host_threshold=host_threshold) as client:
        for seed in range(200 if long else 12):
            rng = np.random.default_rng(seed)
            pairs = [(tnp.arange(120.0).reshape(10, 12), np.arange(120.0).reshape(10, 12))]
            for _ in range(120):
                maybe_change_sides(client, rng)
                pair, number = pairs[rng.integers(len(pairs))], float(rng.integers(9))
                key = tuple(
                    int(rng.integers(size))
                    if rng.random() < 0.3
                    else slice(int(rng.integers(size)), None, int(rng.choice([1, 1, 2, -1])))
                    for size in pair[1].shape
                )
                action = rng.choice(
                    [
                        "x[key]",
                        "x.T",
                        "x * 1",
                        "x[key] = c",
                        "x[key] += x[key].max()",
                        "x[x > 50] = c",
                        "x -= x[::-1]",
                    ]
                )
                for names in (scopes := [{"x": x, "key": key, "c": number} for x in pair]):
                    exec(action if "=" in action else f"made = {action}", names)
                if np.ndim(scopes[1].get("made")):
                    pairs.append(tuple(names["made"] for names in scopes))
                elif "made" in scopes[1]:
                    assert_alike(*(names["made"] for names in scopes))
            for ours, theirs in pairs:
                assert_alike(np.asarray(ours), theirs)
