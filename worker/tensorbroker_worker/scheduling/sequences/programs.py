"""A decoder's body and heads as programs, and the choice of their plans."""

from collections.abc import Mapping
from math import inf

from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_worker.compiler import costs
from tensorbroker_worker.compiler.packing.decoder import DRAWN, MAX_SEQUENCES, Decoder
from tensorbroker_worker.compiler.packing.rewrite import Form
from tensorbroker_worker.compiler.packing.sampler import PLAIN
from tensorbroker_worker.scheduling import shapes
from tensorbroker_worker.scheduling.calls import Caller
from tensorbroker_worker.scheduling.lanes import Job
from tensorbroker_worker.scheduling.memory import Quota, Value
from tensorbroker_worker.scheduling.models import Model
from tensorbroker_worker.scheduling.plans import Choice, Family, Plan, Plans
from tensorbroker_worker.scheduling.programs import Program, SizedProgram, next_step
from tensorbroker_worker.scheduling.sequences.scheduler import Budget

MAX_TOKENS = 2048  # in one step
# While others are decoding, a step's prompts may take this many times its fixed cost, which is mostly the time to
# read the weights. More would make a stream stutter, and less would waste that cost on prompts.
_PROMPT_PART, _LONE_PROMPT_PART = 3, 24
_ATTENTION_SLOWNESS = 2  # beside a product with as many operations


def bucket(count: int) -> int:
    return next_step(count, per_doubling=2)


def body_sizes(tokens: int) -> tuple[int, int]:
    return bucket(tokens), min(bucket(tokens), MAX_SEQUENCES)


class Part(Program):
    """The body, a head or the whole. Its plans keep all of the decoder's programs alive, for its next client."""

    def __init__(self, whole: "DecoderPrograms", form: Form, outputs: list[Spec], speed: costs.Speed) -> None:
        """`outputs` are given by the specs of their rows."""
        super().__init__(b"%d" % id(self), form.padded.template, speed)
        self._whole, self._form, self._outputs = whole, form, outputs
        self._scalars: dict[tuple[int, ...], bytes] = {}

    def sized(self, sizes: tuple[int, ...]) -> SizedProgram:
        if (known := self.by_sizes.get(sizes)) is not None:
            return known
        outputs = [Spec(dtype, (sizes[0], *shape) if shape else ()) for dtype, shape in self._outputs]
        return self.remember(sizes, None, self._form.outline(sizes)._replace(outputs=outputs))

    def scalars(self, sizes: tuple[int, ...]) -> bytes:
        """Those that follow the bound program's own."""
        if sizes not in self._scalars:
            self._scalars[sizes] = self._form.padded.scalars(sizes)
        return self._scalars[sizes]


class DecoderPrograms:
    def __init__(self, form: Decoder, speed: costs.Speed) -> None:
        self.form = form
        self.body = Part(self, form.body, [Spec(form.hidden.dtype, ())], speed)
        drawn = [Spec(DRAWN.dtype, (1,)), Spec("float32", (1,))]
        self.heads = {needs: Part(self, x, drawn[: 1 + needs.logprobs], speed) for needs, x in form.heads.items()}
        self.whole = Part(self, form.whole, drawn[:1], speed)
        full, plain = self.body.sized(body_sizes(MAX_TOKENS)), self.heads[PLAIN].sized((1, 1))
        work = full.outline.work
        self._work = (full.seconds[0] + plain.seconds[0]) * MAX_TOKENS / max(full.seconds[1], 1e-9)
        self._key_cost = _ATTENTION_SLOWNESS * form.key_flops * MAX_TOKENS / max(1, work.flops + work.narrow_flops)

    def budget(self, tokens: int, is_decoding: bool) -> Budget:
        return Budget(tokens, self._work * (_PROMPT_PART if is_decoding else _LONE_PROMPT_PART), self._key_cost)


class Runnable:
    """A part with a model's weights."""

    def __init__(self, part: Part, bound: Model, caches: Mapping[int, Value], plans: Plans) -> None:
        # State lies on the device, so no op is left to the host for being small.
        terms = bound.terms.replace(host_threshold=0)
        self.part, self.model = part, Model(part, {**bound.weights, **caches}, bound.scalars, False, terms)
        self._family, self._plans = Family.of(self.model, part.all_outputs, ()), plans

    def largest(self) -> int:
        """The capacity of its largest plan."""
        return max([shape.sizes[0] for shape in self._family.plans], default=0)

    def ready(self, sizes: tuple[int, ...]) -> Plan | None:
        return self._plans.ready(self._family, shapes.at_most(sizes))

    def prepare(self, sizes: tuple[int, ...], asker: Caller) -> None:
        self._plans.miss(self._family, shapes.at_most(sizes), self.part.sized(sizes), inf, asker)

    async def plan(self, job: Job, sizes: tuple[int, ...], asker: Caller, quota: Quota) -> Plan:
        """While its own is made, a larger one stands in, if the quota has room for that."""
        plans, family, shape = self._plans, self._family, shapes.at_most(sizes)
        if (plan := plans.ready(family, shape)) is not None:
            return plan
        ideal = Choice(family, shape, self.part.sized(sizes), None)
        plan = plans.stand_in(ideal, is_slow=True, asker=asker)
        if plan is not None and quota.has_room(plan.peak_bytes):
            return plan
        return await plans.get(job, family, shape, ideal.sized)


def check_placement(plan: Plan, written: set[int]) -> None:
    """On a worker with a device, an op that ran on the host would write to a copy of these inputs."""
    if any(not stage.on_device and not written.isdisjoint(stage.sources) for stage in plan.stages):
        reasons = "; ".join({reason for reason, _ in plan.fallbacks})
        raise Unsupported(f"this decoder's attention cannot run on the device: {reasons}")
