"""Convolutional networks as ONNX graphs. The ResNets have timm's weights, which come without a graph."""

import safetensors.numpy
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper


class Network:
    """Writes a convolutional network as ONNX. `weights` has PyTorch's names."""

    def __init__(self, weights):
        self.weights, self.nodes = weights, []

    def add(self, op, *inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [f"{op}{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def convolve(self, x, conv, norm, stride=1, group=1):
        pads = [self.weights[f"{conv}.weight"].shape[-1] // 2] * 4
        x = self.add("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=pads, group=group)
        parts = ("weight", "bias", "running_mean", "running_var")
        return self.add("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    def classifier(self, x):
        x = self.add(
            "Gemm", self.add("Flatten", self.add("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1
        )
        images = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, "height", "width"])
        logits = helper.make_tensor_value_info(x, TensorProto.FLOAT, ["batch", len(self.weights["fc.bias"])])
        used = {name for node in self.nodes for name in node.input}
        weights = [numpy_helper.from_array(array, name) for name, array in self.weights.items() if name in used]
        graph = helper.make_graph(self.nodes, "classifier", [images], [logits], weights)
        return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])


def resnet(depth):
    net = Network(safetensors.numpy.load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors")))
    x = net.add("Relu", net.convolve("images", "conv1", "bn1", stride=2))
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in sorted(name.removesuffix(".conv2.weight") for name in net.weights if ".conv2." in name):
        shrinks, deep = (f"{block}.{part}.weight" in net.weights for part in ("downsample.0", "conv3"))
        stride = 2 if shrinks and not block.startswith("layer1") else 1
        y = net.convolve(x, f"{block}.conv1", f"{block}.bn1", stride=1 if deep else stride)
        y = net.convolve(net.add("Relu", y), f"{block}.conv2", f"{block}.bn2", stride=stride if deep else 1)
        y = net.convolve(net.add("Relu", y), f"{block}.conv3", f"{block}.bn3") if deep else y
        skipped = net.convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride) if shrinks else x
        x = net.add("Relu", net.add("Add", y, skipped))
    return net.classifier(x)
