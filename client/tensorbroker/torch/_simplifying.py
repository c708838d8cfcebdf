"""Leaves an exported program with no writes, and with no op that the table lacks and PyTorch can spell out."""

import operator
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from tensorbroker._models.aten.ops import TABLE

# They change no value. The graph's own dtypes and guards say what they check.
IGNORED = ("aten._assert_tensor_metadata", "aten.sym_constrain_range", "aten.sym_constrain_range_for_size")
WITHOUT_GRADIENTS = "higher_order.wrap_with_set_grad_enabled"
WITH_AUTOCAST = "higher_order.wrap_with_autocast"


def name_of(target: Any) -> str:
    """As the table has it."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target).removesuffix(".default")
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    name = getattr(target, "__name__", str(target)).removeprefix("_").removeprefix("sym_")
    return "number." + {"not": "not_", "int": "trunc"}.get(name, name)


def is_wrapper(node: Any) -> bool:
    """Does it only call a subgraph?"""
    name = name_of(node.target)
    return name == WITHOUT_GRADIENTS or (name == WITH_AUTOCAST and not node.args[2])


def calls(program: Any) -> Iterator[Any]:
    for module in program.graph_module.modules():
        yield from (node for node in module.graph.nodes if node.op == "call_function")


def simplified(program: Any) -> Any:
    """The program itself if the table has all of its ops, since decomposing takes longer than the export did."""
    if all(map(_is_known, calls(program))):
        return program
    table = torch.export.default_decompositions()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # about PyTorch's use of its own interfaces
        return program.run_decompositions({op: how for op, how in table.items() if name_of(op) not in TABLE})


def _is_known(node: Any) -> bool:
    name = name_of(node.target)
    return name in TABLE or name in IGNORED or node.target is operator.getitem or is_wrapper(node)
