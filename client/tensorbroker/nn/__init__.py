"""Layers of neural networks, as functions. Layouts and arguments are PyTorch's: NCHW inputs and OIHW weights."""

from tensorbroker.nn._activations import elu, gelu, leaky_relu, log_softmax, relu, sigmoid, silu, softmax, softplus
from tensorbroker.nn._attention import attention
from tensorbroker.nn._convolution import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from tensorbroker.nn._losses import cross_entropy
from tensorbroker.nn._norms import batch_norm, group_norm, layer_norm, rms_norm
from tensorbroker.nn._pooling import avg_pool1d, avg_pool2d, max_pool1d, max_pool2d

__all__ = [
    "attention",
    "avg_pool1d",
    "avg_pool2d",
    "batch_norm",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cross_entropy",
    "elu",
    "gelu",
    "group_norm",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "relu",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
]
