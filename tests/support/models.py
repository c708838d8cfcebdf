"""ONNX models for tests, and onnxruntime's answers."""

import runpy
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime

from support.convolutions import Network
from tensorbroker._session.sender import Sender
from tensorbroker_protocol.ops.graph import parse_template
from tensorbroker_protocol.ops.layers import LAYERS

EXAMPLES = Path(__file__).parents[2] / "scripts" / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def parsed(text, opset=17, **weights):
    """A graph in ONNX's text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "own": 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def reference(model, inputs):
    return reference_session(model).run(None, inputs)


def reference_session(model):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1  # further ones would spin between runs
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def nodes_of(model, inputs):
    """The ops that a call has the worker run."""
    with mock.patch.object(Sender, "start", autospec=True, side_effect=Sender.start) as start:
        model(inputs)
    call = start.call_args_list[0].args[1]
    return parse_template(call.program.structure).at(call.sizes).nodes


def layers_of(model, inputs):
    """How many there are of each kind."""
    return Counter(node.op for node in nodes_of(model, inputs) if node.op in LAYERS)


def mobilenet_v2():
    """Its architecture (Sandler et al., 2018), with seeded weights."""
    rng = np.random.default_rng(0)
    net = Network({"zero": np.float32(0), "six": np.float32(6)})

    def layer(x, inputs, outputs, size=1, stride=1, group=1, clipped=True):
        name, shape = f"layer{len(net.nodes)}", (outputs, inputs // group, size, size)
        values = {"conv.weight": rng.normal(0, ((1 + clipped) / np.prod(shape[1:])) ** 0.5, shape)}
        values |= {part: rng.uniform(0.8, 1.2, outputs) for part in ("weight", "running_var")}
        values |= {part: rng.normal(0, 0.1, outputs) for part in ("bias", "running_mean")}
        net.weights |= {f"{name}.{part}": array.astype("float32") for part, array in values.items()}
        x = net.convolve(x, f"{name}.conv", name, stride, group)
        return net.add("Clip", x, "zero", "six") if clipped else x

    x, channels = layer("images", 3, 32, 3, 2), 32
    for width, strides in [(16, "1"), (24, "21"), (32, "211"), (64, "2111"), (96, "111"), (160, "211"), (320, "1")]:
        for stride in map(int, strides):
            hidden = channels if width == 16 else 6 * channels
            y = x if width == 16 else layer(x, channels, hidden)
            y = layer(layer(y, hidden, hidden, 3, stride, hidden), hidden, width, clipped=False)
            x, channels = net.add("Add", x, y) if channels == width else y, width
    x = layer(x, channels, 1280)
    net.weights |= {
        "fc.weight": rng.normal(0, 0.03, (1000, 1280)).astype("float32"),
        "fc.bias": np.zeros(1000, "float32"),
    }
    return net.classifier(x)
