"""Programs, which all clients that send the same structure share, and what each is at given sizes."""

import contextlib
import weakref
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property
from operator import le
from typing import Any, TypeVar

from msgspec import Struct

from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.errors import ProtocolError
from tensorbroker_protocol.ops.dtypes import scalar_width
from tensorbroker_protocol.ops.graph import Entry, Graph, Node, Template, parse_template
from tensorbroker_protocol.symbolic.polynomials import TooComplex
from tensorbroker_protocol.symbolic.symbols import LEAST, MOST
from tensorbroker_worker.backends.interface import Lane
from tensorbroker_worker.backends.subgraph import SMALL_NODES
from tensorbroker_worker.compiler import costs, writes
from tensorbroker_worker.compiler.packing.rewrite import Attempt, Packing
from tensorbroker_worker.compiler.variants import Outline, Variant, outline
from tensorbroker_worker.loop.tasks import Signal
from tensorbroker_worker.scheduling.memory import Memory

T = TypeVar("T")

_BYTES_PER_NODE = 12
_MAX_VARIANTS = 32
_MAX_SIZES = 1024
MAX_PADDED_ELEMENTS = 2**31 - 1  # masks and indices are int32
_BUCKETS_TRIED = 4
# Sizes that come this often in a row, or that are the only ones yet, get a plan with no padding.
_STEADY_REPEATS = 32
# A run's temporaries are estimated as this many times its largest value.
_TEMPORARIES = 3
_NO_BUCKET = "the program's checks on its sizes pass at no bucket"
_TOO_VARIED = "the program's sizes are too varied, or their formulas too long, to be padded"


