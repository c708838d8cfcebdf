"""The API as a server: who may ask, how much, and what happens when a caller, a process or the pool goes."""

import asyncio
import json
import os
import socket
import subprocess
import sys

import openai
import pytest

import tensorbroker as tb
from support.api import HELLO, Api, ServedApi, announced, answer_of, api_processes, talker
from support.network import Team
from support.pools import command, frozen, is_gone, kill, status, until
from support.text_models import text_model
from tensorbroker.api._app import create_app
from tensorbroker_protocol.host.api import ApiSettings

CHAT, EMBEDDINGS = "/v1/chat/completions", "/v1/embeddings"
SHORT = {"model": "chat", "messages": HELLO, "max_tokens": 5}
LONG = SHORT | {"max_tokens": 590, "temperature": 0}


def publish(api):
    """Returns the worker's pid, once the API has used both models."""
    with tb.connect(api.address, backend="cpu") as client:
        tb.publish("chat", talker())
        tb.publish("embed", text_model())
        assert api.ask(CHAT, SHORT)[0] == api.ask(EMBEDDINGS, {"model": "embed", "input": "a"})[0] == 200
        return client.worker.pid


def is_full(api):
    """An empty body takes a place only for the moment in which it is refused."""
    return api.ask(CHAT, {})[0] == 429


def test_another_host_can_reach_it_only_with_keys_or_insecure(folder):
    failed = command("serve", "--address", f"ipc://{folder}/pool", "--no-gpu", "--api", "0.0.0.0:0")
    assert (failed.returncode, "needs --api-key" in failed.stderr) == (1, True)
    keys = {"TENSORBROKER_SERVE_API_KEY": "sk-first sk-second"}
    with ServedApi(folder, "--api", "0.0.0.0:0", "--http-name", "pool.example", env=keys) as api:
        with pytest.raises(openai.AuthenticationError) as raised:
            api.openai.models.list()
        assert raised.value.code == "invalid_api_key"
        given = [
            None,
            "Bearer",
            "Bearer sk-firs",
            "Basic sk-first",
            "Bearer é",
            "Bearer sk-first",
            "bearer  sk-second",
        ]
        answers = [api.ask("/v1/models", headers={"Authorization": key})[0] for key in given]
        assert answers == [401] * 5 + [200] * 2
        assert (api.ask(CHAT, SHORT)[0], api.ask("/absent")[0], api.ask("/health/ready")) == (
            401,
            401,
            (200, "ok\n"),
        )
        hosts = ["localhost:1", "[::1]", "Pool.example.", "other.example", "localhost.other.example"]
        answers = [api.ask("/v1/models", headers={"Host": x, "Authorization": "Bearer sk-first"})[0] for x in hosts]
        assert answers == [200] * 3 + [403] * 2


@pytest.mark.parametrize(
    ("variables", "address", "expected"),
    [
        ({}, "127.0.0.1", 404),
        ({}, "::ffff:127.0.0.1", 404),
        ({}, "/run/api.socket", 404),
        ({}, "192.0.2.1", 403),
        ({"TENSORBROKER_API_INSECURE": "1"}, "192.0.2.1", 404),
        ({"TENSORBROKER_API_KEY": "secret"}, "192.0.2.1", 401),
    ],
)
def test_under_another_server_it_is_as_careful_about_its_address(variables, address, expected):
    sent = []

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "GET", "path": "/absent", "headers": [], "server": (address, 80)}
    asyncio.run(create_app(ApiSettings.of(variables))(scope | {"query_string": b""}, None, send))
    assert sent[0]["status"] == expected


