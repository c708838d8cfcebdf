"""The name under which a client holds published content, with a witness that the pool can see it by."""

import contextlib
import os

from tensorbroker_protocol import linux
from tensorbroker_protocol.objects import CLAIM_BYTES


class Claim:
    """A fork copies the witness. Parent and child then leave this claim as it is, and each makes a new one."""

    def __init__(self) -> None:
        self.name = os.urandom(CLAIM_BYTES)
        self.shared = False
        self._witness = None
        with contextlib.suppress(OSError):
            self._witness = linux.create_witness(self.name.hex())

    def close(self) -> None:
        witness, self._witness = self._witness, None
        if witness is not None:
            linux.close_witness(witness, self.name.hex())

    __del__ = close
