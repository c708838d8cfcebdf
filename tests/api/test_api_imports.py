"""The API's process stays light."""

from support.pools import run_python


def test_it_loads_no_framework():
    code = "import tensorbroker.api; print(*{'torch', 'transformers', 'onnx', 'wgpu'} & set(sys.modules))"
    assert run_python(code) == ""