def test_a_port_that_is_taken_is_a_reason_not_to_start(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        failed = command(
            "serve", "--address", f"ipc://{folder}/pool", "--no-gpu", "--api", str(taken.getsockname()[1])
        )
    assert (failed.returncode, "Choose another --api" in failed.stderr) == (1, True)


def test_a_pool_without_a_worker_gives_a_503_with_the_reason(folder):
    with ServedApi(folder, "--cpu-workers", "0") as api:
        for code, answer in (api.ask(CHAT, SHORT), api.ask("/health/ready")):
            assert (code, answer["error"]["type"]) == (503, "server_error")
            assert "no CPU worker" in answer["error"]["message"]
        assert api.ask("/health/live")[0] == 200


def test_it_offers_no_name_that_is_private_to_another_key(folder):
    with Team(folder) as team, socket.create_server(("127.0.0.1", 0)) as listener:
        served = Api(announced(team.serve("--api", "0"), "API at"))
        for key, name, shared in (("alice", "hers", False), ("alice", "common", True), ("bob", "his", False)):
            with team.connect(key):
                tb.publish(name, text_model(), shared=shared)
        # This one is someone's own, and its key sees every name.
        variables = {f"TENSORBROKER_{name.upper()}": file for name, file in team.keys("root").items()}
        variables |= {"TENSORBROKER_ADDRESS": team.address, "TENSORBROKER_BACKEND": "cpu"}
        uvicorn = [sys.executable, "-m", "uvicorn", "tensorbroker.api:app", "--fd", str(listener.fileno())]
        with subprocess.Popen(uvicorn, env=os.environ | variables, pass_fds=[listener.fileno()]) as process:
            try:
                for api in (served, Api(f"http://127.0.0.1:{listener.getsockname()[1]}/v1")):
                    assert [model["id"] for model in api.ask("/v1/models")[1]["data"]] == ["common"]
                    assert api.ask(EMBEDDINGS, {"model": "common", "input": "a"})[0] == 200
                    for name in ("hers", "alice:hers"):
                        code, answer = api.ask(EMBEDDINGS, {"model": name, "input": "a"})
                        assert (code, "his" in answer["error"]["message"]) == (404, False)
            finally:
                process.terminate()
        assert ("(api)", "api") in [(client.key, client.program) for client in team.status().clients]


def test_past_its_limits_it_refuses_at_once_and_a_hang_up_frees_the_place(folder):
    with ServedApi(folder, "--api-queue", "3", "--api-body-limit", "1KiB") as api:
        worker, large = publish(api), json.dumps({"model": "embed", "input": "a" * 1024}).encode()
        for body in (large, iter([large[:600], large[600:]])):  # the second has no Content-Length
            code, answer = api.ask(EMBEDDINGS, body)
            assert (code, "1 KiB" in answer["error"]["message"]) == (413, True)
        assert api.ask(CHAT, SHORT | {"n": 4})[0] == 400
        with frozen(worker):
            bodies = [(CHAT, LONG), (CHAT, LONG | {"stream": True}), (EMBEDDINGS, {"model": "embed", "input": "b"})]
            waiting = [api.send(*request) for request in bodies]
            assert api.ask("/v1/models")[0] == 200
            with pytest.raises(openai.RateLimitError, match="queue of 3") as raised:
                api.openai.chat.completions.create(**SHORT)
            assert raised.value.response.headers["Retry-After"] == "1"
            for connection in waiting:
                connection.close()
            # Only with all three places free does this get as far as its model.
            until(lambda: api.ask(CHAT, SHORT | {"n": 3, "model": "absent"})[0] == 404)
        assert api.ask(CHAT, SHORT | {"n": 3})[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_the_work_on_the_worker(cpu, stream):
    tb.publish("talker", talker())
    app, body = create_app(ApiSettings()), json.dumps(LONG | {"model": "talker", "stream": stream}).encode()
    scope = {"type": "http", "method": "POST", "path": CHAT, "headers": [(b"content-type", b"application/json")]}
    messages = [{"type": "http.request", "body": body}]

    async def receive():
        while not messages and not cpu.stats().generated_tokens:
            await asyncio.sleep(0)
        return messages.pop() if messages else {"type": "http.disconnect"}

    async def send(message):
        assert message.get("more_body", True)

    async def hang_up():
        await app(scope, receive, send)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(hang_up())
    until(lambda: not cpu.stats().cache_bytes)
    assert 0 < cpu.stats().generated_tokens < 200
    tb.unpublish("talker")


def test_it_outlasts_its_own_death_and_a_workers_but_not_the_brokers(folder):
    with ServedApi(folder) as api:
        worker = publish(api)
        expected = api.ask(CHAT, LONG)[1]["choices"]
        with frozen(worker):
            waiting = api.send(CHAT, LONG)
            kill(worker)
        assert answer_of(waiting)[1]["choices"] == expected
        kill(first := api.server_pid())
        assert api.ask(CHAT, SHORT)[0] == 200  # with no refusal meanwhile
        second = api.server_pid()
        assert second != first
        api.process.kill()
        until(lambda: is_gone(second))


def test_a_process_that_is_still_starting_does_not_keep_the_port_after_the_brokers_death(folder):
    with ServedApi(folder) as api:
        kill(api.server_pid())
        (starting,) = until(lambda: api_processes(api.process.pid))
        with frozen(starting.pid):
            api.process.kill()
            until(lambda: is_refused(api), 5)


@pytest.mark.parametrize("signals", [1, 2])
def test_a_stop_lets_open_requests_finish_unless_it_is_asked_for_twice(folder, signals):
    with ServedApi(folder, "--api-queue", "2") as api:
        with frozen(publish(api)):
            waiting = [api.send(CHAT, LONG | {"stream": stream}) for stream in (False, True)]
            assert api.ask("/v1/models")[0] == 200
            until(lambda: is_full(api))
            api.process.terminate()
            until(lambda: status(api.address).stopping and is_refused(api))
            if signals == 2:
                api.process.terminate()
                with pytest.raises(ConnectionError):
                    answer_of(waiting[0])
        if signals == 1:
            assert answer_of(waiting[0])[1]["usage"]["completion_tokens"] == 590
            assert answer_of(waiting[1])[1].endswith("data: [DONE]\n\n")
        assert api.process.wait(30) == 0
        for connection in waiting:
            connection.close()


def is_refused(api):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", api.port)) != 0
