"""tensorbroker.numpy beside NumPy: values, dtypes, shapes, writes and errors."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import tensorbroker as tb
import tensorbroker.numpy as tnp
from support.numpy_calls import RARE, Respelt, arrays, by_name, by_position, calls, each, with_arrays
from tensorbroker.numpy._dispatch import COMPOSED
from tensorbroker_protocol.dtypes import NAMES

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


@pytest.mark.parametrize("host_threshold", [0, 3, 1000], ids=["on the worker", "mixed", "here"])
def test_every_composed_function_does_what_numpys_does(pool, host_threshold, long):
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
    with tb.connect(pool.address, backend="cpu", host_threshold=host_threshold):
        for seed in range(200 if long else 12):
            rng = np.random.default_rng(seed)
            pairs = [(tnp.arange(120.0).reshape(10, 12), np.arange(120.0).reshape(10, 12))]
            for _ in range(120):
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
