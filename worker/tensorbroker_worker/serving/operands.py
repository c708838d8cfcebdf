"""Makes a call of a step, with its program, sizes and inputs checked against one another."""

import weakref
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any

from tensorbroker_protocol.errors import ProtocolError
from tensorbroker_protocol.host.shared_memory import SegmentRef
from tensorbroker_protocol.messages import compute
from tensorbroker_worker.scheduling.calls import Route
from tensorbroker_worker.scheduling.memory import KEEP_HOST_BYTES, Value
from tensorbroker_worker.scheduling.programs import Binding
from tensorbroker_worker.serving.session import Session
from tensorbroker_worker.serving.slots import Slot
from tensorbroker_worker.serving.work import CallWork

_FEW = 8  # of a run's inputs, one in so many
_spec = attrgetter("spec")


class Operands:
    def __init__(self) -> None:
        self._routes: weakref.WeakValueDictionary[Hashable, Route] = weakref.WeakValueDictionary()

    def call(
        self,
        session: Session,
        slot: Slot,
        binding: Binding,
        step: compute.Run | compute.Fetch,
        wanted: tuple[int, ...],
    ) -> CallWork:
        """The inputs that the step brings are still to be filled in."""
        if len(step.scalars) != binding.scalar_bytes or len(step.inputs) != len(binding.inputs):
            raise ProtocolError("a run's inputs or scalars do not match its program")
        call = CallWork()
        call.caller, call.binding, call.scalars, call.footprint = session, binding, step.scalars, binding.footprint
        if not _repeat(session, slot, step.inputs, call):
            self._look_up(session, slot, binding, step.inputs, call)
        for position in slot.program.varying if slot.held else ():
            if position not in slot.program.growing and _grows(call.inputs[position]):
                slot.program.note_growing(position)
        if slot.watched:
            call.watched = slot.watched
        key = (slot.digests, step.merge, step.scalars if step.merge else None, wanted)
        if key != slot.route_key:
            terms, own = session.terms, [n for n, digest in enumerate(slot.digests) if digest is None]
            identity = (slot.program, terms.host_threshold, terms.op_fallback, *key)
            slot.route_key = key
            slot.route = self._routes.get(identity) or Route(
                slot.program, wanted, terms, step.merge and bool(wanted), own
            )
            self._routes[identity] = slot.route
        call.route = slot.route
        return call

    def bring(
        self,
        session: Session,
        slot: Slot,
        call: CallWork,
        enclosed: Sequence[bytes],
        shared: Sequence[SegmentRef] = (),
    ) -> None:
        """Raises OSError for a segment that cannot be mapped."""
        inputs, sizes = call.inputs, call.binding.input_bytes
        if len(enclosed) < len(slot.enclosed) or len(shared) < len(slot.shared):
            raise _missing(call.binding, [*slot.enclosed[len(enclosed) :], *slot.shared[len(shared) :]][0])
        for position, data in zip(slot.enclosed, enclosed):
            if len(data) != sizes[position]:
                raise _missing(call.binding, position)
            inputs[position] = data
        for position, ref in zip(slot.shared, shared) if slot.shared else ():
            inputs[position] = memoryview(session.mappings.of(ref, sizes[position]))[: sizes[position]]
            call.brought_bytes += sizes[position]
            call.footprint += sizes[position]

    def _look_up(self, session: Session, slot: Slot, binding: Binding, ids: Sequence[int], call: CallWork) -> None:
        # A training step has hundreds of inputs, so the usual case takes few loops in Python.
        inputs: list[Any] = list(map(session.tensors.by_id.get, ids))
        enclosed: list[int] = []
        shared: list[int] = []
        if (
            session.tensors.arriving
            or min(ids, default=1) <= 0
            or not all(inputs)
            or list(map(_spec, inputs)) != binding.inputs
        ):
            for position, (tensor, spec) in enumerate(zip(ids, binding.inputs)):
                if tensor in (compute.ENCLOSED, compute.SHARED):
                    inputs[position] = None
                    (enclosed if tensor == compute.ENCLOSED else shared).append(position)
                elif tensor < 0:
                    raise _missing(binding, position)
                elif (value := session.tensors.get(tensor)).spec != spec and value.failure is None:
                    raise ProtocolError(f"a run's input is {value.spec}, but its program takes {spec}")
        digests = tuple([value and value.digest for value in inputs])
        if digests != slot.digests or enclosed != slot.enclosed or shared != slot.shared:
            slot.digests, slot.enclosed, slot.shared = digests, enclosed, shared
            slot.held = [n for n, value in enumerate(inputs) if value is not None and value.digest is None]
            slot.watched = slot.held + [n for n, value in enumerate(inputs) if _may_leave_host(session, value)]
        call.inputs = inputs
        call.held = [inputs[position] for position in slot.held]
        slot.ids, slot.inputs = None, []
        if len(slot.held) <= len(ids) // _FEW and not any(digests[position] for position in slot.program.varying):
            slot.ids, slot.inputs = _without(ids, slot.held), _without(inputs, slot.held)


def _repeat(session: Session, slot: Slot, ids: Sequence[int], call: CallWork) -> bool:
    """A served model names the same hundreds of published tensors every time, beside a few of the client's own."""
    if slot.ids is None or _without(ids, slot.held) != slot.ids:
        return False
    inputs, tensors = slot.inputs.copy(), session.tensors
    for position in slot.held:
        inputs[position] = value = tensors.by_id.get(ids[position])
        if value is None or value.digest or tensors.arriving or value.spec != call.binding.inputs[position]:
            return False
    call.inputs = inputs
    if slot.held:
        call.held = [inputs[position] for position in slot.held]
    return True


def _without(items: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    others = list(items)
    for position in positions:
        others[position] = None
    return others


def _missing(binding: Binding, position: int) -> ProtocolError:
    spec = binding.inputs[position]
    return ProtocolError(f"a run's input of {spec} does not come with {spec.nbytes} bytes")


def _grows(value: Value | None) -> bool:
    return bool(value and (value.room or (value.producer and value.producer.route.program.appends)))


def _may_leave_host(session: Session, value: Value | None) -> bool:
    """Is it a published tensor that this client counts as small, and that may yet lose its host copy?"""
    if value is None or value.digest is None:
        return False
    return value.spec.nbytes > KEEP_HOST_BYTES and value.spec.size < session.terms.host_threshold
