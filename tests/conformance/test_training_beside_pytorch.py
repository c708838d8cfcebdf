"""Gradients and optimisers, against PyTorch's. CI installs it; elsewhere these run if it is there."""

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import close

torch = pytest.importorskip("torch")
F = torch.nn.functional

RNG = np.random.default_rng(0)
SHAPES = {"conv": (6, 2, 3, 3), "bias": (6,), "up": (6, 3, 2, 2), "norm": (8,), "table": (5, 8), "dense": (8, 4)}
PARAMETERS = {name: RNG.normal(0, 0.4, shape).astype("float32") for name, shape in SHAPES.items()}
IMAGES, WORDS = RNG.normal(size=(3, 4, 9, 9)).astype("float32"), np.array([[0, 4, 4], [1, 0, 0], [2, 2, 2]])
LABELS = np.array([3, 0, 1])


def our_loss(p):
    x = tb.nn.gelu(tb.nn.conv2d(IMAGES, p["conv"], p["bias"], padding=1, groups=2))
    x = tb.nn.conv_transpose2d(tb.nn.max_pool2d(x, 3, 2), p["up"], stride=2)
    x = tb.nn.avg_pool2d(tb.nn.relu(tb.nn.batch_norm(x)), 3, 1, padding=1).reshape(3, -1, 8)
    x = tb.nn.attention(p["table"][WORDS], tb.nn.layer_norm(x, p["norm"]), x)
    return tb.nn.cross_entropy(x.mean(1) @ p["dense"], LABELS)


def their_loss(p):
    x = F.gelu(F.conv2d(torch.from_numpy(IMAGES), p["conv"], p["bias"], padding=1, groups=2))
    x = F.conv_transpose2d(F.max_pool2d(x, 3, 2), p["up"], stride=2)
    x = F.avg_pool2d(F.relu(F.batch_norm(x, None, None, training=True)), 3, 1, padding=1).reshape(3, -1, 8)
    x = F.scaled_dot_product_attention(p["table"][WORDS], F.layer_norm(x, (8,), p["norm"]), x)
    return F.cross_entropy(x.mean(1) @ p["dense"], torch.from_numpy(LABELS))


def their_parameters():
    return {name: torch.tensor(array, requires_grad=True) for name, array in PARAMETERS.items()}


def test_gradients_of_a_network(client):
    theirs = their_parameters()
    (loss := their_loss(theirs)).backward()
    value, gradients = tb.value_and_grad(our_loss)(PARAMETERS)
    close(value, loss.item())
    for name, parameter in theirs.items():
        close(gradients[name], parameter.grad.numpy(), rtol=1e-4)


@pytest.mark.parametrize(
    ("ours", "kind", "options"),
    [
        (tb.optim.SGD(0.1), "SGD", {"lr": 0.1}),
        (tb.optim.SGD(0.1, 0.9, 0.01), "SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
        (tb.optim.SGD(0.1, 0.9, nesterov=True), "SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        (tb.optim.Adam(0.01), "Adam", {"lr": 0.01}),
        (tb.optim.Adam(0.01, weight_decay=0.1), "AdamW", {"lr": 0.01, "weight_decay": 0.1}),
    ],
)
def test_compiled_steps_of_an_optimiser(client, ours, kind, options):
    step = tb.compile(lambda p, state: ours.update(p, tb.grad(our_loss)(p), state))
    parameters, state, theirs = PARAMETERS, ours.init(PARAMETERS), their_parameters()
    optimiser = getattr(torch.optim, kind)(theirs.values(), **options)
    for _ in range(5):
        parameters, state = step(parameters, state)
        optimiser.zero_grad()
        their_loss(theirs).backward()
        optimiser.step()
    for name, parameter in theirs.items():
        close(parameters[name], parameter.detach().numpy(), atol=1e-4)
