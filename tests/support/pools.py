"""Real pools and client processes, and ways to watch them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from functools import cache
from pathlib import Path
from unittest import mock

import psutil

import tensorbroker as tb
from tensorbroker._transport.broker_link import BrokerLink
from tensorbroker._transport.launch import broker_command
from tensorbroker_protocol.host import linux
from tensorbroker_protocol.messages import control

COMMAND = [sys.executable, "-m", "tensorbroker"]


def until(condition, seconds=30):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return value


def is_gone(pid):
    """With its last thread, which holds its sockets open. It is a zombie as soon as its first has ended."""
    return not linux.process_key(pid)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    until(lambda: is_gone(pid))


@contextlib.contextmanager
def frozen(pid):
    """Messages pile up for a stopped worker, which lets a test decide what is waiting when it goes on."""
    os.kill(pid, signal.SIGSTOP)
    until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def status(address, **keys):
    link = BrokerLink(address, may_start=False, **keys)
    try:
        return link.ask(control.GetStatus(), wait_seconds=10)
    finally:
        link.close()


@cache
def best_device(address):
    """A real GPU if there is one, else PyTorch on the CPU or the software adapter. Having none is a failure."""
    rows = {row.name: row for row in tb.backends(address)}
    if rows["gpu"].available:
        return "gpu"
    if rows["cpu"].engine == "torch":
        return "cpu"
    assert rows["software"].available, f"{rows['software'].reason}. {rows['software'].remedy}"
    return "software"


def usage(address, pid):
    return next(worker.usage for worker in status(address).workers if worker.pid == pid)


def command(*arguments, env=None):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, env=os.environ | (env or {}))


def command_json(*arguments, env=None):
    done = command(*arguments, "--json", env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def start_python(code, *arguments, env=None):
    """A client process with `tb`, `np`, `os` and `sys` imported."""
    program = "import os, sys, numpy as np, tensorbroker as tb\n" + textwrap.dedent(code)
    return subprocess.Popen(
        [sys.executable, "-u", "-c", program, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | (env or {}),
    )


def output_of(process, seconds=120):
    try:
        output, _ = process.communicate(timeout=seconds)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output.strip()


def run_python(code, *arguments, env=None):
    return output_of(start_python(code, *arguments, env=env))


def with_startup(folder, argument, code):
    """An environment in which a worker process that is given this argument first runs this code."""
    condition = f"'tensorbroker_worker' in sys.orig_argv and {argument!r} in sys.orig_argv"
    Path(folder, "sitecustomize.py").write_text(f"import os, sys, time\nif {condition}: {code}\n")
    return {"PYTHONPATH": os.pathsep.join([folder, os.environ.get("PYTHONPATH", "")])}


class ServedPool:
    def __init__(self, folder, *flags, env=None):
        self.address = f"ipc://{folder}/pool"
        # `tensorbroker serve` would import the whole client, only to replace itself with this.
        with mock.patch.dict(os.environ, env or {}):
            broker, self._env = broker_command("tensorbroker_broker")
        self._command = [*broker, "--address", self.address, *flags]
        self.start()

    def start(self):
        self.launch()
        self.wait_until_serving()

    def launch(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.PIPE, text=True, env=self._env)

    def wait_until_serving(self):
        with self.process.stdout:
            assert self.process.stdout.readline() == f"serving at {self.address}\n"

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        end(self.process)


def end(process):
    for signal_it in (process.terminate, process.terminate, process.kill):
        signal_it()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(3)
            return


@contextlib.contextmanager
def served_address(*flags):
    """A pool in a folder of its own, for a fixture that several tests share."""
    with (
        tempfile.TemporaryDirectory(prefix="tb-", dir="/tmp") as folder,
        contextlib.closing(ServedPool(folder, *flags)) as pool,
    ):
        yield pool.address
