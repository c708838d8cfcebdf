"""What tells a command to stop: signals, as a descriptor that a loop can poll, and the end of its owner."""

import os
import signal

from tensorbroker_protocol.host import linux

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Signals:
    """The descriptor also becomes readable when a child process ends."""

    def __init__(self, owner: int | None) -> None:
        self._owner = None if owner is None else (owner, linux.process_key(owner))
        self.descriptor, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *_STOP_SIGNALS):
            # A command started under nohup keeps ignoring the hang-up.
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def stops(self) -> int:
        """How many requests to stop have come. Call this when the descriptor is readable."""
        return sum(number in _STOP_SIGNALS for number in os.read(self.descriptor, 512))

    def orphaned(self) -> bool:
        return self._owner is not None and not linux.is_running(*self._owner)
