"""Options, and which client a tensor belongs to."""

import pytest

import tensorbroker as tb
from support.pools import run_python


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("backend", "gpuu", 'Did you mean "gpu"'),
        ("memory_limit", "lots", "is not a size"),
        ("weight", 0, "not a positive number"),
        ("timeout", "soon", "not a positive number"),
        ("host_threshold", -1, "not a whole number"),
        ("recover", "maybe", "neither true nor false"),
    ],
)
def test_a_bad_option_is_named_as_it_was_given(pool, monkeypatch, option, value, cause):
    with pytest.raises(ValueError, match=f"^{option}: .*{cause}"):
        tb.connect(pool.address, **{option: value})
    monkeypatch.setenv(f"TENSORBROKER_{option.upper()}", str(value))
    with pytest.raises(ValueError, match=f"^TENSORBROKER_{option.upper()}: .*{cause}"):
        tb.connect(pool.address)


def test_variables_stand_in_for_arguments(pool, wgsl_backend, monkeypatch):
    monkeypatch.setenv("TENSORBROKER_ADDRESS", pool.address)
    monkeypatch.setenv("TENSORBROKER_BACKEND", wgsl_backend.upper())
    with tb.connect() as first, tb.connect(backend="cpu") as second:
        assert (first.backend, second.backend) == (wgsl_backend, "cpu")


def test_the_newest_client_is_the_default_until_it_closes(pool, cpu):
    with tb.connect(pool.address, backend="cpu") as inner:
        inside, outside = tb.ones(2), tb.ones(2, device=cpu.device)
        assert (inside.device, (outside + [1, 2]).device) == (inner.device, cpu.device)  # noqa: RUF005
        with pytest.raises(ValueError, match="cannot mix"):
            inside + outside
    assert tb.ones(2).device == cpu.device
    with pytest.raises(tb.Disposed, match="closed"):
        (inside + 1).numpy()


def test_an_explicit_address_starts_nothing(folder):
    with pytest.raises(tb.BackendUnavailable, match="no pool answers"):
        tb.connect(f"ipc://{folder}/pool")
    with pytest.raises(ValueError, match="longer than"):
        tb.connect(f"ipc://{folder}/{'x' * 100}")
    with pytest.raises(ValueError, match="not a pool's address"):
        tb.connect("pool")


def test_importing_the_package_loads_no_door_and_no_terminal_library():
    code = """
    heavy = {"rich", "onnx", "ray", "prometheus_client", "tensorbroker.onnx", "tensorbroker.ray"}
    print(sorted(heavy & set(sys.modules)), {"onnx", "ray"} <= set(dir(tb)), tb.onnx.Model.__name__)
    """
    assert run_python(code) == "[] True Model"


def test_a_client_loads_no_driver(pool, wgsl_backend):
    code = """
    tb.connect(sys.argv[1], backend=sys.argv[2], host_threshold=0)
    assert float(tb.ones(3).sum()) == 3
    print(sorted({"wgpu", "cffi", "safetensors", "tensorbroker_worker", "tensorbroker_broker"} & set(sys.modules)))
    """
    assert run_python(code, pool.address, wgsl_backend) == "[]"
