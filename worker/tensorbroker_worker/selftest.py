"""The known answer that a worker must compute before it counts as available."""

from collections.abc import Mapping

import numpy as np

from tensorbroker_protocol.messages.control import Terms
from tensorbroker_protocol.ops.dtypes import Array, Spec
from tensorbroker_protocol.ops.graph import pack_structure
from tensorbroker_worker.loop.tasks import Signal
from tensorbroker_worker.scheduling.batcher import Batcher
from tensorbroker_worker.scheduling.calls import Call, Caller
from tensorbroker_worker.scheduling.lanes import Job, Lanes
from tensorbroker_worker.scheduling.memory import Memory, Quota, Value
from tensorbroker_worker.scheduling.models import Model
from tensorbroker_worker.scheduling.programs import Programs
from tensorbroker_worker.scheduling.shares import Share

_SPEC = Spec("float32", (4,))
_STRUCTURE = pack_structure([("input", _SPEC, ()), ("multiply", (), (0, 0)), ("add", (), (1, 0))], [2])


def check(memory: Memory, lanes: Lanes) -> None:
    """Raise unless x * x + x comes out right."""
    result = lanes.complete(_compute(memory, lanes)).tolist()
    if result != [2, 6, 12, 20]:
        raise ArithmeticError(f"x * x + x for x = [1, 2, 3, 4] came out as {result}")


class _Lone(Call):
    keeps = True

    def __init__(self) -> None:
        self.results: Signal[Mapping[int, Value]] = Signal()

    def finish(self, results: Mapping[int, Value]) -> None:
        self.results.set(results)


class Bench:
    """Runs structures with no session."""

    def __init__(self, memory: Memory, lanes: Lanes) -> None:
        self._memory = memory
        self._programs = Programs(memory)
        self._batcher = Batcher(lanes, memory, self._programs)

    async def compute(self, structure: bytes, inputs: list[Value], scalars: bytes = b"") -> Array:
        """The first output, from the device if there is one."""
        program, call = await self._programs.define(structure), _Lone()
        sized = program.at(())
        assert sized is not None
        call.caller = Caller(Share(1), Quota(None, ""))
        weights = {position: value for position, value in enumerate(inputs) if value.digest is not None}
        call.model = Model(program, weights, b"", False, Terms(host_threshold=0, op_fallback=False))
        call.inputs = {position: inputs[position] for position in call.model.unbound}
        call.sized, call.scalars, call.wanted, call.fetch = sized, scalars, (0,), (0,)
        self._batcher.submit(call)
        result = (await call.results)[0]
        if result.failure is not None:
            raise result.failure.exception()
        array = await self._memory.on_host(result)
        self._memory.discard(result)
        return array


async def _compute(memory: Memory, lanes: Lanes) -> Array:
    if memory.device is not None:
        await memory.device.warm_up(Job(lanes, [Share(1)]))
    x = Value(_SPEC, np.array([1, 2, 3, 4], np.float32))
    result = await Bench(memory, lanes).compute(_STRUCTURE, [x])
    memory.discard(x)
    if memory.device is not None:
        memory.device.trim()
    return result
