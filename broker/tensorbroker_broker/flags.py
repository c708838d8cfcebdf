"""Every flag of `tensorbroker serve` and `tensorbroker worker`."""

import argparse
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tensorbroker_broker.pool.policy import Policy
from tensorbroker_protocol.host import addresses, api, keys
from tensorbroker_protocol.host.http import Endpoint
from tensorbroker_protocol.host.settings import Settings
from tensorbroker_protocol.host.sizes import format_size, parse_size
from tensorbroker_protocol.host.values import parse_choice, parse_count, parse_positive
from tensorbroker_protocol.messages.control import ENGINE_CHOICES


def _checked(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """Have argparse show the converter's own message."""

    def parse(text: str) -> Any:
        try:
            return convert(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse


def _key(text: str) -> str:
    return (
        text if text.strip().startswith((keys.SECRET, keys.PUBLIC)) else os.path.abspath(os.path.expanduser(text))
    )


def _model(text: str) -> str:
    name, _, path = text.partition("=")
    if not (name and path):
        raise ValueError(f"{text!r} is not NAME=MODEL")
    if path.startswith("hf://"):
        return text
    if not Path(path).expanduser().exists():
        raise ValueError(f"there is no file or folder {path}. A model on the hub is named hf://OWNER/REPO.")
    return f"{name}={Path(path).expanduser().absolute()}"


_COUNT, _POSITIVE, _SIZE = _checked(parse_count), _checked(parse_positive), _checked(parse_size)
_HOST = _checked(partial(addresses.parse_tcp, needs_port=False))


def serve(arguments: Sequence[str]) -> argparse.Namespace:
    settings = Settings("serve", "Run a pool until it is stopped.")
    add = settings.add
    add("--address", help="ipc://PATH or tcp://HOST:PORT (default: TENSORBROKER_ADDRESS, else the default pool)")
    add("--cpu-workers", type=_COUNT, default=Policy.cpu_workers, metavar="N", help="default: 1")
    add("--no-gpu", action="store_true", help="leave this host's GPUs alone")
    add("--device", action="append", help="a card's UUID, or cpu for none; may be repeated (default: every GPU)")
    add("--client-memory-limit", type=_SIZE, metavar="SIZE", help="the most that one client or key may hold")
    add("--max-weight", type=_POSITIVE, default=Policy.max_weight, metavar="W", help="the cap on clients' weights")
    add("--max-clients", type=_COUNT, default=Policy.max_clients, metavar="N", help="default: %(default)s")
    add("--store", type=Path, metavar="FOLDER", help="where published objects are kept")
    add("--store-limit", type=_SIZE, metavar="SIZE", help="the most that may be published")
    add("--key-store-limit", type=_SIZE, metavar="SIZE", help="the most that one key may publish")
    kinds = "an .onnx file, a folder of transformers, hf://OWNER/REPO or hf://OWNER/REPO/FILE.onnx"
    add("--model", type=_checked(_model), action="append", metavar="NAME=MODEL", help=f"publish {kinds}")
    _add_seconds(settings, "--stuck-timeout", Policy.stuck_timeout, "of silence after which a worker is replaced")
    add("--allow", type=Path, metavar="FILE", help="the allow-list: a line of ROLE NAME KEY for each key")
    http = f"serve health checks, metrics and a dashboard (without a value: {Endpoint()})"
    add("--http", type=_checked(Endpoint.parse), nargs="?", const=Endpoint(), metavar="[HOST:]PORT", help=http)
    add("--http-name", action="append", metavar="NAME", help="another host name for --http and --api")
    _add_api(settings)
    _add_shared(settings)
    # How the client library starts pools. They say why they fail on standard output, and else close it.
    add("--detach", action="store_true", help=argparse.SUPPRESS)
    # A folder of the --owner's, to remove if that process is killed before it can.
    add("--scratch", type=Path, help=argparse.SUPPRESS)
    return _parse(settings, arguments, ["address", "api_key", "device", "engine"])


def _add_api(settings: Settings) -> None:
    add, defaults = settings.add, api.ApiSettings()
    place = _checked(partial(Endpoint.parse, default=api.ENDPOINT))
    protocol = f"answer OpenAI's protocol for the pool's models of text (without a value: {api.ENDPOINT})"
    add("--api", type=place, nargs="?", const=api.ENDPOINT, metavar="[HOST:]PORT", help=protocol)
    key = "a key that the API's callers must send; may be repeated. Other users can read flags, but not variables"
    add("--api-key", type=_checked(api.parse_key), action="append", metavar="KEY", help=key)
    queue = "the requests that may be open at once, past which the API answers 429 (default: %(default)s)"
    add("--api-queue", type=_checked(api.parse_queue), default=defaults.queue, metavar="N", help=queue)
    body = f"the largest body that the API takes (default: {format_size(defaults.body_limit)})"
    add("--api-body-limit", type=_SIZE, default=defaults.body_limit, metavar="SIZE", help=body)


def worker(arguments: Sequence[str]) -> argparse.Namespace:
    settings = Settings("worker", "Lend this host's GPUs to a pool on the network, until this command is stopped.")
    add = settings.add
    add("address", nargs="?", metavar="ADDRESS", help="the pool's, as tcp://HOST:PORT")
    devices = "a card's UUID, cpu or software; may be repeated (default: every GPU, else cpu)"
    add("--device", action="append", help=devices)
    add("--advertise", type=_HOST, metavar="HOST[:PORT]", help="how clients reach this host")
    listen = "default: the address that faces the broker, or with --advertise, all"
    add("--listen", type=_HOST, metavar="HOST[:PORT]", help=listen)
    add("--server-key", type=_key, metavar="FILE", help="the pool's public key")
    _add_shared(settings)
    options = _parse(settings, arguments, ["address", "engine", "server_key"])
    if options.address is None:
        settings.parser.error("give the pool's ADDRESS")
    return options


def _parse(settings: Settings, arguments: Sequence[str], like_a_client: Sequence[str]) -> argparse.Namespace:
    # What a program starts is that program's to set up. Two such pools could not share one --http, for one.
    environment = {} if {"--owner", "--detach"}.intersection(arguments) else os.environ
    shared = {name: f"TENSORBROKER_{name.upper()}" for name in like_a_client}
    return settings.parse(arguments, shared, environment)


def _add_shared(settings: Settings) -> None:
    add = settings.add
    engine = "what computes: wgpu, torch, or auto, which is PyTorch for the NVIDIA cards that it can use, else wgpu"
    add(
        "--engine",
        type=_checked(partial(parse_choice, ENGINE_CHOICES)),
        default="auto",
        metavar="NAME",
        help=engine,
    )
    add("--key", type=_key, metavar="FILE", help="its own secret key, from `tensorbroker keygen`")
    add("--insecure", action="store_true", help="use TCP without keys: whoever reaches it can do anything")
    ports = "for its workers and store to listen on (default: any that are free)"
    add("--ports", type=_checked(addresses.parse_ports), metavar="LOW-HIGH", help=ports)
    add("--memory-limit", type=_SIZE, metavar="SIZE", help="for each worker, such as 8GiB")
    add("--op-timeout", type=_POSITIVE, metavar="SECONDS", help="after which one op is stopped (default: none)")
    _add_seconds(settings, "--start-timeout", Policy.start_timeout, "for the adapter probe or a worker to start")
    # The command ends with the process that has this id.
    add("--owner", type=int, help=argparse.SUPPRESS)
    # A pipe on which it tells whoever started it how far it has come.
    add("--notify", type=int, help=argparse.SUPPRESS)


def _add_seconds(settings: Settings, name: str, default: float, meaning: str) -> None:
    settings.add(name, type=_POSITIVE, default=default, metavar="SECONDS", help=f"{meaning} (default: {default:g})")
