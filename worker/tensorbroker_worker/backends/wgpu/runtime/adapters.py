"""This host's adapters, each once, and which of them are left alone unless they are asked for."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from tensorbroker_protocol.host import cuda
from tensorbroker_protocol.messages.control import Adapter
from tensorbroker_worker.backends.wgpu.runtime import native, vulkan

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def listed() -> dict[Adapter, Any]:
    """wgpu's adapters. One whose driver has two manifests comes twice, and counts once."""
    found = native.list_adapters()
    uuids = vulkan.uuids([(a.info["vendor_id"], a.info["device_id"]) for a in found])
    return {
        Adapter(position, native.name_of(own), native.is_software(own), uuid, vendor=own.info["vendor_id"]): own
        for position, (own, uuid) in enumerate(zip(found, uuids))
        if not uuid or uuid not in uuids[:position]
    }


def find(identity: str) -> Any:
    for adapter, own in listed().items():
        if adapter.identity == identity:
            return own
    raise LookupError(f"the adapter {identity} is no longer listed")


def with_reasons_to_hide(infos: Mapping[Adapter, Mapping[str, Any]]) -> tuple[Adapter, ...]:
    hidden = _hidden_from_cuda([adapter for adapter, info in infos.items() if info["vendor_id"] == cuda.NVIDIA])
    kinds = {adapter: info["adapter_type"] for adapter, info in infos.items() if adapter not in hidden}
    if "DiscreteGPU" in kinds.values():
        hidden |= {a: "the host has a discrete card" for a, kind in kinds.items() if kind == "IntegratedGPU"}
    return tuple(a.replace(hidden=hidden.get(a, ""), integrated=kinds.get(a) == "IntegratedGPU") for a in infos)


def _hidden_from_cuda(cards: Sequence[Adapter]) -> dict[Adapter, str]:
    ids = os.environ.get(_VISIBLE)
    # With one card there is no order to ask for, and a container may have no CUDA driver to ask.
    if ids is None or not cards or (len(cards) == 1 and ids.split(",")[0].strip() == "0"):
        return {}
    try:
        visible, reason = cuda.uuids_of(ids), f"{_VISIBLE} is {ids!r:.100}"
    except LookupError as error:
        visible, reason = [], f"{_VISIBLE} is {ids!r:.100}, and {error}"
    return {card: reason for card in cards if card.uuid not in visible}
