"""A command's settings: each from its flag, else its variable, else a TOML file, else its default."""

import argparse
import contextlib
import difflib
import re
import shlex
import tomllib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorbroker_protocol.host.keys import SECRET
from tensorbroker_protocol.host.values import TRUTH


class Settings:
    """Every argument that the help shows is a setting.

    Variables carry the command's name, as in TENSORBROKER_SERVE_MEMORY_LIMIT, because clients have variables of
    their own that mean something else.
    """

    def __init__(self, command: str, description: str) -> None:
        self._prefix = f"TENSORBROKER_{command.upper()}_"
        self._actions: dict[str, argparse.Action] = {}
        self._lists: set[str] = set()
        order = f"A flag overrides its variable, such as {self._prefix}MEMORY_LIMIT, and that overrides the file."
        self.parser = argparse.ArgumentParser(f"tensorbroker {command}", description=description, epilog=order)
        self.parser.add_argument("--config", metavar="FILE", help="a TOML file with any of these settings")

    def add(self, name: str, **options: Any) -> None:
        """As `ArgumentParser.add_argument`."""
        action = self.parser.add_argument(name, **options)
        if action.help != argparse.SUPPRESS:
            self._actions[action.dest] = action
        if options.get("action") == "append":
            self._lists.add(action.dest)

    def parse(
        self, arguments: Sequence[str], shared: Mapping[str, str], environment: Mapping[str, str]
    ) -> argparse.Namespace:
        """`shared` names the clients' variables that mean the same here, by their setting."""
        parser, prefix, actions = self.parser, self._prefix, self._actions
        # argparse leaves out the default of a name that is already there, so None means that no flag was given.
        options, unknown = parser.parse_known_args(arguments, argparse.Namespace(**dict.fromkeys(actions)))
        try:
            for word in unknown:
                flags = [flag for action in actions.values() for flag in action.option_strings]
                _check_known("argument", word.partition("=")[0], [*flags, "--config"], always_wrong=True)
            variables = {prefix + name.upper() for name in (*actions, "config")}
            for name in environment:
                if name.startswith(prefix):
                    _check_known("variable", name, variables)
            file = options.config or environment.get(f"{prefix}CONFIG", "").strip()
            path = Path(file).expanduser().absolute() if file else Path()
            table = _read(path, actions) if file else {}
            for name, action in actions.items():
                if getattr(options, name) is not None:
                    continue
                given = [v for v in (prefix + name.upper(), shared.get(name, "")) if environment.get(v, "").strip()]
                value = action.default
                if given:
                    value = _convert(
                        given[0], action, environment[given[0]], name in self._lists, from_variable=True
                    )
                elif name in table:
                    # So a path means the same from whatever folder the command is run.
                    with contextlib.chdir(path.parent):
                        value = _convert(
                            f"{path}: {name}", action, table[name], name in self._lists, from_variable=False
                        )
                setattr(options, name, value)
        except ValueError as error:
            parser.exit(2, f"{parser.prog}: {error}\n")
        return options


def _check_known(kind: str, name: str, known: Collection[str], always_wrong: bool = False) -> None:
    if always_wrong or name not in known:
        nearest = difflib.get_close_matches(name, known, 1, cutoff=0.5)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"There are {', '.join(sorted(known))}."
        raise ValueError(f"unknown {kind} {name!r}. {hint}")


def _read(path: Path, names: Collection[str]) -> dict[str, Any]:
    try:
        # Notepad may write a byte-order mark, and a code page does no harm in a comment.
        text = path.read_text("utf-8-sig", "replace")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    try:
        written = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}{_advice(text, str(error))}") from None
    table: dict[str, Any] = {}
    for key, value in written.items():
        name = key.lower().replace("-", "_")
        try:
            if isinstance(value, dict) and name not in names:
                raise ValueError(f"there is no table [{key}]: settings stand at the top of the file")
            _check_known("key", name, names)
            if name in table:
                raise ValueError(f"{name} is set twice")
            if "\N{REPLACEMENT CHARACTER}" in str(value):
                raise ValueError(f"{key} is not UTF-8 text. Save the file as UTF-8.")
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        table[name] = value
    return table


def _advice(text: str, error: str) -> str:
    place = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    if "\0" in line:
        return ". Save the file as UTF-8, not UTF-16."
    if not line.strip().replace("\t", "").isprintable():
        remedy = "Remove the invisible character."
    elif "\\" in line:
        remedy = "A path with backslashes needs single quotes."
    else:
        remedy = 'A line is KEY = VALUE, and text needs straight quotes, as in memory_limit = "2GiB".'
    shown = re.sub(rf"{SECRET}\S+", f"{SECRET}...", line.strip())
    return f", in {shown[:80]!r}. {remedy}"


def _convert(source: str, action: argparse.Action, value: Any, is_list: bool, from_variable: bool) -> Any:
    try:
        if not is_list:
            return _convert_one(action, value)
        if from_variable:
            value = shlex.split(value)
        elif isinstance(value, dict):
            value = [f"{name}={item}" for name, item in value.items()]
        return [_convert_one(action, item) for item in (value if isinstance(value, list) else [value])]
    except (ValueError, argparse.ArgumentTypeError) as error:
        raise ValueError(f"{source}: {error}") from None


def _convert_one(action: argparse.Action, value: Any) -> Any:
    if isinstance(value, list | dict):
        raise ValueError("it takes one value")
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    if not text:
        raise ValueError("it is empty. Give it a value, or leave it out.")
    # A switch, or a flag that also works without a value.
    if action.const is not None and text.lower() in TRUTH and (action.nargs == 0 or not text.isdecimal()):
        return action.const if TRUTH[text.lower()] else action.default
    if action.nargs == 0:
        raise ValueError(f"{value!r} is neither true nor false")
    if isinstance(value, bool):
        raise ValueError("it takes a value, not true or false")
    result = action.type(text) if callable(action.type) else text
    if action.choices is not None and result not in action.choices:
        raise ValueError(f"{value!r} is not one of {', '.join(map(str, action.choices))}")
    return result.expanduser().absolute() if isinstance(result, Path) else result
