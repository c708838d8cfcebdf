"""All that keeps a model from loading, gathered so that one attempt tells of everything."""

import textwrap
from collections.abc import Collection

from tensorbroker_protocol.errors import Unsupported

IN_PYTORCH = "Load it with transformers, and call `module.compile(backend='tensorbroker')`."
_MOST_NAMED, _LONGEST_CAUSE = 12, 300


class Refusal:
    def __init__(self, model: str) -> None:
        self._model = model
        self.reasons: list[str] = []

    def add(self, problem: str, remedy: str) -> None:
        self.reasons.append(f"{problem.rstrip('.')}. {remedy}")

    def error(self) -> Unsupported:
        return Unsupported("\n- ".join([f"{self._model} cannot be loaded:", *self.reasons]))


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(list(names)[:_MOST_NAMED]) + more


def cause(error: BaseException) -> str:
    """Of another library's error, which may go on for pages."""
    return f"{type(error).__name__}: {textwrap.shorten(str(error), _LONGEST_CAUSE, placeholder=' [...]')}"
