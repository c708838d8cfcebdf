"""What an export has assumed of its inputs' sizes, as the formulas of `_models/aten/numbers.py`."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import sympy
import torch

from tensorbroker._models.aten.numbers import Formula
from tensorbroker_protocol.errors import Unsupported

# By the names of SymPy's classes, and of those that PyTorch adds.
_FUNCTIONS = {
    **{"Add": "add", "Mul": "mul", "Max": "max", "Min": "min", "And": "and_", "Or": "or_", "Not": "not_"},
    **{"Equality": "eq", "Unequality": "ne", "StrictLessThan": "lt", "LessThan": "le"},
    **{"StrictGreaterThan": "gt", "GreaterThan": "ge", "Abs": "abs", "ToFloat": "float", "Identity": "pos"},
    **dict.fromkeys(["FloorDiv", "CleanDiv"], "floordiv"),
    **dict.fromkeys(["Mod", "PythonMod"], "mod"),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], "pow"),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], "truediv"),
    **dict.fromkeys(["floor", "FloorToInt"], "floor"),
    **dict.fromkeys(["ceiling", "CeilToInt"], "ceil"),
    **dict.fromkeys(["TruncToInt", "TruncToFloat"], "trunc"),
    **dict.fromkeys(["RoundToInt", "RoundDecimal"], "round"),
    **{f"OpaqueUnaryFn_{name}": name for name in ("cos", "log2", "sin", "sqrt", "tan", "tanh")},
}
# By default, PyTorch takes each free size to be at least 2, and then lets 0 and 1 pass all the same.
_ASSUMED_LEAST = 2


def guard_squeezed(shape: Sequence[Any], dims: Any = None) -> None:
    """PyTorch keeps a free axis in a squeeze, and leaves no guard, though Python may go on to read the shape."""
    chosen = range(len(shape)) if dims is None or not shape else dims if isinstance(dims, Sequence) else [dims]
    for dim in chosen:
        bool(shape[dim] == 1)


def guards_of(program: Any, shapes: Sequence[Sequence[Any]], is_exact: bool) -> tuple[Formula, ...]:
    """`shapes` are the inputs', with PyTorch's symbols. A program `is_exact` if it took no size to be 2 or more."""
    axes = {("size", n, axis): size for n, shape in enumerate(shapes) for axis, size in enumerate(shape)}
    free = {place: size.node for place, size in axes.items() if isinstance(size, torch.SymInt)}
    if not free:
        return ()
    environment = next(iter(free.values())).shape_env
    symbols: dict[Any, Formula] = {}
    for place, node in sorted(free.items(), key=lambda item: not item[1].expr.is_Symbol):
        if len(unknown := node.expr.free_symbols - symbols.keys()) == 1:
            (symbol,) = unknown
            step, offset = node.expr.coeff(symbol), node.expr.subs(symbol, 0)
            if step.is_Integer and step and offset.is_Integer:
                solved = ("floordiv", ("sub", place, int(offset)), int(step))
                symbols[symbol] = place if node.expr == symbol else solved
    guards = [("eq", place, own) for place, node in free.items() if (own := _formula(node.expr, symbols)) != place]
    for symbol, formula in symbols.items():
        bounds = program.range_constraints.get(symbol) or environment.var_to_range[symbol]
        if is_exact or bounds.lower > _ASSUMED_LEAST:
            guards.append(("ge", formula, int(max(bounds.lower, 1))))  # PyTorch's symbols are positive
        if isinstance(bounds.upper, sympy.Integer):
            guards.append(("le", formula, int(bounds.upper)))
    # A guard on a size that depends on data is a check among the graph's nodes.
    conditions = [environment.replace(guard.expr) for guard in environment.guards]
    guards += [_formula(x, symbols) for x in conditions if x.free_symbols and x.free_symbols <= symbols.keys()]
    return tuple(sorted(dict.fromkeys(guards), key=lambda guard: len(str(guard))))  # an error names the plainest


def _formula(expression: Any, symbols: dict[Any, Formula]) -> Formula:
    if expression in symbols:
        return symbols[expression]
    if expression in (sympy.true, sympy.false):
        return bool(expression)
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    for whole, part in (expression.args, expression.args[::-1]) if expression.is_Equality else ():
        if type(part).__name__ == "Min" and len(part.args) == 2 and whole in part.args:  # as a slice leaves it
            return "le", _formula(whole, symbols), _formula(part.args[part.args[0] == whole], symbols)
    if (name := _FUNCTIONS.get(type(expression).__name__)) is None:
        raise Unsupported(
            f"the export makes an assumption about sizes that cannot be checked here: {expression}. "
            "Leave those sizes out of dynamic_shapes."
        )
    operands = [_formula(operand, symbols) for operand in expression.args]
    return reduce(lambda a, b: (name, a, b), operands) if len(operands) > 1 else (name, *operands)
