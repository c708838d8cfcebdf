"""What crosses between this process and the pool when one of dynamo's graphs runs.

Such a graph takes weights, tensors, sizes and numbers alike. It may return sizes, and tensors that share memory
with its inputs or with one another. The pool takes and gives only values, so the rest is worked out here.
"""

import copy
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import sympy
import torch
from torch._dynamo.source import ChainedSource, LocalSource
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._pytree import tree_leaves

from tensorbroker.torch._backend.fused import SPELT_OUT
from tensorbroker_protocol.errors import Unsupported

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
_GRADIENTS = (
    "it needs gradients, which the pool does not give to PyTorch. If it is not being trained, call it under "
    "`with torch.no_grad():`, or freeze its module with `.requires_grad_(False)`."
)


class Axis(NamedTuple):
    """An argument that is a size of another."""

    position: int
    axis: int


class Fetched(NamedTuple):
    """A value that the pool gives. A tensor's axes come in the order in which PyTorch would store them."""

    dtype: torch.dtype | None  # a number has none
    axes: tuple[int, ...] | None = None  # what puts them back


class Result(NamedTuple):
    """It is an argument or a fetched value, or a view of either, or else a number that the sizes give."""

    source: int | None  # among the arguments and then the fetched values
    formulas: tuple[Any, ...] | None = None  # a view's offset, sizes and strides; or the number alone
    kind: type = int


