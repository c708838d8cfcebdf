"""Appends in place. A tensor that grows, as a decoder's cache does, lies at the start of a larger room.

Its earlier values lie there too, and stay as they are, since rows are only ever added behind the last.
"""

import numpy as np

from tensorbroker_protocol.host.copying import copy_into
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_worker.backends.interface import Lane
from tensorbroker_worker.scheduling.calls import Call
from tensorbroker_worker.scheduling.lanes import Job
from tensorbroker_worker.scheduling.memory import Memory, Room, Value
from tensorbroker_worker.scheduling.programs import roomy

_COPIED_AT_ONCE_BYTES = 2**20


async def append(memory: Memory, job: Job, call: Call) -> Value | None:
    """The result of a call that appends. None if there is no room to be had, and it must run as any other."""
    if not all(type(x := call.inputs.get(n)) is Value and x.spec.size and not x.failure for n in (0, 1)):
        return None
    base, rows, (spec,), device = call.inputs[0], call.inputs[1], call.binding.outputs, memory.device
    quotas = (call.caller.quota, memory.quota)
    is_long = (base.room is None or not base.room.takes(base.spec, spec)) or rows.nbytes > _COPIED_AT_ONCE_BYTES
    whole = Spec(spec.dtype, (roomy(spec), *spec.shape[1:]))
    if device is not None:
        if not device.holds(whole):
            return None
        start, added = await memory.on_device(base), await memory.on_device(rows)
        if is_long:
            await job.turn(Lane.DEVICE)
    # From here, nothing waits until the rows' place is claimed.
    is_new = (room := base.room) is None or not room.takes(base.spec, spec)
    if not all(quota.has_room((whole if is_new else spec).nbytes) for quota in quotas):
        return None
    if room is None or is_new:
        if device is None:
            room = Room(whole.size, np.empty(whole.size, spec.dtype), None, quotas, whole.nbytes - spec.nbytes)
        else:
            room = Room(
                whole.size, None, device.stack(whole, [(start, base.spec)]), quotas, whole.nbytes - spec.nbytes
            )
    result: Value = room.claim(spec)
    try:
        if device is not None:
            device.write(room.buffer, base.spec.size, added, rows.spec)
        elif result.host is not None:
            length = base.spec.shape[0]
            for pair in [(result.host[length:], rows.host), (result.host[:length], base.host)][: 1 + is_new]:
                await job.on_host(copy_into, *pair) if is_long else copy_into(*pair)
    except Exception:
        memory.discard(result)
        raise
    return result
