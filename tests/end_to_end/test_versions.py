"""What the programs say of a pool of another protocol version. Here it is a bare socket."""

import contextlib
import threading

import msgpack
import pytest

import tensorbroker as tb
from support.pools import command
from tensorbroker_protocol.host import places, sockets
from tensorbroker_protocol.version import VERSION

REMEDIES = {1: "Upgrade the pool", 99: "The newer pool's own advice."}


@contextlib.contextmanager
def refusing(address, version):
    message = f"this side speaks protocol version {VERSION}, and the pool speaks version {version}. {REMEDIES[99]}"
    ended = threading.Event()

    def refuse():
        while not ended.is_set():
            if socket.poll(20):
                sockets.reply(
                    socket, sockets.request(socket)[0], msgpack.packb([[2, [["BackendUnavailable", message]]]])
                )

    with sockets.listen(address) as socket:
        bound = socket.last_endpoint.decode()
        (thread := threading.Thread(target=refuse)).start()
        try:
            yield bound
        finally:
            ended.set()
            thread.join()


@pytest.mark.parametrize("version", REMEDIES)
def test_a_client_and_the_command_line_say_which_side_to_upgrade_at_the_default_address(
    folder, monkeypatch, version
):
    monkeypatch.setenv("TENSORBROKER_HOME", folder)
    places.prepare_home()
    # Where every release has its default pool.
    with refusing(f"ipc://{folder}/v1/pool", version):
        with pytest.raises(tb.BackendUnavailable, match=f"version {version}. {REMEDIES[version]}"):
            tb.connect()
        stopping = command("stop")
    assert stopping.returncode == 1 and REMEDIES[version] in stopping.stderr


def test_a_host_of_workers_says_that_the_pool_is_older_and_ends():
    with refusing("tcp://127.0.0.1:*", 1) as address:
        joining = command("worker", address, "--insecure", "--device", "cpu")
    assert joining.returncode == 1 and REMEDIES[1] in joining.stderr
