"""The errors that users catch, and their form on the wire."""

from numpy.linalg import LinAlgError

from tensorbroker_protocol.records import Record


class Error(Exception):
    """Base of every error that is particular to tensorbroker."""


class BackendUnavailable(Error, RuntimeError):
    """No pool answers, or none of its workers fits the request."""


class Unsupported(Error, NotImplementedError):
    """The operation cannot run where, or in the way that, it was asked to."""


# MemoryError comes first, or `MemoryError.__new__` would refuse this class, and tblib copies errors with that.
class OutOfMemory(MemoryError, Error):
    """A quota or the device's memory is too small for the work."""


class Timeout(Error, TimeoutError):
    """A read took longer than it was allowed to."""


class WorkerLost(Error, ConnectionError):
    """The worker went away, and the tensor cannot be rebuilt."""


class Blamed(WorkerLost):
    """This work killed a worker while it had that worker to itself."""


class Disposed(Error, RuntimeError):
    """The tensor, or its client, was closed."""


class AuthError(Error, PermissionError):
    """The keys are wrong, or their role does not allow this."""


class ProtocolError(Error, ValueError):
    """A message breaks the protocol."""


class Cancelled(Error):
    """The work behind a tensor was dropped from the queue. The client sends it again when needed."""


class FallbackWarning(UserWarning):
    """Work runs on a CPU although a GPU was preferred."""


_OWN = (
    BackendUnavailable,
    Unsupported,
    OutOfMemory,
    Timeout,
    Blamed,
    WorkerLost,
    Disposed,
    AuthError,
    ProtocolError,
    Cancelled,
)
_KINDS: dict[str, type[Exception]] = {
    kind.__name__: kind for kind in (*_OWN, Error, LinAlgError, IndexError, KeyError, TypeError, ValueError)
}


class Failure(Record):
    """An error as plain data."""

    kind: str
    message: str

    @staticmethod
    def of(error: BaseException) -> "Failure":
        if isinstance(error, MemoryError):
            return Failure("OutOfMemory", str(error) or "the worker's host ran out of memory")
        for name, kind in _KINDS.items():
            if isinstance(error, kind):
                return Failure(name, str(error.args[0]) if error.args else name)
        return Failure("Error", f"{type(error).__name__}: {error}")

    @property
    def passing(self) -> bool:
        """Might the same work succeed if it were sent again?"""
        return self.kind in ("Cancelled", "OutOfMemory", "Unmapped")

    def exception(self) -> Exception:
        return _KINDS.get(self.kind, Error)(self.message)
