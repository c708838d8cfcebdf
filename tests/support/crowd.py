"""Several clients whose calls are all waiting when their worker next looks."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import tensorbroker as tb
from support.pools import frozen, until


@contextlib.contextmanager
def clients(address, count, **options):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(tb.connect(address, **options)) for _ in range(count)]


def is_waiting(client):
    """Has the client sent a request that its worker has not answered?"""
    channel = client._session.connection.worker.channel
    return channel.sent in channel._answers and not channel.outbox


def at_once(crowd, work):
    """The future of `work(number, client)` for each client. Each must wait for the worker exactly once."""
    with ThreadPoolExecutor(len(crowd)) as threads, frozen(crowd[0].worker.pid):
        futures = [threads.submit(work, *pair) for pair in enumerate(crowd)]
        until(lambda: all(map(is_waiting, crowd)))
        # Once the client's I/O thread has carried a later message to the broker, these are out too.
        tb.backends(crowd[0]._session.connection.leases.address)
    return futures


def merged_calls(crowd):
    return sum(client.stats().merged_calls for client in crowd)
