"""How an engine that can read the boundaries cuts attention over packed tokens into blocks."""

from collections.abc import Iterator
from itertools import pairwise

from tensorbroker_protocol.ops.segments import PackedAttention

# Some queries of one text, the keys that any of them sees, and the first query's place among those.
Block = tuple[slice, slice, int]


def blocks(
    attrs: PackedAttention, query_starts: list[int], key_starts: list[int], most_pairs: int, heights: range
) -> Iterator[Block]:
    """A full block's count of queries is in `heights`. It has at most so many pairs of query and key, if it can."""
    before, after = attrs.before, attrs.after
    for (begin, end), (first, last) in zip(pairwise(query_starts), pairwise(key_starts)):
        most_seen = min(last - first, before + after + heights[-1])
        step = max(heights[0], min(heights[-1], most_pairs // (most_seen or 1)))
        for start in range(begin, end, step):
            stop, place = min(end, start + step), start + last - end
            low, high = max(first, place - before), min(last, place + stop - start + after)
            if low < high:
                yield slice(start, stop), slice(low, high), place - low
