"""Calls of each layer on images of shape (batch, 8, height, width), among the ops that models put around them."""

import numpy as np

import tensorbroker as tb
from tensorbroker import nn


def images(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "float32")


W, LINE = images(8, 8, 3, 3, seed=1) / 8, images(8, 24, seed=2) / 3


def _tokens(x):
    return x.reshape(len(x), 8, -1).mT


def _residual(x, w, line):
    y = nn.relu(nn.conv2d(x, w, line[:, 0], padding=1))
    return nn.max_pool2d(nn.conv2d(y, w, padding="same", dilation=2) + y, 3, 2, padding=1)


def _encoder(x, w, line):
    tokens = nn.layer_norm(_tokens(x) + 1, line[:, 0], line[:, 1])
    query, key, value = tb.unstack((tokens @ line + line[0]).reshape(len(x), -1, 3, 1, 8).transpose(2, 0, 3, 1, 4))
    mixed = nn.attention(query, key, value, _tokens(x)[:, None, None, :, 0] < 1)[:, 0]
    return nn.rms_norm(tokens + nn.gelu(mixed @ line + line[1]) @ line.T)


def _shared_keys(x, w, line):
    tokens = _tokens(x)[:, None, None]
    return nn.attention(tb.concat([tokens, -tokens], axis=2), tokens, tokens, tokens.mT[..., :1, :], causal=True)


LAYERS = {
    "residual": _residual,
    "encoder": _encoder,
    "shared keys": _shared_keys,
    "causal": lambda x, w, line: nn.attention(_tokens(x)[:, 2:], _tokens(x), _tokens(x)[:, ::-1], causal=True),
    "odd depth": lambda x, w, line: nn.attention(x[..., :3], x[..., 1:4], x, scale=-0.5),
    "depthwise": lambda x, w, line: nn.conv2d(x, w[:, :1], stride=2, padding=((0, 1), (2, 0)), groups=8),
    "own filters": lambda x, w, line: nn.conv2d(x, x[0, :, None, :2, :3], groups=8),
    "line": lambda x, w, line: nn.avg_pool1d(nn.conv1d(x[:, :, 0], w[:, :4, 0], groups=2), 2),
    "average": lambda x, w, line: nn.avg_pool2d(x.mT, 3, 2, padding=2) + 1,
    "softmax": lambda x, w, line: nn.softmax(x * 3).mT + nn.log_softmax(x.mT, 1) + nn.log_softmax(x.mT),
    "not a row": lambda x, w, line: (
        nn.conv2d(x, w, padding=1) + x[0, 0, 0] + nn.layer_norm(x) * line[0, :8, None, None]
    ),
    "shifted": lambda x, w, line: nn.rms_norm(_tokens(x), line[0, :8]) + line[1, 3:11],
    "groups": lambda x, w, line: nn.gelu(nn.group_norm(x, 2), approximate="tanh"),
}
