"""`scripts/fuzz TARGET [libFuzzer's flags]`. The worker runs in this process, so its coverage guides atheris."""

import contextlib
import logging
import os
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["tensorbroker_protocol", "tensorbroker_worker", "fuzzing"]):
    from fuzzing import targets
    from support.raw_sessions import opened
    from support.rig import Rig
    from tensorbroker_protocol import control, sockets
    from tensorbroker_worker.server import Server


class Worker(logging.Handler):
    """A real worker on a thread, with this object as its broker and its log."""

    def __init__(self, folder):
        super().__init__(logging.ERROR)
        logging.getLogger().addHandler(self)
        self._errors = []
        self._address = f"ipc://{folder}/worker"
        self._broker = sockets.listen(f"ipc://{folder}/broker")
        threading.Thread(target=self._serve, args=(folder,), daemon=True).start()
        self._peer, _ = self._broker.recv_multipart()

    def _serve(self, folder):
        np.seterr(all="ignore")
        try:
            rig = Rig()
            server = Server(rig.store, rig.lanes, self._address, f"ipc://{folder}/store", Path(folder, "running"))
            broker = sockets.Link(f"ipc://{folder}/broker")
            broker.send(b"")
            server.serve(broker)
        except BaseException:
            logging.exception("the worker crashed")

    def emit(self, record):
        self._errors.append(self.format(record))
        print(self._errors[-1], file=sys.stderr)

    def _order(self, record):
        sockets.reply(self._broker, self._peer, control.FROM_BROKER.encode([record]))

    @contextlib.contextmanager
    def session(self, terms):
        token = os.urandom(16)
        self._order(control.Grant(token, terms))
        assert self._broker.poll(60_000), "the worker does not answer its broker"
        self._broker.recv_multipart()
        with opened(self._address, token) as ask:
            yield ask
        self._order(control.Revoke(token))
        assert not self._errors


def main():
    names = ("decoding", "messages", "host_graphs", "device_graphs")
    if len(sys.argv) < 2 or sys.argv[1] not in names:
        sys.exit(f"usage: scripts/fuzz {'|'.join(names)} [-max_total_time=SECONDS] [CORPUS or a saved input]")
    target = getattr(targets, sys.argv.pop(1))
    with tempfile.TemporaryDirectory() as folder:
        if target is not targets.decoding:
            target = partial(target, session=Worker(folder).session)
        defaults = ["-max_len=600", "-len_control=0", "-timeout=60", "-rss_limit_mb=4096"]
        atheris.Setup([sys.argv[0], *defaults, *sys.argv[1:]], target)
        atheris.Fuzz()


main()
