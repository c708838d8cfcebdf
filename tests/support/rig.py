"""A worker's backend in the test's own process, for what a client cannot choose."""

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.graph import pack_structure
from tensorbroker_worker import selftest
from tensorbroker_worker.backends import registry
from tensorbroker_worker.backends.interface import Device, Setup
from tensorbroker_worker.loop.tasks import Tasks
from tensorbroker_worker.scheduling.lanes import Lanes
from tensorbroker_worker.scheduling.memory import Memory, Value


class Rig:
    def __init__(self, engine="wgpu", checked=False, adapters=True):
        adapter = min(
            registry.survey(engine).adapters if adapters else (), key=lambda adapter: adapter.software, default=None
        )
        setup = Setup(tasks := Tasks(), adapter and adapter.identity, None, checked)
        self.backend = registry.start(engine, setup)
        self.device = self.backend if isinstance(self.backend, Device) else None
        self.memory = Memory(tasks, registry.start(registry.HOST, setup), self.device, 2**40)
        self.lanes = Lanes(tasks, self.device)
        selftest.check(self.memory, self.lanes)

    def run(self, arrays, entries):
        """The last of `entries`, which follow one input for each array. Nothing is planned in advance."""
        values = [Value(Spec(array.dtype.name, array.shape), array) for array in arrays]
        entries = [*(("input", value.spec, ()) for value in values), *entries]
        structure = pack_structure(entries, [len(entries) - 1])
        try:
            return self.lanes.complete(selftest.Bench(self.memory, self.lanes).compute(structure, values))
        finally:
            for value in values:
                self.memory.discard(value)
