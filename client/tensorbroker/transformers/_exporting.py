"""From an architecture to a graph, and the arrays that it reads."""

from collections.abc import Mapping

from torch.export import Dim

from tensorbroker._models.graph import Graph
from tensorbroker.torch._convert import stored
from tensorbroker.torch._exporting import exported
from tensorbroker.transformers._architecture import Architecture
from tensorbroker.transformers._attention import MASKED, UNMASKED
from tensorbroker.transformers._checkpoint import Weight
from tensorbroker.transformers._rotary import make_stateless
from tensorbroker.transformers._samples import Samples
from tensorbroker.transformers._signature import Signature
from tensorbroker_protocol.ops.dtypes import Array

_LEAST_SIDE = 4


def attempts(architecture: Architecture, samples: Samples) -> list[tuple[str, Samples]]:
    """Each attention and set of free sizes that may work, with the best first."""
    if architecture.kind == "image" and not hasattr(architecture.config, "num_attention_heads"):
        # A network of convolutions has no table of positions, so it may take images of any size.
        sides = {2: Dim("height", min=_LEAST_SIDE), 3: Dim("width", min=_LEAST_SIDE)}
        free = samples._replace(axes={name: axes | sides for name, axes in samples.axes.items()})
        return [("eager", free), ("eager", samples)]
    # A model that does not ask transformers for its attention would only lose its mask by ours.
    if not architecture.module_class.is_backend_compatible():
        return [("eager", samples)]
    return [(UNMASKED if architecture.kind == "decoder" else MASKED, samples), ("eager", samples)]


def export(
    architecture: Architecture, attention: str, weights: Mapping[str, Weight], samples: Samples
) -> tuple[Graph, dict[str, Array]]:
    signature = Signature(architecture, architecture.hollow(weights, attention))
    saved = signature.placeholders(weights)
    make_stateless(signature)
    graph, tensors = exported(signature, samples.batch, samples.axes)
    return graph, {key: saved[id(x)].array if id(x) in saved else stored(x) for key, x in tensors.items()}
