"""Which buffers a run needs. Temporaries share one where their lives do not overlap."""

from collections.abc import Callable

from tensorbroker_worker.backends.wgpu.codegen.shader import FAULT_BUFFER
from tensorbroker_worker.backends.wgpu.codegen.storage import device_bytes
from tensorbroker_worker.backends.wgpu.compiler import Code


def plan_buffers(code: Code, rounded: Callable[[int], int]) -> tuple[dict[int, int], list[int]]:
    """Each id's position among a run's buffers, and the sizes of those that follow the inputs."""
    fresh = [buffer_id for buffer_id in code.outputs.values() if buffer_id not in code.inputs]
    positions = {buffer_id: position for position, buffer_id in enumerate((*code.inputs, *fresh))}
    sizes = [rounded(device_bytes(code.specs[buffer_id])) for buffer_id in fresh]
    last_use = {buffer_id: number for number, one in enumerate(code.dispatches) for buffer_id in one.buffer_ids}
    spare: dict[int, list[int]] = {}
    temporary: dict[int, int] = {}
    for number, dispatch in enumerate(code.dispatches):
        for buffer_id in dispatch.buffer_ids:
            if buffer_id in positions:
                continue
            size = rounded(code.scratch_bytes[buffer_id] if buffer_id < 0 else device_bytes(code.specs[buffer_id]))
            if buffer_id != FAULT_BUFFER:
                temporary[buffer_id] = size
            if buffer_id in temporary and spare.get(size):
                positions[buffer_id] = spare[size].pop()
            else:
                positions[buffer_id] = len(code.inputs) + len(sizes)
                sizes.append(size)
        for buffer_id in dispatch.buffer_ids:
            if last_use[buffer_id] == number and buffer_id in temporary:
                spare.setdefault(temporary.pop(buffer_id), []).append(positions[buffer_id])
    return positions, sizes
