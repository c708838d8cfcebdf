"""Arrays share memory with the host as NumPy's do, so that no write is lost, whoever makes it."""

import ctypes
import operator
import os
import subprocess
import sys
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import pytest

import tensorbroker as tb
import tensorbroker.numpy as tnp
from support.arrays import same
from support.local_work import maybe_change_sides

pytestmark = pytest.mark.filterwarnings("ignore:arrays that share their memory")
SIZES = pytest.mark.parametrize("side", [6, 80], ids=["small", "large"])


@pytest.fixture
def uploads(cpu, monkeypatch):
    """The bytes of each copy that is made for the worker."""
    sizes, upload = [], cpu._session.upload
    monkeypatch.setattr(
        cpu._session, "upload", lambda array, spec: (sizes.append(spec.nbytes), upload(array, spec))[1]
    )
    return sizes


ACTIONS = [
    *("made = x[key]", "made = x.T", "made = x * 1", "made = x.reshape(-1)", "made = x.real", "made = x.copy()"),
    *("made = numpy.asarray(x)", "made = np.asarray(x)", "made = np.array(x)", "made = np.flip(x)", "drop = True"),
    *("made = x.view()", "made = x.imag if x.dtype.kind == 'c' else x", "drop = True", "drop = True"),
    *("x[key] = c", "x[key] += x[key].max()", "x[x.real > 50] = c", "x -= x[::-1]", "x[[0, -1]] = np.sum(x) % 9"),
]


@pytest.mark.parametrize("host_threshold", [0, 5, 1000])
def test_random_writes_by_either_side_show_on_both(pool, host_threshold, long):
    """Our arrays and NumPy's are made of one another, written to and dropped, beside a world of NumPy's alone."""
    with tb.connect(pool.address, backend="cpu", host_threshold=host_threshold) as client:
        for seed in range(400 if long else 40):
            rng, start = np.random.default_rng(seed), np.arange(120.0).reshape(10, 12)
            pairs = [((tnp.array(start) + 0, start.copy()), (start.copy(), start.copy()))[seed % 2]]
            for _ in range(80):
                maybe_change_sides(client, rng)
                place, action = rng.integers(len(pairs)), rng.choice(ACTIONS[:-1] if seed % 4 else ACTIONS)
                key = tuple(slice(rng.integers(n), None, rng.choice([1, 1, 2, -1])) for n in pairs[place][1].shape)
                given = {"numpy": np, "key": key, "c": float(rng.integers(99))}
                scopes = [given | {"np": xp, "x": x} for xp, x in zip((tnp, np), pairs[place])]
                if "reshape" in action and not all(names["x"].flags.c_contiguous for names in scopes):
                    continue
                for names in scopes:
                    exec(action, names)
                if "made" in scopes[1]:
                    pairs.append(tuple(names["made"] for names in scopes))
                elif "drop" in scopes[1] and len(pairs) > 1:
                    del pairs[place]
                del scopes, names
                ours, theirs = pairs[rng.integers(len(pairs))]
                same(tnp.multiply(ours, 2), theirs * 2)
            for ours, theirs in pairs:
                np.testing.assert_array_equal(ours, theirs)


@SIZES
@pytest.mark.parametrize(
    "lend",
    [
        np.asarray,
        np.from_dlpack,
        lambda x: np.frombuffer(x.data).reshape(x.shape),
        lambda x: np.asarray(memoryview(x)),
        lambda x: x.view("int64").view(float),
        lambda x: np.ctypeslib.as_array(ctypes.cast(x.ctypes.data, ctypes.POINTER(ctypes.c_double)), x.shape),
        lambda x: np.lib.stride_tricks.as_strided(x[0], x.shape, x.strides),
        lambda x: tnp.nditer(x, op_flags=["readwrite"]).operands[0],
        lambda x: np.ma.masked_array(x),
    ],
)
def test_every_way_to_reach_the_memory_shares_it(pool, backend, side, lend):
    with tb.connect(pool.address, backend=backend):
        x = tnp.ones((side, side)) * 2
        outside = lend(x)
        before = x + 0
        outside[-1, -1] = 7
        assert (x.sum(), before.sum()) == (2 * side**2 + 5, 2 * side**2)
        x *= 3
        assert (outside[0, 0], outside[-1, -1]) == (6, 21)


