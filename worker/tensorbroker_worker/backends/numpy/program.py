"""A subgraph as a list of NumPy calls, cut into slices that the scheduler can interleave."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from tensorbroker_protocol.errors import Cancelled, Error
from tensorbroker_protocol.ops.dtypes import DTYPES, Array
from tensorbroker_protocol.ops.graph import Graph, Node
from tensorbroker_worker.backends.interface import Executable, JobControl, Lane, Results, Wanted
from tensorbroker_worker.backends.numpy import costs
from tensorbroker_worker.backends.numpy.apart import Apart
from tensorbroker_worker.backends.numpy.chains import Chain, find_chains
from tensorbroker_worker.backends.numpy.correlations import Correlation, is_correlation, padded_signal
from tensorbroker_worker.backends.numpy.kernels import SIZED_OPS, Function, kernel, short_reducer
from tensorbroker_worker.backends.numpy.pieces import InPieces, advance
from tensorbroker_worker.backends.numpy.short_reductions import is_short
from tensorbroker_worker.backends.panels import with_panels
from tensorbroker_worker.backends.subgraph import NodeError, Subgraph

# Work is counted in elements touched.
_INLINE_COST = 300_000
_SLICE_COST = 4_000_000
_LONG_COST = 30_000_000
_SLICE_SECONDS = 0.004
# Below this size a fresh array costs less than checking whether an old one can be overwritten.
_OVERWRITE_BYTES = 2**18


class _Call(NamedTuple):
    node: int
    function: int  # its number
    operands: tuple[int, ...]
    dead: tuple[int, ...]  # values that nothing reads afterwards


class _Recipe(NamedTuple):
    """How a node's function is made, whatever the sizes."""

    members: tuple[int, ...]  # the node, or the chain that ends in it
    owns_first: bool
    takes_factors: bool  # a reduction that multiplies as it goes
    correlates: bool
    pads: bool  # a correlation that pads its signal as it goes
    copies: bool
    spare: int | None = None

    def function(self, nodes: Sequence[Node]) -> Function:
        if len(self.members) > 1:
            return Chain(nodes, self.members)
        node = nodes[self.members[0]]
        if self.correlates:
            return Correlation(nodes, self.members[0], self.pads)
        operands = [nodes[operand].spec for operand in node.operands]
        function = (
            short_reducer(node, operands[0]) if self.takes_factors else kernel(node, operands, self.owns_first)
        )
        if self.spare is not None:
            return _overwriting(function, self.spare)
        return (lambda base: function(base).copy()) if self.copies else function


