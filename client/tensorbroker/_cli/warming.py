"""Gives published models their usual work on each worker, so that a first caller finds weights and plans ready."""

import argparse
import asyncio
import contextlib
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from tensorbroker._client import Client, Worker, connect
from tensorbroker._models.generation import generate_async
from tensorbroker._models.model import Model
from tensorbroker._models.narrow import held_as
from tensorbroker._models.publishing import lookup, published
from tensorbroker._models.text import TOKENIZER
from tensorbroker._programs.progress import progress
from tensorbroker_protocol.errors import AuthError, Error
from tensorbroker_protocol.messages import control
from tensorbroker_protocol.messages.status import WorkerStatus

_Work = Callable[[], Awaitable[object]]

# Each list goes from a lone short request to a crowd's. A worker makes plans for the sizes between as they come.
_TEXTS = ((1, 8), (1, 32), (16, 32), (16, 128), (64, 128))  # how many, of how many words
_STREAMS = ((1, 16), (4, 1), (16, 1), (64, 1), (1, 256), (1, 1024), (1, 2048))  # how many, with how long a prompt
_NEW_TOKENS = 4
_LENGTHS = (16, 224, 1)  # that are tried for an axis of which nothing is known
_MOST_ELEMENTS, _BLIND_SECONDS = 2**24, 120  # of such an input, and for a call with it
_SECONDS = 20  # for one model on one worker, after which no further work is begun
_CLIENTS_PER_WORKER = 4


def warm(names: Sequence[str], first: Client, options: argparse.Namespace) -> None:
    """Those that are no longer published models are passed over."""
    models = {row.name for row in published(details=True) if row.kind == "model"}
    with contextlib.ExitStack() as stack:
        for client in _on_each_worker(first, options, stack):
            # If not all of them fit, those that were named first are the last to be pushed out.
            for name in filter(models.__contains__, reversed(names)):
                with progress(f"warming {name}", to_log=True):
                    asyncio.run(_warm(name, client))


def _on_each_worker(first: Client, options: argparse.Namespace, stack: contextlib.ExitStack) -> list[Client]:
    """The broker puts a newcomer where there is least to do, so clients that stay open come to each worker."""
    try:
        with contextlib.closing(first._session.connection.options.broker_link(options.address)) as link:
            workers = link.ask(control.GetStatus(), wait_seconds=0).workers
    except AuthError:  # only an operator learns of the other workers
        return [first]
    backend, clients = first.backend, {_identity(first.worker): first}
    workers = tuple(worker for worker in workers if worker.backend == backend and worker.state == "ready")
    wanted = {_identity(worker) for worker in workers if worker.name in (options.only_warm or [worker.name])}
    for _ in range(_CLIENTS_PER_WORKER * len(workers)):
        if wanted - clients.keys():
            client = connect(options.address, backend=backend, key=options.key, server_key=options.server_key)
            clients.setdefault(_identity(stack.enter_context(client).worker), client)
    return [client for identity, client in clients.items() if identity in wanted]


def _identity(worker: Worker | WorkerStatus) -> tuple[int | None, str]:
    """A status may have "*" for the host that a client has reached."""
    return worker.pid, worker.address.rpartition(":")[2]


async def _warm(name: str, client: Client) -> None:
    model = lookup(name, device=client.device)
    task = model.text.task if model.text is not None and TOKENIZER in model._weights else None
    if task in ("embed", "rerank"):
        usual: list[_Work] = [partial(_encode, model, task, count, words) for count, words in _TEXTS]
    elif model._decoder.refusal is None:
        usual = [partial(_generate, model, count, length) for count, length in _STREAMS]
    else:
        return _call_blindly(name, model)
    try:
        await usual[0]()
    except (Error, ValueError, IndexError) as error:
        if task is None:  # it looks like a decoder, but may be meant for its users' own loops
            return _call_blindly(name, model)
        raise Error(f"the model {name} is published, but cannot run: {error}") from None
    end = time.monotonic() + _SECONDS
    # On a CPU a plan takes little time beside the work itself. A crowd's work may be more than a worker can hold.
    with contextlib.suppress(MemoryError):
        for work in [] if client.backend == "cpu" else usual[1:]:
            if time.monotonic() < end:
                await work()


async def _encode(model: Model, task: str, count: int, words: int) -> None:
    from tensorbroker import text

    # A plan's second run is the one that is captured as a CUDA graph.
    for _ in range(2):
        texts = ["a " * words] * count
        await (text.embed_async(model, texts) if task == "embed" else text.rerank_async(model, "a", texts))


async def _generate(model: Model, count: int, length: int) -> None:
    """The prompts are random, so that none is found in the KV cache. One stream is greedy, and the others draw."""
    decoder, random = model._decoder, np.random.default_rng()
    length = max(1, min(length, (decoder.context or sys.maxsize) - _NEW_TOKENS))

    async def stream(temperature: float) -> None:
        prompt = random.integers(decoder.vocabulary or 2, size=length)
        async for _ in generate_async(model, prompt, _NEW_TOKENS, temperature=temperature, eos_token_id=()):
            pass

    await asyncio.gather(*[stream(float(number > 0)) for number in range(count)])


def _call_blindly(name: str, model: Model) -> None:
    """A model's inputs say little of what it takes, so this may fail where callers will not."""
    cause = "they would be too large"
    for inputs in _guesses(model):
        try:
            results = model(*inputs)
            for result in results if isinstance(results, tuple) else [results]:
                result.numpy(timeout=_BLIND_SECONDS)
            return
        except Exception as error:
            cause = str(error)
    print(f"tensorbroker: {name} cannot be warmed with made-up inputs: {cause}", file=sys.stderr)
    with contextlib.suppress(MemoryError):
        for key, weight in model._weights.items():
            if weight.size and key != TOKENIZER:
                weight[(0,) * weight.ndim].numpy()  # which brings all of it to the worker


def _guesses(model: Model) -> Iterator[list[Any]]:
    """A first axis that may vary is taken for the batch's."""
    for length in _LENGTHS:
        shapes = [
            [size if type(size) is int else length if axis else 1 for axis, size in enumerate(port.shape or ())]
            for port in model.inputs
        ]
        if all(prod(shape) <= _MOST_ELEMENTS for shape in shapes):
            yield [np.ones(shape, held_as(port.dtype or "float32")) for port, shape in zip(model.inputs, shapes)]
