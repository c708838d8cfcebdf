"""State that is kept for each thread, in a form whose emptiness is quick to test."""

import os
from threading import get_ident
from typing import Any


def by_thread() -> dict[int, Any]:
    """A dict for thread ids. A forked child keeps only its own entry, since new threads reuse the others' ids."""
    entries: dict[int, Any] = {}

    def keep_own_thread() -> None:
        for thread in entries.keys() - {get_ident()}:
            del entries[thread]

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=keep_own_thread)
    return entries
