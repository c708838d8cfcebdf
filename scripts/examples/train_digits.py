"""Train a small CNN on MNIST digits on a CPU worker, save it, and use it on a GPU worker."""

import argparse
from pathlib import Path

import numpy as np
from digits import load_digits
from matplotlib.figure import Figure

import tensorbroker as tb

BATCH = 50
optimiser = tb.optim.Adam(3e-3)


def initial_parameters():
    def layer(*shape):
        return {"w": tb.random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape), "b": tb.zeros(shape[0])}

    return {"convolutions": [layer(8, 1, 5, 5), layer(16, 8, 5, 5)], "dense": layer(10, 16 * 4 * 4)}


def logits(parameters, images):
    x = tb.reshape(images, (-1, 1, 28, 28))
    for layer in parameters["convolutions"]:
        x = tb.nn.relu(tb.nn.max_pool2d(tb.nn.conv2d(x, layer["w"], layer["b"]), 2))
    return tb.reshape(x, (len(x), -1)) @ parameters["dense"]["w"].T + parameters["dense"]["b"]


@tb.compile
def step(parameters, state, images, labels):
    loss, gradients = tb.value_and_grad(lambda p: tb.nn.cross_entropy(logits(p, images), labels))(parameters)
    return *optimiser.update(parameters, gradients, state), loss


def train(images, labels, epochs):
    tb.random.seed(0)
    parameters, rng = initial_parameters(), np.random.default_rng(0)
    state = optimiser.init(parameters)
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in rng.permutation(len(images)).reshape(-1, BATCH):
            parameters, state, loss = step(parameters, state, images[batch], labels[batch])
            losses.append(loss)
        print(f"epoch {epoch}: loss {tb.stack(losses).mean():.3f}")
    return parameters


def plot_confusion(truth, predictions, path):
    counts = np.bincount(10 * truth + predictions, minlength=100).reshape(10, 10)
    axes = Figure(figsize=(5, 5), layout="tight").subplots()
    axes.imshow(np.log1p(counts), cmap="Blues", vmax=2 * np.log1p(counts.max()))
    for (row, column), count in np.ndenumerate(counts):
        axes.text(column, row, count or "", ha="center", va="center")
    axes.set(xlabel="predicted", ylabel="true", xticks=range(10), yticks=range(10))
    axes.figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="for the weights and the plot")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--backend", default="auto", help="where the saved model runs")
    options = parser.parse_args()
    (images, labels), (held_out, truth) = load_digits()
    with tb.connect(backend="cpu"):
        tb.save(options.folder / "digits.safetensors", train(images, labels, options.epochs))
    with tb.connect(backend=options.backend) as client:
        predictions = tb.argmax(logits(tb.load(options.folder / "digits.safetensors"), held_out), axis=1).numpy()
        print(f"on {client.backend}, the last digit is a {predictions[-1]}, and its label is {truth[-1]}")
    print(f"accuracy: {(predictions == truth).mean():.1%} of {len(truth)} digits held out")
    plot_confusion(truth, predictions, options.folder / "confusion.png")


if __name__ == "__main__":
    main()
