"""Starts the processes of `serve` and `worker`."""

import contextlib
import importlib.util
import os
import selectors
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from tensorbroker_protocol.errors import BackendUnavailable
from tensorbroker_protocol.host import places
from tensorbroker_protocol.host.values import named, parse_choice
from tensorbroker_protocol.messages.control import ENGINE_CHOICES
from tensorbroker_protocol.messages.notices import AddressTaken, Notice

_START_SECONDS = 60
_ENGINE = "TENSORBROKER_ENGINE"
_PACKAGES = ("tensorbroker_protocol", "tensorbroker_broker", "tensorbroker_worker")


def broker_command(module: str = "tensorbroker_broker") -> tuple[list[str], dict[str, str]]:
    """The command and environment of a broker that finds our packages from any folder."""
    places.require_posix()
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        if spec is not None and spec.origin is not None:
            paths.append(str(Path(spec.origin).absolute().parents[1]))
    paths = [path for path in dict.fromkeys(paths) if path != sysconfig.get_path("purelib")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    if environment.get("TENSORBROKER_HOME"):
        environment["TENSORBROKER_HOME"] = os.path.abspath(os.path.expanduser(environment["TENSORBROKER_HOME"]))
    return [sys.executable, "-P", "-m", module], environment


def device_flags(devices: Iterable[str] | None = None) -> list[str]:
    """The --device flags of a pool that a program starts. Without `devices`, TENSORBROKER_DEVICE has them."""
    if devices is None:
        return [f"--device={device}" for device in os.environ.get("TENSORBROKER_DEVICE", "").split()]
    listed = [devices] if isinstance(devices, str | int) else devices
    return [f"--device={device}" for device in listed] or ["--device=cpu"]


def engine_flags(engine: str | None = None) -> list[str]:
    """Likewise, with TENSORBROKER_ENGINE."""
    name, given = (
        ("engine", engine) if engine is not None else (_ENGINE, os.environ.get(_ENGINE, "").strip() or "auto")
    )
    return ["--engine", named(name, partial(parse_choice, ENGINE_CHOICES), given)]


def start_with_notices(command: list[str], **options: Any) -> "tuple[subprocess.Popen[Any], BinaryIO]":
    """A process of `serve` or `worker`, and the pipe that its notices come on."""
    reader, writer = os.pipe()
    with open(writer, "wb"), contextlib.ExitStack() as on_failure:
        notices = on_failure.enter_context(open(reader, "rb", buffering=0))
        process = subprocess.Popen([*command, "--notify", str(writer)], pass_fds=[writer], **options)
        on_failure.pop_all()
    return process, notices


def start_broker(arguments: list[str], detach: bool) -> "subprocess.Popen[bytes]":
    """Return once it listens. It gets none of this process's descriptors, and no signal meant for it."""
    command, environment = broker_command()
    process, notices = start_with_notices(
        [*command, *arguments, *(["--detach"] if detach else ["--owner", str(os.getpid())])],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT if detach else None,
        env=environment,
        cwd="/",
        start_new_session=True,
    )
    assert process.stdout is not None
    notice, output = b"", b""
    with notices, process.stdout, selectors.DefaultSelector() as pipes:
        for pipe in (notices, process.stdout):
            pipes.register(pipe, selectors.EVENT_READ)
        while notice != Notice.SERVING and pipes.get_map() and (ready := pipes.select(_START_SECONDS)):
            for key, _ in ready:
                if not (data := os.read(key.fd, 4096)):
                    pipes.unregister(key.fileobj)
                elif key.fileobj is notices:
                    notice = data
                else:
                    output += data
    if notice != Notice.SERVING:
        process.kill()
        process.wait()
        lines = output.decode(errors="replace").strip().splitlines() or ["its broker gave no reason"]
        kind = AddressTaken if notice == Notice.ADDRESS_TAKEN else BackendUnavailable
        raise kind(f"the pool did not start: {lines[-1]}")
    if detach:
        process.wait()
    return process
