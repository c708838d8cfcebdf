"""The backend "tensorbroker" of `torch.compile`, which PyTorch finds by its entry point.

Dynamo cuts a function into graphs, and guards each. This runs a graph on the pool, or else here with a warning.
"""

import difflib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tensorbroker._programs.compiled import checked_precision
from tensorbroker.torch._backend import dynamo
from tensorbroker.torch._backend.boundary import Boundary
from tensorbroker.torch._backend.running import Local, Remote
from tensorbroker_protocol.errors import Unsupported

_OPTIONS = ("precision",)


def backend(
    module: Any, examples: Sequence[Any], *, options: Mapping[str, Any] = {}, mode: str | None = None
) -> Callable[..., Any]:
    try:
        precision = _precision(options, mode)
    except (TypeError, ValueError) as error:
        return partial(_raise, error)  # since dynamo would report it as a crash of the compiler
    local = Local(module, dynamo.reasons_given())
    try:
        return Remote(Boundary(module, examples), local, precision).__call__
    except Unsupported as reason:
        return partial(local.run, str(reason))


def _precision(options: Mapping[str, Any], mode: str | None) -> str | None:
    if mode is not None:
        raise ValueError(f"the backend 'tensorbroker' has no modes, so leave out mode={mode!r}")
    for name in options:
        if name not in _OPTIONS:
            near = "".join(f" (did you mean {x!r}?)" for x in difflib.get_close_matches(str(name), _OPTIONS, 1))
            raise ValueError(f"the backend 'tensorbroker' has no option {name!r}{near}. It takes {[*_OPTIONS]}.")
    return None if (precision := options.get("precision")) is None else checked_precision(precision)


def _raise(error: Exception, *arguments: Any) -> None:
    raise error.with_traceback(None)


dynamo.prepare_for(backend)
