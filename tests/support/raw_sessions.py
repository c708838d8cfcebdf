"""Sessions with a worker that bypass the client library, and so can send anything."""

import contextlib
import os

from tensorbroker._transport.broker_link import BrokerLink
from tensorbroker_protocol.host import sockets
from tensorbroker_protocol.messages import compute, control
from tensorbroker_protocol.version import VERSION

ON_DEVICE = control.Terms(host_threshold=0, memory_limit=2**24)
ON_HOST = ON_DEVICE.replace(host_threshold=2**62)


@contextlib.contextmanager
def opened(address, token):
    """A function that sends one message and returns the answer, with a raw frame as its `data`."""
    link = sockets.Link(address)

    def ask(header, frame=None):
        link.send(header, frame)
        while True:
            frames = link.receive(60)
            assert frames is not None, "the worker does not answer"
            for answer in compute.FROM_WORKER.decode(frames[0]):
                if not isinstance(answer, compute.FellBack | compute.Settled):
                    return answer.replace(data=frames[1]) if frames[1:] else answer

    try:
        assert isinstance(ask(compute.TO_WORKER.encode([compute.Open(token, True)])), compute.Opened)
        yield ask
    finally:
        link.close()


@contextlib.contextmanager
def raw_session(pool, backend, terms=ON_DEVICE):
    broker = BrokerLink(pool.address)
    try:
        lease = broker.ask(control.Hello(VERSION, os.urandom(16), os.getpid(), "", backend, (), terms), 10)
        with opened(lease.address, lease.token) as ask:
            yield ask
    finally:
        broker.leave()
