"""A client that breaks the protocol loses its own session, and nothing else happens."""

import os
import random

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same
from support.raw_sessions import raw_session
from tensorbroker_protocol.host import sockets
from tensorbroker_protocol.host.shared_memory import SegmentRef
from tensorbroker_protocol.messages import compute, control
from tensorbroker_protocol.messages.compute import (
    Attach,
    Bind,
    Call,
    Chunk,
    Read,
    Run,
    Unbind,
    Upload,
    Wait,
    Weight,
)
from tensorbroker_protocol.ops.graph import pack_structure

NEGATE = Bind(0, pack_structure([("input", ("float32", (2,)), ()), ("negative", (), (0,))], [1]))
PAIR = Upload(1, "float32", (2,), np.float32([1, 2]).tobytes())
WEIGHT = Weight(0, "float32", (2,), "0" * 64)
encode = compute.TO_WORKER.encode

MESSAGES = {
    "not a valid message": b"\xc1",
    "Expected `int`, got `array`": b"\x91\x92" + b"\x91" * 1010 + b"\0\x90",
    "at most 32 axes": encode([PAIR.replace(shape=(1,) * 33), Wait(1)]),
    "at most 131072 items": encode([Wait(1, (1,) * (2**17 + 1))]),
    "at least one record": encode([]),
    "must end with a request": encode([PAIR]),
    "middle of this message": encode([Wait(1), Wait(2)]),
    "Call cannot stand": encode([Call(1, 0, ()), Wait(2)]),
    "has no tensor 1": encode([Read(1, 1)]),
    "has 8 bytes, not 1": encode([PAIR.replace(data=b"x"), Wait(1)]),
    "unknown dtype": encode([PAIR.replace(dtype="O"), Wait(1)]),
    "negative size": encode([PAIR.replace(shape=(-2,)), Wait(1)]),
    "no tensor 5": encode([PAIR.replace(id=5, data=None), Read(1, 5)]),
    "Chunk cannot stand": encode([Chunk(1), Wait(1)]),
    "handle 0 is bound already": encode([NEGATE, NEGATE, Wait(1)]),
    "at most 256 handles": encode([*(NEGATE.replace(handle=n) for n in range(257)), Wait(1)]),
    "has no handle 0": encode([Run(0, (), ()), Wait(1)]),
    "has no handle 3": encode([NEGATE.replace(handle=3), Unbind((3,)), Call(1, 3, (PAIR.data,))]),
    "do not match its program": encode([NEGATE, PAIR, Run(0, (1,), (2,), (), b"1234"), Wait(1)]),
    "names 2 outputs": encode([NEGATE, PAIR, Run(0, (1,), (2, 3)), Wait(1)]),
    "but its program takes": encode([NEGATE, PAIR.replace(dtype="int32"), Run(0, (1,), (2,)), Wait(1)]),
    "does not come with 8 bytes": encode([NEGATE, Call(1, 0, (b"x",))]),
    "a run's input of Spec": encode([NEGATE, Run(0, (b"x",), (2,)), Wait(1)]),
    "a position of its own": encode([NEGATE.replace(weights=(WEIGHT.replace(position=1),)), Wait(1)]),
    "a weight is Spec": encode([NEGATE.replace(weights=(WEIGHT.replace(shape=(3,)),)), Wait(1)]),
    "bound to it as a weight": encode([NEGATE, Attach(1, "float32", (2,), "0" * 64), Call(1, 0, (1,))]),
    "cannot map": encode([PAIR.replace(data=None, segment=SegmentRef(os.getpid(), 1, "x")), Read(1, 1)]),
    "is not a digest": encode([Attach(1, "float32", (2,), "../names"), Read(1, 1)]),
}


def test_each_fault_is_named_and_harms_no_one_else(pool, backend, client):
    pid, x = client.worker.pid, tb.asarray([1.0, 2.0])
    tb.eval(x)
    for cause, message in MESSAGES.items():
        with raw_session(pool, backend) as ask:
            assert cause in ask(message).failure.message
    same(x + 1, np.float32([2, 3]))
    assert client.worker.pid == pid