class Boundary:
    """`module` takes the graph's arguments, and gives what `fetched` describes. Raises Unsupported."""

    def __init__(self, original: Any, examples: Sequence[Any]) -> None:
        graph = copy.deepcopy(original.graph)
        places = graph.find_nodes(op="placeholder")
        self._fakes = fakes = list(map(_fake, places))
        results = list(graph.output_node().args[0])
        _check(examples, fakes, [_fake(node) for node in results])
        floats = {n: place for n, place in enumerate(places) if _is_float(place)}
        self._symbols = {x.node.expr: n for n, x in enumerate(fakes) if isinstance(x, _SYMBOLS)}
        self._symbols |= {_fake(user).node.expr: n for n, place in floats.items() for user in place.users}
        self._symbols = {symbol: n for symbol, n in self._symbols.items() if symbol.is_Symbol}
        self._evaluated = lru_cache(256)(self._evaluate)

        self.fetched: list[Fetched] = []
        self._nodes: list[Any] = []  # which give those
        self._results = [self._result(graph, node, results) for node in results]
        self._has_formulas = any(result.formulas for result in self._results)
        graph.output_node().args = (tuple(self._nodes),)
        switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        self._grad_mode = switches[-1].args[0] if switches else None  # in which the graph leaves its caller
        for node in reversed(graph.nodes):
            is_unused_number = node.op != "placeholder" and not node.users and isinstance(_fake(node), _SYMBOLS)
            if is_unused_number or node in switches:
                graph.erase_node(node)

        self.axes: dict[int, Axis] = {}
        self.numbers: dict[int, torch.dtype] = {}  # those that travel as tensors of no axes
        self.shapes: dict[int, tuple[int | None, ...]] = {}  # of the tensors, with None for a size that varies
        for position, (place, fake) in enumerate(zip(places, fakes)):
            if isinstance(fake, _SYMBOLS) or position in floats:
                self._add_number(position, place, list(place.users) if position in floats else [place])
        for position, fake in enumerate(fakes):
            if isinstance(fake, torch.Tensor) and position not in floats:
                sizes = map(_formula, fake.shape)
                self.shapes[position] = tuple([int(size) if size.is_number else None for size in sizes])
        self.weights = [n for n, shape in self.shapes.items() if None not in shape and _lasts(places[n])]
        for node in graph.nodes:
            if node.op == "call_function":
                node.target = SPELT_OUT.get(node.target, node.target)
        self.module = torch.fx.GraphModule(original, graph)
        # Fake tensors keep all of dynamo's tracing alive.
        del self._fakes, self._nodes
        for node in graph.nodes:
            node.meta = {}

    def results(self, arguments: Sequence[Any], fetched: Sequence[Any]) -> list[Any]:
        """What the graph returns."""
        if self._grad_mode is not None:
            torch.set_grad_enabled(self._grad_mode)
        count, results = len(arguments), list[Any]()
        numbers = [arguments[n] for n in self._symbols.values()] if self._has_formulas else []
        values = self._evaluated(*[x.item() if isinstance(x, torch.Tensor) else x for x in numbers])
        for (source, formulas, _), value in zip(self._results, values):
            if source is None:
                results.append(value[0])
                continue
            base = arguments[source] if source < count else fetched[source - count]
            if formulas is not None:
                middle = 1 + len(value) // 2
                base = base.detach().as_strided(value[1:middle], value[middle:], base.storage_offset() + value[0])
            results.append(base)
        return results

    def _evaluate(self, *numbers: Any) -> list[list[Any]]:
        known = dict(zip(self._symbols, map(sympy.sympify, numbers)))
        return [[kind(x.xreplace(known)) for x in formulas or ()] for _, formulas, kind in self._results]

    def _result(self, graph: Any, node: Any, results: Sequence[Any]) -> Result:
        fake = _fake(node)
        if type(fake) in (int, float, bool) or (isinstance(fake, _SYMBOLS) and self._knows(_formula(fake))):
            return Result(None, (_formula(fake),), _TYPES.get(type(fake), type(fake)))
        if isinstance(fake, _SYMBOLS):
            return Result(self._fetch(graph, node))
        if not isinstance(fake, torch.Tensor):
            raise Unsupported(f"it gives a {type(fake).__name__}, and the pool gives only tensors and numbers.")
        for position, given in enumerate(self._fakes):
            if given is fake:
                return Result(position)
        # Arguments may overlap in one call and not in the next, so it is the graph that says whose view this is.
        if (base := _base(node, fake)).op == "placeholder":
            return Result(graph.find_nodes(op="placeholder").index(base), self._view(fake, _fake(base)))
        if not any(_overlap(other, fake) and other is not fake for other in map(_fake, results)):
            return Result(self._fetch(graph, next(other for other in results if _fake(other) is fake)))
        # Results that share memory are views of the tensor for which it was made.
        if not _fills_its_memory(_fake(base)):
            raise Unsupported("its results share memory in a way that cannot be made again from their values.")
        return Result(self._fetch(graph, base), None if _fake(base) is fake else self._view(fake, _fake(base)))

    def _fetch(self, graph: Any, node: Any) -> int:
        if "fetched" not in node.meta:
            fake, value, axes = _fake(node), node, None
            if isinstance(fake, torch.Tensor) and (order := _stored_order(fake)) != sorted(order):
                with graph.inserting_before(graph.output_node()):
                    value = graph.call_method("permute", (node, order))
                axes = tuple(map(order.index, range(len(order))))
            node.meta["fetched"] = len(self._fakes) + len(self._nodes)
            self._nodes.append(value)
            self.fetched.append(Fetched(getattr(fake, "dtype", None), axes))
        return int(node.meta["fetched"])

    def _view(self, view: Any, base: Any) -> tuple[Any, ...]:
        offset = _formula(view.storage_offset()) - _formula(base.storage_offset())
        formulas = (offset, *map(_formula, (*view.shape, *view.stride())))
        is_plain = (view.dtype, view.is_conj(), view.is_neg()) == (base.dtype, base.is_conj(), base.is_neg())
        if not is_plain or not all(map(self._knows, formulas)):
            raise Unsupported("it gives a view of another tensor that sizes and strides alone do not describe.")
        return formulas

    def _knows(self, formula: Any) -> bool:
        return bool(formula.free_symbols <= self._symbols.keys())

    def _add_number(self, position: int, place: Any, readings: list[Any]) -> None:
        """`readings` are the nodes that stand for its value."""
        if not (users := [(user, reading) for reading in readings for user in reading.users]):
            return
        number = _fake(readings[0])
        for other, fake in enumerate(self._fakes):
            for axis, size in enumerate(fake.shape if isinstance(fake, torch.Tensor) else ()):
                if isinstance(size, torch.SymInt) and size.node.expr == number.node.expr:
                    self.axes[position] = Axis(other, axis)
                    return
        operands = [_other_operand(user, reading) for user, reading in users]
        if all(operand is not None for operand in operands) and not number.node.expr.is_number:
            is_wide = any(operand.dtype == torch.float64 for operand in operands)
            self.numbers[position], value = torch.float64 if is_wide else torch.float32, place
        else:
            value = guard_scalar(number)  # so dynamo traces again for another value
        for reading in readings:
            if reading is not value:
                reading.replace_all_uses_with(value)
            if reading is not place:
                place.graph.erase_node(reading)


