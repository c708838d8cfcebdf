"""Past a limit on clients or names, the refusal names it, and what is there goes on working."""

from pathlib import Path

import msgpack
import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same
from tensorbroker_protocol import objects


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
            client._runtime.tenancy.with_store(lambda store: store.ask(objects.Name("n" * 257, ())))
        same(tb.publish("one more", np.ones(3)), np.ones(3))
