"""Chats through `serve --api`, beside `tb.text.chat` on the same pool. Either side's callers are eight processes.

DECODER_STREAMS, DECODER_SECONDS and DECODER_SHAPE are as in generation.py
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from string import ascii_lowercase
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import numpy as np
import psutil

import tensorbroker as tb
from benchmarks import decoders, generation, streams
from benchmarks.measure import Row, cuda_torch, need, start_measuring
from benchmarks.streams import Streams

_PROCESSES = 8
_TARGET = 0.8


@cache
def _word(token: int) -> str:
    """a to z, then aa, and so on. Each token is a space and a word, so counting spaces counts tokens."""
    return (_word(token // 26 - 1) if token >= 26 else " ") + ascii_lowercase[token % 26]


def _write_tokenizer(decoder: decoders.Decoder, folder: Path) -> None:
    """Single letters have ids past the model's, and are always merged into words."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from tokenizers import decoders as detokenizers

    words = [_word(token).replace(" ", "Ġ") for token in range(decoder.vocabulary)]
    ids = {piece: token for token, piece in enumerate([*words, "Ġ", *ascii_lowercase])}
    made = Tokenizer(models.BPE(ids, [(word[:-1], word[-1]) for word in words]))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = detokenizers.ByteLevel()
    made.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _messages(prompt: list[int]) -> list[dict[str, str]]:
    return [{"role": "user", "content": "".join(map(_word, prompt))}]


class _Connection:
    """Just enough of HTTP, since a library would take more time for an event than the server does."""

    def __init__(self, port: int) -> None:
        self._port, self._pipes = port, None

    async def chat(self, prompt: list[int], count: int) -> AsyncIterator[bytes]:
        reader, writer = self._pipes = self._pipes or await asyncio.open_connection("127.0.0.1", self._port)
        options = {"max_tokens": count, "temperature": 0, "stream": True}
        body = json.dumps({"model": streams.NAME, "messages": _messages(prompt), **options})
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        if not (answer := await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
            raise AssertionError(answer + await reader.read(1000))
        while size := int(await reader.readline(), 16):
            yield (await reader.readexactly(size + 2))[:-2]
        await reader.readline()


def _through_http(port: int, process: int, numbers: range, count: int, options: dict) -> None:
    def chats() -> Callable:
        chat = _Connection(port).chat
        return lambda prompt, wanted: (x.count(b" ") - x.count(b"data: ") async for x in chat(prompt, wanted))

    _run(chats, process, numbers, count)


def _in_python(address: str, backend: str, process: int, numbers: range, count: int, options: dict) -> None:
    def chat(prompt: list[int], wanted: int) -> AsyncIterator[int]:
        return (piece.count(" ") async for piece in tb.text.chat_async(model, _messages(prompt), wanted))

    model = streams.model_at(address, backend)
    _run(lambda: chat, process, numbers, count)


def _run(chats: Callable, process: int, numbers: range, count: int) -> None:
    """`chats` gives each stream its function from a prompt to the numbers of tokens that come."""
    rng, tally = np.random.default_rng(), streams.counts()

    async def stream(wanted: int) -> None:
        chat = chats()
        while True:
            async for tokens in chat(decoders.prompt(rng), wanted):
                tally[process] += tokens
                wanted -= tokens
            if wanted:
                raise AssertionError(f"a text lacks {wanted} tokens")
            wanted = decoders.NEW_TOKENS

    streams.run_until_stopped(stream, numbers, count)


async def _text_through_http(port: int, prompt: list[int]) -> str:
    events = b"".join([piece async for piece in _Connection(port).chat(prompt, 16)]).split(b"\n\n")[:-2]
    return "".join(
        [json.loads(event[len("data:") :])["choices"][0]["delta"].get("content", "") for event in events]
    )


def run() -> Iterator[Row]:
    need("transformers", "starlette", "uvicorn")
    if on_card := os.environ.get("DECODER_SHAPE") != "tiny":
        cuda_torch()
    decoder, backend = (decoders.SMALL, "gpu") if on_card else (decoders.TINY, "cpu")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        (checkpoint := folder / "checkpoint").mkdir()
        decoders.write(decoder, checkpoint, "float16")
        _write_tokenizer(decoder, checkpoint)
        address, started = f"ipc://{folder}/pool", time.perf_counter()
        flags = [f"--address={address}", f"--store={folder}/store", "--api=0", *["--no-gpu"] * (not on_card)]
        flags += [f"--model={streams.NAME}={checkpoint}"]
        pool = subprocess.Popen([sys.executable, "-m", "tensorbroker", "serve", *flags], stdout=subprocess.PIPE)
        stack.enter_context(pool)
        stack.callback(pool.terminate)
        port = urlsplit(next(line for line in pool.stdout if line.startswith(b"API at")).split()[-1]).port
        ready = time.perf_counter() - started
        stack.enter_context(tb.connect(address, backend=backend))
        yield Row(f"{decoder.name}, from the command to ready", "s", ready, None, None, ready)
        ours = Streams(_PROCESSES, partial(_through_http, port), stack)
        peer = Streams(_PROCESSES, partial(_in_python, address, backend), stack)
        for future in (*ours.in_each(os.getpid), *peer.in_each(streams.look_up, address, backend)):
            future.result()
        (server,) = [
            child for child in psutil.Process(pool.pid).children() if "tensorbroker.api" in child.cmdline()
        ]
        start_measuring()
        yield _first_chat(port, decoder.name)
        for count in map(int, generation.chosen("DECODER_STREAMS", [64])):
            generation.warm_up(peer, count)
            with ours.running(count):
                rate = generation.steady(partial(ours.rate, generation.ROUND_SECONDS))
                server.cpu_percent()
                each = ours.rate(2 * generation.ROUND_SECONDS)
                each = server.cpu_percent() * 1e4 / (each or np.nan)
            theirs, work = generation.rate_of(peer, count), f"{decoder.name}, {count} streams through HTTP"
            yield Row(work, "tokens/s", rate, "tb.text.chat", theirs, rate / theirs, _TARGET if on_card else None)
            yield Row(f"{work}: server's time", "µs/token", each, None, None, each)


def _first_chat(port: int, name: str) -> Row:
    """A prompt of less than a page is never found in the KV cache, so both sides round alike."""
    rng, seconds = np.random.default_rng(), []
    for length in (200, 200, 8):
        prompt, started = decoders.prompt(rng, length), time.perf_counter()
        text = asyncio.run(_text_through_http(port, prompt))
        seconds.append(time.perf_counter() - started)
    if text != _messages(list(tb.generate(tb.lookup(streams.NAME), prompt, 16)))[0]["content"]:
        raise AssertionError(f"the API's text is not that of tb.generate: {text!r}")
    first, second, _ = (x * 1e3 for x in seconds)
    return Row(f"{name}, the first chat", "ms", first, "the second", second, first / second)
