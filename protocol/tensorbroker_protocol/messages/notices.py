"""What `serve` and `worker` tell a program that has started them, a byte at a time. Their text is for people."""

import contextlib
import os
from enum import Enum

from tensorbroker_protocol.errors import BackendUnavailable


class Notice(bytes, Enum):
    SERVING = b"s"
    JOINED = b"j"
    ADDRESS_TAKEN = b"t"

    def send(self, descriptor: int | None) -> None:
        if descriptor is not None:
            with contextlib.suppress(BrokenPipeError):
                os.write(descriptor, self.value)


class AddressTaken(BackendUnavailable):
    """Another pool is running there."""
