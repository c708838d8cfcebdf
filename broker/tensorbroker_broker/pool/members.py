"""A pool's clients, indexed so that no event has to look at them all."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from tensorbroker_broker.pool.workers import Worker
from tensorbroker_protocol.messages import control

# The key, which is empty in a pool that has none, and the id that the client chose.
Identity = tuple[bytes, bytes]


class Wish(NamedTuple):
    backend: str
    require: tuple[str, ...]


@dataclass
class Member:
    """A client, from its hello until it leaves. It outlasts the workers that it is placed on.

    A client that spreads its work is one member for each lease. Their `family` is the identity of the first.
    """

    peer: bytes
    identity: Identity
    pid: int
    host: str | None
    wish: Wish
    grant: control.Grant
    program: str
    family: Identity
    takes_advice: bool = False
    unreachable: tuple[str, ...] = ()
    worker: Worker | None = None
    fallback: str | None = None
    blamed: bool = False
    blamed_stream: int | None = None
    last_token: bytes | None = None  # a client may ask again before the broker sees its worker die
    told_workers: int = 0  # the number that fit it, as it last heard
    asked_to_move: float = -inf
    destination: Worker | None = None  # of that move

    @property
    def is_further(self) -> bool:
        return self.family != self.identity

    @property
    def granted_wish(self) -> Wish:
        """With the backend that "auto" has given it."""
        assert self.worker is not None
        return Wish(self.worker.backend, self.wish.require)


class Members:
    def __init__(self) -> None:
        self.by_peer: dict[bytes, Member] = {}
        self.by_identity: dict[Identity, Member] = {}
        self.by_token: dict[bytes | None, Member] = {}  # the last token too
        self.waiting: dict[bytes, Member] = {}  # for an answer to their hello
        self.unplaced: dict[Wish, dict[bytes, Member]] = {}  # those of them who have no worker yet
        self.further = 0  # how many are not their client's first lease
        self._families: dict[Identity, set[bytes]] = {}

    def add(self, member: Member) -> None:
        self.by_peer[member.peer] = self.by_identity[member.identity] = self.waiting[member.peer] = member
        for token in filter(None, (member.grant.token, member.last_token)):
            self.by_token[token] = member
        self.unplaced.setdefault(member.wish, {})[member.peer] = member
        self._families.setdefault(member.family, set()).add(member.peer)
        self.further += member.is_further

    def remove(self, member: Member) -> None:
        del self.by_peer[member.peer], self.by_identity[member.identity]
        self.waiting.pop(member.peer, None)
        for token in (member.grant.token, member.last_token):
            self.by_token.pop(token, None)
        self._families[member.family].remove(member.peer)
        if not self._families[member.family]:
            del self._families[member.family]
        self.further -= member.is_further
        if member.worker is not None:
            member.worker.lose(member.peer, member.grant.token)
        elif (alike := self.unplaced.get(member.wish)) is not None:
            alike.pop(member.peer, None)
            if not alike:
                del self.unplaced[member.wish]

    def place(self, member: Member, worker: Worker, fallback: str | None) -> None:
        member.worker, member.fallback = worker, fallback
        worker.peers.add(member.peer)
        worker.newcomers.add(member.peer)

    def workers_of(self, member: Member) -> set[Worker]:
        """Those on which its client has a lease."""
        return {worker for peer in self._families[member.family] if (worker := self.by_peer[peer].worker)}

    def vacate(self, worker: Worker) -> None:
        """Take the clients off a worker that is gone. Those who have a lease will notice, and ask again."""
        for peer in worker.peers:
            member = self.by_peer[peer]
            member.worker = None
            if peer in self.waiting:
                self.unplaced.setdefault(member.wish, {})[peer] = member
        worker.peers.clear()
        worker.newcomers.clear()