def _check(examples: Sequence[Any], arguments: Sequence[Any], results: Sequence[Any]) -> None:
    for example in examples:
        if isinstance(example, torch.Tensor) and not example.is_cpu:
            raise Unsupported(
                f"it is given a tensor on {example.device}, and the pool takes tensors on the CPU. "
                'Leave the module and its inputs there, as with device="cpu".'
            )
        is_plain = type(example) in (torch.Tensor, torch.nn.Parameter) and example.layout == torch.strided
        if not isinstance(example, _SYMBOLS) and (not is_plain or example.is_quantized or example.is_nested):
            raise Unsupported(f"it is given a {type(example).__name__} that is no plain, dense tensor or number.")
    for fake in [fake for fake in results if isinstance(fake, torch.Tensor)]:
        if not fake.is_cpu:
            raise Unsupported(f"it gives a tensor on {fake.device}, and the pool gives tensors on the CPU.")
        # Even with gradients off, a view of a parameter says that it requires them.
        is_plain_view = fake.grad_fn is None and any(_overlap(fake, x) for x in arguments)
        if fake.requires_grad and not is_plain_view and not any(fake is x for x in arguments):
            raise Unsupported(_GRADIENTS)
    for example, fake in zip(examples, arguments):
        has_history = isinstance(fake, torch.Tensor) and fake.grad_fn is not None
        if has_history and (example.is_inference() or fake._version != example._version):
            raise Unsupported(_GRADIENTS)  # of what it writes to an argument


def _fake(node: Any) -> Any:
    """The fake tensor or the symbol that it had in dynamo's trace."""
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else node


def _formula(number: Any) -> Any:
    """Comparing symbols themselves would add guards."""
    return number.node.expr if isinstance(number, _SYMBOLS) else sympy.sympify(number)


def _is_float(place: Any) -> bool:
    """Dynamo passes a float that has changed between calls as a tensor."""
    values = [_fake(user) if user.target == "item" else None for user in place.users]
    is_wrapped = getattr(place.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return bool(is_wrapped) and all(isinstance(x, torch.SymFloat) and x.node.has_hint() for x in values)


def _other_operand(user: Any, number: Any) -> Any:
    """The tensor that a number is combined with, if a tensor of no axes would do the same in the number's place."""
    others = [_fake(x) for x in user.args if x is not number]
    fits = user.target in _ARITHMETIC and len(others) == 1 and isinstance(others[0], torch.Tensor)
    return others[0] if fits and others[0].ndim and others[0].is_floating_point() else None


def _lasts(place: Any) -> bool:
    """Is it a module's tensor, a global or a closure's, and so likely the same at the next call?"""
    # The memory of a lazy conjugate or negative does not hold its values.
    if (argument := place.meta["grapharg"]).pass_arg_as_tensor or _fake(place).is_conj() or _fake(place).is_neg():
        return False
    root = argument.source.get_base() if isinstance(argument.source, ChainedSource) else argument.source
    is_local = isinstance(root, LocalSource) and (root.is_input or not root.is_derefed_cell_contents)
    return bool(not is_local or isinstance(_fake(place), torch.nn.Parameter) or place.meta.get("tensor_dict"))


def _overlap(first: Any, second: Any) -> bool:
    are_tensors = all(isinstance(x, torch.Tensor) and x.layout == torch.strided for x in (first, second))
    return are_tensors and torch._C._is_alias_of(first, second)


def _base(node: Any, fake: Any) -> Any:
    """The earliest node that gives one tensor with this one's memory, among those that it is made from."""
    base = node
    while node is not None:
        base = node if isinstance(_fake(node), torch.Tensor) else base
        sources = (x for x in node.all_input_nodes if any(_overlap(y, fake) for y in tree_leaves(_fake(x))))
        node = next(sources, None)
    return base


def _hint(number: Any) -> int | None:
    """Its value in the call that was traced. One that depends on data has none."""
    return number.node.hint if isinstance(number, torch.SymInt) else number  # type: ignore[no-any-return]


def _stored_order(fake: Any) -> list[int]:
    """The axes, from the one with the longest stride. Those whose stride says nothing stay where they are."""
    strides, order = list(map(_hint, fake.stride())), list(range(fake.ndim))
    if None not in strides:
        movable = [axis for axis in order if strides[axis] and _hint(fake.shape[axis]) != 1]
        for place, axis in zip(movable, sorted(movable, key=lambda axis: -(strides[axis] or 0))):
            order[place] = axis
    return order


def _fills_its_memory(fake: Any) -> bool:
    step: int | None = 1
    for axis in reversed(_stored_order(fake)):
        if (size := _hint(fake.shape[axis])) is None or step is None:
            return False
        step = step * size if size == 1 or _hint(fake.stride(axis)) == step else None
    return step is not None and step * fake.element_size() == _hint(fake.untyped_storage().nbytes())
