"""Typed records to and from msgpack.

A record is a NamedTuple, and its annotations are its schema. It travels as an array of its fields.
Fields past the known ones are ignored, and missing ones take their defaults, so both ends may grow.
"""

import types
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from threading import local
from typing import Any, get_args, get_origin, get_type_hints

import msgpack

from tensorbroker_protocol.errors import ProtocolError

MAX_ITEMS = 2**17  # in one array
MAX_VALUES = 2**21  # in all of a message's arrays: one byte on the wire can take fifty in memory
MAX_NESTING = 32

# Within both of these, nothing unpacks to more than a few megabytes, so it needs no inspection.
_SHORT_BYTES = 2**18
_SHORT_ITEMS = 2**10
_ARRAY_HEADS = frozenset({*range(0x90, 0xA0), 0xDC, 0xDD})

Checker = Callable[[Any], Any]
_PLAIN = (bool, int, float, str, bytes)


class _Packers(local):
    def __init__(self) -> None:
        self.pack: Callable[[Any], bytes] = msgpack.Packer(buf_size=2**16).pack


_packers = _Packers()


def pack(value: Any) -> bytes:
    return _packers.pack(value)


def unpack(data: bytes, max_values: float = MAX_VALUES) -> Any:
    if len(data) <= _SHORT_BYTES:
        try:
            return msgpack.unpackb(data, use_list=False, max_array_len=_SHORT_ITEMS, max_map_len=0, max_ext_len=0)
        except (ValueError, TypeError, msgpack.UnpackException):
            pass  # it has a long array, or a fault that the inspection will name
    try:
        check_extent(data, max_values)
        return msgpack.unpackb(data, use_list=False, max_map_len=0, max_ext_len=0)
    except ProtocolError:
        raise
    except (IndexError, msgpack.OutOfData):
        raise ProtocolError("not a valid message: it ends too soon") from None
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise ProtocolError(f"not a valid message: {str(error) or type(error).__name__}") from None


def check_extent(data: bytes, max_values: float = MAX_VALUES) -> None:
    """Hold packed data to the limits without building it. msgpack would allocate whatever a header claims."""
    reader = msgpack.Unpacker(max_buffer_size=max(1, len(data)))
    reader.feed(data)
    tell, skip = reader.tell, reader.skip
    values, left, enclosing = 0, 1, list[int]()
    while left or enclosing:
        if not left:
            left = enclosing.pop()
        elif data[tell()] not in _ARRAY_HEADS:
            skip()
            left -= 1
        else:
            enclosing.append(left - 1)
            left = reader.read_array_header()
            values += left
            if left > MAX_ITEMS:
                raise ProtocolError(f"an array holds at most {MAX_ITEMS} items, not {left}")
            if values > max_values:
                raise ProtocolError(f"a message or a graph holds at most {max_values} values")
            if len(enclosing) > MAX_NESTING:
                raise ProtocolError(f"arrays are nested at most {MAX_NESTING} deep")


def _wrong(expected: str, value: Any) -> ProtocolError:
    return ProtocolError(f"expected {expected}, got {type(value).__name__}")


@cache
def checker(annotation: Any) -> Checker:
    """A function that turns unpacked data into a value of this type, or raises ProtocolError."""
    if annotation is Any:
        return lambda value: value
    if annotation in _PLAIN:
        return _plain_checker(annotation)
    if isinstance(annotation, types.UnionType):
        (present,) = (checker(option) for option in get_args(annotation) if option is not types.NoneType)
        return lambda value: None if value is None else present(value)
    if get_origin(annotation) is tuple:
        return _sequence_checker(get_args(annotation)[0])
    return _record_checker(annotation)


def _plain_checker(kind: type) -> Checker:
    def check(value: Any) -> Any:
        if type(value) is kind:
            return value
        if kind is float and type(value) is int:
            return float(value)
        raise _wrong(kind.__name__, value)

    return check


def _sequence_checker(item: Any) -> Checker:
    check_item, fits = checker(item), {item}.issuperset

    def check(value: Any) -> Any:
        if type(value) is not tuple:
            raise _wrong("an array", value)
        return value if not value or fits(map(type, value)) else tuple(map(check_item, value))

    return check


def _ready_types(annotation: Any) -> frozenset[type]:
    """The types of unpacked values that fit an annotation as they are."""
    options = get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)
    return frozenset(option for option in options if option in (*_PLAIN, types.NoneType))


def _record_checker(record: Any) -> Checker:
    hints = get_type_hints(record)
    fields = [(_ready_types(hints[name]), checker(hints[name])) for name in record._fields]
    count = len(fields)
    defaults = tuple(record._field_defaults.values())
    new = tuple.__new__

    def check(value: Any) -> Any:
        if type(value) is not tuple:
            raise _wrong(record.__name__, value)
        checked = []
        for item, (ready, field) in zip(value, fields):
            checked.append(item if type(item) in ready else field(item))
        missing = count - len(checked)
        if missing:
            if missing > len(defaults):
                raise ProtocolError(f"{record.__name__} has {count} fields, not {len(value)}")
            checked += defaults[-missing:]
        return new(record, checked)

    return check


class Codec:
    """Messages of one conversation. A message is an array of [tag, record] pairs."""

    def __init__(self, records: Mapping[int, type]) -> None:
        self._tags = {record: tag for tag, record in records.items()}
        self._checkers = {tag: checker(record) for tag, record in records.items()}

    def encode(self, records: Iterable[Any]) -> bytes:
        tags = self._tags
        return _packers.pack([(tags[type(record)], record) for record in records])

    def decode(self, data: bytes) -> list[Any]:
        checkers = self._checkers
        try:
            return [checkers[tag](fields) for tag, fields in unpack(data)]
        except ProtocolError:
            raise
        except KeyError as error:
            (tag,) = error.args
            shown = tag if type(tag) is int else f"a tag of type {type(tag).__name__}"
            raise ProtocolError(f"unknown kind of record: {shown}") from None
        except (TypeError, ValueError):
            raise ProtocolError("a message must be an array of [tag, record] pairs") from None
