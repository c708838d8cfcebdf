"""A GPU worker's engine in the test's own process, for what a client cannot choose."""

from tensorbroker_protocol.control import Terms
from tensorbroker_protocol.dtypes import Spec
from tensorbroker_protocol.graph import pack_structure
from tensorbroker_worker import selftest
from tensorbroker_worker.backends.wgpu import native
from tensorbroker_worker.backends.wgpu.device import Device
from tensorbroker_worker.engine import Engine, Task
from tensorbroker_worker.lanes import Job, Lanes
from tensorbroker_worker.scheduler import Share
from tensorbroker_worker.store import Quota, Store, Value
from tensorbroker_worker.tasks import Tasks


class Rig:
    def __init__(self):
        adapters = native.list_adapters()
        position = min(range(len(adapters)), key=lambda n: native.is_software(adapters[n]))
        tasks = Tasks()
        self.device = Device(tasks, position, None)
        self.store = Store(tasks, self.device, 2**40)
        self.lanes = Lanes(tasks, self.device.queue)
        selftest.check(self.store, self.lanes)

    def run(self, arrays, entries):
        """The last of `entries`, which follow one input for each array. Nothing is planned in advance."""
        values = [Value(Spec(array.dtype.name, array.shape), array) for array in arrays]
        entries = [*(("input", value.spec, ()) for value in values), *entries]
        last = len(entries) - 1

        async def compute():
            engine = Engine(self.store)
            program = await engine.program(pack_structure(entries, [last]))
            task = Task(program, values, b"", (last,), (), Terms(host_threshold=0, op_fallback=False))
            results = await engine.attempt(Job(self.lanes, [Share(1)]), task, Quota(None, ""))
            values.append(results[last])
            return await self.store.on_host(results[last])

        try:
            return self.lanes.complete(compute())
        finally:
            for value in values:
                self.store.discard(value)
