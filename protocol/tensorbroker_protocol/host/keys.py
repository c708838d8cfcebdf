"""CURVE keys: as 32 bytes, as text, and in files."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from zmq.utils import z85

from tensorbroker_protocol.errors import AuthError

# Each kind has a prefix, so that one is never taken for the other. ZeroMQ's own Z85 would need quoting.
PUBLIC, SECRET = "tbpub-", "tbsec-"
_KINDS = {PUBLIC: "public", SECRET: "secret"}
_MAX_FILE_BYTES = 4096


@dataclass(frozen=True)
class Keys:
    """What it takes to connect: one's own secret key, and the server's public one."""

    secret: bytes = field(repr=False)
    server: bytes


def new_secret() -> bytes:
    return _decode(zmq.curve_keypair()[1])


def public_of(secret: bytes) -> bytes:
    return _decode(zmq.curve_public(z85.encode(secret)))


def _decode(text: bytes) -> bytes:
    return bytes(z85.decode(text))


def to_text(kind: str, key: bytes) -> str:
    return kind + key.hex()


def from_text(kind: str, text: str, source: str) -> bytes:
    """No error repeats the text, which may be a secret."""
    match = re.fullmatch(f"({PUBLIC}|{SECRET})([0-9a-fA-F]{{64}})", text.strip())
    if match is None:
        raise ValueError(
            f"{source} is not a {_KINDS[kind]} key, which is {kind} and 64 hex digits. "
            "Make a pair with `tensorbroker keygen`."
        )
    if match[1] != kind:
        file = "NAME.pub" if kind == PUBLIC else "NAME.key"
        raise ValueError(f"{source} is a {_KINDS[match[1]]} key, where the {_KINDS[kind]} one, {file}, is needed")
    return bytes.fromhex(match[2])


def load(kind: str, given: str) -> bytes:
    """A key from its file, or from its text."""
    path = Path(given).expanduser()
    if given.strip().startswith((PUBLIC, SECRET)) and not os.path.exists(path):
        return from_text(kind, given, "the text given")
    try:
        with path.open("rb") as file:
            key = from_text(kind, file.read(_MAX_FILE_BYTES).decode("utf-8-sig", "replace"), str(path))
            mode = os.fstat(file.fileno()).st_mode
    except OSError as error:
        raise ValueError(f"cannot read the key file {path}: {error.strerror}") from None
    if kind == SECRET and os.name == "posix" and mode & 0o006:
        raise ValueError(f"every user can open the secret key {path}. Run: chmod 600 {path}")
    return key


def load_pair(key: str | None, server_key: str | None) -> Keys | None:
    if key is None and server_key is None:
        return None
    if key is None:
        raise AuthError("server_key is given, but key, the file of your own secret key, is not")
    if server_key is None:
        raise AuthError("key is given, but server_key, the file of the pool's public key, is not")
    return Keys(load(SECRET, key), load(PUBLIC, server_key))


def write_pair(stem: Path) -> tuple[Path, Path]:
    """Make STEM.key and STEM.pub, which only their owner can open. No file is ever replaced."""
    secret = new_secret()
    files = Path(f"{stem}.key"), Path(f"{stem}.pub")
    made = []
    try:
        for path, text in zip(files, (to_text(SECRET, secret), to_text(PUBLIC, public_of(secret)))):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                made.append(path)
                file.write(f"{text}\n")
    except OSError as error:
        for own in made:
            own.unlink()
        cause = "it exists, and a key is never replaced" if isinstance(error, FileExistsError) else error.strerror
        raise ValueError(f"cannot write {path}: {cause}") from None
    return files