class HostProgram(Executable):
    def __init__(self, subgraph: Subgraph) -> None:
        subgraph = with_panels(subgraph)
        graph, kinds = subgraph.graph, subgraph.kinds  # nodes of one kind share a function
        self._no_buffers = [None] * len(subgraph.outputs)
        nodes = graph.nodes
        self._inputs = subgraph.inputs
        self._outputs = list(zip(subgraph.outputs, _need_copies(subgraph)))
        self._scalars = [
            (index, DTYPES[nodes[index].spec.dtype], graph.scalar_offsets[index])
            for index in subgraph.members
            if nodes[index].op == "scalar"
        ]
        self._last_scalars: tuple[bytes | None, dict[int, Any]] = (None, {})
        reads = _reads(subgraph)
        chains = find_chains(nodes, reads, subgraph.outputs)
        for index, chain in chains.items():
            reads[index] = chain.leaves
            for member in chain.members[:-1]:
                del reads[member]
        deaths = _deaths(subgraph, reads)

        self._slices: list[list[_Call]] = [[]]
        self._long: dict[int, Node] = {}  # the nodes that have a slice to themselves
        self._apart: set[int] = set()  # those of them that a helper computes
        self._functions: list[Function] = []
        self._sized: dict[int, _Recipe] = {}  # the functions that hold sizes
        self._writers: dict[int, Function] = {}  # the outputs' functions that can fill a given array
        self._chain_outputs = {index: tuple(chains[index].members) for index in subgraph.outputs if index in chains}
        numbers: dict[Any, int] = {}
        self.peak_bytes = held = total = filled = 0
        for index, operands in reads.items():
            node = nodes[index]
            dead = deaths.get(index, [])
            recipe = _Recipe(
                tuple(chains[index].members) if index in chains else (index,),
                index in subgraph.reuses or any(x in dead and nodes[x].op != "view" for x in operands[:1]),
                takes_factors := node.op == "reduce" and operands != node.operands,
                takes_factors and is_correlation(nodes, index),
                takes_factors and operands != nodes[node.operands[0]].operands,
                node.op == "view" and index in subgraph.saved,
            )
            function = chains.get(index) or recipe.function(nodes)
            if isinstance(function, np.ufunc | Chain) and index in subgraph.outputs:
                self._writers[index] = function
            if (spare := _spare_operand(graph, index, function, dead)) is not None:
                function, recipe = _overwriting(function, spare), recipe._replace(spare=spare)
            key = index if kinds is None or index in chains or node.op == "panels" else (kinds[index], *recipe[1:])
            if numbers.setdefault(key, len(numbers)) == len(self._functions):
                if node.op in SIZED_OPS or index in chains or not node.spec.size:
                    self._sized[len(self._functions)] = recipe
                self._functions.append(function)
            owns = (
                node.op != "view" or index in subgraph.outputs or recipe.copies
            ) and index not in subgraph.reuses
            held += node.spec.nbytes if owns else 0
            is_plain = not (index in chains or index in subgraph.reuses or recipe.takes_factors)
            scratch = costs.scratch(nodes, index) if is_plain else 0
            self.peak_bytes = max(self.peak_bytes, held + scratch - (0 if spare is None else node.spec.nbytes))
            held -= sum(nodes[x].spec.nbytes for x in dead if nodes[x].op != "view" and x not in subgraph.reuses)
            members = recipe.members if owns else node.operands[1:]
            cost = costs.CALL_COST + costs.flattened(nodes, index) + sum(costs.cost(nodes, x) for x in members)
            if cost > _LONG_COST:
                self._long[index] = node
                if is_plain and costs.needs_process(nodes, index):
                    self._apart.add(index)
            if filled and filled + cost > _SLICE_COST:
                self._slices.append([])
                filled = 0
            filled += cost
            total += cost
            self._slices[-1].append(_Call(index, numbers[key], operands, tuple(dead)))
        self.lane = Lane.INLINE if total <= _INLINE_COST else Lane.HOST

    def resized(self, nodes: Sequence[Node]) -> "HostProgram":
        other = object.__new__(HostProgram)
        vars(other).update(vars(self))
        other._functions = self._functions.copy()
        for number, recipe in self._sized.items():
            other._functions[number] = recipe.function(nodes)
        other._long = {index: nodes[index] for index in self._long}
        other._writers = self._writers | {i: Chain(nodes, members) for i, members in self._chain_outputs.items()}
        return other

    async def run(self, job: JobControl, inputs: Sequence[Array], scalars: bytes, wanted: Wanted) -> Results:
        """An output may be computed straight into its array in `wanted.into`, which saves a copy."""
        if scalars != self._last_scalars[0]:
            numbers = {index: np.ndarray((), dtype, scalars, at) for index, dtype, at in self._scalars}
            self._last_scalars = (scalars, numbers)
        values = self._last_scalars[1].copy()
        values.update(zip(self._inputs, inputs))
        results: list[Array] = []
        functions = self._functions
        if self.lane is Lane.INLINE:
            await job.turn(Lane.INLINE)
            started = perf_counter()
            self._compute(self._slices[0], functions, values, results)
            job.charge(perf_counter() - started)
            return Results(results, self._no_buffers)
        into = wanted.into
        writers = {node: partial(self._writers[node], out=into[node]) for node in into if node in self._writers}
        numbered = {node: number for number, node in enumerate(writers, len(functions))}
        functions = [*functions, *writers.values()]
        left = deque(self._slices)

        def next_is_long() -> bool:
            return bool(left[0]) and left[0][0].node in self._long

        def next_is_long_copy() -> bool:
            return len(left) == 1 and any(is_view and index in self._long for index, is_view in self._outputs)

        def compute_next() -> bool | None:
            """None if a short slice follows."""
            calls = left.popleft()
            if writers:
                calls = [
                    call._replace(function=numbered[call.node]) if call.node in writers else call for call in calls
                ]
            self._compute(calls, functions, values, None if left else results)
            return not left or next_is_long() or next_is_long_copy() or None

        while left:
            if next_is_long():
                first = left.popleft()[0]
                await self._compute_long(job, first, values, into if first.node in writers else {})
                if not left:
                    left.append([])  # which gathers the results
            elif next_is_long_copy():
                await job.at_length("a copy", compute_next)
            else:
                await job.in_slices(compute_next)
        return Results(results, self._no_buffers)

    async def _compute_long(
        self, job: JobControl, call: _Call, values: dict[int, Any], into: Mapping[int, Array]
    ) -> None:
        index, node, out = call.node, self._long[call.node], into.get(call.node)
        function = self._functions[call.function] if out is None else self._writers[index]
        operands = [values[operand] for operand in call.operands]
        result: Any
        try:
            if index in self._apart:
                apart = Apart(node, job.has_host_rivals())
                result = await job.at_length(node.op, partial(apart.compute, *operands), apart.stop)
            elif isinstance(function, InPieces):
                pieces, seconds_before = function.pieces(*operands, out=out), job.seconds
                while (result := await job.in_slices(partial(advance, pieces, _SLICE_SECONDS))) is None:
                    job.check_op_time(node.op, job.seconds - seconds_before)
            else:
                function = function if out is None else partial(function, out=out)
                result = await job.at_length(node.op, partial(function, *operands))
        except Cancelled:
            raise
        except (IndexError, ValueError, Error) as error:
            raise NodeError(index, error) from None
        values[index] = result
        for value in call.dead:
            del values[value]

    def _compute(
        self, calls: list[_Call], functions: list[Function], values: dict[int, Any], results: list[Array] | None
    ) -> None:
        try:
            for index, number, operands, dead in calls:
                if len(operands) == 2:
                    values[index] = functions[number](values[operands[0]], values[operands[1]])
                else:
                    values[index] = functions[number](*[values[operand] for operand in operands])
                for value in dead:
                    del values[value]
        except (IndexError, ValueError) as error:
            raise NodeError(index, error) from None
        if results is not None:
            # A stored tensor never aliases another, whose shared memory its client may reuse.
            for index, is_view in self._outputs:
                results.append(np.array(values[index], order="C", copy=is_view or None))


