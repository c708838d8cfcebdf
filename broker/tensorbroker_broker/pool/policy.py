"""The operator's rules for a pool, and what they make of one request."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, isfinite

from tensorbroker_protocol.errors import Failure
from tensorbroker_protocol.host import descriptors
from tensorbroker_protocol.messages import control

MAX_WORKERS = 2000
_MAX_LABEL_LENGTH = 256
_MIN_WEIGHT = 1e-3


@dataclass(frozen=True)
class Policy:
    cpu_workers: int = 1
    devices: Sequence[str] | None = None
    client_memory_limit: int | None = None
    max_weight: float = 100.0
    max_clients: int = 10_000
    clients_by_descriptors: float = inf  # how many the limit on open files has room for
    start_timeout: float = 60.0
    stuck_timeout: float = 8.0
    stop_timeout: float = 30.0
    idle_exit: float | None = None
    # After a restart, other hosts get this long to join again before any client has to settle for less.
    join_grace: float = 0.0

    @property
    def on_demand(self) -> bool:
        """Did a client start the pool?"""
        return self.idle_exit is not None

    def grant(self, token: bytes, asked: control.Terms, principal: control.Principal | None) -> control.Grant:
        limits = [asked.memory_limit, self.client_memory_limit]
        if principal is not None:
            # A key's own limit takes the place of the general one, and holds for its clients together.
            principal = principal.replace(memory_limit=principal.memory_limit or limits[1])
            limits.pop()
        terms = asked.replace(
            memory_limit=min((limit for limit in limits if limit is not None), default=None),
            weight=min(max(asked.weight, _MIN_WEIGHT), self.max_weight),
        )
        return control.Grant(token, terms, principal)

    def hello_flaw(self, hello: control.Hello, other_clients: int, further: int) -> Failure | None:
        """`further` counts the leases that are not their client's first."""
        if hello.backend not in ("auto", *control.BACKENDS):
            return Failure("ValueError", f"unknown backend {hello.backend!r:.40}")
        if not (isfinite(hello.terms.weight) and hello.terms.weight > 0):
            return Failure("ValueError", f"weight must be a positive number, not {hello.terms.weight}")
        leases = other_clients + further
        if hello.beside is not None:
            # A client can do without one, so they leave room for newcomers.
            is_full = further >= self.max_clients or 2 * leases >= self.clients_by_descriptors
            return Failure("BackendUnavailable", "the pool has no room for a further lease") if is_full else None
        if other_clients >= self.max_clients:
            return Failure(
                "BackendUnavailable",
                f"the pool has reached its limit of {self.max_clients} clients. "
                "Close some, or start it with a higher --max-clients.",
            )
        if leases >= self.clients_by_descriptors:
            return Failure(
                "BackendUnavailable",
                f"the pool has {leases} clients, which is all that its limit on open files has room for. "
                + descriptors.REMEDY,
            )
        return None

    def join_flaw(self, join: control.Join, other_workers: int) -> Failure | None:
        for label in (join.host, *(adapter.name for adapter in join.adapters)):
            if not (0 < len(label) <= _MAX_LABEL_LENGTH and label.isprintable()):
                return Failure("ValueError", f"{label!r:.80} is not 1 to {_MAX_LABEL_LENGTH} printable characters")
        if other_workers + len(join.adapters) + max(0, join.cpu_workers) > MAX_WORKERS:
            return Failure("BackendUnavailable", f"a pool has at most {MAX_WORKERS} workers")
        return None
