"""ONNX's own node tests. Each one passes or is clearly refused. A wrong value or another error is a failure."""

import dataclasses
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.backend.test import BackendTest
from onnx.backend.test.loader import load_model_tests

import tensorbroker as tb

pytestmark = pytest.mark.filterwarnings("ignore::tensorbroker.FallbackWarning")
# Each case that passes, with the engines that pass it with no fallback. `--pin` only adds to it.
PINNED = Path(__file__).with_name("onnx_nodes.txt")


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def arrays(values):
    return [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values]


def with_weights(case):
    """With every input as an initializer, and no declaration of its type."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    if all(port.type.HasField("tensor_type") for port in model.graph.input):
        given = zip(model.graph.input, arrays(case.data_sets[0][0]), strict=True)
        model.graph.initializer.extend(onnx.numpy_helper.from_array(array, port.name) for port, array in given)
        del model.graph.input[:]
        return dataclasses.replace(case, model=model, data_sets=[([], case.data_sets[0][1])])
    return case


def outcome(client, case):
    before = client.stats().fallbacks
    try:
        session = tb.onnx.InferenceSession(case.model)
        for inputs, expected in case.data_sets:
            actual = session.run(None, dict(zip([port.name for port in session.get_inputs()], arrays(inputs))))
            if "bernoulli" in case.name:  # the expected values are one draw from NumPy's generator
                assert (actual[0].dtype, set(actual[0].flat) <= {0, 1}) == (arrays(expected)[0].dtype, True)
                return "random"
            try:
                BackendTest.assert_similar_outputs(arrays(expected), actual, rtol=case.rtol, atol=case.atol)
            except AssertionError:
                # Some cases allow less than their dtype's own rounding. These do not count as passes.
                steps = 2 * ml_dtypes.finfo(actual[0].dtype).eps
                BackendTest.assert_similar_outputs(arrays(expected), actual, rtol=max(steps, case.rtol), atol=steps)
                return "off by rounding"
    except tb.Unsupported:
        return "refused"
    except Exception as error:
        return f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return "passed" if client.stats().fallbacks == before else "passed with a fallback"


def test_node_tests_pass_or_are_refused(pool, engine, backend, long, request):
    # A software adapter compiles slowly, so without --long it takes a sample.
    chosen = cases()[:: 12 if backend == "software" and not long else 1]
    with tb.connect(pool.address, backend=backend, host_threshold=0) as client:
        outcomes = {case.name: outcome(client, case) for case in chosen}
        assert client.stats().recoveries == 0
    counts = Counter(outcomes.values())
    print(f"\n{backend}: {[item for item in counts.items() if ': ' not in item[0]]} of {len(chosen)}")
    wrong = [text for text in counts if ": " in text]
    assert not wrong, "\n".join(wrong)
    pinned = {name: set(engines) for name, *engines in map(str.split, PINNED.read_text().splitlines())}
    if request.config.getoption("--pin"):
        for name in (name for name, result in outcomes.items() if result == "passed"):
            pinned.setdefault(name, set()).add(engine)
        PINNED.write_text("".join(f"{name} {' '.join(sorted(pinned[name]))}\n" for name in sorted(pinned)))
    expected = [name for name in outcomes if engine in pinned.get(name, ())]
    assert len(expected) / len(chosen) >= 1500 / 2228
    assert {name: outcomes[name] for name in expected if outcomes[name] != "passed"} == {}


def test_node_tests_fare_no_worse_with_their_inputs_as_weights(cpu, long):
    worse = []
    for case in cases()[:: 1 if long else 3]:
        if (now := outcome(cpu, with_weights(case))) not in ("passed", "random") and now != outcome(cpu, case):
            worse.append(f"{case.name}: {now}")
    assert not worse, "\n".join(worse)
