"""Holds of clients that this host cannot see."""

import os

import pytest

from tensorbroker_broker.store.holds import UNSEEN_SECONDS, Holds
from tensorbroker_protocol import codec
from tensorbroker_protocol.errors import Error

CLIENT, CLAIM = (b"key", b"client"), bytes(16)


def reopened(folder):
    holds = Holds(folder, ())
    holds.load()
    holds.review()
    return holds


def test_an_unseen_clients_hold_outlives_its_lease_and_the_pool_but_not_for_ever(tmp_path):
    Holds(tmp_path, {CLIENT}).replace(CLIENT, CLAIM, "alice", ["a", "b"])
    assert reopened(tmp_path).digests() == reopened(tmp_path).digests("alice") == {"a", "b"}
    assert not reopened(tmp_path).digests("bob")
    (path,) = tmp_path.iterdir()
    os.utime(path, (0, path.stat().st_mtime - UNSEEN_SECONDS - 1))
    assert not reopened(tmp_path).digests() and not path.exists()


def test_a_hold_of_a_later_format_is_refused_and_left_as_it_is(tmp_path):
    (path := tmp_path / "a-b.msgpack").write_bytes(codec.pack((2, "anything")))
    with pytest.raises(Error, match="has format 2"):
        reopened(tmp_path)
    assert path.exists()


def test_only_its_own_key_can_end_a_hold(tmp_path):
    holds = Holds(tmp_path, ())
    holds.add(CLIENT, CLAIM, "alice", ["a"])
    assert not holds.replace((b"other", b"client"), CLAIM, "bob", [])
    assert holds.digests() == {"a"}
    assert holds.replace(CLIENT, CLAIM, "alice", [])
    holds.review()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("claim", [b"", CLAIM + b"!"])
def test_a_hold_needs_a_claim(tmp_path, claim):
    with pytest.raises(Error, match="a claim has 16 bytes"):
        Holds(tmp_path, {CLIENT}).add(CLIENT, claim, "", ["a"])