def _need_copies(subgraph: Subgraph) -> list[bool]:
    """For each output. A view needs one, unless it is the first to show all of a temporary."""
    nodes, members, taken = subgraph.graph.nodes, set(subgraph.members), set(subgraph.outputs)
    found = []
    for index in subgraph.outputs:
        base = index
        while nodes[base].op == "view" and nodes[base].attrs.covers(nodes[nodes[base].operands[0]].spec.size):
            if (base := nodes[base].operands[0]) not in members:
                break
        is_temporary = base in members and nodes[base].op not in ("view", "scalar") and base not in subgraph.reuses
        is_spare = is_temporary and base not in taken
        taken.add(base)
        found.append(nodes[index].op == "view" and index not in subgraph.reuses and not is_spare)
    return found


def _reads(subgraph: Subgraph) -> dict[int, tuple[int, ...]]:
    """The nodes to compute, in order, with what each reads. Some reductions take over a product's factors."""
    nodes = subgraph.graph.nodes
    reads = {index: nodes[index].operands for index in subgraph.members if nodes[index].op != "scalar"}
    uses = Counter([*subgraph.outputs, *(operand for operands in reads.values() for operand in operands)])
    for index, operands in list(reads.items()):
        for source in operands[:1]:
            is_spare_product = source in reads and nodes[source].op == "multiply" and uses[source] == 1
            if is_spare_product and (is_short(nodes[index], nodes[source].spec) or is_correlation(nodes, index)):
                windows, taps = reads[index] = reads.pop(source)
                padded = padded_signal(nodes, index) if is_correlation(nodes, index) else None
                if padded is not None and padded in reads and uses[windows] == uses[padded] == 1:
                    del reads[windows]
                    reads[index] = (*reads.pop(padded), taps)
    return reads


def _deaths(subgraph: Subgraph, reads: dict[int, tuple[int, ...]]) -> dict[int, list[int]]:
    """For each node, the temporaries that it is the last to read. A view keeps its base alive."""
    nodes = subgraph.graph.nodes
    last_read: dict[int, int | None] = dict.fromkeys(subgraph.outputs)
    deaths: dict[int, list[int]] = {}
    for index in reversed(reads):
        end = last_read[index]
        if end is not None:
            deaths.setdefault(end, []).append(index)
        until = end if nodes[index].op == "view" else index
        for operand in reads[index]:
            known = last_read.get(operand, -1)
            last_read[operand] = None if known is None or until is None else max(known, until)
    return deaths


def _spare_operand(graph: Graph, index: int, function: Function, dead: list[int]) -> int | None:
    """The position of an operand whose memory can take the result."""
    node = graph.nodes[index]
    if not isinstance(function, np.ufunc) or node.op == "matmul" or node.spec.nbytes < _OVERWRITE_BYTES:
        return None
    for position, operand in enumerate(node.operands):
        if operand in dead and graph.nodes[operand].spec == node.spec and graph.nodes[operand].op != "view":
            return position
    return None


def _overwriting(function: Function, position: int) -> Function:
    return lambda *operands: function(*operands, out=operands[position])
