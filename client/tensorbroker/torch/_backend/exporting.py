"""From one of dynamo's graphs to a graph of ours, by way of `torch.export`, which spells it in ATen's ops."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import Dim

from tensorbroker._models.graph import Graph
from tensorbroker.torch._backend.boundary import Boundary
from tensorbroker.torch._backend.dynamo import without_cuda
from tensorbroker.torch._convert import convert, stored
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.ops.dtypes import Array

_TRAINING = "Unless the module is being trained, call its `eval()` first."
_CHANCES = ("train", "training", "p", "dropout", "dropout_p")  # an op draws nothing if any of these is 0
_RANDOM = (
    "it draws random numbers, which must be those of PyTorch's generator. For dropout, call the module's `eval()` "
    "first, unless it is being trained. Draw any others outside the compiled function, and pass them in."
)


class Exported(NamedTuple):
    """The graph's outputs are the boundary's fetched values, and then the new values of the written arguments."""

    graph: Graph
    inputs: list[int]  # by their positions among the arguments, like the next two
    weights: dict[str, int]
    written: list[int]
    constants: dict[str, Array]  # its other weights


def exported(boundary: Boundary, arguments: Sequence[Any], weights: Collection[int]) -> Exported:
    """Raises Unsupported. Of the arguments, only layouts are read."""
    with without_cuda(), torch.inference_mode(False), torch.no_grad():
        program, inputs, written = _program(boundary, arguments, weights, [])
        if written:
            program, inputs, _ = _program(boundary, arguments, [n for n in weights if n not in written], written)
        if any(_draws(node) for module in program.graph_module.modules() for node in module.graph.nodes):
            raise Unsupported(_RANDOM)
        try:
            graph, tensors = convert(program, refusal="it needs what the pool lacks: {}.")
        except Unsupported as error:
            raise Unsupported(f"{error} {_TRAINING}" if "train" in str(error) else str(error)) from None
        except Exception as error:
            raise Unsupported(f"it cannot be converted: {_first_line(error)}") from None
    used = [key for key in graph.constants.values() if isinstance(key, str)]
    positions = {key: int(key.removeprefix("weights.")) for key in used if key.startswith("weights.")}
    constants = {key: stored(tensors[key]) for key in used if key not in positions}
    return Exported(graph, inputs, positions, written, constants)


def _program(
    boundary: Boundary, arguments: Sequence[Any], weights: Collection[int], cloned: Sequence[int]
) -> tuple[Any, list[int], list[int]]:
    """With the arguments that are its inputs, and those that it writes to. It also returns the `cloned` ones."""
    inputs, written = sorted({*boundary.shapes, *boundary.numbers} - {*weights}), list[int]()

    def call(own: dict[int, Any], given: Sequence[Any]) -> tuple[Any, ...]:
        tensors = own | dict(zip(inputs, given))
        tensors |= {n: tensors[n].clone() for n in cloned}
        sizes = {n: tensors[position].shape[axis] for n, (position, axis) in boundary.axes.items()}
        versions = {n: tensor._version for n, tensor in tensors.items()}
        results = boundary.module(*map((tensors | sizes).get, range(len(arguments))))
        written[:] = [n for n, tensor in tensors.items() if tensor._version != versions[n]]
        return (*results, *[tensors[n] for n in cloned])

    module = _Caller(call, {n: _like(arguments[n]) for n in weights})
    numbers = {n: torch.empty((), dtype=dtype, device="cpu") for n, dtype in boundary.numbers.items()}
    examples = [numbers[n] if n in numbers else _like(arguments[n]) for n in inputs]
    shapes = [[Dim.AUTO if size is None else Dim.STATIC for size in boundary.shapes.get(n, ())] for n in inputs]
    try:
        program = torch.export.export(module, (examples,), dynamic_shapes=(shapes,), strict=False)
    except Exception as error:
        raise Unsupported(f"PyTorch cannot export it: {_first_line(error)}") from None
    return program, inputs, written


class _Caller(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, call: Callable[..., Any], weights: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self._call = call
        self.weights = torch.nn.ParameterDict({str(n): torch.nn.Parameter(x, False) for n, x in weights.items()})

    def forward(self, inputs: Sequence[Any]) -> Any:
        return self._call({int(key): weight for key, weight in self.weights.items()}, inputs)


def _draws(node: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    parameters = node.target._schema.arguments
    given = {x.name: x.default_value for x in parameters} | dict(zip([x.name for x in parameters], node.args))
    return all((given | dict(node.kwargs)).get(name, True) for name in _CHANCES)


def _like(tensor: torch.Tensor) -> torch.Tensor:
    """Its memory is never touched, so the system gives it none."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
