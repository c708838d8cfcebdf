"""The worker's one copy of each published tensor, fetched from the store when first named."""

import numpy as np

from tensorbroker_protocol.dtypes import Array, Spec
from tensorbroker_protocol.errors import Cancelled, ProtocolError
from tensorbroker_protocol.keys import Keys
from tensorbroker_protocol.objects import StoreLink
from tensorbroker_worker.store import Store, Value, canonical
from tensorbroker_worker.tasks import Signal

# An unused copy stays this many ticks, for the next client that names it.
_IDLE_TICKS = 60


class _Copy:
    def __init__(self, spec: Spec, fetched: Signal[Array]) -> None:
        self.value = Value(canonical(spec))
        self.fetched: Signal[Array] | None = fetched
        self.users = 0
        self.idle_ticks = 0


class Published:
    def __init__(self, store: Store, address: str, keys: Keys | None) -> None:
        self._store = store
        self._address = address
        self._keys = keys
        self._copies: dict[str, _Copy] = {}

    async def acquire(self, digest: str, spec: Spec) -> Value:
        copy = self._copies.get(digest)
        if copy is None:
            self._store.quota.take(spec.nbytes)
            copy = self._copies[digest] = _Copy(spec, self._store.tasks.in_thread(self._fetch, digest, spec))
            copy.value.digest = digest
        elif copy.value.spec != spec:
            raise ProtocolError(f"published tensor {digest[:12]} is {copy.value.spec}, not {spec}")
        copy.users += 1
        copy.idle_ticks = 0
        if copy.fetched is not None:
            try:
                array = await copy.fetched
            except Exception:
                if self._copies.get(digest) is copy:
                    self._drop(digest)
                raise
            if copy.fetched is not None:
                copy.value.host, copy.fetched = array, None
        return copy.value

    def release(self, digest: str) -> None:
        self._copies[digest].users -= 1

    def nbytes(self) -> int:
        return sum(copy.value.spec.nbytes for copy in self._copies.values())

    def tick(self) -> None:
        for copy in self._copies.values():
            copy.idle_ticks += not copy.users
        self.drop_unused(_IDLE_TICKS)

    def drop_unused(self, idle_ticks: int = 0) -> None:
        for digest, copy in list(self._copies.items()):
            if not copy.users and copy.idle_ticks >= idle_ticks:
                self._drop(digest)

    def _drop(self, digest: str) -> None:
        value = self._copies.pop(digest).value
        self._store.quota.used -= value.spec.nbytes
        self._store.discard(value)

    def _fetch(self, digest: str, spec: Spec) -> Array:
        array = np.empty(spec.shape, spec.dtype)
        try:
            with StoreLink(self._address, self._keys) as link:
                link.get(digest, spec, array)
        except ConnectionError:
            raise Cancelled("the pool's store went away while a published tensor was fetched") from None
        return array
