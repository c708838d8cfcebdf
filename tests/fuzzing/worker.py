"""A real worker on a thread of this process, where a fuzzer sees its coverage, its log and its exceptions."""

import contextlib
import logging
import os
import threading
from pathlib import Path

import numpy as np

from support.raw_sessions import opened
from support.rig import Rig
from tensorbroker_protocol.host import sockets
from tensorbroker_protocol.messages import control
from tensorbroker_worker.serving.published import Published
from tensorbroker_worker.serving.server import Server

log = logging.getLogger("tensorbroker_worker")


class Worker(logging.Handler):
    """This object is the worker's broker and its log."""

    def __init__(self, folder, engine="wgpu"):
        super().__init__(logging.ERROR)
        log.addHandler(self)
        self._errors = []
        self._address = f"ipc://{folder}/worker"
        self._broker = sockets.listen(f"ipc://{folder}/broker")
        self._thread = threading.Thread(target=self._serve, args=(folder, engine), daemon=True)
        self._thread.start()
        self._peer = self._hear()

    def emit(self, record):
        self._errors.append(self.format(record))

    @contextlib.contextmanager
    def session(self, terms):
        token = os.urandom(16)
        self._order(control.Grant(token, terms))
        self._hear()
        try:
            with opened(self._address, token) as ask:
                yield ask
        finally:
            self._order(control.Revoke(token))
            assert not self._errors, self._errors[0]

    def stop(self):
        self._order(control.Drain())
        self._thread.join()
        self._broker.close()
        log.removeHandler(self)

    def _serve(self, folder, engine):
        np.seterr(all="ignore")
        try:
            rig = Rig(engine)
            published = Published(rig.memory, f"ipc://{folder}/store", None)
            server = Server(
                rig.memory, rig.lanes, published, sockets.listen(self._address), Path(folder, "running")
            )
            with contextlib.closing(server), contextlib.closing(sockets.Link(f"ipc://{folder}/broker")) as broker:
                broker.send(b"")
                server.serve(broker)
        except BaseException:
            log.exception("the worker crashed")

    def _order(self, record):
        sockets.reply(self._broker, self._peer, control.FROM_BROKER.encode([record]))

    def _hear(self):
        assert self._broker.poll(60_000), self._errors or "the worker does not answer its broker"
        return self._broker.recv_multipart()[0]
