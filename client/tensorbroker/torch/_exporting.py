"""Exports a module, for all the sizes that its caller has freed.

By default, PyTorch takes a free size to be at least 2, so a branch on `batch == 1` would leave no guard. Here it
takes it to be at least 1, and many layers then leave a guard against 1. So a size of 1 that the guards refuse, and
a size of 0, each get an export of their own.
"""

import logging
import operator
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, combinations, islice
from typing import Any
from unittest import mock

import torch
from torch.export import Dim
from torch.fx.experimental import _config as shape_settings

from tensorbroker._models.aten.numbers import Formula, broken, value
from tensorbroker._models.graph import Graph, Port
from tensorbroker.torch._convert import Converted, Own, convert
from tensorbroker.torch._examples import Example, example_of
from tensorbroker.torch._ops import FreeSizes
from tensorbroker_protocol.errors import Unsupported

_MOST_TRIES = 15  # every set of four sizes
_FIXED = re.compile(r"\['([^']+)'\]\.size\(\)\[(\d+)\] as dynamic but your code specialized")
_REMEDY = "Check that it runs on example_inputs, and that torch.export.export takes it."


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Takes the example's tensors by name. PyTorch cannot free the sizes of a module that is given `**kwargs`."""

    def __init__(self, module: torch.nn.Module, example: Example) -> None:
        super().__init__()
        self.module, self.arguments = module, example.arguments

    def forward(self, inputs: dict[str, Any]) -> Any:
        positional, named = self.arguments(inputs)
        return self.module(*positional, **named)


def exported(module: torch.nn.Module, example_inputs: Any, dynamic_shapes: Any) -> Converted:
    example = example_of(module, example_inputs, dynamic_shapes)
    with _evaluating(module):
        graph, weights = _export(module, example)
        graph = graph._replace(variants=tuple(_variants(module, example, graph, weights)))
    return Converted(_with_names(graph, example), weights)


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        with (
            torch.no_grad(),
            shape_settings.patch(backed_size_oblivious=True),
            # PyTorch 2.11 tests a remainder when it rounds a pool's size down, which guards the size's parity.
            mock.patch("torch._meta_registrations.div_rtn", operator.floordiv, create=True),
            warnings.catch_warnings(),
        ):
            # PyTorch's recurrent layers keep a list of their weights, which its export warns of.
            warnings.filterwarnings("ignore", "The tensor attributes? .*_flat_weights")
            module.eval()
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _export(module: torch.nn.Module, example: Example, known: Mapping[str, Any] = {}) -> Converted:
    shapes = {name: {axis: _hint(dim) for axis, dim in axes.items()} for name, axes in example.freed.items()}
    try:
        with FreeSizes():
            flat = _Flat(module, example)
            program = torch.export.export(flat, (example.tensors,), dynamic_shapes=(shapes,), strict=False)
    except Exception as error:
        raise Unsupported(f"PyTorch cannot export this {type(module).__name__}: {_explained(error)}") from error
    return convert(program, Own(list(example.tensors), "module.", known))


def _explained(error: Exception) -> str:
    first, _, rest = str(error).strip().partition("\n")
    if "transformers.cache_utils" in first:
        return "it returns a cache. Add use_cache=False to example_inputs, or load it with tb.transformers.load."
    if "data-dependent" in first:
        return f"{first.rstrip('.')}. Python branches on a tensor's value there: use torch.where or torch.cond."
    if fixed := [f"{name}.shape[{axis}]" for name, axis in _FIXED.findall(rest)]:
        return (
            f"it takes {', '.join(fixed)} to be fixed, as a weight's shape, a Python loop or int() does. "
            "Leave that size out of dynamic_shapes."
        )
    return f"{first.rstrip('.')}. {_REMEDY}"


def _hint(dim: Any) -> Any:
    """PyTorch refuses a named `Dim` if any guard narrows it. Here the guards are kept, and checked at each call."""
    if isinstance(dim, Dim):
        return Dim.DYNAMIC(min=int(dim.min), max=int(dim.max) if dim.max < 2**63 else None)
    return Dim.DYNAMIC if isinstance(dim, str) else dim


def _variants(module: torch.nn.Module, example: Example, graph: Graph, weights: dict[str, Any]) -> list[Graph]:
    """It adds their weights to the others."""
    axes: dict[str, list[Formula]] = {}
    for n, port in enumerate(graph.inputs):
        for axis, label in enumerate(port.shape or ()):
            if isinstance(label, str):
                axes.setdefault(label, []).append(("size", n, axis))
    bounds = [guard for guard in graph.guards if guard[0] in ("ge", "le") and type(guard[2]) is int]
    large = {place for kind, place, bound in bounds if kind == "ge" and bound > 2}
    groups = [places for places in axes.values() if large.isdisjoint(places)]
    ones = ([*chain(*chosen)] for count in range(len(groups)) for chosen in combinations(groups, count + 1))
    variants = list[Graph]()
    for size, places in [*((1, places) for places in islice(ones, _MOST_TRIES)), *((0, x) for x in groups)]:
        small = example.fixed([(graph.inputs[n].name, axis) for _, n, axis in places], size)
        shapes = [tensor.shape for tensor in small.tensors.values()]
        if any(broken(known, shapes) is None for known in (graph, *variants)):
            continue
        try:
            with _quiet():
                variant, own = _export(module, small, weights)
        except Unsupported:  # so a call of such sizes gets the error of the guard that it breaks
            continue
        if [port.name for port in variant.outputs] == [port.name for port in graph.outputs]:
            sizes = {x: value(x, [port.shape or () for port in variant.inputs]) for x in chain(*axes.values())}
            guards = [("eq", place, size) for place, size in sizes.items() if type(size) is int]
            guards += [guard for guard in bounds if guard[0] == "le"]
            variants.append(variant._replace(guards=(*guards, *variant.guards)))
            weights |= own
    return variants


@contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch logs a traceback for an op that fails in an export, as many do for an empty tensor."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):  # the first export has given them
            yield
    finally:
        logger.disabled = was_disabled


def _with_names(graph: Graph, example: Example) -> Graph:
    """The ports' sizes take the names that the caller gave them."""
    names: dict[Any, str] = {}
    for port in graph.inputs:
        for axis, dim in example.freed[port.name].items():
            if isinstance(label := (port.shape or ())[axis], str) and isinstance(dim, str | Dim):
                names.setdefault(label, getattr(dim, "__name__", dim))

    def named(ports: Sequence[Port], others_keep_theirs: bool) -> tuple[Port, ...]:
        def size(label: Any) -> Any:
            return names.get(label, label if type(label) is int or others_keep_theirs else None)

        return tuple([port._replace(shape=tuple(map(size, port.shape or ()))) for port in ports])

    return graph._replace(inputs=named(graph.inputs, True), outputs=named(graph.outputs, False))
