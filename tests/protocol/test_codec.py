from typing import NamedTuple

import msgpack
import pytest

from tensorbroker_protocol import codec
from tensorbroker_protocol.errors import Failure, OutOfMemory, ProtocolError


class Inner(NamedTuple):
    name: str


class Outer(NamedTuple):
    sizes: tuple[int, ...]
    inner: Inner | None
    weight: float = 1.0


CODEC = codec.Codec({1: Outer})


def test_records_come_back_typed():
    records = [Outer((1, 2), Inner("a"), 0.5), Outer((), None)]
    decoded = CODEC.decode(CODEC.encode(records))
    assert decoded == records
    assert type(decoded[0].inner) is Inner


def test_either_end_may_have_more_fields():
    assert CODEC.decode(codec.pack([(1, [[1], None])])) == [Outer((1,), None, 1.0)]
    assert CODEC.decode(codec.pack([(1, [[1], ["a", "new"], 2, "new"])])) == [Outer((1,), Inner("a"), 2.0)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a valid message"),
        (b"\xc1", "not a valid message"),
        (b"\x91" * 5000, "not a valid message"),
        (b"\xdd\xff\xff\xff\xff", "not a valid message"),
        (msgpack.packb([{"a": 1}]), "not a valid message"),
        (codec.pack(7), "array of"),
        (codec.pack([(9, [])]), "unknown kind of record: 9"),
        (codec.pack([(1, [[1]])]), "Outer has 3 fields, not 1"),
        (codec.pack([(1, [[True], None])]), "expected int, got bool"),
        (codec.pack([(1, [[1], [b"a"]])]), "expected str, got bytes"),
    ],
    ids=range(10),
)
def test_malformed_data_names_its_fault(data, cause):
    with pytest.raises(ProtocolError, match=cause):
        CODEC.decode(data)


def test_errors_keep_their_kind_and_message():
    for error in (IndexError("far"), OutOfMemory("full"), KeyError("gone")):
        again = Failure.of(error).exception()
        assert (type(again), again.args) == (type(error), error.args)
    assert str(Failure.of(ZeroDivisionError("x")).exception()) == "ZeroDivisionError: x"
