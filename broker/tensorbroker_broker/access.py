"""The allow-list: which keys a pool admits, and what each may do."""

import difflib
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import zmq

from tensorbroker_protocol.errors import AuthError
from tensorbroker_protocol.host import keys
from tensorbroker_protocol.host.handshake import key_of
from tensorbroker_protocol.host.sizes import parse_size
from tensorbroker_protocol.host.values import parse_positive
from tensorbroker_protocol.messages.control import Principal

log = logging.getLogger(__name__)

_RIGHTS = {"client": {"client"}, "worker": {"worker"}, "operator": {"client", "operator"}}
_SETTINGS = {"memory_limit": parse_size, "weight": parse_positive}
_NAME = re.compile(r"[\w.@+-]{1,64}")
_LOGGED_STRANGERS = 1000


class Caller(NamedTuple):
    """Who sent a message. In a pool without keys that is anyone, who may do anything."""

    role: str | None = None
    principal: Principal | None = None

    @property
    def key(self) -> bytes:
        return b"" if self.principal is None else self.principal.key

    @property
    def name(self) -> str:
        return "" if self.principal is None else self.principal.name

    def acts_as(self, role: str) -> bool:
        return self.role is None or role in _RIGHTS[self.role]

    def require(self, role: str, deed: str) -> None:
        if not self.acts_as(role):
            raise AuthError(f"the key {self.name} has the role {self.role}, and it takes the role {role} to {deed}")


def parse(text: str) -> dict[bytes, Caller]:
    """Lines of ROLE NAME KEY, and then any settings as NAME=VALUE."""
    callers: dict[bytes, Caller] = {}
    names = set()
    for number, line in enumerate(text.splitlines(), 1):
        if not (content := line.partition("#")[0].strip()):
            continue
        try:
            caller = _parse_line(content)
            if caller.key in callers or caller.name in names:
                raise ValueError("an earlier line has this key or this name")
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
        callers[caller.key] = caller
        names.add(caller.name)
    return callers


def _parse_line(line: str) -> Caller:
    fields = line.split(None, 3)
    if len(fields) < 3 or not all(map(_NAME.fullmatch, fields[:2])):
        raise ValueError("expected ROLE NAME KEY, where a name is up to 64 letters, digits and .@+-_")
    role, name = _one_of(fields[0], _RIGHTS, "role"), fields[1]
    principal = Principal(keys.from_text(keys.PUBLIC, fields[2], "the third field"), name)
    # A size may have a space in it, so a value runs up to the next setting.
    stray, *settings = re.split(r"([\w-]+)\s*=", "".join(fields[3:]))
    if stray.strip():
        raise ValueError("what follows the key must be settings, such as memory_limit=2GiB weight=2")
    for given, value in zip(settings[::2], settings[1::2]):
        setting = _one_of(given.replace("-", "_"), _SETTINGS, "setting")
        principal = principal.replace(**{setting: _SETTINGS[setting](value.strip())})
    return Caller(role, principal)


def _one_of(word: str, choices: Iterable[str], kind: str) -> str:
    if word.lower() not in (known := list(choices)):
        near = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(word.lower(), known, 1))
        raise ValueError(f"the {kind} {word!r:.40} is not one of {', '.join(known)}.{near}")
    return word.lower()


class Access:
    """A pool's keys. The broker's loop reloads them, and the store's thread reads them too."""

    def __init__(self, secret: bytes, path: Path) -> None:
        self.secret = secret
        public = keys.public_of(secret)
        self.own_workers = keys.Keys(keys.new_secret(), public)
        self.own_clients = keys.Keys(secret, public)
        self.own_api = keys.Keys(keys.new_secret(), public)
        workers, api = keys.public_of(self.own_workers.secret), keys.public_of(self.own_api.secret)
        # No line can give these names, so no other key comes to own what the pool itself published.
        self._built_in = {
            public: Caller("operator", Principal(public, "(pool)")),
            workers: Caller("worker", Principal(workers, "(workers)")),
            api: Caller("client", Principal(api, "(api)")),
        }
        self._path = path
        self._content: bytes | None = None
        self._last_seen: bytes | None = None
        self._complaint = ""
        self._strangers: set[bytes] = set()
        self._callers: dict[bytes, Caller] = {}
        self._load()

    def admits(self, key: bytes, host: str) -> bool:
        if key not in self._callers and key not in self._strangers and len(self._strangers) < _LOGGED_STRANGERS:
            self._strangers.add(key)
            log.warning("refused the key %s from %s", keys.to_text(keys.PUBLIC, key), host)
        return key in self._callers

    def caller(self, frame: zmq.Frame) -> Caller:
        """A revoked key's connection lives on, so each message is checked."""
        return self.owner_of(key_of(frame))

    def owner_of(self, key: bytes) -> Caller:
        caller = self._callers.get(key)
        if caller is None:
            raise AuthError("this key has been taken off the pool's allow-list")
        return caller

    def reload(self) -> set[bytes]:
        """Take up an edit, and return the keys that it removed or gave another role. A bad one changes nothing."""
        before = self._callers
        try:
            self._load()
            self._complaint = ""
        except ValueError as error:
            if self._complaint != str(error):
                self._complaint = str(error)
                log.warning("the last good allow-list stays in force: %s", error)
        if self._callers is before:
            return set()
        return {key for key, caller in before.items() if self._callers.get(key, Caller()).role != caller.role}

    def _load(self) -> None:
        try:
            content = self._path.read_bytes()
            # An editor may be halfway through saving, so new content must be seen twice.
            seen, self._last_seen = self._last_seen, content
            if content != self._content and seen in (None, content):
                self._callers = parse(content.decode("utf-8-sig", "replace")) | self._built_in
                self._content = content
        except OSError as error:
            raise ValueError(f"cannot read the allow-list {self._path}: {error.strerror}") from None
        except ValueError as error:
            raise ValueError(f"{self._path}, {error}") from None
