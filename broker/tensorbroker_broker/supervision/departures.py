"""Finds the peers that have gone without a goodbye."""

import contextlib
import heapq
import os
from collections import deque
from collections.abc import Iterator
from math import inf

import zmq

from tensorbroker_protocol.host import linux, sockets

# A closed connection is reported before the socket forgets it, so its peers are tried a few times.
_DOUBT_DELAYS = (0.005, 0.05, 0.5, 2.0)


class Departures:
    def __init__(self, watched: sockets.Router) -> None:
        self.descriptor, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        self._ended: deque[int] = deque()
        self._descriptors: dict[bytes, int] = {}  # of each peer's connection
        self._peers: dict[int, set[bytes]] = {}  # a descriptor is reused at once, so it only says whom to try
        self._processes: dict[bytes, tuple[int, str]] = {}  # of the peers that this host can see
        self._doubts: list[tuple[float, bytes]] = []
        watched.connections.is_known = lambda descriptor: bool(self._peers.get(descriptor))
        watched.connections.on_end = self._note_end

    def watch(self, peer: bytes, message: zmq.Frame, pid: int = 0, process: str = "") -> None:
        self.forget(peer)
        descriptor = self._descriptors[peer] = int(message.get(zmq.SRCFD))
        self._peers.setdefault(descriptor, set()).add(peer)
        if process and linux.process_key(pid) == process:
            self._processes[peer] = (pid, process)

    def forget(self, peer: bytes) -> None:
        if peer in self._descriptors:
            self._peers[self._descriptors.pop(peer)].discard(peer)
        self._processes.pop(peer, None)

    def collect(self, now: float) -> None:
        """Call this when `descriptor` is readable."""
        os.read(self.descriptor, 2**16)
        while self._ended:
            for peer in self._peers.get(self._ended.popleft(), ()):
                for delay in _DOUBT_DELAYS:
                    heapq.heappush(self._doubts, (now + delay, peer))

    def next_doubt(self) -> float:
        return self._doubts[0][0] if self._doubts else inf

    def doubted(self, now: float) -> Iterator[bytes]:
        """Those to send something to, which fails if they are gone."""
        while self.next_doubt() <= now:
            if (peer := heapq.heappop(self._doubts)[1]) in self._descriptors:
                yield peer

    def dead(self) -> list[bytes]:
        """A forked child keeps its dead parent's connection open, so the process itself is watched too."""
        return [peer for peer, (pid, key) in self._processes.items() if linux.process_key(pid) != key]

    def _note_end(self, descriptor: int) -> None:
        self._ended.append(descriptor)
        with contextlib.suppress(BlockingIOError):  # the loop has enough to wake it
            os.write(self._wake, b"!")
