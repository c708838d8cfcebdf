"""What a model runs next: which calls, and on which plan."""

from operator import attrgetter

from tensorbroker_worker.compiler.costs import HOST
from tensorbroker_worker.compiler.packing.rewrite import Attempt
from tensorbroker_worker.scheduling import shapes
from tensorbroker_worker.scheduling.calls import Call
from tensorbroker_worker.scheduling.memory import Value
from tensorbroker_worker.scheduling.models import Model
from tensorbroker_worker.scheduling.packer import Packer
from tensorbroker_worker.scheduling.plans import Choice, Family, Plans, family_of
from tensorbroker_worker.scheduling.programs import SizedProgram
from tensorbroker_worker.scheduling.shapes import Shape

_sized, _sizes = attrgetter("sized"), attrgetter("sized.sizes")


class Chooser:
    def __init__(self, plans: Plans, packer: Packer, has_device: bool) -> None:
        self._plans, self._packer = plans, packer
        self._has_device = has_device

    def choose(self, model: Model, calls: list[Call], attempt: Attempt | None) -> tuple[list[Call], Choice]:
        """The first call and those that suit it. If they are too many, the least served clients go first.

        `attempt` is the one to pack the first call, if there is one.
        """
        if attempt is not None and (packed := self._packer.choose(model, calls, attempt)) is not None:
            return packed
        program, sized = model.program, calls[0].sized
        bucket, calls = None, calls if model.merge else _least_served(calls, 1)
        if program.symbols and len(calls) > 1 and len(set(map(_sizes, calls))) > 1:
            members, bucket = shapes.batch_with_first(list(map(_sized, calls)))
            calls = list(map(calls.__getitem__, members))
        private: tuple[int, ...] = ()
        if len(calls) > 1:
            calls, private = _as_many_as_pay(model, calls, bucket or sized)
        family, sized = family_of(model, calls, calls[0].wanted), calls[0].sized
        shape = Shape(sized.sizes, shapes.batch_size(len(calls)), None, private)
        if attempt is not None and attempt.obstacle and sized.variant:
            for call in calls:
                call.caller.unpacked[attempt.obstacle] += 1
        if program.symbols and (bucket := self._bucket(family, calls, shape, bucket)) is not None:
            shape, sized = Shape(bucket.sizes, shape.callers, bucket.variant, private), bucket
        plan = self._plans.ready(family, shape)
        if (
            plan is None
            and model.merge
            and (shape.callers > 1 or shape.padding or self._is_on_device(model, sized))
        ):
            return self._meanwhile(calls, Choice(family, shape, sized, None))
        return calls, Choice(family, shape, sized, plan)

    def _is_on_device(self, model: Model, sized: SizedProgram) -> bool:
        return self._has_device and sized.outline.largest >= model.terms.host_threshold

    def _bucket(
        self, family: Family, calls: list[Call], exact: Shape, common: SizedProgram | None
    ) -> SizedProgram | None:
        """The sizes to pad the calls to, or None if they run at their exact sizes."""
        program, sized = family.program, calls[0].sized
        alike = common is None or len(set(map(_sizes, calls))) == 1
        is_steady = program.is_steady(sized.sizes if alike else None)
        if not alike:
            return common
        if sized.variant is None or sized.variant.padded is None:
            bucket = None
        elif exact in family.plans or (len(calls) == 1 and not self._is_on_device(calls[0].model, sized)):
            return None
        elif (bucket := sized.bucket) is not None:
            return None if is_steady and family.merge else bucket
        for call in calls:
            call.caller.exact_sizes[sized.obstacle] += 1
        return None

    def _meanwhile(self, calls: list[Call], ideal: Choice) -> tuple[list[Call], Choice]:
        """What to run while the right shape has no plan."""
        family, shape, plans = ideal.family, ideal.shape, self._plans
        slow = plans.is_slow_to_make(ideal.sized)
        if family.program.written and shape.callers == 1 and not shape.padding:
            return calls, ideal  # it may write in place, which no other plan does
        if (plan := plans.stand_in(ideal, slow, calls[0].caller)) is not None:
            return _least_served(calls, plan.shape.callers), Choice(family, shape, ideal.sized, plan)
        if not slow:
            return calls, ideal
        # Only the largest call waits while its products are tuned. The others stay in the queue for a ready plan.
        call = max(calls, key=lambda call: call.sized.seconds[1])
        sized = (shape.padding and call.sized.bucket) or call.sized
        shape = Shape(sized.sizes, 1, shape.padding)
        return [call], Choice(family, shape, sized, plans.ready(family, shape))


def _as_many_as_pay(model: Model, calls: list[Call], bucket: SizedProgram) -> tuple[list[Call], tuple[int, ...]]:
    """The calls that are worth batching, and the positions of the inputs that differ between them."""

    def private(calls: list[Call]) -> tuple[int, ...]:
        first = calls[0]
        if not first.held:
            return model.per_caller
        shared = {
            position
            for position in model.unbound
            if type(value := first.inputs[position]) is Value
            and all(call.inputs[position] is value for call in calls)
        }
        return tuple(sorted(set(model.unbound).difference(shared).union(model.program.varying)))

    def most(own: tuple[int, ...]) -> int:
        results = bucket.result_bytes * (1 if calls[0].keeps else shapes.ANSWER_WEIGHT)
        most = shapes.most_callers(sum(map(bucket.input_bytes.__getitem__, own)) + results)
        if model.program.speed is HOST:
            most = min(most, shapes.most_on_host(bucket))
        return shapes.callers_worth_padding(min(most, len(calls)), bucket)

    own = private(calls)
    if len(calls) <= (limit := most(own)):
        return calls, own
    if calls[0].held:
        # One client's calls may be worth a batch where several clients' are not.
        caller = _least_served(calls, 1)[0].caller
        alike = [call for call in calls if call.caller is caller]
        if min(len(alike), most(fewer := private(alike))) > limit:
            return alike[: most(fewer)], fewer
    return _least_served(calls, limit), own if limit > 1 else ()


def _least_served(calls: list[Call], count: int) -> list[Call]:
    return calls if len(calls) <= count else sorted(calls, key=attrgetter("caller.share.weighted_seconds"))[:count]
