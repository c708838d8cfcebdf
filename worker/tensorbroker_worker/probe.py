"""Lists the adapters. It is a process of its own, so that a crashing driver takes nothing else along."""

import os
import sys

from tensorbroker_protocol import codec
from tensorbroker_protocol.control import Obstacle, Survey


def survey() -> Survey:
    try:
        from tensorbroker_worker.backends.wgpu import adapters, vulkan
    except Exception as error:
        return Survey((), Obstacle(f"wgpu cannot be loaded: {error}", "Reinstall it: pip install wgpu."))
    if found := adapters.listed():
        return Survey(adapters.with_reasons_to_hide({adapter: own.info for adapter, own in found.items()}), None)
    if sys.platform == "linux" and not vulkan.loader_present():
        remedy = "Install it (libvulkan1 on Debian and Ubuntu), and your card's Vulkan driver."
        return Survey((), Obstacle("the Vulkan loader, libvulkan.so.1, is not installed", remedy))
    remedy = "Install your card's Vulkan driver. In an NVIDIA container, set NVIDIA_DRIVER_CAPABILITIES=all."
    return Survey((), Obstacle("no Vulkan driver reports an adapter", remedy))


def main() -> None:
    # Drivers print to standard output, so the result keeps a descriptor of its own.
    with os.fdopen(os.dup(1), "wb") as result:
        os.dup2(2, 1)
        result.write(codec.pack(survey()))
