"""A model: a program that is bound to its weights, with the queue of its calls."""

from collections.abc import Hashable, Mapping
from typing import Any

from tensorbroker_protocol.messages.control import Terms
from tensorbroker_worker.compiler.packing.rewrite import Attempt
from tensorbroker_worker.loop.tasks import Signal
from tensorbroker_worker.scheduling.memory import KEEP_HOST_BYTES, Value
from tensorbroker_worker.scheduling.meters import Meter
from tensorbroker_worker.scheduling.programs import Program


class Packable:
    """What is kept for a model whose calls differ in size and may merge, so that their tokens might be packed."""

    def __init__(self, program: Program, unbound: tuple[int, ...]) -> None:
        # A number, such as a size, is cheap to give each call. Other inputs of fixed size are most often weights.
        shapes = {position: program.nodes[program.inputs[position]].attrs.shape for position in unbound}
        self.usually_private = tuple([n for n in shapes if n in program.varying or set(shapes[n]) <= {1}])
        self.usually_shared = [position for position in shapes if position not in self.usually_private]
        self.attempts: dict[Hashable, Attempt | None] = {}  # by variant and private inputs. None while one is made


class Model:
    """All clients that bind a program to the same weights share one. Inputs are given by their positions.

    An eager program is a model too, most often without weights, whose calls do not `merge` into batches.
    """

    def __init__(
        self, program: Program, weights: Mapping[int, Value], scalars: bytes, merge: bool, terms: Terms
    ) -> None:
        self.program, self.weights, self.scalars, self.merge, self.terms = program, weights, scalars, merge, terms
        self.unbound = tuple([position for position in range(len(program.inputs)) if position not in weights])
        # A batch has a row of each of these for each caller, since a weight whose size is a symbol may be padded.
        self.per_caller = tuple(sorted({*self.unbound, *program.varying}))
        self.packable = Packable(program, self.unbound) if merge and program.symbols else None
        self.padded_weights = {position: weights[position] for position in program.varying if position in weights}
        # With a high threshold, a weight counts as small although it keeps no copy on the host.
        self.small_weights = {
            position: weight
            for position, weight in weights.items()
            if weight.spec.nbytes > KEEP_HOST_BYTES and weight.spec.size < terms.host_threshold
        }
        self.meter: Meter | None = None  # if it has published weights
        self.last_used = 0.0  # when its last run began
        self.loaded_at = -1  # the value of `Memory.weight_moves` when all of its weights were last seen to be here
        self.family: Any = None  # its plans, for the usual case in which every small input is on the host

        self.waiting: list[Any] = []  # the queue of its calls
        self.takes_tensors = False  # has any of its calls had a tensor for an input?
        self.has_deadlines = False  # may any of the waiting calls have one?
        self.turn: Signal[None] | None = None  # the turn that the waiting calls have asked for
        self.is_submitting = False  # one short batch's slices are not mixed with the next one's
        self.running = 0  # batches that are short, or of calls with timeouts
        self.last_callers = 0  # of the batch that began last
        # Those that were waiting when its last batch ended, and one from each of that batch's callers.
        self.expected_calls = 0
        self.answered_at = 0.0  # when that was
        self.slowness = 0.0  # how long its last batch took from start to finish, as a multiple of its estimate
