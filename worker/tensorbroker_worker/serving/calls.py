"""The steps that bind a program, and that make work of its runs and calls."""

import contextlib
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tensorbroker_protocol.errors import Failure, ProtocolError
from tensorbroker_protocol.messages import compute
from tensorbroker_worker.scheduling.batcher import CANCELLED, Batcher
from tensorbroker_worker.scheduling.lanes import Lanes
from tensorbroker_worker.scheduling.memory import Memory
from tensorbroker_worker.scheduling.models import Model
from tensorbroker_worker.scheduling.programs import Programs
from tensorbroker_worker.serving.access import Access
from tensorbroker_worker.serving.handles import Models
from tensorbroker_worker.serving.mappings import unmapped
from tensorbroker_worker.serving.operands import call_of, look_up, target_of
from tensorbroker_worker.serving.replies import Debt
from tensorbroker_worker.serving.session import Session, Waiting
from tensorbroker_worker.serving.work import CallWork

# How far past a run to look for a read of its output.
_LOOKAHEAD = 4


class Dropped(NamedTuple):
    """Stands in the queue for a Run that is not to be made."""

    outputs: tuple[int, ...]
    failure: Failure


class Calls:
    def __init__(self, lanes: Lanes, memory: Memory, models: Models, access: Access, blame_file: Path) -> None:
        self._tasks, self._access, self.blame_file = lanes.tasks, access, blame_file
        self._memory, self.programs = memory, Programs(memory)
        self.batcher = Batcher(lanes, memory, self.programs)
        self.models = models

    def start_call(self, session: Session, record: compute.Call, debt: Debt, is_due: bool = False) -> bool:
        """False if it has to wait: for its model, or unless it is stateless, until it `is_due` as a step."""
        model = session.handles.models.get(record.handle)
        if model is None or (sized := model.program.at(record.sizes)) is None:
            return False
        call = call_of(session, model, sized, record, debt, record.request)
        if not is_due and (session.isolated or (not call.is_enclosed and int in map(type, record.inputs))):
            return False
        if record.timeout is not None:
            call.deadline = call.arrival + record.timeout
        try:
            if not call.is_enclosed:
                look_up(session, call)
            if record.target is not None:
                call.into = target_of(session, sized, record.target)
            elif sized.result_bytes >= compute.INLINE_BYTES:
                raise ProtocolError(f"{sized.result_bytes} bytes are too many for a call's answer")
        except OSError as error:
            session.replies.answer(debt, compute.Done(record.request, None, unmapped(error)))
            return True
        if call.held or session.isolated:
            self._add_call(session, call)
            return True
        session.stateless[call] = None
        if model.loaded_at == self._memory.weight_moves:
            self.batcher.submit(call)
        else:
            call.start = self.batcher.submit
            self._access.start(call)
        return True

    def bind(self, session: Session, step: compute.Bind) -> Waiting:
        session.handles.add(step)
        return self._prepare(session, step)

    def call(self, session: Session, step: compute.Call) -> Waiting:
        if not self.start_call(session, step, session.replies.debts[0], is_due=True):
            return self._prepare(session, step)
        session.replies.debts.popleft()
        return None

    def run(self, session: Session, step: compute.Run) -> Waiting:
        model = session.handles.models.get(step.handle)
        if model is None or (sized := model.program.at(step.sizes)) is None:
            return self._prepare(session, step)
        if len(step.outputs) != len(sized.outputs):
            raise ProtocolError(
                f"a run names {len(step.outputs)} outputs, and its program has {len(sized.outputs)}"
            )
        call = call_of(session, model, sized, step, session.replies.debts[0], 0)
        if not call.is_enclosed:
            look_up(session, call)
        if not all(step.outputs):
            call.wanted = tuple([position for position, tensor in enumerate(step.outputs) if tensor])
        call.name, call.keeps, call.fetch = "Run", True, ()
        call.debt.open += 1
        for later in islice(session.steps, _LOOKAHEAD):
            if type(later) is compute.Read and later.id and later.id in step.outputs:
                call.fetch += (position := step.outputs.index(later.id),)
                if later.segment is not None and later.may_stay and position not in call.into:
                    spec = sized.outputs[position]
                    with contextlib.suppress(OSError):  # which the read reports
                        call.into = {
                            **call.into,
                            position: spec.over(session.mappings.of(later.segment, spec.nbytes)),
                        }
        self._add_call(session, call)
        call.made = {
            position: session.tensors.promise(step.outputs[position], sized.outputs[position], call)
            for position in call.wanted
        }
        return None

    async def _prepare(self, session: Session, step: compute.Bind | compute.Run | compute.Call) -> None:
        """Make a handle's model, and check it at the sizes of a run or a call, which is then taken again."""
        model = session.handles.models.get(step.handle) or await self.model_of(session, step.handle)
        if session.closed or isinstance(step, compute.Bind):
            return
        if isinstance(model, Model):
            session.steps.appendleft(step)
            await self.programs.analyse(model.program, step.sizes)
        elif isinstance(step, compute.Run):
            session.steps.appendleft(Dropped(step.outputs, model))
        else:
            session.replies.answer(session.replies.debts.popleft(), compute.Done(step.request, None, model))

    async def model_of(self, session: Session, handle: int) -> Model | Failure:
        """Make the model of a handle that has none."""
        bind = session.handles.step_of(handle)
        program = await self.programs.define(bind.structure)
        failure = await self._access.refusal(session, [weight.digest for weight in bind.weights])
        if failure is not None or session.closed:
            return failure or CANCELLED
        return session.handles.models.put(handle, self.models.get(program, bind, session.terms), len(program.nodes))

    def _add_call(self, session: Session, call: CallWork) -> None:
        call.is_stateless = call.started = False
        call.start = partial(self._start_isolated, session.token) if session.isolated else self.batcher.submit
        session.add(call)

    def _start_isolated(self, token: bytes, call: CallWork) -> None:
        self._tasks.begin(self.batcher.isolate(call, self.blame_file, token))
