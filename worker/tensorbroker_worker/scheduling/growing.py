"""Appends in place. A tensor that grows, as a decoder's cache does, lies in memory with spare capacity.

Its earlier values lie there too, and stay as they are, since rows are only ever added behind the last.
"""

import numpy as np

from tensorbroker_protocol.host.copying import copy_into
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_worker.backends.interface import Lane
from tensorbroker_worker.scheduling.calls import Call
from tensorbroker_worker.scheduling.lanes import Job
from tensorbroker_worker.scheduling.memory import Growable, Memory, Value
from tensorbroker_worker.scheduling.programs import capacity_rows

_COPIED_AT_ONCE_BYTES = 2**20


async def append(memory: Memory, job: Job, call: Call) -> Value | None:
    """The result of a call that appends. None if no spare capacity can be had, and it must run like any other."""
    if not all(type(x := call.inputs.get(n)) is Value and x.spec.size and not x.failure for n in (0, 1)):
        return None
    base, rows, (spec,), device = call.inputs[0], call.inputs[1], call.sized.outputs, memory.device
    quotas = (call.caller.quota, memory.quota)
    is_long = (
        base.growable is None or not base.growable.takes(base.spec, spec)
    ) or rows.nbytes > _COPIED_AT_ONCE_BYTES
    whole = Spec(spec.dtype, (capacity_rows(spec), *spec.shape[1:]))
    if device is not None:
        if not device.holds(whole):
            return None
        start, added = await memory.on_device(base), await memory.on_device(rows)
        if is_long:
            await job.turn(Lane.DEVICE)
    # From here, nothing waits until the rows' place is claimed.
    is_new = (growable := base.growable) is None or not growable.takes(base.spec, spec)
    if not all(quota.has_room((whole if is_new else spec).nbytes) for quota in quotas):
        return None
    if growable is None or is_new:
        if device is None:
            growable = Growable(
                whole.size, np.empty(whole.size, spec.dtype), None, quotas, whole.nbytes - spec.nbytes
            )
        else:
            growable = Growable(
                whole.size, None, device.stack(whole, [(start, base.spec)]), quotas, whole.nbytes - spec.nbytes
            )
    result: Value = growable.claim(spec)
    try:
        if device is not None:
            device.write(growable.buffer, base.spec.size, added, rows.spec)
        elif result.host is not None:
            length = base.spec.shape[0]
            for pair in [(result.host[length:], rows.host), (result.host[:length], base.host)][: 1 + is_new]:
                await job.on_host(copy_into, *pair) if is_long else copy_into(*pair)
    except Exception:
        memory.discard(result)
        raise
    return result
