"""Losses."""

from typing import Literal

from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api import statistical
from tensorbroker.array_api._precision import narrowed, widened
from tensorbroker.array_api.indexing import take_along_axis
from tensorbroker.array_api.manipulation import moveaxis
from tensorbroker.array_api.searching import count_nonzero, where
from tensorbroker.nn._activations import log_softmax


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    axis: int = -1,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Tensor:
    """`axis` holds the classes. Targets are class numbers, or probabilities of the logits' shape."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')
    logits, targets = arguments.tensors([logits, targets])
    logs = log_softmax(moveaxis(widened(logits), axis, -1))
    is_soft = targets.dtype.kind == "f"
    if targets.shape != (logits.shape if is_soft else logs.shape[:-1]):
        raise ValueError(
            f"{targets.dtype} targets of shape {targets.shape} do not fit logits of shape {logits.shape}"
        )
    count: Tensor | int
    if is_soft:
        chances = moveaxis(targets, axis, -1)
        losses = -statistical.sum(where(chances == 0, 0.0, chances * logs), axis=-1)
        count = losses.size
    else:
        counted = targets != ignore_index
        # A negative class must raise, not count from the end.
        classes = where(counted, where(targets < 0, logs.shape[-1], targets.astype("int64")), 0)
        losses = where(counted, -take_along_axis(logs, classes[..., None])[..., 0], 0.0)
        count = count_nonzero(counted).astype(losses.dtype)
    if reduction != "none":
        losses = statistical.sum(losses) / count if reduction == "mean" else statistical.sum(losses)
    return narrowed(losses, logits)
