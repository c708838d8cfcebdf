import contextlib
import http.client
import json
import socket
import time

import pytest

from support.statuses import ODD_NAME, STATUS
from tensorbroker_broker.web.pages import Pages
from tensorbroker_broker.web.server import MAX_CONNECTIONS, WebServer
from tensorbroker_protocol.host.http import Endpoint


@pytest.fixture
def pages():
    pages = Pages("ipc://pool", STATUS, time.monotonic())
    pages.show(STATUS, time.monotonic())
    return pages


@pytest.fixture
def server(pages):
    with contextlib.closing(WebServer(Endpoint.parse("0"), ["Pool.example"], pages)) as running:
        yield running


def ask(server, path, method="GET", **headers):
    with contextlib.closing(http.client.HTTPConnection(*server.endpoint, timeout=30)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.mark.parametrize(
    ("text", "endpoint"),
    [
        *[("9000", ("127.0.0.1", 9000)), (":9000", ("127.0.0.1", 9000)), ("0.0.0.0:80", ("0.0.0.0", 80))],
        *[("http://localhost:1/", ("localhost", 1)), ("[::1]:5", ("::1", 5)), ("0.0.0.0", ("0.0.0.0", 8642))],
    ],
)
def test_endpoints_are_on_loopback_unless_they_say_otherwise(text, endpoint):
    assert Endpoint.parse(text) == endpoint


@pytest.mark.parametrize("text", ["", "70000", "host:port", "https://host:1", "host:1/path", "::1"])
def test_other_endpoints_are_refused(text):
    with pytest.raises(ValueError, match="is not PORT or HOST:PORT"):
        Endpoint.parse(text)


def test_health_says_what_is_wrong(pages):
    def health(now=0):
        return [pages.answer(f"/health/{kind}", now)[:2] for kind in ("live", "ready")]

    ok = (200, b"ok\n")
    pages.show(STATUS, 0)
    assert health() == [ok, ok]
    assert health(now=11) == [(503, b"the broker's loop has stood still for 11 s\n")] * 2
    assert pages.answer("/metrics", 11).code == 503
    pages.show(STATUS, 0, awaited="the API is starting")
    assert health() == [ok, (503, b"the API is starting\n")]
    pages.show(STATUS.replace(workers=(STATUS.workers[0].replace(state="starting"),)), 0)
    assert health() == [ok, (503, b"no worker is ready\n")]
    pages.show(STATUS.replace(stopping=True), 0)
    assert health() == [ok, (503, b"the pool is stopping\n")]


def test_the_history_is_bounded_and_weighs_workers_by_their_requests(pages):
    for second in range(400):
        pages.show(STATUS.replace(uptime_seconds=second), 0)
    fields = json.loads(pages.answer("/status.json", 0).body)
    assert fields["history"]["seconds"] == list(range(100, 400))
    last = {name: values[-1] for name, values in fields["history"].items()}
    assert (last["requests_per_second"], last["batch_size"], last["clients"]) == (400, 2, 3)
    assert (last["queue_seconds_per_request"], last["busy"]) == pytest.approx((0.003, 0.3))
    assert [(row["name"], row["bytes"]) for row in fields["published"]] == [("chat", 2**22), (ODD_NAME, 8)]


def test_it_serves_its_own_paths_and_changes_nothing(server):
    assert ask(server, "/health/ready?from=probe") == (200, "ok\n")
    assert ask(server, "/", "HEAD") == (200, "")
    assert ask(server, "/../pages.py")[0] == 404
    assert ask(server, "/", "POST")[0] == 501


def test_a_host_name_that_is_not_ours_is_refused(server):
    for host in ("localhost:1", "127.0.0.1", "[::1]:80", "pool.example.", socket.gethostname()):
        assert ask(server, "/metrics", Host=host)[0] == 200
    for host in ("other.example", "127.0.0.1.other.example", "localhost.other.example", "[", ""):
        assert ask(server, "/metrics", Host=host) == (403, "unknown host name: allow it with --http-name\n")


def test_idle_connections_give_way_to_a_health_check(server):
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(server.endpoint)) for _ in range(MAX_CONNECTIONS)]
        assert ask(server, "/health/live") == (200, "ok\n")
        idle[0].setblocking(False)
        assert idle[0].recv(1) == b""


def test_a_port_in_use_is_named(server, pages):
    with pytest.raises(OSError, match=f"cannot listen at {server.endpoint}: Address already in use"):
        WebServer(server.endpoint, [], pages)