@SIZES
def test_the_parts_of_complex_numbers_and_compiled_results_share_too(cpu, side):
    z = tnp.zeros((side, side), complex)
    imaginary = np.asarray(z.imag[1:, ::2])
    imaginary[...] = 2
    z.real[0] = 5
    z += 1j
    assert (z[0, 0], z[1, 0], imaginary[0, 0]) == (5 + 1j, 3j, 3)
    x = tnp.zeros(side**2)
    for result in (tb.compile(lambda x: x + 1)(x), tb.grad(tnp.sum)(x), tnp.asarray(tb.ones(side**2))):
        np.asarray(result[:1])[0] = 4
        assert result.sum() == side**2 + 3


def test_what_cannot_be_written_to_is_lent_read_only(cpu):
    frozen = tnp.zeros(5000)
    frozen.flags.writeable = False
    tensor = tb.zeros(3)
    for array in (frozen, tnp.broadcast_to(tnp.zeros(3), (2, 3)), tnp.asarray(tensor)):
        assert np.may_share_memory(np.asarray(array), array)  # or scikit-learn would take it for its own copy
        with pytest.raises(ValueError, match="read-only"):
            np.asarray(array)[0] = 1
    with pytest.raises(ValueError, match="read-only host array"):
        tnp.asarray(np.frombuffer(bytes(80)))[0] = 1


@SIZES
def test_memory_maps_and_shared_memory_are_written_to(cpu, side, tmp_path):
    values = tnp.arange(side**2.0) * 2
    mapped = np.memmap(tmp_path / "mapped", float, "w+", shape=(2, side**2))
    reader = tnp.asarray(np.memmap(tmp_path / "mapped", float, "r"))
    assert reader.sum() == 0
    tnp.asarray(mapped)[1] = values
    mapped.flush()
    np.testing.assert_array_equal(np.fromfile(tmp_path / "mapped"), [0] * side**2 + values.tolist())
    assert reader.sum() == values.sum()
    block = SharedMemory(create=True, size=values.nbytes)
    try:
        array = tnp.ndarray(side**2, buffer=block.buf)
        array += values
        array[values > 4] = 0
        assert bytes(block.buf[:32]) == np.array([0.0, 2, 4, 0]).tobytes()
        del array
    finally:
        block.unlink()


def test_a_compiled_function_and_a_gradient_see_the_present_contents(cpu):
    host = np.ones(5000)
    shared = tnp.asarray(host)
    total = tb.compile(lambda x: (x * shared).sum())
    assert total(shared) == 5000
    host[0] = 3
    assert total(shared) == 5008

    def loss(x):
        kept = np.asarray(y := x * shared)
        y[1:] = y[1:] * 2
        return y.sum() * kept[1]

    same(tb.grad(loss)(tnp.ones(5000)), np.array([6.0] + [4] * 4999))
    with pytest.raises(ValueError, match="cannot write to a host array"):
        tb.compile(lambda x: tnp.copyto(tnp.asarray(host), x))(shared)


def test_memory_is_sent_again_only_when_it_has_changed(cpu, uploads):
    host = np.ones(10_000)
    x = tnp.asarray(host)
    assert [(x * x + x).sum() for _ in range(3)] == [20_000] * 3
    host[-1] = 2
    assert (x * x + x).sum() == 20_004
    assert uploads == [host.nbytes] * 2


def test_private_memory_needs_no_work(cpu, uploads, monkeypatch):
    host, constant, dropped = np.ones(10_000), np.ones(10_000), np.ones(10_000)
    constant.flags.writeable = False
    arrays = [tnp.array(host), tnp.asarray(np.ones(10_000)), tnp.asarray(dropped), tnp.ones(10_000)]
    np.asarray(arrays[-1])
    del dropped
    shared = tnp.asarray(constant)
    tb.eval([x + 1 for x in (*arrays, shared)])
    monkeypatch.setattr("tensorbroker.numpy._loan.same_bytes", None)
    uploads.clear()
    trips, host[:] = cpu.stats().round_trips, 5
    for x in arrays:
        x += shared
    assert (cpu.stats().round_trips, uploads) == (trips, [])
    assert [x.sum() for x in arrays] == [20_000] * 4


