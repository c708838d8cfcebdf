"""Running short of descriptors refuses the newcomer, and harms no one else."""

import contextlib
import resource
import socket
import subprocess

import numpy as np
import psutil
import pytest

import tensorbroker as tb
from support.arrays import same
from support.network import ready_at
from support.plain_client import READ, UPLOAD, Failed, PlainClient
from support.pools import COMMAND, end, kill, run_python, status, until
from tensorbroker_protocol.host import addresses, linux

LIMIT = 1024


@pytest.fixture(params=["ipc", "tcp"])
def limited(request, folder):
    """A pool whose hard limit is 1,024."""
    linux.raise_descriptor_limit()
    if linux.descriptor_limit() < 8 * LIMIT:
        pytest.skip("this process needs more descriptors than the pool")
    where = [f"ipc://{folder}/pool"] if request.param == "ipc" else ["tcp://127.0.0.1:*", "--insecure"]
    command = [*COMMAND, "serve", "--no-gpu", "--store", f"{folder}/objects", "--address", *where]
    lowered = ["sh", "-c", f'ulimit -n {LIMIT} && exec "$@"', "sh"]
    with subprocess.Popen([*lowered, *command], stdout=subprocess.PIPE, text=True) as pool:
        try:
            pool.address = ready_at(pool)
            assert psutil.Process(pool.pid).rlimit(resource.RLIMIT_NOFILE) == (LIMIT, LIMIT)
            yield pool
            assert pool.poll() is None
        finally:
            end(pool)


def restarts(pool):
    return sum(worker.restarts for worker in status(pool.address).workers)


@pytest.mark.parametrize("limited", ["ipc"], indirect=True)
def test_ten_clients_that_keep_many_segments_are_all_served(limited):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(tb.connect(limited.address, backend="cpu")) for _ in range(10)]
        kept = [[tb.asarray(np.full(2**15, n, "int32"), device=c.device) for n in range(120)] for c in clients]
        for tensors in kept:
            assert int(sum(tensor.max() for tensor in tensors)) == 119 * 120 // 2
        worker = psutil.Process(clients[0].worker.pid)
        assert sum("memfd:tensorbroker" in row.path for row in worker.memory_maps()) >= 1200
        assert worker.num_fds() < 100 and restarts(limited) == 0


def test_clients_past_the_limit_are_refused_and_the_rest_go_on(limited):
    served, refusals = [], set()
    with tb.connect(limited.address, backend="cpu") as first, contextlib.ExitStack() as stack:
        for _ in range(400):
            # Those that are refused leave their connections open.
            client = stack.enter_context(contextlib.closing(PlainClient()))
            try:
                client.open(limited.address, "cpu")
                served.append(client)
            except Failed as refusal:
                refusals.add(refusal.args)
        ((kind, message),) = refusals
        assert (kind, len(served)) == ("BackendUnavailable", LIMIT // 6 - 1) and "ulimit -n" in message
        for client in served:
            assert client.ask([[UPLOAD, [1, "uint8", [2], b"ok"]]], READ, 1) == b"ok"
        same(tb.publish("w", np.arange(3)) + 1, [1, 2, 3])
        assert (first.stats().recoveries, restarts(limited)) == (0, 0)
        kill(first.worker.pid)
        same(tb.lookup("w") + 2, [2, 3, 4])


def connection_to(address):
    if address.startswith("\0"):
        made, target = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), address
    elif address.startswith("ipc://"):
        made, target = socket.socket(socket.AF_UNIX), address.removeprefix("ipc://")
    else:
        made, target = socket.socket(), tuple(addresses.parse_tcp(address))
    made.connect(target)
    return made


def test_idle_connections_to_any_of_its_sockets_harm_no_client(limited):
    with tb.connect(limited.address, backend="cpu") as client, contextlib.ExitStack() as stack:
        tb.eval(x := tb.arange(3) + 1)
        lease, channel = client._session.connection.leases.current, client._session.connection.worker.channel
        # On TCP a full backlog costs a second each time, so one socket stands for all.
        others = [lease.store, lease.address, f"\0{channel._shortcut_name}"] if channel._shortcut_name else []
        for address in (limited.address, *others):
            for _ in range(LIMIT + 200):
                stack.enter_context(connection_to(address))
        same(tb.publish("w", np.arange(3)) + x, [1, 3, 5])
        with tb.connect(limited.address, backend="cpu"):
            same(tb.lookup("w") * 2, [0, 2, 4])
        assert (client.stats().recoveries, restarts(limited)) == (0, 0)
        until(lambda: psutil.Process(limited.pid).num_fds() < LIMIT * 2 // 3)


def test_a_process_that_runs_short_refuses_its_next_client_and_keeps_the_others(pool):
    code = """
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))
    kept = []
    try:
        while True:
            device = tb.connect(sys.argv[1], backend="cpu").device
            kept.append([tb.asarray(np.full(2**15, n, "int32"), device=device) for n in range(40)])
    except tb.BackendUnavailable as error:
        print(error)
    files = [open(os.devnull) for _ in range(16)]
    print(len(kept) >= 10, {int(sum(tensor.max() for tensor in tensors)) for tensors in kept})
    """
    refusal, results = run_python(code, pool.address).splitlines()
    assert "limit of 512 open files" in refusal and results == "True {780}"
