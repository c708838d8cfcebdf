"""A run's program and inputs, checked against each other."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from tensorbroker_protocol import compute
from tensorbroker_protocol.errors import ProtocolError
from tensorbroker_protocol.shared_memory import SegmentRef
from tensorbroker_worker.engine import Program
from tensorbroker_worker.session import Session
from tensorbroker_worker.store import Value

_spec = attrgetter("spec")


def operands(
    session: Session, step: compute.Run | compute.Fetch, enclosed: Sequence[bytes], shared: Sequence[SegmentRef]
) -> tuple[Program, list[Value]]:
    """Raises ProtocolError, or OSError for a segment that cannot be mapped."""
    program = session.programs.get(step.slot)
    if program is None:
        raise ProtocolError(f"program slot {step.slot} is empty")
    if len(step.inputs) != len(program.input_specs) or len(step.scalars) != program.graph.scalar_bytes:
        raise ProtocolError("a run's inputs or scalars do not match its program")
    # A training step has hundreds of inputs, so the usual case takes no loop in Python.
    inputs: list[Any] = list(map(session.tensors.get, step.inputs))
    if (
        not (enclosed or session.arriving)
        and min(step.inputs, default=1) > 0
        and all(inputs)
        and list(map(_spec, inputs)) == program.input_specs
    ):
        return program, inputs
    inputs = []
    pieces, segments = iter(enclosed), iter(shared)
    for tensor, spec in zip(step.inputs, program.input_specs):
        if tensor > 0:
            value = session.get(tensor)
            if value.spec != spec and value.failure is None:
                raise ProtocolError(f"a run's input is {value.spec}, but its program takes {spec}")
        elif tensor == compute.SHARED and (ref := next(segments, None)) is not None:
            value = Value(spec, spec.over(session.segment(ref, spec.nbytes)))
        elif tensor == compute.ENCLOSED and (data := next(pieces, None)) is not None and len(data) == spec.nbytes:
            value = Value(spec, spec.over(data))
        else:
            raise ProtocolError(f"a run's input of {spec} does not come with {spec.nbytes} bytes")
        inputs.append(value)
    return program, inputs