def test_lending_a_row_moves_only_that_row(cpu, uploads):
    x = tnp.zeros((1000, 5000), "uint8")
    row = np.asarray(x[7])
    row[:] = 1
    x += 1
    assert (x.sum(), row.sum(), uploads, x._cell.host) == (x.size + 5000, 10_000, [5000], None)
    column = np.lib.stride_tricks.as_strided(x[0], (1000,), x.strides[:1])
    assert column.tolist() == [1] * 7 + [2] + [1] * 992


def test_a_second_spent_on_sharing_is_reported_once(pool):
    program = """
import sys, time, warnings, numpy, tensorbroker as tb, tensorbroker.numpy as np
tb.connect(sys.argv[1], backend="cpu")
x = np.asarray(host := numpy.zeros(2**21))
with warnings.catch_warnings(record=True, action="always") as caught:
    while not caught:
        x += 1
    for _ in range(5):
        x += 1
print(len(caught), caught[0].category.__name__, caught[0].filename, caught[0].message)
"""
    printed = subprocess.check_output([sys.executable, "-c", program, pool.address], text=True, timeout=100)
    assert printed.startswith("1 FallbackWarning <string> arrays that share") and "np.array(host)" in printed


@SIZES
def test_an_operator_in_place_writes_to_a_host_array(cpu, side):
    for name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
        for make in (tb.asarray, tnp.array):
            host, update = np.full((side, side), 3.0), getattr(operator, f"i{name}")
            expected = update(host.copy(), np.full((side, side), 2.0))
            assert update(host, make(np.full((side, side), 2.0))) is host
            np.testing.assert_array_equal(host, expected)
    tensor = tb.zeros(side)
    assert np.add(np.ones(side), 1, out=tensor) is tensor
    np.add.at(tensor, [0, 0], 1)
    same(np.ones(side, "float32") * tensor, np.float32([4] + [2] * (side - 1)))
    for transform in (tb.compile, tb.grad):
        for x in (tb.ones(1), tnp.ones(1)):
            with pytest.raises(TypeError, match=r"total = total \+ x"):
                transform(lambda x: operator.iadd(np.zeros(1), x))(x)


@pytest.mark.filterwarnings("ignore:you are shuffling")
@pytest.mark.parametrize(("make", "rows"), [(tnp.array, 20), (tnp.array, 5000), (tb.asarray, 20)])
def test_numpy_shuffles_rows_and_loses_none(cpu, make, rows):
    for kind in (np.random.default_rng, np.random.RandomState):
        x = make(expected := np.arange(2.0 * rows).reshape(rows, 2)) + 0
        for array in (x, expected):
            kind(0).shuffle(array)
            kind(0).permutation(array[:, 0])
            array[0], array[1] = array[1], array[0]
        same(x, expected)


def test_either_class_takes_the_others_arrays(cpu):
    assert isinstance(np.zeros(2), tnp.ndarray) and isinstance(tnp.zeros(2), np.ndarray)
    assert issubclass(np.ma.MaskedArray, tnp.ndarray) and tnp.zeros(2).__class__ is tnp.ndarray
    assert not any(isinstance(x, tnp.ndarray) for x in (tb.zeros(2), [0], np.float64(0)))
    assert tnp.zeros(2).device == cpu.device == tb.zeros(2, device=tnp.zeros(2).device).device


def test_libraries_give_what_they_give_for_numpys_arrays_and_write_the_same(pool):
    """In a process of its own, since the other tests switch SciPy to the Array API, in which arrays cannot mix."""
    script = Path(__file__).parents[1] / "support" / "library_calls.py"
    env = {name: value for name, value in os.environ.items() if name != "SCIPY_ARRAY_API"}
    assert int(subprocess.check_output([sys.executable, script, pool.address], env=env, timeout=250)) > 50
