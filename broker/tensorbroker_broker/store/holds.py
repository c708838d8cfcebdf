"""What clients hold in the store. A hold outlives its lease, since an idle or forked client may have none.

Each is a file in the store's `holds` folder, so it outlives the pool too. Format 1 is msgpack's
[1, witnessed, [digest, ...], key's name].
"""

import contextlib
import time
from collections.abc import Collection, Container
from dataclasses import dataclass, field
from pathlib import Path

from tensorbroker_broker.pool.members import Identity
from tensorbroker_broker.store.catalogue import read_versioned
from tensorbroker_protocol import codec
from tensorbroker_protocol.errors import ProtocolError
from tensorbroker_protocol.host import linux
from tensorbroker_protocol.messages.objects import CLAIM_BYTES
from tensorbroker_protocol.records import Record

FORMAT = 1
# How long content stays for a client that has no lease, and that cannot be seen from this host.
UNSEEN_SECONDS = 7 * 24 * 3600
_RENEWAL_SECONDS = 3600


class _Stored(Record):
    format: int
    witnessed: bool
    digests: tuple[str, ...]
    owner: str


@dataclass
class _Hold:
    """A `witnessed` one lasts exactly as long as some process of this host has its witness.

    Holding content gives its key the right to read it. So what the key has no right to yet is only `wanted`,
    until the key has sent it whole.
    """

    witnessed: bool
    owner: str
    renewed: float
    digests: set[str] = field(default_factory=set)
    wanted: set[str] = field(default_factory=set)
    saved: bool = True


class Holds:
    def __init__(self, folder: Path, leased: Container[Identity]) -> None:
        self._folder = folder
        self._leased = leased
        self._holds: dict[str, _Hold] = {}  # by the name of its file
        self._latest: dict[Identity, str] = {}

    def load(self) -> None:
        """Take up the files that an earlier pool has left, or that another one has written since."""
        for path in self._folder.glob("*-*.msgpack"):
            # One that a crash has cut short is as good as none.
            with contextlib.suppress(OSError, ProtocolError):
                stored, renewed = read_versioned(path, {FORMAT: _Stored}), path.stat().st_mtime
                hold = self._holds.setdefault(path.name, _Hold(stored.witnessed, stored.owner, renewed))
                if hold.saved:
                    hold.digests, hold.renewed = set(stored.digests), max(renewed, hold.renewed)

    def digests(self, owner: str | None = None) -> set[str]:
        return set().union(*(hold.digests for hold in self._holds.values() if owner in (None, hold.owner)))

    def digests_of_others(self, owner: str) -> set[str]:
        return set().union(*(hold.digests for hold in self._holds.values() if hold.owner != owner))

    def has(self, digest: str) -> bool:
        return any(digest in hold.digests for hold in self._holds.values())

    def awaits(self, owner: str, digest: str) -> bool:
        """Would a client of this key hold this content if it arrived?"""
        own = (hold for hold in self._holds.values() if hold.owner == owner)
        return any(digest in hold.digests or digest in hold.wanted for hold in own)

    def add(self, client: Identity, claim: bytes, owner: str, digests: Collection[str]) -> None:
        if not (held := self._hold(client, claim, owner).digests).issuperset(digests):
            held.update(digests)
            self._save(self._latest[client])

    def replace(
        self, client: Identity, claim: bytes, owner: str, digests: Collection[str], wanted: Collection[str] = ()
    ) -> bool:
        """True if that lets go of any."""
        hold = self._hold(client, claim, owner)
        before, hold.digests, hold.wanted = hold.digests, set(digests), set(wanted)
        if before != hold.digests:
            self._save(self._latest[client])
        return not before <= hold.digests

    def received(self, owner: str, digest: str) -> None:
        """The key has sent this content whole, so those of its clients that wanted it now hold it."""
        for name, hold in self._holds.items():
            if hold.owner == owner and digest in hold.wanted:
                hold.wanted.remove(digest)
                hold.digests.add(digest)
                hold.saved = False
                # A model has hundreds of tensors, so the file waits for the last one, or for the next review.
                if not hold.wanted:
                    self._save(name)

    def review(self, deletes: bool = True) -> bool:
        """End the holds of clients that are gone. True if there were any.

        Their files must stay while another pool uses the store, since it may see witnesses that this one cannot.
        """
        self._latest = {client: name for client, name in self._latest.items() if client in self._leased}
        now, in_use = time.time(), set(self._latest.values())
        ended = [name for name, hold in self._holds.items() if name not in in_use and _has_ended(name, hold, now)]
        with contextlib.suppress(OSError):  # as in a store that is read-only
            for name in in_use:
                if now - (hold := self._holds[name]).renewed > _RENEWAL_SECONDS and hold.digests:
                    hold.renewed = now
                    (self._folder / name).touch()
        for name in ended:
            del self._holds[name]
            if deletes:
                with contextlib.suppress(OSError):
                    (self._folder / f"{name}.partial").unlink(missing_ok=True)
                    (self._folder / name).unlink()
        for name in [name for name, hold in self._holds.items() if not hold.saved]:
            self._save(name)
        return bool(ended)

    def _hold(self, client: Identity, claim: bytes, owner: str) -> _Hold:
        if len(claim) != CLAIM_BYTES:
            raise ProtocolError(f"a claim has {CLAIM_BYTES} bytes, not {len(claim)}")
        name = self._latest[client] = f"{client[0].hex()}-{claim.hex()}.msgpack"
        if name not in self._holds:
            self._holds[name] = _Hold(linux.is_witnessed(claim.hex()), owner, time.time())
        return self._holds[name]

    def _save(self, name: str) -> None:
        hold = self._holds[name]
        hold.saved = False
        # A store that is full or read-only still serves, and the hold then lasts as long as the pool.
        with contextlib.suppress(OSError):
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            partial = self._folder / f"{name}.partial"
            partial.write_bytes(codec.pack(_Stored(FORMAT, hold.witnessed, tuple(hold.digests), hold.owner)))
            partial.replace(self._folder / name)
            hold.saved = True


def _has_ended(name: str, hold: _Hold, now: float) -> bool:
    if hold.witnessed:
        return not linux.is_witnessed(name.removesuffix(".msgpack").rpartition("-")[2])
    return not (hold.digests or hold.wanted) or now - hold.renewed > UNSEEN_SECONDS
