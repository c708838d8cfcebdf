"""What wgpu does not tell: whether the Vulkan loader is there, and a card's memory size and UUID."""

import ctypes
import uuid
from collections.abc import Sequence
from ctypes import Structure, byref, c_char_p, c_uint8, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

_LOADER = "libvulkan.so.1"
_VERSION_1_1 = 1 << 22 | 1 << 12
_APPLICATION_INFO, _INSTANCE_CREATE_INFO, _PROPERTIES_2, _ID_PROPERTIES = 0, 1, 1000059001, 1000071004
_DEVICE_LOCAL = 1
_HEAD = (("sType", c_uint32), ("pNext", c_void_p))


class _ApplicationInfo(Structure):
    _fields_ = (
        *_HEAD,
        *(("pApplicationName", c_char_p), ("applicationVersion", c_uint32)),
        *(("pEngineName", c_char_p), ("engineVersion", c_uint32), ("apiVersion", c_uint32)),
    )


class _InstanceCreateInfo(Structure):
    _fields_ = (
        *(*_HEAD, ("flags", c_uint32), ("pApplicationInfo", ctypes.POINTER(_ApplicationInfo))),
        *(("enabledLayerCount", c_uint32), ("ppEnabledLayerNames", c_void_p)),
        *(("enabledExtensionCount", c_uint32), ("ppEnabledExtensionNames", c_void_p)),
    )


class _IDProperties(Structure):
    _fields_ = (
        *(*_HEAD, ("deviceUUID", c_uint8 * 16), ("driverUUID", c_uint8 * 16)),
        *(("deviceLUID", c_uint8 * 8), ("deviceNodeMask", c_uint32), ("deviceLUIDValid", c_uint32)),
    )


class _Properties2(Structure):
    _fields_ = (
        *(*_HEAD, ("apiVersion", c_uint32), ("driverVersion", c_uint32)),
        *(("vendorID", c_uint32), ("deviceID", c_uint32), ("deviceType", c_uint32)),
        *(("deviceName", c_uint8 * 256), ("pipelineCacheUUID", c_uint8 * 16)),
        *(("limits", c_uint64 * 63), ("sparseProperties", c_uint32 * 5)),
    )


class _MemoryHeap(Structure):
    _fields_ = (("size", c_uint64), ("flags", c_uint32))


class _MemoryProperties(Structure):
    _fields_ = (
        *(("memoryTypeCount", c_uint32), ("memoryTypes", c_uint32 * 2 * 32)),
        *(("memoryHeapCount", c_uint32), ("memoryHeaps", _MemoryHeap * 16)),
    )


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
    """The UUIDs of wgpu's adapters, given by vendor and device ids. One is empty where it cannot be told.

    wgpu keeps Vulkan's order, which is all that tells identical cards apart.
    """
    cards, found = _cards(), []
    for position, ids in enumerate(adapters):
        alike = [card.uuid for card in cards if card.ids == ids]
        found.append(alike[adapters[:position].count(ids)] if len(alike) == adapters.count(ids) else "")
    return found


def _cards() -> list[_Card]:
    if not loader_present():
        return []
    vulkan = ctypes.CDLL(_LOADER)
    application = _ApplicationInfo(_APPLICATION_INFO, apiVersion=_VERSION_1_1)
    info = _InstanceCreateInfo(_INSTANCE_CREATE_INFO, pApplicationInfo=ctypes.pointer(application))
    instance = c_void_p()
    if vulkan.vkCreateInstance(byref(info), None, byref(instance)) != 0:
        return []
    try:
        handles = (c_void_p * 64)()
        count = c_uint32(len(handles))
        if vulkan.vkEnumeratePhysicalDevices(instance, byref(count), handles) < 0:
            return []
        return [_describe(vulkan, c_void_p(handle)) for handle in handles[: count.value]]
    finally:
        vulkan.vkDestroyInstance(instance, None)


def _describe(vulkan: ctypes.CDLL, handle: c_void_p) -> _Card:
    identity, memory = _IDProperties(_ID_PROPERTIES), _MemoryProperties()
    properties = _Properties2(_PROPERTIES_2, ctypes.addressof(identity))
    vulkan.vkGetPhysicalDeviceProperties2(handle, byref(properties))
    vulkan.vkGetPhysicalDeviceMemoryProperties(handle, byref(memory))
    heaps = memory.memoryHeaps[: memory.memoryHeapCount]
    return _Card(
        (properties.vendorID, properties.deviceID),
        str(uuid.UUID(bytes=bytes(identity.deviceUUID))) if any(identity.deviceUUID) else "",
        max((heap.size for heap in heaps if heap.flags & _DEVICE_LOCAL), default=None),
    )
