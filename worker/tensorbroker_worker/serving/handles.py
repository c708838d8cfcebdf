"""The programs that clients have bound. A handle means nothing outside the session that bound it."""

import weakref
from collections import deque
from collections.abc import Hashable

from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.errors import ProtocolError
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.messages.control import Terms
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_worker.scheduling.counters import Counters
from tensorbroker_worker.scheduling.memory import Value
from tensorbroker_worker.scheduling.models import Model
from tensorbroker_worker.scheduling.programs import Program
from tensorbroker_worker.serving.published import Published

_PARSED_NODES = 2**17


class Handles:
    """One session's. A parsed program is many times the size of its structure, so only the latest stay parsed."""

    def __init__(self) -> None:
        self.bound: dict[int, compute.Bind] = {}
        self.models: Cache[int, Model] = Cache(_PARSED_NODES)

    def add(self, step: compute.Bind) -> None:
        if step.handle in self.bound:
            raise ProtocolError(f"handle {step.handle} is bound already")
        if len(self.bound) >= compute.MAX_HANDLES:
            raise ProtocolError(f"a client has at most {compute.MAX_HANDLES} handles: unbind some")
        self.bound[step.handle] = step

    def step_of(self, handle: int) -> compute.Bind:
        if handle not in self.bound:
            raise ProtocolError(f"this client has no handle {handle}")
        return self.bound[handle]

    def remove(self, handle: int) -> None:
        self.bound.pop(handle, None)
        self.models.discard(handle)

    def clear(self) -> None:
        self.bound.clear()
        self.models.clear()


class Models:
    """The worker's. A model lasts while a handle or a call has it, and so do its claims on its weights."""

    def __init__(self, published: Published, counters: Counters) -> None:
        self._published, self._counters = published, counters
        self._known: weakref.WeakValueDictionary[Hashable, Model] = weakref.WeakValueDictionary()
        self._unclaimed: deque[Value] = deque()  # the garbage collector may add to this on any thread

    def get(self, program: Program, step: compute.Bind, terms: Terms) -> Model:
        key = (program, step.weights, step.scalars, step.merge, terms.host_threshold, terms.op_fallback)
        if (model := self._known.get(key)) is None:
            specs = _checked_specs(program, step.weights)
            weights = {x.position: self._published.acquire(x.digest, spec) for x, spec in zip(step.weights, specs)}
            model = self._known[key] = Model(program, weights, step.scalars, step.merge, terms)
            if weights:
                weakref.finalize(model, self._unclaimed.extend, weights.values()).atexit = False
                model.meter = self._counters.meter_for(
                    model, {x.digest: s.nbytes for x, s in zip(step.weights, specs)}
                )
        return model

    def release_unclaimed(self) -> None:
        while self._unclaimed:
            self._published.release(self._unclaimed.popleft())


def _checked_specs(program: Program, weights: tuple[compute.Weight, ...]) -> list[Spec]:
    """A weight whose size is a symbol is checked at each call."""
    positions = {weight.position for weight in weights}
    if len(positions) < len(weights) or not positions.issubset(range(len(program.inputs))):
        raise ProtocolError(f"each weight needs a position of its own among the {len(program.inputs)} inputs")
    specs, varying = [Spec(weight.dtype, weight.shape).checked() for weight in weights], set(program.varying)
    for weight, spec in zip(weights, specs):
        taken = program.nodes[program.inputs[weight.position]].attrs
        if weight.position not in varying and spec != taken:
            raise ProtocolError(f"a weight is {spec}, but its program takes {taken}")
    return specs
