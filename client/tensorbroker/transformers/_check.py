"""Compares a converted model's answers with transformers' own."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from tensorbroker._models.model import Model
from tensorbroker.transformers._architecture import Architecture
from tensorbroker.transformers._checkpoint import Weight
from tensorbroker.transformers._reference import answers
from tensorbroker.transformers._refusal import cause
from tensorbroker.transformers._samples import Samples
from tensorbroker.transformers._signature import Signature
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.ops.dtypes import Array

# Both sides compute in float32, and then differ by about a hundredth of this.
_RELATIVE, _ABSOLUTE = 1e-3, 1e-5

Case = tuple[dict[str, Array], dict[str, Array]]  # inputs, and the outputs that transformers gives


@contextmanager
def computing_cases(
    architecture: Architecture, weights: Mapping[str, Weight], samples: Samples
) -> Iterator[Future[list[Case]]]:
    """On a thread, since it reads the whole checkpoint, as publishing does meanwhile."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        try:
            yield thread.submit(_cases, architecture, weights, samples, stop)
        finally:
            stop.set()


def _cases(
    architecture: Architecture, weights: Mapping[str, Weight], samples: Samples, stop: threading.Event
) -> list[Case]:
    signature = Signature(architecture, architecture.hollow(weights))
    placeholders = signature.placeholders(weights)
    batch = answers(signature, placeholders, samples.batch, stop)
    if architecture.kind == "decoder" and getattr(architecture.config, "is_causal", True):
        # Later tokens change no logits, which spares a second pass over what may be many gigabytes.
        alone = {"logits": batch["logits"][1:, : samples.alone["input_ids"].shape[1]]}
    else:
        alone = answers(signature, placeholders, samples.alone, stop)
    return [(samples.batch, batch), (samples.alone, alone)]


def difference(model: Model, cases: list[Case]) -> str | None:
    for inputs, expected in cases:
        try:
            outputs = _outputs(model, inputs)
        except (Unsupported, ValueError, TypeError, IndexError) as error:
            return f"the converted model fails: {cause(error)}"
        for name, got in outputs.items():
            want = expected[name]
            if got.shape != want.shape:
                return f"its {name} has shape {got.shape}, and transformers gives {want.shape}"
            got, want = (_unpadded(x, inputs).astype("float64") for x in (got, want))
            if not np.isfinite(want).all():
                return f"transformers' own {name} is not finite, so its weights may hold NaN"
            distance, size = np.linalg.norm(got - want), np.linalg.norm(want)
            if not distance <= _RELATIVE * size + _ABSOLUTE * np.sqrt(want.size):
                return f"its {name} differs from transformers' by {distance / (size or 1):.1%}"
    return None


def overflows(model: Model, inputs: dict[str, Array]) -> bool:
    return not all(np.isfinite(_unpadded(x, inputs)).all() for x in _outputs(model, inputs).values())


def _outputs(model: Model, inputs: dict[str, Array]) -> dict[str, Array]:
    results = model(inputs)
    tensors = results if isinstance(results, tuple) else [results]
    return {port.name: tensor.numpy() for port, tensor in zip(model.outputs, tensors)}


def _unpadded(output: Array, inputs: dict[str, Array]) -> Array:
    """What a padded token gives has no meaning, and differs between transformers' own kinds of attention too."""
    mask = inputs.get("attention_mask")
    return output[mask == 1] if mask is not None and output.shape[:2] == mask.shape else output
