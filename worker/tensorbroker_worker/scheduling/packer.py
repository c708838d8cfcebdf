"""Batches of packed tokens: which programs have that form, which calls go together, and on which plan."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod

from tensorbroker_protocol.ops.graph import Template
from tensorbroker_worker.compiler import costs
from tensorbroker_worker.compiler.packing.masks import LONGEST
from tensorbroker_worker.compiler.packing.rewrite import Attempt, Packing, pack
from tensorbroker_worker.compiler.variants import Variant
from tensorbroker_worker.loop.tasks import Tasks
from tensorbroker_worker.scheduling import shapes
from tensorbroker_worker.scheduling.calls import Call
from tensorbroker_worker.scheduling.memory import Value
from tensorbroker_worker.scheduling.models import Model
from tensorbroker_worker.scheduling.plans import Choice, Plan, Plans, family_of, is_large
from tensorbroker_worker.scheduling.programs import (
    MAX_PADDED_ELEMENTS,
    Extent,
    Programs,
    SizedProgram,
    next_bucket_size,
    next_power,
    next_step,
)
from tensorbroker_worker.scheduling.shapes import Shape

log = logging.getLogger(__name__)

# A batch is full at this many tokens, or once its work takes this many times a run's fixed cost.
_MAX_TOKENS = 2**14
_MAX_WORK = 64
# The least capacities. Rows for texts cost little, and nor does a loose bound on the longest text.
_LEAST_TOKENS, _LEAST_TEXTS, _LEAST_LENGTH = 16, 16, 512
_SMALL_RESULT_BYTES = 2**14
_MAX_ATTEMPTS = 32  # for one program. Each set of inputs that differ between calls takes one
_TOO_VARIED = Attempt(None, "the program's calls differ in too many ways", {}, None)


class Packer:
    def __init__(self, tasks: Tasks, programs: Programs, plans: Plans, go_on: Callable[[Model], None]) -> None:
        """`go_on` is told of a model whose packed form has been worked out."""
        self._tasks, self._programs, self._plans, self._go_on = tasks, programs, plans, go_on

    def attempt(self, model: Model, sized: SizedProgram, private: tuple[int, ...] | None = None) -> Attempt | None:
        """For a packable model, by default with its usual private inputs. None while it is being worked out."""
        packable = model.packable
        assert packable is not None
        if sized.variant is None:
            return _TOO_VARIED
        if (key := (sized.variant, private or packable.usually_private)) not in packable.attempts:
            packable.attempts[key] = None
            self._tasks.begin(self._examine(model, sized.sizes, key))
        return packable.attempts[key]

    def choose(self, model: Model, calls: list[Call], attempt: Attempt) -> tuple[list[Call], Choice] | None:
        """The first call, whose `attempt` this is, and those that fit with it. None if they are not packed."""
        first, packing = calls[0].sized, attempt.packing
        if packing is None or model.packable is None:
            return None
        variant = first.variant
        calls = [
            call for call in calls if call.sized.variant is variant or self.attempt(model, call.sized) is attempt
        ]
        if model.takes_tensors:
            if not _is_on_host(calls[0], packing):
                return None
            calls = [call for call in calls if _is_on_host(call, packing)]
        extents = [call.sized.extent or _measure(call.sized, packing, model) for call in calls]
        if sum([extent.load for extent in extents]) > 1:
            count = max(1, bisect_right(list(accumulate([extent.load for extent in extents])), 1))
            calls, extents = calls[:count], extents[:count]
        # Without attention, calls of one size lose nothing to padding, and a large one is spared a copy.
        if not (packing.has_attention and extents[0].may_pack) and all(call.sized is first for call in calls):
            return None
        if (shared := model.packable.usually_shared) and (differing := _differing(shared, calls)):
            other = self.attempt(model, first, tuple(sorted((*packing.private, *differing))))
            if other is None or (packing := other.packing) is None:
                return None
        return self._planned(model, packing, calls, extents)

    def _planned(
        self, model: Model, packing: Packing, calls: list[Call], extents: list[Extent]
    ) -> tuple[list[Call], Choice] | None:
        program, family = model.program, family_of(model, calls, calls[0].wanted)
        tokens = texts = longest = 0
        for extent in extents:
            tokens, texts = tokens + extent.tokens, texts + extent.texts
            if extent.length > longest:
                longest = extent.length
        if not program.is_steady(calls[0].sized.sizes if len(calls) == 1 else None):
            tokens = _next_token_capacity(tokens, program.speed is costs.HOST)
        longest = min(tokens, max(_LEAST_LENGTH, next_power(longest)))
        capacity = program.capacity(packing, (tokens, _next_text_capacity(texts, packing), longest))
        if capacity.outline.largest >= MAX_PADDED_ELEMENTS:
            return None
        shape = Shape(capacity.sizes, 1, packing)
        choice = Choice(family, shape, capacity, self._plans.ready(family, shape))
        if choice.plan is None:
            plan = self._plans.stand_in(choice, is_large(capacity), calls[0].caller)
            if plan is not None and (count := _fitting(extents, plan)):
                calls, choice.plan = calls[:count], plan
        return calls, choice

    async def _examine(self, model: Model, sizes: tuple[int, ...], key: tuple[Variant, tuple[int, ...]]) -> None:
        program, private = model.program, key[1]
        assert isinstance(program.source, Template) and model.packable is not None

        def known() -> Attempt | None:
            return next(
                (x for own, x in program.attempts if own == private and x.holds(sizes, model.scalars)), None
            )

        attempt = known()
        try:
            if attempt is None and len(program.attempts) < _MAX_ATTEMPTS:
                arguments = (program.source, sizes, model.scalars, private)
                made = await self._programs.work_out(len(program.nodes), pack, *arguments)
                # Another model of this program may have made the same meanwhile, and they should share plans.
                if (attempt := known()) is None:
                    program.attempts.append((private, attempt := made))
        except Exception:
            log.exception("a program could not be packed")
        model.packable.attempts[key] = attempt or _TOO_VARIED
        self._go_on(model)


def _measure(sized: SizedProgram, packing: Packing, model: Model) -> Extent:
    tokens, length = prod(sized.sizes), sized.sizes[packing.tokens]
    inputs = sum([sized.input_bytes[position] for position in model.unbound if position in packing.private])
    once, each = sized.seconds
    copied = inputs + shapes.ANSWER_WEIGHT * sized.result_bytes
    load = max(tokens / _MAX_TOKENS, each / (_MAX_WORK * once), copied / shapes.MAX_COPIED_BYTES)
    sized.extent = Extent(
        tokens, tokens // length, length, load, length <= LONGEST and inputs <= shapes.MAX_COPIED_BYTES
    )
    return sized.extent


def _next_token_capacity(count: int, on_host: bool) -> int:
    """On the host, each token of padding costs its full time and a plan costs little. So a doubling has sixteen."""
    return next_step(count, per_doubling=16) if on_host else max(_LEAST_TOKENS, next_bucket_size(count))


def _next_text_capacity(count: int, packing: Packing) -> int:
    """A power of four, unless each text's results are so large that those of the padding would slow a run."""
    if packing.text_bytes > _SMALL_RESULT_BYTES:
        return next_bucket_size(count)
    return max(_LEAST_TEXTS, 1 << ((count - 1).bit_length() + 1) // 2 * 2)


def _fitting(extents: Sequence[Extent], plan: Plan) -> int:
    """How many of the first calls a plan has room for."""
    tokens, texts, longest = plan.shape.sizes
    for number, extent in enumerate(extents):
        tokens, texts = tokens - extent.tokens, texts - extent.texts
        if tokens < 0 or texts < 0 or extent.length > longest:
            return number
    return len(extents)


def _is_on_host(call: Call, packing: Packing) -> bool:
    """Texts are joined on the host."""
    return all(type(x := call.inputs[position]) is not Value or x.host is not None for position in packing.private)


def _differing(shared: Sequence[int], calls: Sequence[Call]) -> list[int]:
    """The inputs of fixed size, such as unpublished weights, that are not the same in all calls."""
    first = calls[0].inputs
    return [n for n in shared if any(call.inputs[n] != first[n] for call in calls)]