def next_bucket_size(size: int) -> int:
    """There are four for each doubling. Past 8 they are multiples of 4, since kernels read four at a time."""
    step = max(2 if size <= 8 else 4, 1 << max(0, (size - 1).bit_length() - 3))
    return -(-size // step) * step


def next_step(count: int, per_doubling: int) -> int:
    """Rounded up to one of so many even steps in each doubling, which is a power of two."""
    step = 1 << max(0, (count - 1).bit_length() - per_doubling.bit_length())
    return -(-count // step) * step


def next_power(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Extent(Struct):
    """What a call adds to a batch of packed tokens."""

    tokens: int
    texts: int
    length: int
    load: float  # as a part of a full batch
    may_pack: bool


class SizedProgram:
    """A program at given sizes, which its checks have passed."""

    def __init__(self, program: "Program", sizes: tuple[int, ...], variant: Variant | None, known: Outline) -> None:
        self.sizes = sizes
        self.variant = variant
        self.outline = known
        self.inputs, self.outputs, self.scalar_bytes = known.inputs, known.outputs, known.scalar_bytes
        self.output_bytes = [spec.nbytes for spec in known.outputs]
        self.result_bytes = sum(self.output_bytes)
        self.footprint = self.result_bytes + _TEMPORARIES * max(known.node_bytes, default=0)
        self.extent: Extent | None = None  # once a call of these sizes has been packed
        self.resized: dict[Any, Any] = {}  # host plans, by their family
        self._program = weakref.proxy(program)

    @cached_property
    def seconds(self) -> tuple[float, float]:
        """The estimated fixed cost of a run, and what each caller adds to that."""
        return self._program.speed.once(self.outline.work), self._program.speed.each(self.outline.work)

    @cached_property
    def input_bytes(self) -> list[int]:
        sizes: list[int] = self._program.bytes_of(self.inputs)
        return sizes

    @cached_property
    def input_counts(self) -> list[int]:
        return [spec.size for spec in self.inputs]

    @cached_property
    def true_sizes(self) -> bytes:
        return array("I", [size % 2**32 for size in self.outline.true_sizes]).tobytes()

    @cached_property
    def bucket(self) -> "SizedProgram | None":
        """The program at the sizes that this one is padded to."""
        if self.variant is None or self.variant.padded is None:
            return None
        rounded, highs = list(map(next_bucket_size, self.sizes)), self.variant.guards.highs
        for _ in range(_BUCKETS_TRIED):
            for extra in (0, 1):  # a program may insist on odd sizes
                bucket = self._at(tuple([min(size + extra, high) for size, high in zip(rounded, highs)]))
                if bucket is not None and bucket.covers(self):
                    return bucket
            rounded = [next_bucket_size(size + 1) for size in rounded]
        return None

    @property
    def obstacle(self) -> str:
        """Why it has no bucket."""
        return _TOO_VARIED if self.variant is None else self.variant.obstacle or _NO_BUCKET

    def covers(self, other: "SizedProgram") -> bool:
        """Can the other be padded to this one?"""
        return (
            self.variant is other.variant
            and all(map(le, other.sizes, self.sizes))
            and all(map(le, other.outline.shrinking, self.outline.shrinking))
        )

    def join(self, other: "SizedProgram") -> "SizedProgram | None":
        """A bucket that covers two."""
        if other.covers(self):
            return other
        whole = self._at(tuple(map(max, self.sizes, other.sizes)))
        return whole if whole is not None and whole.covers(self) and whole.covers(other) else None

    def _at(self, sizes: tuple[int, ...]) -> "SizedProgram | None":
        found: SizedProgram | None = self._program.at(sizes)
        usable = found and found.variant is self.variant and found.outline.largest < MAX_PADDED_ELEMENTS
        return found if usable else None


class Capacity(SizedProgram):
    """A program's packed form, with room for so many tokens and texts, none longer than the third size."""

    def __init__(self, program: "Program", packing: Packing, sizes: tuple[int, ...]) -> None:
        super().__init__(program, sizes, None, packing.outline(sizes))
        self.packing = packing

    def covers(self, other: SizedProgram) -> bool:
        return type(other) is Capacity and self.packing is other.packing and all(map(le, other.sizes, self.sizes))


class Program:
    def __init__(self, structure: bytes, source: Template | Graph, speed: costs.Speed) -> None:
        self.identity = hash(structure)
        self.source = source
        self.speed = speed
        nodes: Sequence[Node | Entry] = source.nodes if isinstance(source, Graph) else source.entries
        self.nodes = nodes
        self.outputs = source.outputs
        self.all_outputs = tuple(range(len(source.outputs)))
        self.symbols = 0 if isinstance(source, Graph) else source.symbols
        self.inputs = [index for index, node in enumerate(nodes) if node.op == "input"]
        written = writes.written_inputs(nodes)
        # The positions of the inputs whose sizes vary, and of those that the program writes to.
        self.varying = [n for n, index in enumerate(self.inputs) if tuple in map(type, nodes[index].attrs.shape)]
        self.written = [n for n, index in enumerate(self.inputs) if index in written]

        self.lane = Lane.INLINE  # where its last run began
        self._last_sizes: tuple[int, ...] | None = ()
        self._repeats = 0  # how many runs in a row have had those sizes
        self.families: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
        self.variants: list[Variant] = []
        self.attempts: list[tuple[tuple[int, ...], Attempt]] = []  # to pack it, each with its private inputs
        self._capacities: Cache[tuple[Packing, tuple[int, ...]], Capacity] = Cache(_MAX_SIZES)
        self.analysing: Signal[None] | None = None
        # The oldest goes first, since a note of each use would slow every call.
        self.by_sizes: dict[tuple[int, ...], SizedProgram] = {}
        self._input_bytes: list[int] | None = None
        if isinstance(source, Graph):
            self.remember((), None, outline(source))

    @cached_property
    def scalar_bytes(self) -> int:
        """Of its own scalars, without those that stand for its sizes."""
        return sum([scalar_width(node.attrs.dtype) for node in self.nodes if node.op == "scalar"])

    def at(self, sizes: tuple[int, ...]) -> SizedProgram | None:
        """The program at these sizes, or None if `Programs.analyse` must look at them first."""
        if (known := self.by_sizes.get(sizes)) is not None or len(sizes) != self.symbols:
            return known
        for variant in self.variants:
            if variant.guards.hold(sizes):
                # A term of a formula can overflow although the graph is right at these sizes.
                with contextlib.suppress(ArithmeticError):
                    return self.remember(sizes, variant, variant.outline(sizes))
        return None

    def remember(self, sizes: tuple[int, ...], variant: Variant | None, known: Outline) -> SizedProgram:
        if sizes not in self.by_sizes:
            if len(self.by_sizes) >= _MAX_SIZES:
                # A resized plan refers back to its SizedProgram, and this breaks that cycle.
                self.by_sizes.pop(next(iter(self.by_sizes))).resized.clear()
            self.by_sizes[sizes] = SizedProgram(self, sizes, variant, known)
        return self.by_sizes[sizes]

    def capacity(self, packing: Packing, sizes: tuple[int, ...]) -> Capacity:
        key = (packing, sizes)
        return self._capacities.get(key) or self._capacities.put(key, Capacity(self, packing, sizes))

    def is_steady(self, sizes: tuple[int, ...] | None) -> bool:
        """Note a run's sizes, or None if its calls differ. Are they worth a plan with no padding?"""
        if sizes is None:
            self._repeats = 0
        elif self._last_sizes == ():
            self._repeats = _STEADY_REPEATS
        else:
            self._repeats = self._repeats + 1 if sizes == self._last_sizes else 0
        self._last_sizes = sizes
        return self._repeats >= _STEADY_REPEATS

    def bytes_of(self, inputs: Sequence[Any]) -> list[int]:
        """Each input's bytes. Only those that vary are counted again, since a model has hundreds."""
        if self._input_bytes is None:
            self._input_bytes = [spec.nbytes for spec in inputs]
        sizes = self._input_bytes.copy()
        for position in self.varying:
            sizes[position] = inputs[position].nbytes
        return sizes


class Programs:
    def __init__(self, memory: Memory) -> None:
        self._tasks = memory.tasks
        self._has_device = (device := memory.device) is not None
        self._speed = costs.HOST
        if device is not None and not device.has_host_speed:
            self._speed = costs.TENSOR_CORES if device.has_tensor_cores else costs.DEVICE
        # A program lasts while a session has a handle for it, or one of its plans is cached.
        self._known: weakref.WeakValueDictionary[bytes, Program] = weakref.WeakValueDictionary()

    async def define(self, structure: bytes) -> Program:
        if (program := self._known.get(structure)) is None:
            small = len(structure) <= SMALL_NODES * _BYTES_PER_NODE
            arguments = (structure, self._speed)
            program = _parse(*arguments) if small else await self._tasks.think(_parse, *arguments)
        # Another client may have defined the same structure meanwhile.
        return self._known.setdefault(structure, program)

    async def analyse(self, program: Program, sizes: tuple[int, ...]) -> None:
        """Raises ValueError, TypeError or IndexError if the program is wrong at these sizes."""
        if len(sizes) != program.symbols or not all(0 <= size <= MOST for size in sizes):
            raise ProtocolError(f"a run's program takes {program.symbols} sizes, each from 0 to 2**48")
        while program.analysing is not None:
            await program.analysing
        if program.at(sizes) is not None:
            return
        program.analysing = analysing = Signal[None]()
        try:
            general = len(program.variants) < _MAX_VARIANTS and min(sizes) >= LEAST
            variant, known = await self.work_out(len(program.nodes), _analyse, program.source, sizes, general)
        finally:
            program.analysing = None
            analysing.set()
        program.variants += [variant] if variant else []
        program.remember(sizes, variant, known)

    async def work_out(self, nodes: int, function: Callable[..., T], *arguments: Any) -> T:
        """Call one of the compiler's functions. A small graph does not queue behind another client's model."""
        if self._has_device:
            return await (self._tasks.in_thread if nodes <= SMALL_NODES else self._tasks.delegate)(
                function, *arguments
            )
        return function(*arguments) if nodes <= SMALL_NODES else await self._tasks.think(function, *arguments)


def _parse(structure: bytes, speed: costs.Speed) -> Program:
    template = parse_template(structure)
    try:
        return Program(structure, template if template.symbols else template.at(), speed)
    except ArithmeticError as error:
        raise ProtocolError(f"a graph's sizes cannot be worked out: {error}") from None


def _analyse(template: Template, sizes: tuple[int, ...], general: bool) -> tuple[Variant | None, Outline]:
    try:
        graph = template.at(sizes)
    except ArithmeticError as error:
        raise ProtocolError(f"a graph's sizes cannot be worked out: {error}") from None
    try:
        variant = Variant(template, sizes) if general else None
        if variant is not None and variant.guards.hold(sizes):
            return variant, variant.outline(sizes)
    except (TooComplex, OverflowError):
        pass
    return None, outline(graph)
