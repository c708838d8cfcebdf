"""Adds up what several workers report of one client."""

from collections import Counter

from tensorbroker_protocol.messages.compute import Inspected, Tally

_NOT_COUNTS = frozenset({"request", "memory", "spans", "clock"})


def added(first: Inspected, *others: Inspected) -> Inspected:
    """What is not a count is the first's."""
    totals: dict[str, object] = {}
    for name, value in first.as_dict().items() if others else ():
        if name not in _NOT_COUNTS:
            values = [value, *[getattr(other, name) for other in others]]
            if isinstance(value, tuple):
                totals[name] = tuple(map(Tally._make, sum([Counter(dict(x)) for x in values], Counter()).items()))
            else:
                totals[name] = sum(values)
    return first.replace(**totals)
