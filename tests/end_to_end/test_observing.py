"""A real pool, seen through HTTP, a browser and a terminal."""

import contextlib
import http.client
import os
import pty
import select
import signal
import subprocess
from urllib.parse import urlsplit

import numpy as np
import onnx
import pytest
import zmq
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

import tensorbroker as tb
from support.browser import open_page
from support.models import parsed
from support.network import Team, ready_at
from support.pools import COMMAND, command, command_json, kill, start_python, status, until
from support.statuses import ODD_NAME
from tensorbroker_protocol.host import linux
from tensorbroker_protocol.messages import control
from tensorbroker_protocol.version import VERSION

MARKUP = "<img src=x onerror=\"document.title='changed'\"><b>bold"


@pytest.fixture
def team(folder):
    with Team(folder) as made:
        yield made


def serve_http(team, *flags):
    process = team.serve("--http", "0", *flags)
    return process, process.stdout.readline().removeprefix("dashboard at ").strip()


def get(url):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
        connection.request("GET", urlsplit(url).path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def metric(url, name, **labels):
    return sum(
        sample.value
        for family in text_string_to_metric_families(get(f"{url}/metrics")[1])
        for sample in family.samples
        if sample.name == f"tensorbroker_{name}" and labels.items() <= sample.labels.items()
    )


@contextlib.contextmanager
def oddly_named_client(address, env=None):
    code = "sys.argv[0] = sys.argv[2]; tb.connect(sys.argv[1], backend='cpu'); tb.eval(x := tb.ones(2**18) + 1)"
    with start_python(f"{code}; print(); sys.stdin.read()", address, ODD_NAME, env=env) as process:
        process.stdout.readline()
        yield


def test_a_pool_is_ready_while_it_has_a_worker(team):
    _, url = serve_http(team, "--cpu-workers", "0")
    assert url.startswith("http://127.0.0.1:")
    assert (get(f"{url}/health/live"), get(f"{url}/health/ready")) == ((200, "ok\n"), (503, "no worker is ready\n"))
    host = team.join("--device", "cpu")
    until(lambda: get(f"{url}/health/ready") == (200, "ok\n"))
    host.terminate()
    until(lambda: get(f"{url}/health/ready")[0] == 503)


@pytest.mark.filterwarnings("ignore::tensorbroker.FallbackWarning")
def test_metrics_count_what_clients_do(team):
    _, url = serve_http(team, "--cpu-workers", "0")
    ready_at(team.join("--device", "software"))
    with team.connect("alice", "software", host_threshold=0):
        tb.eval(held := tb.ones(1000) + 1)
        double = tb.compile(lambda x: x * 2)
        for _ in range(5):
            double(np.ones(4, "float32")).numpy()
        (tb.asarray(np.ones(4)) + 1).numpy()
        until(lambda: metric(url, "worker_fallbacks_total", reason="this adapter has no float64 kernels") == 1)
        assert metric(url, "client_memory_bytes", key="alice") >= held.size * 4
        assert metric(url, "worker_batch_size_bucket", le="1") == 5
        assert metric(url, "worker_busy_seconds_total") > 0
        assert (requests := metric(url, "worker_requests_total")) >= 7
    until(lambda: metric(url, "clients") == metric(url, "worker_memory_bytes") == 0)
    assert metric(url, "worker_requests_total") >= requests


def test_the_dashboard_follows_a_pool_and_keeps_names_as_text(team):
    broker, url = serve_http(team)
    keys = {f"TENSORBROKER_{name.upper()}": file for name, file in team.keys("bob").items()}
    expect.set_options(timeout=30_000)
    with open_page(url) as (page, faults):
        expect(page.locator("#backends")).to_contain_text("the pool runs with --no-gpu")
        expect(page.locator("#clients")).to_have_text("No client is connected.")
        line = page.locator(".plot", has_text="Memory").locator(".line")
        with oddly_named_client(team.address, keys), team.connect("alice") as alice:
            tb.publish(MARKUP, tb.ones(256), shared=True)
            expect(page.locator("#published td")).to_have_text([MARKUP, "1 KiB"])
            row = page.locator("#clients tr", has_text="bob")
            expect(row).to_contain_text("1 MiB")
            expect(row.locator("td").first).to_have_text(ODD_NAME[:-6] + r"\u{a}\u{1b}[2J\u{202e}")
            assert (page.locator("main img, main b").count(), page.title()) == (0, "tensorbroker")
            heights = [point.split(",")[1] for point in line.get_attribute("d").split()]
            assert float(heights[-1]) < float(heights[0])
            kill(alice.worker.pid)
            expect(page.locator("#workers")).to_contain_text("crashed (Killed)")
        assert faults == []
        broker.terminate()
        expect(page.locator("#connection")).to_have_text("the pool does not answer")


def test_top_redraws_a_terminal_and_gives_it_back(pool):
    screen, terminal = pty.openpty()
    seen = bytearray()

    def shows(text, times=1):
        if select.select([screen], [], [], 0)[0]:
            seen.extend(os.read(screen, 2**16))
        return seen.count(text) >= times

    arguments = [*COMMAND, "top", "--address", pool.address, "--interval", "0.1"]
    size = {"COLUMNS": "120", "LINES": "50", "TERM": "xterm"}
    with (
        oddly_named_client(pool.address),
        subprocess.Popen(arguments, stdout=terminal, env=os.environ | size) as top,
    ):
        try:
            until(lambda: shows(b"\x1b[H", 3) and shows(b"<img src=x") and shows(b"1 MiB"))
        finally:
            top.send_signal(signal.SIGINT)
        until(lambda: shows(b"\x1b[?1049l"))
    assert top.returncode == 0
    for descriptor in (screen, terminal):
        os.close(descriptor)


def test_top_reports_once_into_a_pipe(pool):
    with oddly_named_client(pool.address):
        assert "<img src=x" in command("top", "--address", pool.address).stdout
        clients = command_json("top", "--address", pool.address)["clients"]
    assert ODD_NAME in [client["program"] for client in clients]


def test_a_worker_with_many_clients_can_still_report(serve):
    """Its report is then larger than any other message that the broker takes."""
    address = serve("--no-gpu").address
    linux.raise_descriptor_limit()
    with zmq.Context() as context, contextlib.ExitStack() as stack:
        for _ in range(700):
            socket = stack.enter_context(context.socket(zmq.DEALER))
            socket.connect(address)
            hello = control.Hello(VERSION, os.urandom(16), 1, "", "cpu", (), control.Terms())
            socket.send(control.TO_BROKER.encode([hello]))
            assert socket.poll(30_000)
        with tb.connect(address, backend="cpu"):
            tb.eval(held := tb.ones(256) + 1)
            until(lambda: status(address).clients[-1].bytes == held.size * 4)
    assert status(address).workers[0].restarts == 0


def test_serve_and_worker_take_their_settings_from_files_and_variables(team):
    folder = team.folder
    onnx.save(parsed("g (float[] x) => (float[] y) { y = Neg(x) }"), folder / "m.onnx")
    settings = """
        address = "tcp://127.0.0.1:*"
        key = "pool.key"
        allow = "allowed"
        store = "objects"
        no_gpu = true
        cpu_workers = 3
        client_memory_limit = "1 gb"
        model = ["negate=m.onnx"]
    """
    (folder / "pool.toml").write_text(settings, "utf-8-sig", newline="\r\n")
    variables = {"TENSORBROKER_SERVE_CPU_WORKERS": "1", "TENSORBROKER_SERVE_MEMORY_LIMIT": "1G"}
    arguments = [*COMMAND, "serve", "--config", folder / "pool.toml", "--memory-limit", "512M"]
    team.address = ready_at(team.start(arguments, variables))
    (folder / "worker.toml").write_text('key = "rack.key"\nserver-key = "pool.pub"\ndevice = "cpu"')
    variables = {"TENSORBROKER_WORKER_CONFIG": str(folder / "worker.toml"), "TENSORBROKER_ADDRESS": team.address}
    ready_at(team.start([*COMMAND, "worker"], variables | {"TENSORBROKER_WORKER_MEMORY_LIMIT": "2GiB"}))
    until(lambda: [worker.usage.memory_limit for worker in team.status().workers] == [2**29, 2**31])
    assert [name for name, _ in team.status().published] == ["negate"]
    assert (folder / "objects").is_dir()


def test_a_private_pool_ignores_the_variables_of_serve(monkeypatch):
    monkeypatch.setenv("TENSORBROKER_SERVE_CPU_WORKER", "2")
    assert "Did you mean TENSORBROKER_SERVE_CPU_WORKERS?" in command("serve").stderr
    with tb.LocalPool() as private:
        assert status(private.address).workers[0].name == "cpu0"
