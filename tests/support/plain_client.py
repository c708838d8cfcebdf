"""A client that follows docs/protocol.md, with only ZeroMQ and msgpack. It waits for each answer."""

import hashlib
import os
from pathlib import Path

import msgpack
import zmq

HELLO = 1
LEASE, REFUSED, CHECK = 1, 2, 8
OPEN, UPLOAD, CHUNK, ATTACH, BIND, RUN, FREE, READ, WAIT, CALL = 1, 2, 3, 4, 5, 6, 7, 10, 11, 16
FELL_BACK, CLOSED = 5, 7
HOLD, PUT, NAME, LOOKUP = 1, 2, 4, 6
OUTCOME = 3
CHUNK_BYTES = 8_388_608


class Failed(Exception):
    """Its arguments are a Failure's kind and message."""


def read_key(path):
    return bytes.fromhex(Path(path).read_text().strip().partition("-")[2])


def bind(handle, nodes, outputs, weights=(), scalars=b"", merge=False):
    return [BIND, [handle, msgpack.packb([nodes, outputs]), weights, scalars, merge]]


def scalars(*elements):
    return b"".join(element.ljust(8, b"\0") for element in elements)


def exchange(socket, records, frames=(), unasked=None):
    """The answer's tag, fields and raw frames."""
    socket.send_multipart([msgpack.packb(records), *frames])
    while True:
        header, *raw = socket.recv_multipart()
        ((tag, fields),) = msgpack.unpackb(header)
        if tag != unasked:
            return tag, fields, raw


class PlainClient:
    def __init__(self, keys=None):
        """`keys` are one's own secret and public key, and the pool's public one."""
        self._context = zmq.Context()
        self._sockets = []
        self._keys = keys
        self._identity, self._claim = os.urandom(16), os.urandom(16)
        self._request = 0

    def close(self):
        self._context.destroy(linger=0)

    def open(self, address, backend="auto", terms=(), version=2):
        pool_key = self._keys[2] if self._keys else None
        broker = self._connect(address, pool_key)
        hello = [version, self._identity, os.getpid(), "", backend, [], terms]
        tag, fields, _ = exchange(broker, [[HELLO, hello]], unasked=CHECK)
        if tag != LEASE:
            raise Failed(*fields[0]) if tag == REFUSED else ConnectionError("the pool is stopping")
        token, worker, _, self.backend, _, store, _, _, worker_key, *_ = fields
        host = address.rpartition(":")[0]
        self._store = self._connect(store.replace("tcp://*", host), pool_key)
        self._worker = self._connect(worker.replace("tcp://*", host), worker_key)
        self._tell_worker([[OPEN, [token, True]]])

    def ask(self, steps, tag, *fields, frames=()):
        """Send steps and a request that Done answers, and return the bytes that it brings."""
        self._request += 1
        (request, data, failure, *_), raw = self._tell_worker([*steps, [tag, [self._request, *fields]]], frames)
        assert request == self._request
        if failure is not None:
            raise Failed(*failure[:2])
        return raw[0] if raw else data

    def upload_in_chunks(self, tensor, dtype, shape, data):
        self.ask([[UPLOAD, [tensor, dtype, shape, None]]], WAIT)
        for start in range(0, len(data), CHUNK_BYTES):
            self.ask([[CHUNK, [tensor]]], WAIT, frames=[data[start : start + CHUNK_BYTES]])

    def publish(self, name, dtype, shape, data, shared=False):
        digest = hashlib.sha256(msgpack.packb([dtype, shape]) + data).hexdigest()
        if self._tell_store(HOLD, [self._identity, [digest], self._claim])[0]:
            for start in range(0, max(1, len(data)), CHUNK_BYTES):
                self._tell_store(PUT, [digest, dtype, shape, start], [data[start : start + CHUNK_BYTES]])
        self._tell_store(NAME, [name, [[[], dtype, shape, digest]], shared])

    def attach(self, tensor, name):
        """The step that gives an id to the lone tensor that is published under a name."""
        ((_, dtype, shape, digest, *_),) = self._tell_store(LOOKUP, [self._identity, name, "", self._claim])[1]
        return [ATTACH, [tensor, dtype, shape, digest]]

    def _tell_worker(self, records, frames=()):
        tag, fields, raw = exchange(self._worker, records, frames, FELL_BACK)
        if tag == CLOSED:
            raise Failed(*fields[0][:2])
        return fields, raw

    def _tell_store(self, tag, record, frames=()):
        tag, fields, _ = exchange(self._store, [[tag, record]], frames)
        if tag == OUTCOME and fields[0] is not None:
            raise Failed(*fields[0][:2])
        return fields

    def _connect(self, address, server_key):
        socket = self._context.socket(zmq.DEALER)
        self._sockets.append(socket)  # the lease lasts while the broker's is open
        socket.reconnect_ivl = -1
        socket.rcvtimeo = socket.sndtimeo = 60_000
        socket.routing_id = b"\1" + os.urandom(16)
        if server_key is not None:
            socket.curve_secretkey, socket.curve_publickey, socket.curve_serverkey = *self._keys[:2], server_key
        socket.connect(address)
        return socket
