"""Past a limit on clients or names, the refusal names it, and what is there goes on working."""

from pathlib import Path

import msgpack
import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same
from support.network import Team
from support.pools import until
from tensorbroker_protocol.messages import objects


def test_limits_on_clients_and_names(serve, folder):
    Path(folder, "pool.objects").mkdir()
    full = [1, [[f"name {n}", []] for n in range(10_000)]]
    Path(folder, "pool.objects", "names.msgpack").write_bytes(msgpack.packb(full))
    address = serve("--max-clients", "1", "--no-gpu").address
    with tb.connect(address, backend="cpu") as client:
        with pytest.raises(tb.BackendUnavailable, match="limit of 1 clients"):
            tb.connect(address)
        with pytest.raises(ValueError, match="at most 16384 bytes"):
            tb.connect(address, require=["float32"] * 10_000)
        with pytest.raises(tb.Error, match="limit of 10000 published names"):
            tb.publish("one more", np.ones(3))
        assert not list(Path(folder).glob("pool.objects/*.safetensors"))
        same(tb.publish("name 7", np.ones(3)), np.ones(3))
        tb.unpublish("name 8")
        with pytest.raises(ValueError, match="1 to 256 printable"):
            client._session.connection.store.transact(lambda store: store.ask(objects.Name("n" * 257, ())))
        same(tb.publish("one more", np.ones(3)), np.ones(3))


def test_each_key_has_its_own_limit_on_what_it_publishes(folder):
    first, second = (np.full(2**20, n, "float32") for n in range(2))
    with Team(folder) as team:
        team.serve("--key-store-limit", "6MiB")
        with team.connect("alice") as alice, team.connect("bob"):
            tb.publish("alice's", first, device=alice.device)
            tb.publish("bob's", second)
            # The store has this content already, and a name would keep it there on bob's account.
            with pytest.raises(
                tb.OutOfMemory, match="the key bob has 4 MiB in use of a --key-store-limit of 6 MiB"
            ):
                tb.publish("bob's too", first)
            tb.unpublish("alice's", device=alice.device)
            same(tb.publish("alice's next", second, device=alice.device), second)
        until(lambda: len(list(Path(folder).glob("objects/*.safetensors"))) == 1)
