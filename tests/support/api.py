"""Pools that run with --api, plain requests to them, and small models of text for them to serve."""

import http.client
import json
import os
import subprocess
from urllib.parse import urlsplit

import openai
import psutil
from tokenizers import Tokenizer, models, pre_tokenizers

import tensorbroker as tb
from support.decoders import POSITIONS, TOKENS, decoder
from support.pools import COMMAND, end
from tensorbroker._models.model import Model
from tensorbroker._models.text import TextSettings, tokenizer_weights
from tensorbroker._programs.publishing import hold

WORDS = ["<end>", "system", "user", "assistant", "é中🙂", '"\\', *[f"w{n}" for n in range(6, TOKENS)]]
TEMPLATE = "{% for x in messages %}{{ x.role }} {{ x.content }} {% endfor %}{{ mood }} assistant"
HELLO = [{"role": "user", "content": "w10 w11"}]
HELLO_IDS = [2, 10, 11, 3]


def talker(source=None, **settings):
    """A decoder with seeded weights, each of whose tokens is a word. By default its texts have no end."""
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w6"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    plain = tb.onnx.load(source or decoder())
    text = TextSettings(task="generate", **{"max_length": POSITIONS, "chat_template": TEMPLATE} | settings).plain()
    weights = {**plain._weights, **hold(plain._device._owner, tokenizer_weights(tokenizer.to_str()))}
    return Model(plain._blueprint.graph._replace(text=text), weights, plain._device)


class Api:
    def __init__(self, url, key="none"):
        self.url, self.port = url, urlsplit(url).port
        self.openai = openai.OpenAI(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)

    def send(self, path, body=None, headers=(), method=None):
        """Gives the connection, whose answer has yet to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        content = json.dumps(body) if isinstance(body, dict) else body
        given = {"Content-Type": "application/json", **dict(headers)}
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, content, {name: x for name, x in given.items() if x is not None})
        return connection

    def ask(self, *request, **options):
        return answer_of(self.send(*request, **options))


def answer_of(connection):
    """The status, and the JSON or else the text."""
    with connection.getresponse() as response:
        content = response.read()
    connection.close()
    is_json = response.getheader("Content-Type") == "application/json"
    return response.status, json.loads(content) if is_json else content.decode()


def announced(process, what):
    return next(line for line in process.stdout if line.startswith(what)).split()[-1]


def api_processes(broker):
    """The one that this broker runs, unless it has died."""
    children = psutil.Process(broker).children()
    return [x for x in children if "tensorbroker.api" in (x.as_dict(["cmdline"])["cmdline"] or ())]


class ServedApi(Api):
    def __init__(self, folder, *flags, env=None):
        self.address = f"ipc://{folder}/pool"
        command = [*COMMAND, "serve", "--address", self.address, "--no-gpu", "--api", "0", *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {}))
        super().__init__(announced(self.process, "API at").replace("0.0.0.0", "127.0.0.1"))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.openai.close()
        end(self.process)
        self.process.stdout.close()

    def server_pid(self):
        """Of the API's own process."""
        return api_processes(self.process.pid)[0].pid
