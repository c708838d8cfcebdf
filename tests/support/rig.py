"""A GPU worker's engine in the test's own process, for what a client cannot choose."""

from tensorbroker_protocol.dtypes import Spec
from tensorbroker_protocol.graph import pack_structure
from tensorbroker_worker import selftest
from tensorbroker_worker.backends.wgpu import adapters
from tensorbroker_worker.backends.wgpu.device import Device
from tensorbroker_worker.lanes import Lanes
from tensorbroker_worker.store import Store, Value
from tensorbroker_worker.tasks import Tasks


class Rig:
    def __init__(self):
        adapter = min(adapters.listed(), key=lambda adapter: adapter.software)
        tasks = Tasks()
        self.device = Device(tasks, adapter.identity, None)
        self.store = Store(tasks, self.device, 2**40)
        self.lanes = Lanes(tasks, self.device.queue)
        selftest.check(self.store, self.lanes)

    def run(self, arrays, entries):
        """The last of `entries`, which follow one input for each array. Nothing is planned in advance."""
        values = [Value(Spec(array.dtype.name, array.shape), array) for array in arrays]
        entries = [*(("input", value.spec, ()) for value in values), *entries]
        structure = pack_structure(entries, [len(entries) - 1])
        try:
            return self.lanes.complete(selftest.Bench(self.store, self.lanes).compute(structure, values))
        finally:
            for value in values:
                self.store.discard(value)
