"""The dicts that `publish` and `lookup` return."""

from collections.abc import Callable
from typing import Any, ClassVar


def _noting(method: Callable[..., Any]) -> Any:
    def edit(self: "Weights", /, *positional: Any, **named: Any) -> Any:
        try:
            return method(self, *positional, **named)
        finally:
            if self.watched:
                Weights.last_edit = object()

    return edit


class Weights(dict[str, Any]):
    """A dict that says when it is changed, so that a compiled function need not look at each item at each call."""

    last_edit: ClassVar[object] = object()  # a new one after each change to any that is watched
    watched = False

    __setitem__ = _noting(dict.__setitem__)
    __delitem__ = _noting(dict.__delitem__)
    __ior__ = _noting(dict.__ior__)
    clear = _noting(dict.clear)
    pop = _noting(dict.pop)
    popitem = _noting(dict.popitem)
    setdefault = _noting(dict.setdefault)
    update = _noting(dict.update)
