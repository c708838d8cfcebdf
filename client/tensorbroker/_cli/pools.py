"""The commands that ask a pool something, and `keygen`."""

import argparse
import contextlib
import dataclasses
import json
import time
import warnings

from tensorbroker._cli import top
from tensorbroker._client import Client, backends, connect
from tensorbroker._models import publishing
from tensorbroker._session.options import resolve
from tensorbroker._transport.broker_link import BrokerLink
from tensorbroker_protocol.errors import Error, FallbackWarning
from tensorbroker_protocol.host import keys, linux
from tensorbroker_protocol.host.sizes import format_size
from tensorbroker_protocol.host.values import parse_positive
from tensorbroker_protocol.messages import control
from tensorbroker_protocol.messages.status import Status, as_json

_STOP_SECONDS = 60
_SHOWN_DIGITS = 12  # of a version


def list_backends(options: argparse.Namespace) -> None:
    rows = backends(options.address, key=options.key, server_key=options.server_key)
    if options.json:
        print(json.dumps([dataclasses.asdict(row) for row in rows], indent=2))
        return
    for row in rows:
        if row.available:
            limits = ", ".join(f"{name} {format_size(value)}" for name, value in row.limits.items())
            lines = [
                f"available: {row.adapter}",
                f"engine: {row.engine}",
                *([f"passed over: {row.passed_over}", f"remedy: {row.remedy}"] if row.passed_over else []),
                f"features: {' '.join(row.features)}",
                f"limits: {limits}",
            ]
        else:
            lines = [f"unavailable: {row.reason}", f"remedy: {row.remedy}"]
        print(f"{row.name:<10}" + f"\n{'':<10}".join(lines))


def _link(options: argparse.Namespace) -> contextlib.closing[BrokerLink]:
    resolved = resolve(key=options.key, server_key=options.server_key)
    return contextlib.closing(resolved.broker_link(options.address, may_start=False))


def _status_of(options: argparse.Namespace) -> tuple[str, Status]:
    with _link(options) as link:
        return link.address, link.ask(control.GetStatus(), wait_seconds=0)


def show_status(options: argparse.Namespace) -> None:
    address, status = _status_of(options)
    if options.json:
        print(json.dumps({"address": address, **as_json(status)}, indent=2))
    else:
        print("\n".join(top.summary(address, status)))


def list_published(options: argparse.Namespace) -> None:
    with _connect(options):
        rows = publishing.published(details=True)
    if options.json:
        print(json.dumps([row.as_dict() for row in rows], indent=2))
    elif rows:
        cells = [
            (row.name, row.kind, row.version[:_SHOWN_DIGITS], format_size(row.bytes), row.access, age)
            for row in rows
            for age in [top.duration(time.time() - row.published) if row.published else "-"]
        ]
        print("\n".join(top.table("name kind version size access age", cells)))
    else:
        print("nothing is published")


def unpublish(options: argparse.Namespace) -> None:
    """A name that is not there does not keep the others from being removed."""
    missing = []
    with _connect(options):
        for name in dict.fromkeys(options.names):
            try:
                publishing.unpublish(name)
            except KeyError as error:
                missing.append(error.args[0])
    if missing:
        raise ValueError("\n".join(missing))


def _connect(options: argparse.Namespace) -> Client:
    """The default pool is started if need be, since its store outlives it."""
    warnings.simplefilter("ignore", FallbackWarning)
    return connect(options.address, key=options.key, server_key=options.server_key)


def watch(options: argparse.Namespace) -> None:
    interval = None if options.interval is None else parse_positive(options.interval)
    top.top(lambda: _status_of(options), options.json, interval)


def stop(options: argparse.Namespace) -> None:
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


def keygen(options: argparse.Namespace) -> None:
    name = options.name.expanduser()
    secret, public = keys.write_pair(name.with_suffix("") if name.suffix in (".key", ".pub") else name)
    print(f"wrote {secret}, which is secret, and {public}:\n{public.read_text().strip()}")
