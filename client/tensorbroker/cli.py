"""The `tensorbroker` command."""

import argparse
import contextlib
import dataclasses
import io
import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from tensorbroker import _model_commands, _options, _top
from tensorbroker._broker_link import BrokerLink
from tensorbroker._client import backends
from tensorbroker._launch import broker_command
from tensorbroker_protocol import control, keys, linux
from tensorbroker_protocol.errors import Error
from tensorbroker_protocol.sizes import format_size
from tensorbroker_protocol.status import Status, as_json
from tensorbroker_protocol.values import parse_positive

_STOP_SECONDS = 60
# These replace the process, and their flags stand in tensorbroker_broker.flags.
_SERVERS = {
    "serve": ("tensorbroker_broker", "run a pool until it is stopped"),
    "worker": ("tensorbroker_broker.joining", "lend this host's GPUs to a pool on the network"),
}


def _backends(options: argparse.Namespace) -> None:
    rows = backends(options.address, key=options.key, server_key=options.server_key)
    if options.json:
        print(json.dumps([dataclasses.asdict(row) for row in rows], indent=2))
        return
    for row in rows:
        if row.available:
            limits = ", ".join(f"{name} {format_size(value)}" for name, value in row.limits.items())
            lines = [f"available: {row.adapter}", f"features: {' '.join(row.features)}", f"limits: {limits}"]
        else:
            lines = [f"unavailable: {row.reason}", f"remedy: {row.remedy}"]
        print(f"{row.name:<10}" + f"\n{'':<10}".join(lines))


def _link(options: argparse.Namespace) -> contextlib.closing[BrokerLink]:
    resolved = _options.resolve(key=options.key, server_key=options.server_key)
    return contextlib.closing(BrokerLink(options.address, may_start=False, options=resolved))


def _status_of(options: argparse.Namespace) -> tuple[str, Status]:
    with _link(options) as link:
        return link.address, link.ask(control.GetStatus(), wait_seconds=0)


def _status(options: argparse.Namespace) -> None:
    address, status = _status_of(options)
    if options.json:
        print(json.dumps({"address": address, **as_json(status)}, indent=2))
    else:
        print("\n".join(_top.summary(address, status)))


def _watch(options: argparse.Namespace) -> None:
    interval = None if options.interval is None else parse_positive(options.interval)
    _top.top(lambda: _status_of(options), options.json, interval)


def _stop(options: argparse.Namespace) -> None:
    with _link(options) as link:
        pid = link.ask(control.Stop(), wait_seconds=0).pid
        if not (link.await_end(_STOP_SECONDS) if link.remote else _await_exit(pid)):
            raise Error(f"the broker, pid {pid}, is still running after {_STOP_SECONDS} s")
    print(f"stopped the pool at {link.address}")


def _await_exit(pid: int) -> bool:
    process = linux.process_key(pid)
    give_up = time.monotonic() + _STOP_SECONDS
    while linux.is_running(pid, process):
        if time.monotonic() > give_up:
            return False
        time.sleep(0.02)
    return True


def _keygen(options: argparse.Namespace) -> None:
    name = options.name.expanduser()
    secret, public = keys.write_pair(name.with_suffix("") if name.suffix in (".key", ".pub") else name)
    print(f"wrote {secret}, which is secret, and {public}:\n{public.read_text().strip()}")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] in _SERVERS:
        try:
            command, environment = broker_command(_SERVERS[arguments[0]][0])
        except Error as error:
            sys.exit(f"tensorbroker: {error}")
        os.execve(command[0], [*command, *arguments[1:]], environment)

    parser = argparse.ArgumentParser(prog="tensorbroker", description="Share a GPU among Python processes.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (_, summary) in _SERVERS.items():
        commands.add_parser(name, help=summary)
    summary = "make a pair of keys for a pool on the network"
    keygen = commands.add_parser("keygen", help=summary, description=summary)
    keygen.add_argument("name", type=Path, metavar="NAME", help="writes NAME.key, which is secret, and NAME.pub")
    keygen.set_defaults(action=_keygen)
    for name, action, summary in (
        ("backends", _backends, "say which backends are available, and why not"),
        ("status", _status, "show a running pool's workers and clients"),
        ("top", _watch, "watch who uses a running pool, and how much"),
        ("stop", _stop, "let a pool finish its accepted work, and stop it"),
        ("run", _model_commands.run, "run an ONNX model on inputs from files"),
        ("publish", _model_commands.publish, "publish ONNX models to a running pool"),
    ):
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(action=action)
        subparser.add_argument("--address", help="default: TENSORBROKER_ADDRESS, else this user's default pool")
        subparser.add_argument("--key", metavar="FILE", help="your secret key (default: TENSORBROKER_KEY)")
        subparser.add_argument(
            "--server-key", metavar="FILE", help="the pool's public key (default: TENSORBROKER_SERVER_KEY)"
        )
        if name == "run":
            subparser.add_argument("model", help="an .onnx file")
            subparser.add_argument("inputs", nargs="*", metavar="[NAME=]FILE", help=".npy, .npz or .safetensors")
            subparser.add_argument("-o", "--output", type=Path, help=".npz or .safetensors (default: print)")
            subparser.add_argument("--backend", help="auto, gpu, software or cpu")
        elif name == "publish":
            subparser.add_argument("models", nargs="+", metavar="NAME=FILE")
        elif name != "stop":
            subparser.add_argument("--json", action="store_true", help="print JSON")
        if name == "top":
            repeats = "between reports (default: 1 on a terminal; a pipe and --json get one report)"
            subparser.add_argument("--interval", metavar="SECONDS", help=repeats)
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may hold what this terminal cannot show
    try:
        options.action(options)
    except (Error, ValueError, TypeError, IndexError, OSError, ModuleNotFoundError) as error:
        print(f"tensorbroker: {error}", file=sys.stderr)
        return 1
    return 0
