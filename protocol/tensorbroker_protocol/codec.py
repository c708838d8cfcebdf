"""Values and records to and from msgpack, within limits that are checked before anything is built."""

import re
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import or_
from types import GenericAlias
from typing import Any, TypeVar

import msgpack
import msgspec

from tensorbroker_protocol.errors import ProtocolError

T = TypeVar("T")
MAX_ITEMS = 2**17  # in one array
MAX_VALUES = 2**21  # in all of a message's arrays: one byte on the wire can take fifty in memory
MAX_NESTING = 32
_SHORT_ITEMS = 2**10
_ARRAY_HEADS = frozenset({*range(0x90, 0xA0), 0xDC, 0xDD})
_MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_UNKNOWN_TAG = re.compile(r"Invalid value (\S+) - at `\$\[\d+\]\[0\]`")


def _plain(value: Any) -> Any:
    """A plain value for an instance of a subclass, such as NumPy's strings."""
    kinds: tuple[type, ...] = (str, int, float, bytes)
    for kind in kinds:
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(f"a message cannot hold a {type(value).__name__}")


pack = msgspec.msgpack.Encoder(enc_hook=_plain).encode


def unpack(data: bytes, max_values: float = MAX_VALUES) -> Any:
    """Unpack data whose type depends on its content. Arrays become tuples."""
    # An item takes at least a byte, so short data with short arrays is within every limit.
    if len(data) <= MAX_ITEMS:
        try:
            return msgpack.unpackb(data, use_list=False, max_array_len=_SHORT_ITEMS, max_map_len=0, max_ext_len=0)
        except (ValueError, TypeError, msgpack.UnpackException):
            pass  # it has a long array, or a fault that the inspection will name
    check_extent(data, max_values)
    try:
        return msgpack.unpackb(data, use_list=False, max_map_len=0, max_ext_len=0)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise _invalid(error) from None


def checked(value: Any, kind: type[T]) -> T:
    """Unpacked data as a value of this type. Raises ProtocolError."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ProtocolError(f"not a valid {kind.__name__}: {error}") from None


def read(data: bytes, kind: type[T]) -> T:
    """Packed data of our own making, at any length. Raises ProtocolError."""
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except _MALFORMED as error:
        raise ProtocolError(str(error)) from None


def check_extent(data: bytes | memoryview, max_values: float = MAX_VALUES) -> None:
    """Hold packed data to the limits without building it. msgpack would allocate whatever a header claims."""
    reader = msgpack.Unpacker(max_buffer_size=max(1, len(data)))
    reader.feed(data)
    tell, skip = reader.tell, reader.skip
    values, left, enclosing = 0, 1, list[int]()
    while left or enclosing:
        if not left:
            left = enclosing.pop()
            continue
        try:
            if data[tell()] not in _ARRAY_HEADS:
                skip()
                left -= 1
                continue
            enclosing.append(left - 1)
            left = reader.read_array_header()
        except (IndexError, msgpack.OutOfData):
            raise ProtocolError("not a valid message: it ends too soon") from None
        except (ValueError, msgpack.UnpackException) as error:
            raise _invalid(error) from None
        values += left
        if left > MAX_ITEMS:
            raise ProtocolError(f"an array holds at most {MAX_ITEMS} items, not {left}")
        if values > max_values:
            raise ProtocolError(f"a message or a graph holds at most {max_values} values")
        if len(enclosing) > MAX_NESTING:
            raise ProtocolError(f"arrays are nested at most {MAX_NESTING} deep")


def _invalid(error: Exception) -> ProtocolError:
    return ProtocolError(f"not a valid message: {str(error) or type(error).__name__}")


class Codec:
    """Messages of one conversation. A message is an array of [tag, record] pairs."""

    def __init__(self, records: Mapping[int, type]) -> None:
        self.tags = {record: tag for tag, record in records.items()}
        # A pair is what msgspec calls a tagged struct, so one call of it decodes and checks a whole message.
        pairs = [
            msgspec.defstruct("Pair", [("record", record)], tag=tag, array_like=True, forbid_unknown_fields=True)
            for tag, record in records.items()
        ]
        self._decode = msgspec.msgpack.Decoder(GenericAlias(list, reduce(or_, pairs))).decode

    def encode(self, records: Iterable[Any]) -> bytes:
        tags = self.tags
        return pack([(tags[type(record)], record) for record in records])

    def decode(self, data: bytes | memoryview) -> list[Any]:
        if len(data) > MAX_ITEMS:
            check_extent(data)
        try:
            return [pair.record for pair in self._decode(data)]
        except _MALFORMED as error:
            if unknown := _UNKNOWN_TAG.fullmatch(str(error)):
                raise ProtocolError(f"unknown kind of record: {unknown[1]}") from None
            raise _invalid(error) from None
