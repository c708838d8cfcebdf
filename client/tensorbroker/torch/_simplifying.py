"""PyTorch's own ways to leave a program with no writes, and to spell out an op that the table lacks."""

import operator
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from tensorbroker._models.aten.ops import TABLE

# They change no value. The graph's own dtypes and guards say what they check.
IGNORED = (
    *("aten._assert_tensor_metadata", "aten.sym_constrain_range", "aten.sym_constrain_range_for_size"),
    *("profiler._record_function_enter_new", "profiler._record_function_exit._RecordFunction"),
)
# For integers, their decompositions round otherwise than their kernels do.
_ONLY_FOR_FLOATS = ("aten.linspace.", "aten.logspace")
_WITHOUT_GRADIENTS = "higher_order.wrap_with_set_grad_enabled"
_WITH_AUTOCAST = "higher_order.wrap_with_autocast"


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
    return name == _WITHOUT_GRADIENTS or (name == _WITH_AUTOCAST and not node.args[2])


def is_known(node: Any) -> bool:
    name = name_of(node.target)
    return name in TABLE or name in IGNORED or node.target is operator.getitem or is_wrapper(node)


def _writes(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def _calls(root: Any) -> Iterator[Any]:
    for module in root.modules():
        yield from (node for node in module.graph.nodes if node.op == "call_function")


def functional(program: Any) -> Any:
    """With no op that writes, and with autocast's casts spelt out. That takes longer than the export did."""

    def needs_it(node: Any) -> bool:
        return not is_known(node) and (_writes(node.target) or name_of(node.target) == _WITH_AUTOCAST)

    if not any(map(needs_it, _calls(program.graph_module))):
        return program
    mode = torch._guards.detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    # The guards of this pass only tell views from copies. One would refuse BERT's longest text, for which a slice
    # of its positions is contiguous.
    with warnings.catch_warnings(), mode.shape_env.suppress_guards() if mode and mode.shape_env else nullcontext():
        warnings.simplefilter("ignore", FutureWarning)  # about PyTorch's use of its own interfaces
        return program.run_decompositions({})


@cache
def _decompositions() -> dict[Any, Any]:
    every = {**torch._decomp.decomposition_table, **dict(torch.export.default_decompositions().items())}
    return {target: how for target, how in every.items() if name_of(target) not in TABLE and not _writes(target)}


def decomposed(node: Any) -> tuple[Any, list[Any]] | None:
    """A graph of the table's ops that does what this node does, and the nodes that are its inputs.

    It is traced with the export's own symbols, so what it assumes of sizes joins the program's guards.
    """
    leaves, nesting = pytree.tree_flatten((node.args, node.kwargs))
    inputs = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, torch.fx.Node)))

    def call(*values: Any) -> Any:
        given = dict(zip(inputs, values))
        filled = [given[leaf] if isinstance(leaf, torch.fx.Node) else leaf for leaf in leaves]
        positional, named = pytree.tree_unflatten(filled, nesting)
        return node.target(*positional, **named)

    if not isinstance(node.target, torch._ops.OpOverload):
        return None
    if name_of(node.target).startswith(_ONLY_FOR_FLOATS) and not node.meta["val"].is_floating_point():
        return None
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the export has given them already
            examples = [source.meta["val"] for source in inputs]
            module = make_fx(call, _decompositions(), tracing_mode="symbolic")(*examples)
            if any(_writes(inner.target) for inner in _calls(module)):
                module = make_fx(torch.func.functionalize(module), _decompositions(), "symbolic")(*examples)
    except Exception:  # a decomposition may raise anything for a case that it lacks, and the op is then missing
        return None
    module.graph.eliminate_dead_code()
    return (module.graph, inputs) if all(map(is_known, _calls(module))) else None