def test_no_client_can_name_anothers_tensor(pool, backend):
    with raw_session(pool, backend) as owner:
        assert owner(encode([PAIR, Wait(1)])).failure is None
        with raw_session(pool, backend) as other:
            assert other(encode([compute.Free((1,)), Wait(1)])).failure is None
            assert "has no tensor 1" in other(encode([Read(2, 1)])).failure.message
        assert owner(encode([Read(2, 1)])).data == PAIR.data


def test_a_handle_is_valid_only_in_the_session_that_bound_it(pool, backend):
    double = Bind(0, pack_structure([("input", ("float32", (2,)), ()), ("add", (), (0, 0))], [1]))
    call = Call(1, 0, (PAIR.data,))
    with raw_session(pool, backend) as owner, raw_session(pool, backend) as third:
        assert owner(encode([NEGATE, call])).data == np.float32([-1, -2]).tobytes()
        with raw_session(pool, backend) as other:
            assert other(encode([Unbind((0,)), Wait(1)])).failure is None
            assert "has no handle 0" in other(encode([call])).failure.message
        assert third(encode([double, call])).data == np.float32([2, 4]).tobytes()
        assert owner(encode([call])).data == np.float32([-1, -2]).tobytes()


def test_a_socket_without_a_lease_is_turned_away(cpu):
    for message in (encode([Read(1, 1)]), encode([compute.Open(b"guess", True)]), b"junk"):
        link = sockets.Link(cpu.worker.address)
        link.send(message)
        assert isinstance(compute.FROM_WORKER.decode(link.receive(30)[0])[0], compute.Closed)
        link.close()


def test_a_frame_past_the_limit_ends_only_its_own_connection(pool, cpu):
    pid = cpu.worker.pid
    with raw_session(pool, "cpu") as ask:
        assert ask(encode([compute.Ping()]), bytes(sockets.MAX_FRAME_BYTES)) == compute.Pong()
        with pytest.raises(ConnectionError):
            ask(encode([compute.Ping()]), bytes(sockets.MAX_FRAME_BYTES + 1))
    same(tb.ones(2) + 1, np.float32([2, 2]))
    assert cpu.worker.pid == pid


@pytest.mark.parametrize(("op", "operands"), [("inv", 1), ("svdvals", 1), ("solve", 2), ("matmul", 2)])
def test_countless_empty_matrices_take_no_work(pool, backend, op, operands):
    spec = ("float32", (2**40, 0, 0))
    bind = Bind(0, pack_structure([("input", spec, ()), (op, (), (0,) * operands)], [1]))
    with raw_session(pool, backend) as ask:
        assert ask(encode([bind, Upload(1, *spec, b""), Run(0, (1,), (2,)), Read(1, 2)])).data == b""


def test_damaged_messages_never_kill_the_worker(pool, backend, client, long):
    entries = [
        ("input", ("float32", (2,)), ()),
        ("view", ((2, 2), (0, 1), 0), (0,)),
        ("matmul", (), (1, 1)),
        ("iota", ("int32", (2,)), ()),
        ("gather", (), (2, 3)),
        ("concat", (0,), (4, 1)),
        ("reduce", ("max", (1,)), (5,)),
    ]
    whole = encode([Bind(0, pack_structure(entries, [6])), PAIR, Run(0, (1,), (2,)), Read(1, 2)])
    pid, rng, answered = client.worker.pid, random.Random(0), 0
    for _ in range(3000 if long else 200):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.choice([0, 1, 2, 3, 127, 255, rng.randrange(256)])
        with raw_session(pool, backend) as ask:
            answered += isinstance(ask(bytes(damaged)), compute.Done)
    assert answered > 0
    same(tb.ones(2) + 1, np.float32([2, 2]))
    assert client.worker.pid == pid


@pytest.mark.parametrize("message", [b"\xc1", control.TO_BROKER.encode([]), b"\x91\x92\x01\x90"])
def test_the_broker_refuses_a_malformed_message(pool, message):
    link = sockets.Link(pool.address)
    link.send(message)
    assert control.FROM_BROKER.decode(link.receive(30)[0])[0].failure.kind == "ProtocolError"
    link.close()
