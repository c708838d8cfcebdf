"""Finds what onnxruntime's options ask for that the pool lacks.

Options do not show the weights or the adapters that they were given. So onnxruntime is asked to use them on a tiny
model, which then fails or gives other values.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession  # which the patch leaves alone

from tensorbroker.onnx._inlining import all_graphs
from tensorbroker_protocol.errors import Unsupported

_REMEDY = "Do without it, or run the model on onnxruntime, as `tb.onnx.patch_onnxruntime()` does for such options."
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_MARK = np.array([40_503, 7, 61_129], "uint16")  # what no model's weight holds
_QUIET = 4


def check_session_options(options: onnxruntime.SessionOptions, model: onnx.ModelProto) -> None:
    """Raises Unsupported."""
    lacking = [name for name in ("optimized_model_filepath", "enable_profiling") if getattr(options, name)]
    with contextlib.suppress(RuntimeError):  # which says that there is no such entry
        lacking += [_DATA_FOLDER] if options.get_session_config_entry(_DATA_FOLDER) else []
    if lacking:
        raise Unsupported(f"the pool has no {lacking[0]}. {_REMEDY}")
    refusal = Unsupported(
        "the pool cannot take weights from a session's options, as from add_initializer or "
        f"add_external_initializers. {_REMEDY}"
    )
    try:
        weights = _weights_under(options, list(dict.fromkeys(_weight_names(model))) or ["none"])
    except Exception as error:  # onnxruntime's errors have no other common base
        raise refusal from error
    if not all(np.array_equal(weight, _MARK) for weight in weights):
        raise refusal


def check_run_options(options: onnxruntime.RunOptions) -> None:
    """Raises Unsupported. An adapter's parameters are further inputs, which the tiny model does not have."""
    try:
        _plain_session().run(None, {}, options)
    except Exception as error:
        if not options.terminate:
            raise Unsupported(f"the pool has no add_active_adapter, or another run option. {_REMEDY}") from error


def _weights_under(options: onnxruntime.SessionOptions, names: list[str]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        # Weights that come from a file show whether the options have files in memory.
        path = Path(folder, "model.onnx")
        onnx.save(_giving(names), path, save_as_external_data=True, size_threshold=0)
        level, options.log_severity_level = options.log_severity_level, _QUIET
        try:
            return InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=0).run(None, {})
        finally:
            options.log_severity_level = level


def _weight_names(model: onnx.ModelProto) -> Iterator[str]:
    """To onnxruntime, a Constant is a weight too."""
    for graph in all_graphs(model.graph):
        yield from (weight.name for weight in graph.initializer)
        yield from (name for node in graph.node if node.op_type == "Constant" for name in node.output)


def _giving(names: list[str]) -> onnx.ModelProto:
    """A model whose outputs are its weights."""
    outputs = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.UINT16, None) for name in names]
    weights = [onnx.numpy_helper.from_array(_MARK, name) for name in names]
    graph = onnx.helper.make_graph([], "stand-in", [], outputs, weights)
    return onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])


@cache
def _plain_session() -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # it starts no thread, so it also works after a fork
    options.log_severity_level = _QUIET
    return InferenceSession(_giving(["none"]).SerializeToString(), options, ["CPUExecutionProvider"])
