"""The models that a client has just looked up. Keeping one spares the next lookup from attaching its weights."""

from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")

# A model that is kept cannot be deleted from the pool, so this is short.
_KEPT_SECONDS = 5.0


class Recent:
    def __init__(self, on_keep: Callable[[], None]) -> None:
        self._on_keep = on_keep
        self._kept: dict[str, tuple[Any, float]] = {}

    def keep(self, name: str, model: T) -> T:
        self._kept[name] = (model, monotonic())
        self._on_keep()
        return model

    def forget(self, name: str) -> Any:
        """Returns what was kept, or None."""
        return self._kept.pop(name, (None,))[0]

    def clear(self) -> None:
        self._kept.clear()

    def tidy(self) -> bool:
        """True while any is kept."""
        for name, (_, since) in list(self._kept.items()):
            if monotonic() - since > _KEPT_SECONDS:
                self.forget(name)
        return bool(self._kept)
