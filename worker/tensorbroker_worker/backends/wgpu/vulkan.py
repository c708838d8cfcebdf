"""What wgpu does not tell: whether the Vulkan loader is there, and a card's memory size and UUID."""

import ctypes
import struct
import uuid
from collections.abc import Sequence
from typing import NamedTuple

_LOADER = "libvulkan.so.1"
_VERSION_1_1 = 1 << 22 | 1 << 12
# Each structure starts with its type and a pointer to the next one, and its own fields follow.
_APPLICATION_INFO, _INSTANCE_CREATE_INFO, _PROPERTIES_2, _ID_PROPERTIES = 0, 1, 1000059001, 1000071004
_FIELDS_OFFSET = struct.calcsize("IP")
_STRUCTURE_BYTES = 4096
# In VkPhysicalDeviceProperties, vendorID and deviceID follow two 32-bit versions.
_IDS_OFFSET = 8
# VkPhysicalDeviceMemoryProperties: a count, 32 memory types of 8 bytes, a count, then heaps of 16 bytes.
_HEAP_COUNT_OFFSET = 260
_HEAPS_OFFSET = 264
_HEAP_BYTES = 16
_DEVICE_LOCAL = 1


class _Card(NamedTuple):
    ids: tuple[int, int]  # of the vendor and the model
    uuid: str
    memory: int | None


def loader_present() -> bool:
    try:
        ctypes.CDLL(_LOADER)
    except OSError:
        return False
    return True


def device_memory(vendor_id: int, device_id: int) -> int | None:
    """The largest device-local heap of the card with these ids, or None if it cannot be told."""
    return next((card.memory for card in _cards() if card.ids == (vendor_id, device_id)), None)


def uuids(adapters: Sequence[tuple[int, int]]) -> list[str]:
    """For the vendor and device ids of wgpu's adapters. A UUID is empty where it cannot be told.

    wgpu keeps Vulkan's order, which is all that tells identical cards apart.
    """
    cards, found = _cards(), []
    for position, ids in enumerate(adapters):
        alike = [card.uuid for card in cards if card.ids == ids]
        found.append(alike[adapters[:position].count(ids)] if len(alike) == adapters.count(ids) else "")
    return found


def _structure(layout: str, *fields: int) -> "ctypes.Array[ctypes.c_char]":
    return ctypes.create_string_buffer(struct.pack(layout, *fields), _STRUCTURE_BYTES)


def _cards() -> list[_Card]:
    if not loader_present():
        return []
    vulkan = ctypes.CDLL(_LOADER)
    application = _structure("IPPIPII", _APPLICATION_INFO, 0, 0, 0, 0, 0, _VERSION_1_1)
    info = _structure("IPIP", _INSTANCE_CREATE_INFO, 0, 0, ctypes.addressof(application))
    instance = ctypes.c_void_p()
    if vulkan.vkCreateInstance(info, None, ctypes.byref(instance)) != 0:
        return []
    try:
        handles = (ctypes.c_void_p * 64)()
        count = ctypes.c_uint32(len(handles))
        if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0:
            return []
        return [_describe(vulkan, ctypes.c_void_p(handle)) for handle in handles[: count.value]]
    finally:
        vulkan.vkDestroyInstance(instance, None)


def _describe(vulkan: ctypes.CDLL, handle: ctypes.c_void_p) -> _Card:
    identity = _structure("I", _ID_PROPERTIES)
    properties = _structure("IP", _PROPERTIES_2, ctypes.addressof(identity))
    vulkan.vkGetPhysicalDeviceProperties2(handle, properties)
    raw = identity.raw[_FIELDS_OFFSET:][:16]
    memory = _structure("")
    vulkan.vkGetPhysicalDeviceMemoryProperties(handle, memory)
    (heap_count,) = struct.unpack_from("I", memory, _HEAP_COUNT_OFFSET)
    heaps = [struct.unpack_from("QI", memory, _HEAPS_OFFSET + i * _HEAP_BYTES) for i in range(heap_count)]
    return _Card(
        struct.unpack_from("II", properties, _FIELDS_OFFSET + _IDS_OFFSET),
        str(uuid.UUID(bytes=raw)) if any(raw) else "",
        max((size for size, flags in heaps if flags & _DEVICE_LOCAL), default=None),
    )
