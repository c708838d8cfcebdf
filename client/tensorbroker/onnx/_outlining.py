"""A model's bytes without its large weights, which are left in the file. Protobuf's parser would copy them all."""

from collections.abc import Callable, Iterator

import onnx
from google.protobuf.message import DecodeError

OWN_FILE = "\0"  # as the location of external data
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # the fields' numbers
_LARGE_BYTES = 2**16
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def outline(data: memoryview) -> bytes:
    """Raises DecodeError."""

    def rewritten(start: int, end: int, field: int, replace: Callable[[int, int], bytes]) -> bytes:
        return b"".join(
            replace(body, last) if number == field and last - body >= _LARGE_BYTES else data[first:last]
            for number, first, body, last in _fields(data, start, end)
        )

    def place(start: int, end: int) -> bytes:
        entries = {"location": OWN_FILE, "offset": start, "length": end - start}
        external = [onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in entries.items()]
        return bytes(onnx.TensorProto(external_data=external).SerializeToString())

    def tensor(start: int, end: int) -> bytes:
        return _sized(_INITIALIZER, rewritten(start, end, _RAW_DATA, place))

    return rewritten(
        0, len(data), _GRAPH, lambda start, end: _sized(_GRAPH, rewritten(start, end, _INITIALIZER, tensor))
    )


def _fields(data: memoryview, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, its start, the start of its content, and its end."""
    while at < end:
        first, (tag, body) = at, _varint(data, at)
        if tag & 7 in (_VARINT, _SIZED):
            size, at = _varint(data, body)
            body, at = (at, at + size) if tag & 7 == _SIZED else (body, at)
        else:
            at = body + _FIXED_BYTES.get(tag & 7, end)
        if at > end or not tag >> 3:
            raise DecodeError
        yield tag >> 3, first, body, at


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise DecodeError


def _sized(field: int, content: bytes) -> bytes:
    digits = [len(content) >> shift & 127 for shift in range(0, len(content).bit_length() or 1, 7)]
    return bytes([field << 3 | _SIZED, *(digit | 128 for digit in digits[:-1]), digits[-1]]) + content
