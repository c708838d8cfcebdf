"""`python -m tensorbroker_broker`, which `tensorbroker serve`, LocalPool and the default pool all run."""

import argparse
import contextlib
import logging
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from math import isfinite
from pathlib import Path
from typing import Any

import zmq

from tensorbroker_broker import startup_models
from tensorbroker_broker.object_store import ObjectStore
from tensorbroker_broker.server import Server
from tensorbroker_broker.state import Policy, Pool
from tensorbroker_broker.supervisor import Supervisor
from tensorbroker_protocol import linux, places, sockets
from tensorbroker_protocol.errors import BackendUnavailable
from tensorbroker_protocol.sizes import parse_size


def _checked(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """Have argparse show the converter's own message."""

    def parse(text: str) -> Any:
        try:
            return convert(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _positive(text: str) -> float:
    if not (isfinite(number := float(text)) and number > 0):
        raise ValueError(f"{text!r} is not a positive number")
    return number


def _parser() -> argparse.ArgumentParser:
    size, positive = _checked(parse_size), _checked(_positive)
    parser = argparse.ArgumentParser(prog="tensorbroker serve", description="Run a pool until it is stopped.")
    add = parser.add_argument
    add("--address", help="ipc://PATH (default: TENSORBROKER_ADDRESS, else this user's default pool)")
    add("--cpu-workers", type=_checked(_count), default=Policy.cpu_workers, metavar="N", help="default: 1")
    add("--memory-limit", type=size, metavar="SIZE", help="for each worker, such as 8GiB")
    add("--client-memory-limit", type=size, metavar="SIZE", help="the most that any one client may hold")
    add("--max-weight", type=positive, default=Policy.max_weight, metavar="W", help="the cap on clients' weights")
    add("--store", type=Path, metavar="FOLDER", help="where published objects are kept")
    add(
        "--model",
        type=_checked(startup_models.parse),
        action="append",
        metavar="NAME=FILE",
        help="publish an ONNX model",
    )
    for name, default, meaning in (
        ("--start-timeout", Policy.start_timeout, "for the adapter probe or a worker to start"),
        ("--stuck-timeout", Policy.stuck_timeout, "of silence after which a worker is replaced"),
    ):
        add(name, type=positive, default=default, metavar="SECONDS", help=f"{meaning} (default: {default:g})")
    # How the client library starts pools. They report on standard output, and then close it.
    add("--detach", action="store_true", help=argparse.SUPPRESS)
    add("--owner", type=int, help=argparse.SUPPRESS)
    return parser


def _remove_sockets(path: Path) -> None:
    """Those of this pool's broker, store and workers, which a kill leaves behind."""
    own = re.compile(re.escape(path.name) + r"(\.store|\.[0-9a-f]{8}(\.running)?)?")
    with contextlib.suppress(FileNotFoundError):
        for file in path.parent.iterdir():
            if own.fullmatch(file.name) and (file.is_socket() or file.suffix == ".running"):
                file.unlink(missing_ok=True)


def _claim(address: str, stack: contextlib.ExitStack) -> None:
    """Take the address, which ZeroMQ would let a second broker steal."""
    path = places.socket_path(address)
    if address == places.default_address():
        places.prepare_home()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = places.FileLock(places.beside(address, "lock"))
    if not lock.acquire():
        raise BackendUnavailable(f"a pool is already running at {address}. Stop it, or choose another --address.")
    stack.callback(lock.release)
    _remove_sockets(path)
    for socket in (path, places.beside(address, "store")):
        if os.path.lexists(socket):
            raise BackendUnavailable(f"{socket} exists and is not a socket. Choose another --address.")
    stack.callback(_remove_sockets, path)


def _remove_if_empty(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not path.stat().st_size:
            path.unlink()


def _start(options: argparse.Namespace, stack: contextlib.ExitStack) -> tuple[Server, str]:
    given = options.address or os.environ.get("TENSORBROKER_ADDRESS") or places.default_address()
    address = f"ipc://{places.socket_path(given)}"
    if options.owner is not None:
        stack.callback(_remove_if_orphaned, places.socket_path(address).parent, options.owner)
    _claim(address, stack)
    if options.detach:
        log = places.beside(address, "log")
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), 2)
        stack.callback(_remove_if_empty, log)
    socket = sockets.listen(address)
    stack.callback(socket.close)
    is_default = address == places.default_address()
    folder = options.store or (places.home() / "objects" if is_default else places.beside(address, "objects"))
    store_address = f"ipc://{places.beside(address, 'store')}"
    store = ObjectStore(store_address, folder.absolute())
    stack.callback(store.close)
    supervisor = Supervisor(address, options.memory_limit, options.start_timeout)
    stack.callback(supervisor.close)
    policy = Policy(
        cpu_workers=options.cpu_workers,
        client_memory_limit=options.client_memory_limit,
        max_weight=options.max_weight,
        start_timeout=options.start_timeout,
        stuck_timeout=options.stuck_timeout,
        idle_exit=10.0 if options.detach else None,
    )
    pool = Pool(policy, os.getpid(), store_address, time.monotonic())
    return Server(socket, pool, supervisor, store, options.owner), address


def _remove_if_orphaned(folder: Path, owner: int) -> None:
    """A LocalPool removes its own folder, unless its process was killed."""
    if os.getppid() != owner:
        shutil.rmtree(folder, ignore_errors=True)


def main() -> None:
    options = _parser().parse_args()
    if options.detach and os.fork():
        os._exit(0)
    logging.basicConfig(format="tensorbroker: %(message)s")
    linux.raise_descriptor_limit()
    launched = options.detach or options.owner is not None
    with contextlib.ExitStack() as stack:
        try:
            server, address = _start(options, stack)
        except (BackendUnavailable, ValueError, OSError, zmq.ZMQError) as error:
            print(error if launched else f"tensorbroker: {error}", file=sys.stdout if launched else sys.stderr)
            raise SystemExit(1) from None

        def announce() -> None:
            with contextlib.suppress(BrokenPipeError):
                print(f"serving at {address}", flush=True)
            if launched:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

        publisher = startup_models.Publisher(address, options.model, announce) if options.model else None
        if publisher is None:
            announce()
        else:
            stack.callback(publisher.close)
        server.serve()
        if publisher is not None and publisher.failed:
            raise SystemExit(1)


if __name__ == "__main__":
    main()
