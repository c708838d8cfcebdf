"""Makes a call of a record, with its model, sizes and inputs checked against one another."""

from time import perf_counter

from tensorbroker_protocol.errors import ProtocolError
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.ops.dtypes import Array, Spec
from tensorbroker_worker.scheduling.memory import Value
from tensorbroker_worker.scheduling.models import Model
from tensorbroker_worker.scheduling.programs import SizedProgram
from tensorbroker_worker.serving.replies import Debt
from tensorbroker_worker.serving.session import Session
from tensorbroker_worker.serving.work import CallWork


def call_of(
    session: Session,
    model: Model,
    sized: SizedProgram,
    record: compute.Run | compute.Call,
    debt: Debt,
    request: int,
) -> CallWork:
    """It wants and fetches every output. Unless it `is_enclosed`, its inputs have yet to be looked up."""
    scalars, given, unbound = model.scalars, record.inputs, model.unbound
    if record.scalars:
        if model.merge:
            raise ProtocolError("a program whose calls merge takes all of its scalars when it is bound")
        scalars += record.scalars
    if len(given) != len(unbound) or len(scalars) != sized.scalar_bytes:
        raise ProtocolError("a run's inputs or scalars do not match its program")
    if model.padded_weights:
        for position, weight in model.padded_weights.items():
            _check(weight, sized.inputs[position])
    inputs, sizes, is_enclosed = {}, sized.input_bytes, True
    for position, data in zip(unbound, given):
        inputs[position] = data
        if type(data) is not bytes or len(data) != sizes[position]:
            is_enclosed = False
    wanted = model.program.all_outputs
    return CallWork(
        session, session, model, sized, inputs, is_enclosed, wanted, scalars, debt, perf_counter(), request, wanted
    )


def target_of(session: Session, sized: SizedProgram, target: compute.SegmentRef) -> dict[int, Array]:
    """A call's `into`. Raises OSError for a segment that cannot be mapped."""
    if len(sized.outputs) != 1:
        raise ProtocolError(f"a call into a segment takes one output, not {len(sized.outputs)}")
    return {0: sized.outputs[0].over(session.mappings.of(target, sized.result_bytes))}


def look_up(session: Session, call: CallWork) -> None:
    """Replace ids by tensors, and segments by their bytes. Raises OSError for one that cannot be mapped."""
    sized, held = call.sized, []
    for position, given in call.inputs.items():
        size = sized.input_bytes[position]
        if type(given) is int:
            call.inputs[position] = value = session.tensors.get(given)
            if value.digest is not None:
                raise ProtocolError(f"tensor {given} is published, so a program must be bound to it as a weight")
            _check(value, sized.inputs[position])
            held.append(value)
        elif type(given) is not bytes:
            call.inputs[position] = memoryview(session.mappings.of(given, size))[:size]
            call.shared_bytes += size
        elif len(given) != size:
            raise ProtocolError(f"a run's input of {sized.inputs[position]} does not come with {size} bytes")
    call.held = held
    call.model.takes_tensors |= bool(held)


def _check(value: Value, spec: Spec) -> None:
    if value.spec != spec and value.failure is None:
        raise ProtocolError(f"a run's input is {value.spec}, but its program takes {spec}")
