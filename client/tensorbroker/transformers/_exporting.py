"""From an architecture to a graph, and the arrays that it reads."""

from collections.abc import Mapping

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


def attentions_for(architecture: Architecture) -> list[str]:
    """The best first. A model that does not ask transformers for its attention would only lose its mask by ours."""
    ours = UNMASKED if architecture.kind == "decoder" else MASKED
    return [ours, "eager"] if architecture.module_class.is_backend_compatible() else ["eager"]


def export(
    architecture: Architecture, attention: str, weights: Mapping[str, Weight], samples: Samples
) -> tuple[Graph, dict[str, Array]]:
    signature = Signature(architecture, architecture.hollow(weights, attention))
    saved = signature.placeholders(weights)
    make_stateless(signature)
    graph, tensors = exported(signature, samples.batch, samples.axes)
    return graph, {key: saved[id(x)].array if id(x) in saved else stored(x) for key, x in tensors.items()}
