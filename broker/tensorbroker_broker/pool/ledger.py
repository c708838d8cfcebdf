"""Each model's figures, summed over workers. They are kept here, so that no worker's death lowers a counter."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from tensorbroker_broker.pool import rates
from tensorbroker_broker.pool.directory import Directory
from tensorbroker_protocol.messages.figures import Counts, ModelLoad, ModelStatus, ModelUsage
from tensorbroker_protocol.messages.status import Usage

MAX_MODELS = 100  # each is about 65 of Prometheus's series
OTHER, UNNAMED = "(other)", "(unnamed)"
_WINDOW_TICKS = 10
_MOST_SAME = 8


@dataclass
class _Account:
    counts: Counts = field(default_factory=Counts)
    latest: Counts | None = None  # since the last tick
    recent: deque[Counts | None] = field(default_factory=lambda: deque(maxlen=_WINDOW_TICKS))
    load: ModelLoad = field(default_factory=ModelLoad)
    same_as: tuple[str, ...] = ()


class Ledger:
    """A name has an account from its first call until it is unpublished. Past MAX_MODELS, they share one."""

    def __init__(self, now: float) -> None:
        self._accounts: dict[str, _Account] = {}
        self._ticks = deque([now], maxlen=_WINDOW_TICKS + 1)

    def hear(self, usage: Usage, directory: Directory) -> None:
        for model in usage.models:
            named = directory.labels_of(model.weights, model.weight_bytes)
            for label in named:
                if label not in self._accounts and len(self._accounts.keys() - {OTHER, UNNAMED}) < MAX_MODELS:
                    self._accounts[label] = _Account()
            for label in self._labels(model, directory):
                account = self._accounts.setdefault(label, _Account())
                account.counts += model.counts
                account.latest = model.counts if account.latest is None else account.latest + model.counts
                if label in named:
                    account.same_as = tuple(islice((other for other in named if other != label), _MOST_SAME))

    def tick(self, directory: Directory, now: float) -> None:
        self._ticks.append(now)
        for label, account in list(self._accounts.items()):
            if label not in directory.labels and label not in (OTHER, UNNAMED):
                del self._accounts[label]
            account.recent.append(account.latest)
            account.latest = None
            account.load = rates.model_load(sum(filter(None, account.recent), Counts()), now - self._ticks[0])

    def models(self, usages: Iterable[Usage], directory: Directory) -> tuple[ModelStatus, ...]:
        """From the workers' last reports. Models that have had no call take the rows that are left."""
        uncalled = (name for name, is_model in directory.labels.items() if is_model and name not in self._accounts)
        room = MAX_MODELS - len(self._accounts.keys() - {OTHER, UNNAMED})
        accounts = dict.fromkeys(islice(uncalled, room), _Account()) | self._accounts
        weights, streams, caches = Counter[str](), Counter[str](), Counter[str]()
        for usage in usages:
            by_label, named = directory.bytes_of(usage.resident)
            weights[UNNAMED] += max(0, usage.published_bytes - named)
            for label, size in by_label.items():
                weights[label if label in accounts else OTHER] += size
            for model in usage.models:
                for label in self._labels(model, directory):
                    streams[label] += model.streams
                    caches[label] += model.cache_bytes
        return tuple(
            ModelStatus(
                *(label, account.counts, account.load, streams[label], weights[label], caches[label]),
                same_as=tuple(other for other in account.same_as if other in directory.labels),
            )
            for label, account in sorted(accounts.items())
        )

    def _labels(self, model: ModelUsage, directory: Directory) -> set[str]:
        named = directory.labels_of(model.weights, model.weight_bytes)
        return {label if label in self._accounts else OTHER for label in named} or {UNNAMED}
