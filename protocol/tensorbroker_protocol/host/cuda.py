"""Which cards the ids in CUDA_VISIBLE_DEVICES mean. Ray's GPU ids are such ids too.

NVML and Vulkan number the cards in other orders, and CUDA's own depends on CUDA_DEVICE_ORDER. So CUDA's driver is
asked. It reads the variable only once, and cannot be unloaded, so for other ids than a process's own,
this file runs as another process.
"""

import ctypes
import os
import re
import subprocess
import sys
import uuid

NVIDIA = 0x10DE  # its PCI vendor id

_WHOLE_UUID = re.compile(r"GPU-([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})", re.IGNORECASE)
_DRIVER = "libcuda.so.1"
_DRIVER_SECONDS = 60


def uuid_of(gpu_id: int | str) -> str:
    """As `tensorbroker worker --device` takes it. Raises LookupError, with the reason."""
    found = uuids_of(str(gpu_id))
    if len(found) != 1:
        raise LookupError(f"CUDA finds {len(found)} cards by that id")
    return found[0]


def uuids_of(text: str) -> list[str]:
    """The cards that CUDA shows if its variable has this text. Raises LookupError, with the reason."""
    text = text.strip()
    if not text or text.startswith("-"):
        return []
    if all(whole := [_WHOLE_UUID.fullmatch(part.strip()) for part in text.split(",")]):
        return [match[1].lower() for match in whole if match]
    try:
        asked = subprocess.run(
            [sys.executable, "-I", __file__],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": text},
            capture_output=True,
            text=True,
            timeout=_DRIVER_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise LookupError(f"CUDA's driver did not answer within {_DRIVER_SECONDS} s") from None
    if asked.returncode:
        raise LookupError(asked.stderr.strip() or "CUDA's driver crashed")
    return [match[1] for match in _WHOLE_UUID.finditer(asked.stdout)]


def has_driver() -> bool:
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return False
    return True


def visible_cards() -> list[str]:
    """The UUIDs of this process's cards, in CUDA's order. It starts CUDA. Raises LookupError, with the reason."""
    try:
        cuda = ctypes.CDLL(_DRIVER)
    except OSError:
        raise LookupError(
            "only NVIDIA's driver can tell, and libcuda.so.1 is not installed. "
            "In an NVIDIA container, set NVIDIA_DRIVER_CAPABILITIES=all"
        ) from None

    def call(function: str, *arguments: object) -> None:
        if code := getattr(cuda, function)(*arguments):
            name = ctypes.c_char_p()
            cuda.cuGetErrorName(code, ctypes.byref(name))
            raise LookupError(f"CUDA's {function} failed with {name.value.decode() if name.value else code}")

    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    cards = []
    for ordinal in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), ordinal)
        # For a MIG instance the older function gives the whole card, parts of which are other tasks'.
        call("cuDeviceGetUuid_v2" if hasattr(cuda, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid", raw, device)
        cards.append(str(uuid.UUID(bytes=raw.raw)))
    return cards


if __name__ == "__main__":
    try:
        print(*(f"GPU-{card}" for card in visible_cards()))
    except LookupError as error:
        sys.exit(str(error))
