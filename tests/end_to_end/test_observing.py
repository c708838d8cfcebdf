"""A real pool, seen through HTTP, a browser and a terminal."""

import contextlib
import http.client
import os
import pty
import re
import select
import signal
import subprocess
import time
from urllib.parse import urlsplit

import numpy as np
import onnx
import pytest
import zmq
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

import tensorbroker as tb
from support.browser import open_page
from support.decoders import decoder
from support.models import parsed
from support.network import Team, lending, ready_at
from support.pools import COMMAND, command, command_json, kill, start_python, status, until
from support.statuses import CHAT, ODD_NAME, STATUS
from support.text_models import text_model
from tensorbroker_broker.web.pages import Pages
from tensorbroker_broker.web.server import WebServer
from tensorbroker_protocol.host import linux
from tensorbroker_protocol.host.http import Endpoint
from tensorbroker_protocol.messages import control
from tensorbroker_protocol.messages.status import PublishedStatus, as_json
from tensorbroker_protocol.version import VERSION

MARKUP = "<img src=x onerror=\"document.title='changed'\"><b>bold"
ANY = re.compile(r"\w")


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
def test_metrics_count_what_clients_do(team, wgsl_backend):
    _, url = serve_http(team, "--cpu-workers", "0")
    ready_at(team.join(*lending(wgsl_backend)))
    with team.connect("alice", wgsl_backend, host_threshold=0):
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
            expect(page.locator("#published td")).to_have_text([MARKUP, "tensors", ANY, ANY, "1 KiB"])
            (tb.lookup(MARKUP) + 1).numpy()
            expect(page.locator("#models td").nth(0)).to_have_text(MARKUP)
            expect(page.locator("#models td").nth(1)).to_have_text("1")
            row = page.locator("#clients tr", has_text="bob")
            expect(row).to_contain_text("1 MiB")
            expect(row.locator("td").first).to_have_text(ODD_NAME[:-6] + r"\u{a}\u{1b}[2J\u{202e}")
            assert (page.locator("main img, main b").count(), page.title()) == (0, "tensorbroker")
            heights = [point.split(",")[1] for point in line.get_attribute("d").split()]
            assert float(heights[-1]) < float(heights[0])
            kill(alice.worker.pid)
            expect(page.locator("#workers")).to_contain_text("s ago: crashed (Killed)")
            expect(row).to_be_visible()
        assert faults == []
        broker.terminate()
        expect(page.locator("#connection")).to_have_text("the pool does not answer")


@pytest.mark.filterwarnings("error::tensorbroker.FallbackWarning")
def test_each_model_is_counted_under_its_name_over_workers_and_restarts(team):
    def figures(name):
        return next((model for model in as_json(team.status())["models"] if model["name"] == name), None)

    _, url = serve_http(team, "--cpu-workers", "2")
    with team.connect("root") as first, team.connect("root") as second:
        tb.publish("chat", tb.onnx.load(decoder(), device=first.device), device=first.device)
        tb.publish("embed", text_model(), device=first.device)
        tb.publish("table", np.ones((100, 100), "float32"), device=first.device)
        assert [(model.name, model.counts.latency.count) for model in team.status().models] == [
            ("chat", 0),
            ("embed", 0),
        ]
        assert first.worker.pid != second.worker.pid
        for client in (first, second):
            assert len(list(tb.generate(tb.lookup("chat", device=client.device), [5, 17, 3], 7))) == 7
            tb.text.embed(tb.lookup("embed", device=client.device), ["one text"])
        table = tb.lookup("table", device=first.device)
        rows = tb.compile(lambda ids: table[ids] * 2)
        rows(tb.asarray([1], device=first.device)).numpy()
        with pytest.raises(IndexError):  # after the client has tried it again
            rows(tb.asarray([100], device=first.device)).numpy()
        until(
            lambda: (
                [metric(url, "model_calls_total", model=name) for name in ("chat", "embed", "table")] == [2, 2, 3]
            )
        )
        chat, embed = figures("chat"), figures("embed")
        assert (
            chat["prompt_tokens"],
            chat["generated_tokens"],
            chat["first_token_seconds"]["buckets"]["+Inf"],
        ) == (6, 14, 2)
        assert 0 < chat["queue_seconds"] < chat["first_token_seconds"]["sum"] < chat["latency_seconds"]["sum"]
        assert chat["tokens_per_second"] > 0 and chat["cache_bytes"] > embed["cache_bytes"] == 0
        assert [metric(url, "model_errors_total", model=name) for name in ("chat", "embed", "table")] == [0, 0, 2]
        assert metric(url, "model_weight_bytes") == metric(url, "worker_published_bytes")
        assert "embed" in command("top", "--address", team.address, *team.flags("root")).stdout

        kill(first.worker.pid)
        until(lambda: figures("table")["weight_bytes"] == 0)
        assert (figures("chat")["calls"], figures("chat")["weight_bytes"]) == (2, chat["weight_bytes"] // 2)
        tb.unpublish("table", device=second.device)
        until(lambda: figures("table") is None)


def test_the_page_goes_on_around_a_selection_fits_a_phone_and_tells_its_age():
    rows = [PublishedStatus(f"team/{'long' * 40}/{n:03}", n, "tensors", "d" * 32, 1.0) for n in range(250)]
    shown = STATUS.replace(published=(*STATUS.published, *rows))
    pages = Pages(f"ipc:///{'folder' * 15}/pool", shown, time.monotonic())
    server = WebServer(Endpoint("127.0.0.1", 0), [], pages)
    expect.set_options(timeout=30_000)
    with contextlib.closing(server), open_page(str(server.endpoint)) as (page, faults):
        pages.show(shown, time.monotonic() + 600)
        published = page.locator("#published tr")
        expect(published.nth(1).locator("td")).to_have_text(["chat", "model", "c" * 12, "10 min", "4 MiB"])
        expect(published.nth(2).locator("td").first).to_have_text(rows[-1].name)
        expect(page.locator("#workers td").nth(2)).to_have_text("11")
        assert page.locator("main img").count() == 0

        page.locator("#models bdi").first.select_text()
        pages.show(shown.replace(models=(CHAT.replace(streams=77),)), time.monotonic() + 600)
        expect(page.locator("#models")).to_contain_text("77")
        assert page.evaluate("getSelection().toString()") == "chat"

        for width in (1280, 800, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
            assert page.locator("#published").evaluate("part => part.scrollWidth == part.clientWidth")

        expect(page.locator("#connection")).to_have_text("live")
        pages.show(shown, time.monotonic() - 5)
        expect(page.locator("#age")).to_have_text(re.compile(r"these figures are ([5-9]|\d\d) s old"))
        expect(page.locator("#connection")).to_have_text("the pool does not answer")
        assert [fault for fault in faults if "503" not in str(fault)] == []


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
    assert [row.name for row in team.status().published] == ["negate"]
    assert (folder / "objects").is_dir()


def test_a_private_pool_ignores_the_variables_of_serve(monkeypatch):
    monkeypatch.setenv("TENSORBROKER_SERVE_CPU_WORKER", "2")
    assert "Did you mean TENSORBROKER_SERVE_CPU_WORKERS?" in command("serve").stderr
    with tb.LocalPool() as private:
        assert status(private.address).workers[0].name == "cpu0"
