import tracemalloc

import msgpack
import numpy as np
import pytest

from tensorbroker_protocol import codec, errors
from tensorbroker_protocol.errors import Failure, OutOfMemory, ProtocolError
from tensorbroker_protocol.records import Record


class Inner(Record):
    name: str


class Outer(Record):
    sizes: tuple[int, ...]
    inner: Inner | None
    weight: float = 1.0


CODEC = codec.Codec({1: Outer})


def test_records_come_back_typed():
    records = [Outer((1, 2), Inner("a"), 0.5), Outer((), None)]
    decoded = CODEC.decode(CODEC.encode(records))
    assert decoded == records
    assert type(decoded[0].inner) is Inner


def test_numpys_strings_and_floats_travel_as_plain_ones():
    assert codec.pack([np.str_("a"), np.float64(2)]) == msgpack.packb(["a", 2.0])


def test_either_end_may_have_more_fields():
    assert CODEC.decode(codec.pack([(1, [[1], None])])) == [Outer((1,), None, 1.0)]
    assert CODEC.decode(codec.pack([(1, [[1], ["a", "new"], 2, "new"])])) == [Outer((1,), Inner("a"), 2.0)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a valid message"),
        (b"\xc1", "not a valid message"),
        (b"\x91" * 2**18, "nested at most 32 deep"),
        (b"\xdd\xff\xff\xff\xff" + bytes(2**18), "at most 131072 items, not 4294967295"),
        (b"\xdd\xff\xff\xff\xff", "truncated"),
        (b"\x91\x92\x01", "truncated"),
        (b"\x91\x92\x01" + b"\x91" * 100_000, "not a valid message"),
        (b"\x91\x92\x01\x92\x90\x91\xa1\xff", "UTF-8"),
        (b"\x90\x90", "not a valid message"),
        (b"\x91\x92" + b"\x91" * 1010 + b"\0\x90", "Expected `int`, got `array`"),
        (msgpack.packb([{"a": 1}]), "not a valid message"),
        (codec.pack(7), "Expected `array`"),
        (codec.pack([(9, [])]), "unknown kind of record: 9"),
        (codec.pack([(1, [[1]])]), "at least length 2, got 1"),
        (codec.pack([(1, [[True], None])]), "Expected `int`, got `bool`"),
        (codec.pack([(1, [[1], [b"a"]])]), "Expected `str`, got `bytes`"),
    ],
    ids=range(16),
)
def test_malformed_data_names_its_fault(data, cause):
    with pytest.raises(ProtocolError, match=cause):
        CODEC.decode(data)


def array_of(count, item=b""):
    return b"\xdd" + count.to_bytes(4) + item * count


def test_data_at_each_limit_is_taken():
    rows = codec.MAX_VALUES // codec.MAX_ITEMS
    full = ((7,) * codec.MAX_ITEMS,) * (rows - 1) + ((7,) * (codec.MAX_ITEMS - rows),)
    assert codec.unpack(codec.pack(full)) == full
    with pytest.raises(ProtocolError, match="at most 2097152 values"):
        codec.unpack(codec.pack(full[:1] * rows))
    deep = b"x" * 2**20
    for _ in range(codec.MAX_NESTING):
        deep = (deep,)
    assert codec.unpack(codec.pack(deep)) == deep
    with pytest.raises(ProtocolError, match="nested at most"):
        codec.unpack(codec.pack((deep,)))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        # Built as they stand, these would take 117 MB, 1 GB and 8 MB.
        (array_of(16, array_of(2**17, b"\x91\0")), "at most 200000 values"),
        (array_of(2**17) * 1000 + bytes(2**17), "at most 200000 values"),
        (array_of(2**20, b"\0"), "at most 131072 items"),
    ],
    ids=["many small arrays", "nested claims", "one long array"],
)
def test_data_past_a_limit_is_refused_before_it_is_built(data, cause):
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError, match=cause):
            codec.unpack(data, max_values=200_000)
        assert tracemalloc.get_traced_memory()[1] < len(data) + 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", errors._OWN)
def test_an_error_can_be_made_as_tblib_does_for_dask_and_celery(kind):
    assert type(kind.__new__(kind, "why")) is kind


def test_errors_keep_their_kind_and_message():
    for error in (IndexError("far"), OutOfMemory("full"), KeyError("gone")):
        again = Failure.of(error).exception()
        assert (type(again), again.args) == (type(error), error.args)
    assert str(Failure.of(ZeroDivisionError("x")).exception()) == "ZeroDivisionError: x"
