"""Both ends of a CURVE handshake: the server's choice of whom to admit, and the reason for a refusal."""

from collections.abc import Callable

import zmq

from tensorbroker_protocol.errors import AuthError
from tensorbroker_protocol.host import keys, sockets


class Gate:
    """Answers libzmq's question (ZAP) for every socket of this process that listens with a key.

    A handshake waits until the owner's loop finds `socket` readable and calls `answer`.
    """

    def __init__(self, admits: Callable[[bytes, str], bool]) -> None:
        """`admits` takes a public key and the host that it comes from."""
        self._admits = admits
        self.socket = sockets.context().socket(zmq.REP)
        self.socket.bind("inproc://zeromq.zap.01")

    def answer(self) -> None:
        while self.socket.poll(0):
            version, request, domain, host, _, mechanism, *rest = self.socket.recv_multipart()
            key = b"".join(rest)
            admitted = (domain, mechanism) == (sockets.ZAP_DOMAIN, b"CURVE") and self._admits(key, host.decode())
            verdict = [b"200", b"", key.hex().encode()] if admitted else [b"400", b"", b""]
            self.socket.send_multipart([version, request, *verdict, b""])

    def close(self) -> None:
        self.socket.close(0)


def key_of(frame: zmq.Frame) -> bytes:
    """Whose message this is. A peer may choose its routing id, so that proves nothing."""
    return bytes.fromhex(str(frame.get("User-Id")))


class Diagnosis:
    """Tells, from one attempt to reach a broker after another, whether the keys are at fault."""

    def __init__(self, address: str, own: keys.Keys | None) -> None:
        self.in_doubt = False  # one more attempt will tell
        self._address = address
        self._keys = own
        self._proven = False

    def answered(self) -> None:
        self._proven, self.in_doubt = True, False

    def failed(self, link: sockets.Link) -> None:
        """Raises AuthError, unless the pool is simply not there."""
        link.broken()
        if link.key_refused and self._keys is not None:
            public = keys.to_text(keys.PUBLIC, keys.public_of(self._keys.secret))
            raise AuthError(
                f"the pool at {self._address} refuses this key. Its operator must add {public} to the allow-list."
            ) from None
        # A server that cannot decrypt the greeting hangs up, just as one that is dying does. That happens once.
        suspect = link.handshake_failed and not self._proven
        if suspect and self.in_doubt:
            self.in_doubt = False
            cause = (
                "It most likely needs keys: give key and server_key."
                if self._keys is None
                else "Most likely server_key is not this pool's public key. Or else the pool runs with --insecure."
            )
            raise AuthError(f"the server at {self._address} hangs up during the handshake. {cause}") from None
        self.in_doubt = suspect
