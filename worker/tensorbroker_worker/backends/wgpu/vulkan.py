"""The two things that wgpu does not tell: whether the Vulkan loader is there, and a card's memory size."""

import ctypes
import struct

_LOADER = "libvulkan.so.1"
_INSTANCE_CREATE_INFO = 1
_INSTANCE_CREATE_INFO_BYTES = 64
# In VkPhysicalDeviceProperties, vendorID and deviceID follow two 32-bit versions.
_IDS_OFFSET = 8
# VkPhysicalDeviceMemoryProperties: a count, 32 memory types of 8 bytes, a count, then heaps of 16 bytes.
_HEAP_COUNT_OFFSET = 260
_HEAPS_OFFSET = 264
_HEAP_BYTES = 16
_DEVICE_LOCAL = 1


def loader_present() -> bool:
    try:
        ctypes.CDLL(_LOADER)
    except OSError:
        return False
    return True


def device_memory(vendor_id: int, device_id: int) -> int | None:
    """The largest device-local heap of the card with these ids, or None if it cannot be told."""
    if not loader_present():
        return None
    vulkan = ctypes.CDLL(_LOADER)
    info = ctypes.create_string_buffer(struct.pack("I", _INSTANCE_CREATE_INFO), _INSTANCE_CREATE_INFO_BYTES)
    instance = ctypes.c_void_p()
    if vulkan.vkCreateInstance(info, None, ctypes.byref(instance)) != 0:
        return None
    try:
        cards = (ctypes.c_void_p * 64)()
        count = ctypes.c_uint32(len(cards))
        if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), cards) < 0:
            return None
        answer = ctypes.create_string_buffer(4096)
        for card in cards[: count.value]:
            vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(card), answer)
            if struct.unpack_from("II", answer, _IDS_OFFSET) != (vendor_id, device_id):
                continue
            vulkan.vkGetPhysicalDeviceMemoryProperties(ctypes.c_void_p(card), answer)
            (heap_count,) = struct.unpack_from("I", answer, _HEAP_COUNT_OFFSET)
            heaps = [struct.unpack_from("QI", answer, _HEAPS_OFFSET + i * _HEAP_BYTES) for i in range(heap_count)]
            return max((size for size, flags in heaps if flags & _DEVICE_LOCAL), default=None)
        return None
    finally:
        vulkan.vkDestroyInstance(instance, None)
