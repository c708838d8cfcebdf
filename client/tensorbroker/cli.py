"""The `tensorbroker` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tensorbroker._cli import models, pools
from tensorbroker._transport.launch import broker_command
from tensorbroker_protocol.errors import Error

# These replace the process, and their flags stand in tensorbroker_broker.flags.
_SERVERS = {
    "serve": ("tensorbroker_broker", "run a pool until it is stopped"),
    "worker": ("tensorbroker_broker.joining", "lend this host's GPUs to a pool on the network"),
}
_MODEL = "an .onnx file, a folder of transformers, hf://OWNER/REPO or hf://OWNER/REPO/FILE.onnx"


class _Version(argparse.Action):
    """argparse's own would have every command read the package's metadata, which is slow."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"tensorbroker {version('tensorbroker')}")
        parser.exit()


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] in _SERVERS:
        try:
            command, environment = broker_command(_SERVERS[arguments[0]][0])
        except Error as error:
            sys.exit(f"tensorbroker: {error}")
        os.execve(command[0], [*command, *arguments[1:]], environment)

    parser = argparse.ArgumentParser(prog="tensorbroker", description="Share a GPU among Python processes.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (_, summary) in _SERVERS.items():
        commands.add_parser(name, help=summary)
    summary = "make a pair of keys for a pool on the network"
    keygen = commands.add_parser("keygen", help=summary, description=summary)
    keygen.add_argument("name", type=Path, metavar="NAME", help="writes NAME.key, which is secret, and NAME.pub")
    keygen.set_defaults(action=pools.keygen)
    for name, action, summary in (
        ("backends", pools.list_backends, "say which backends are available, and why not"),
        ("status", pools.show_status, "show a running pool's workers and clients"),
        ("top", pools.watch, "watch who uses a running pool, and how much"),
        ("stop", pools.stop, "let a pool finish its accepted work, and stop it"),
        ("run", models.run, "run a model on inputs from files"),
        ("publish", models.publish, "publish models to a pool"),
        ("list", pools.list_published, "list what is published"),
        ("unpublish", pools.unpublish, "remove published names"),
    ):
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(action=action)
        subparser.add_argument("--address", help="default: TENSORBROKER_ADDRESS, else this user's default pool")
        subparser.add_argument("--key", metavar="FILE", help="your secret key (default: TENSORBROKER_KEY)")
        subparser.add_argument(
            "--server-key", metavar="FILE", help="the pool's public key (default: TENSORBROKER_SERVER_KEY)"
        )
        if name == "run":
            subparser.add_argument("model", help=_MODEL)
            subparser.add_argument("inputs", nargs="*", metavar="[NAME=]FILE", help=".npy, .npz or .safetensors")
            subparser.add_argument("-o", "--output", type=Path, help=".npz or .safetensors (default: print)")
            subparser.add_argument("--backend", help="auto, gpu, software or cpu")
        elif name == "publish":
            subparser.add_argument("models", nargs="+", metavar="NAME=MODEL", help=f"MODEL is {_MODEL}")
            subparser.add_argument(
                "--shared", action="store_true", help="in a pool with keys, let all keys use them"
            )
            subparser.add_argument("--warm", action="store_true", help="also run them once on each worker")
            # Where `serve` notes what each name was made from, so that a restart converts nothing again.
            subparser.add_argument("--sources", type=Path, help=argparse.SUPPRESS)
            # A worker that `serve` has started since it published them.
            subparser.add_argument("--only-warm", action="append", help=argparse.SUPPRESS)
        elif name == "unpublish":
            subparser.add_argument("names", nargs="+", metavar="NAME")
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
