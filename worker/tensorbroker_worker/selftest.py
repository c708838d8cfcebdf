"""The known answer that a worker must compute before it counts as available."""

import numpy as np

from tensorbroker_protocol.control import Terms
from tensorbroker_protocol.dtypes import Array, Spec
from tensorbroker_protocol.graph import pack_structure
from tensorbroker_worker.engine import Engine, Task
from tensorbroker_worker.lanes import Job, Lanes
from tensorbroker_worker.scheduler import Share
from tensorbroker_worker.store import Quota, Store, Value

_SPEC = Spec("float32", (4,))
_STRUCTURE = pack_structure([("input", _SPEC, ()), ("multiply", (), (0, 0)), ("add", (), (1, 0))], [2])


def check(store: Store, lanes: Lanes) -> None:
    """Raise unless x * x + x comes out right."""
    result = lanes.complete(_compute(store, lanes)).tolist()
    if result != [2, 6, 12, 20]:
        raise ArithmeticError(f"x * x + x for x = [1, 2, 3, 4] came out as {result}")


async def _compute(store: Store, lanes: Lanes) -> Array:
    if store.device is not None:
        await store.device.examine(Job(lanes, [Share(1)]))
    engine = Engine(store)
    x = Value(_SPEC, np.array([1, 2, 3, 4], np.float32))
    task = Task(await engine.program(_STRUCTURE), [x], b"", (2,), (), Terms(host_threshold=0))
    (y,) = (await engine.attempt(Job(lanes, [Share(1)]), task, Quota(None, ""))).values()
    result = await store.on_host(y)
    store.discard(x)
    store.discard(y)
    if store.device is not None:
        store.device.pool.trim(0)
    return result
