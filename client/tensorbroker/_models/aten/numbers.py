"""Python's arithmetic on sizes, for a graph's nodes and its guards.

A guard is a formula: a number, ("size", input, axis), or the name of a function here and then its operands.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensorbroker._models.graph import Graph
from tensorbroker_protocol.symbolic.symbols import present, real

Formula = Any
Shapes = Sequence[Sequence[Any]]

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and_": "and", "or_": "or"}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*_SIGNS, "abs", "lshift", "neg", "not_", "pos", "rshift", "xor")},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{name: partial(real, getattr(math, name)) for name in ("cos", "log2", "sin", "sqrt", "tan", "tanh")},
    "float": partial(real, float),
    "ite": lambda condition, first, second: first if condition else second,
    "max": max,
    "min": min,
    "round": round,
    "sum": sum,
}


def value(formula: Formula, shapes: Shapes) -> Any:
    if type(formula) is not tuple:
        return formula
    name, *operands = formula
    if name == "size":
        return shapes[operands[0]][operands[1]]
    values = (value(operand, shapes) for operand in operands)
    # An operand that is not needed would leave a needless guard in the trace.
    return all(values) if name == "and_" else any(values) if name == "or_" else FUNCTIONS[name](*values)


def broken(graph: Graph, shapes: Shapes) -> Formula | None:
    """The first guard that these shapes break."""
    for guard in graph.guards:
        try:
            holds = value(guard, shapes)
        except ZeroDivisionError:
            holds = False
        if not holds:
            return guard
    return None


def serving(graph: Graph, shapes: Shapes) -> Graph:
    """The graph or the variant for these inputs. In a trace, the comparisons become the trace's own guards."""
    for candidate in (graph, *graph.variants):
        if broken(candidate, shapes) is None:
            return candidate
    names = [port.name for port in graph.inputs]
    given = ", ".join(f"{name} of shape {tuple(map(present, shape))}" for name, shape in zip(names, shapes))
    nearest = [graph, *(variant for variant in graph.variants if _is_for(variant, shapes))][-1]
    raise ValueError(
        f"the model was given {given}, and its export holds only if {_text(broken(nearest, shapes), names)}. "
        "Either the module cannot take these sizes, or it takes another path for them than for its example. "
        "In that case, load it again with an example of such sizes."
    )


def _is_for(variant: Graph, shapes: Shapes) -> bool:
    pairs = [pair for port, shape in zip(variant.inputs, shapes) for pair in zip(port.shape or (), shape)]
    return all(type(fixed) is not int or fixed == present(size) for fixed, size in pairs)


def _text(formula: Formula, names: Sequence[str], is_inner: bool = False) -> str:
    if type(formula) is not tuple:
        return str(formula)
    name, *operands = formula
    if name == "size":
        return f"{names[operands[0]]}.shape[{operands[1]}]"
    if name not in _SIGNS:
        return f"{name.rstrip('_')}({', '.join(_text(operand, names) for operand in operands)})"
    text = f" {_SIGNS[name]} ".join(_text(operand, names, True) for operand in operands)
    return f"({text})" if is_inner else text
