"""Which of a host's adapters get a worker."""

from collections.abc import Sequence

from tensorbroker_protocol.errors import BackendUnavailable
from tensorbroker_protocol.messages.control import Adapter, Obstacle, Survey


def choose(devices: Sequence[str] | None, survey: Survey) -> tuple[tuple[Adapter, ...], int]:
    """The adapters that --device names, and the number of CPU workers."""
    if devices is None:
        cards = tuple(adapter for adapter in survey.adapters if not (adapter.software or adapter.hidden))
        return cards, 0 if cards else 1
    wanted = [part.strip().lower() for device in devices for part in device.split(",")]
    chosen = []
    for device in (device for device in wanted if device != "cpu"):
        # NVIDIA's tools put "GPU-" or "MIG-" before the UUID.
        uuid = device.removeprefix("gpu-").removeprefix("mig-").replace("-", "")
        fitting = [
            a
            for a in survey.adapters
            if (a.software if device == "software" else uuid == (a.uuid.replace("-", "") or None))
        ]
        if not fitting:
            fallbacks = {a.fallback for a in survey.adapters}
            found = [f"{a.uuid or 'no UUID'} ({a.name})" for a in survey.adapters if a.position not in fallbacks]
            present = [f"This host has {', '.join(found)}."] if found else []
            present += ["{}. {}".format(*survey.obstacle)] if survey.obstacle else []
            raise BackendUnavailable(
                f"--device {device} names no adapter. Give a UUID, cpu or software. {' '.join(present)}"
            )
        chosen.append(fitting[0])
    return tuple(dict.fromkeys(chosen)), wanted.count("cpu")


def narrowed(devices: Sequence[str] | None, survey: Survey) -> Survey:
    """The survey, cut to what the broker's host offers. A software adapter stays: it starts only on demand."""
    chosen = choose(devices, survey)[0]
    kept = tuple(adapter for adapter in survey.adapters if adapter.software or adapter in chosen)
    left = [adapter for adapter in survey.adapters if adapter not in kept]
    if not left or not all(adapter.software for adapter in kept):
        return survey.replace(adapters=kept)
    cause = left[0].hidden if devices is None else "it is not among the pool's devices"
    remedy = f"To use it, start the pool with --device {left[0].uuid}."
    return Survey(kept, Obstacle(f"{left[0].name} is left alone, since {cause}", remedy))
