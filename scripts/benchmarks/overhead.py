"""What the worker's loop spends on a request and on a batch, measured with models that have next to no work.

Senders that bypass the client library keep the loop busy all the time. So the time that passes is the loop's own,
with its system calls and the driver's.
"""

import os
import select
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from threading import Barrier
from typing import NamedTuple

import numpy as np

import tensorbroker as tb
from benchmarks.measure import CLIENTS, Row, Skipped, check, interleaved, start_measuring
from tensorbroker._transport.broker_link import BrokerLink
from tensorbroker._transport.shortcut import Shortcut
from tensorbroker_protocol.host import sockets
from tensorbroker_protocol.messages import compute, control
from tensorbroker_protocol.ops.graph import pack_structure
from tensorbroker_protocol.version import VERSION

_SENDERS = 4  # each has a model of its own
_SECONDS = 1.5
_REPORT_SECONDS = 5  # the broker has its worker's counts well before that
_WEIGHTS = 400


class _Load(NamedTuple):
    sessions: int  # of each sender
    calls: int  # in each message


_LOADS = (_Load(1, 1), _Load(32, 1), _Load(2, 64))


def _open(address: str, backend: str, width: int) -> tuple[Shortcut, list[object]]:
    """A session whose handle 1 negates a vector, and what must stay open for it."""
    broker, terms = BrokerLink(address), control.Terms(host_threshold=0)
    lease = broker.ask(control.Hello(VERSION, os.urandom(16), os.getpid(), "", backend, (), terms), 60)
    link = sockets.Link(lease.address)
    structure = pack_structure([("input", ("float32", (width,)), ()), ("negative", (), (0,))], [1])
    answers = []
    for records in ([compute.Open(lease.token, True)], [compute.Bind(1, structure, merge=True), compute.Wait(1)]):
        link.send(compute.TO_WORKER.encode(records))
        answers += compute.FROM_WORKER.decode(link.receive(60)[0])
    shortcut = Shortcut(answers[0].shortcut, lease.token)
    select.select([shortcut.descriptor], [], [], 60)
    shortcut.receive()
    return shortcut, [broker, link]


def _send(address: str, backend: str, width: int, load: _Load, start: Barrier) -> int:
    """Each session sends its next message once the last has all of its answers. Returns the count of answers."""
    x, opened = (
        np.arange(1, width + 1, dtype="float32"),
        [_open(address, backend, width) for _ in range(load.sessions)],
    )
    message = compute.TO_WORKER.encode([compute.Call(n + 1, 1, (x.tobytes(),)) for n in range(load.calls)])
    shortcuts, ready = {shortcut.descriptor: shortcut for shortcut, _ in opened}, select.epoll()
    awaited = dict.fromkeys(shortcuts, load.calls)
    start.wait(60)
    answered, end = 0, time.monotonic() + _SECONDS
    for descriptor, shortcut in shortcuts.items():
        ready.register(descriptor, select.EPOLLIN)
        shortcut.send(message)
    while time.monotonic() < end:
        for descriptor, _ in ready.poll(0):
            answers = compute.FROM_WORKER.decode(shortcuts[descriptor].receive())
            awaited[descriptor] -= len(answers)
            answered += len(answers)
            if not awaited[descriptor]:
                awaited[descriptor] = load.calls
                shortcuts[descriptor].send(message)
    check(np.frombuffer(answers[-1].data, "float32"), -x)
    return answered


def _counts(address: str, backend: str) -> np.ndarray:
    """The worker's batches so far, and the calls in them."""
    link = BrokerLink(address)
    status = link.ask(control.GetStatus(), 10)
    link.leave()
    (batches,) = [worker.usage.batches for worker in status.workers if worker.backend == backend and worker.pid]
    return np.array([sum(batches), sum(size * runs for size, runs in enumerate(batches, 1))])


def _counted(address: str, backend: str, load: _Load) -> np.ndarray:
    """The batches that a load gives, and the calls in them."""
    before = _counts(address, backend)
    with ProcessPoolExecutor(_SENDERS, CLIENTS) as senders, CLIENTS.Manager() as manager:
        start = manager.Barrier(_SENDERS)
        sent = [senders.submit(_send, address, backend, 16 + n, load, start) for n in range(_SENDERS)]
        answered = sum(sender.result() for sender in sent)
    end = time.monotonic() + _REPORT_SECONDS
    while (counts := _counts(address, backend) - before)[1] < answered:
        if time.monotonic() > end:
            raise AssertionError(f"the worker counts {counts[1]} calls, and has answered {answered}")
        time.sleep(0.05)
    return counts


def _loop(address: str, backend: str) -> Iterator[Row]:
    lone, apart, together = (_counted(address, backend, load) for load in _LOADS)
    batch, request = np.linalg.solve([lone, apart], [_SECONDS * 1e6] * 2)
    if min(batch, request) <= 0:
        raise Skipped("the senders or other programs took the worker's core, so its costs cannot be told apart")
    shared = (_SECONDS * 1e6 - batch * together[0]) / together[1]
    yield Row("the worker's loop, for a batch", "us", batch, None, None, batch, at_most=120)
    yield Row("for a request with a message of its own", "us", request, None, None, request, at_most=12)
    yield Row("for a request among 64 in a message", "us", shared, None, None, shared, at_most=12)


def _reading(count: int) -> Callable[[], np.ndarray]:
    """A call that takes this many weights, and none of their elements."""
    weights = tb.publish(f"{count} weights", {str(n): np.full(2048, n, "float32") for n in range(count)})
    model = tb.compile(lambda x: tb.concat([-x, *[weight[:0] for weight in weights.values()]]))
    x = np.ones(2048, "float32")
    check(model(x).numpy(), -x)
    return lambda: model(x).numpy()


def run(address: str, backend: str = "gpu") -> Iterator[Row]:
    with tb.connect(address, backend=backend):
        works = _reading(_WEIGHTS), _reading(1)
        for load in _LOADS[1:]:
            _counted(address, backend, load)  # each size of batch is planned when first met
        start_measuring()
        yield from _loop(address, backend)
        many, one = (seconds * 1e6 for seconds in interleaved(*works, rounds=15, repeats=200, warm_up=50))
        yield Row(f"a call with {_WEIGHTS} weights, time", "us", many, "with 1", one, many / one, at_most=1.1)
