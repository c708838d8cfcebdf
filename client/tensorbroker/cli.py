"""The `tensorbroker` command."""

import argparse
import dataclasses
import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorbroker import _model_commands
from tensorbroker._broker_link import BrokerLink
from tensorbroker._client import backends
from tensorbroker._launch import broker_command
from tensorbroker_protocol import control, linux
from tensorbroker_protocol.errors import Error
from tensorbroker_protocol.sizes import format_size

_STOP_SECONDS = 60


def _backends(options: argparse.Namespace) -> None:
    rows = backends(options.address)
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


def _ask(address: str | None, record: Any) -> tuple[str, Any]:
    link = BrokerLink(address, may_start=False)
    try:
        return link.address, link.ask(record, wait_seconds=0)
    finally:
        link.close()


def _table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows)]
    return "\n".join("  ".join(str(cell).ljust(w) for cell, w in zip(row, widths)).rstrip() for row in rows)


def _status(options: argparse.Namespace) -> None:
    address, status = _ask(options.address, control.GetStatus())
    if options.json:
        workers = [
            {name: value for name, value in worker._asdict().items() if name != "usage"} | worker.usage._asdict()
            for worker in status.workers
        ]
        clients = [client._asdict() for client in status.clients]
        print(json.dumps({"address": address, "pid": status.pid, "workers": workers, "clients": clients}, indent=2))
        return
    rows: list[Sequence[object]] = [("worker", "state", "pid", "clients", "memory", "restarts", "adapter")]
    for w in status.workers:
        memory = f"{format_size(w.usage.bytes)} of {format_size(w.usage.memory_limit)}" if w.pid else "-"
        rows.append((w.name, w.state, w.pid or "-", w.clients, memory, w.restarts, w.adapter))
    print(f"pool at {address}, broker pid {status.pid}\n{_table(rows)}")


def _stop(options: argparse.Namespace) -> None:
    address, exiting = _ask(options.address, control.Stop())
    key = linux.process_key(exiting.pid)
    give_up = time.monotonic() + _STOP_SECONDS
    while key and linux.process_key(exiting.pid) == key:
        if time.monotonic() > give_up:
            raise Error(f"the broker, pid {exiting.pid}, is still running after {_STOP_SECONDS} s")
        time.sleep(0.02)
    print(f"stopped the pool at {address}")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] == "serve":
        command, environment = broker_command()
        os.execve(command[0], [*command, *arguments[1:]], environment)

    parser = argparse.ArgumentParser(prog="tensorbroker", description="Share a GPU among Python processes.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    commands.add_parser("serve", help="run a pool until it is stopped")
    for name, action, summary in (
        ("backends", _backends, "say which backends are available, and why not"),
        ("status", _status, "show a running pool's workers and clients"),
        ("stop", _stop, "let a pool finish its accepted work, and stop it"),
        ("run", _model_commands.run, "run an ONNX model on inputs from files"),
        ("publish", _model_commands.publish, "publish ONNX models to a running pool"),
    ):
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(action=action)
        subparser.add_argument("--address", help="default: TENSORBROKER_ADDRESS, else this user's default pool")
        if name == "run":
            subparser.add_argument("model", help="an .onnx file")
            subparser.add_argument("inputs", nargs="*", metavar="[NAME=]FILE", help=".npy, .npz or .safetensors")
            subparser.add_argument("-o", "--output", type=Path, help=".npz or .safetensors (default: print)")
            subparser.add_argument("--backend", help="auto, gpu, software or cpu")
        elif name == "publish":
            subparser.add_argument("models", nargs="+", metavar="NAME=FILE")
        elif name != "stop":
            subparser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(arguments)
    try:
        options.action(options)
    except (Error, ValueError, TypeError, IndexError, OSError, ModuleNotFoundError) as error:
        print(f"tensorbroker: {error}", file=sys.stderr)
        return 1
    return 0
