"""Writing rows by index. In each function, base is (..., n, c), indices (..., i) and updates (..., i, c)."""

from collections.abc import Callable

from tensorbroker._graph import ops
from tensorbroker._tensor.storage import node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api.indexing import gather, take_along_axis
from tensorbroker.array_api.manipulation import broadcast_to, concat
from tensorbroker.array_api.searching import where
from tensorbroker.array_api.sorting import argsort
from tensorbroker_protocol.ops.rules import Scatter


def scatter(base: Tensor, indices: Tensor, updates: Tensor, kind: str = "last") -> Tensor:
    """`kind` says what becomes of updates with the same index. See the protocol's `Scatter`."""
    if not updates.size:
        return base.copy()
    return Tensor(
        ops.apply(
            "scatter", Scatter(kind), *map(node_of, (base, broadcast_to(indices, updates.shape[:-1]), updates))
        )
    )


def scatter_combining(
    base: Tensor, indices: Tensor, updates: Tensor, combine: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Combine each row with all of its updates.

    Updates are sorted by index, and each run is scanned by doubling, so its last one holds the total. Unlike
    atomic adds, that works for every dtype and gives the same bits each time.
    """
    count = indices.shape[-1]
    if count > 1:
        size = base.shape[-2]
        indices = where((indices < 0) & (indices >= -size), indices + size, indices)
        order = argsort(indices)
        indices, updates = take_along_axis(indices, order), gather(updates, order)
    reach = 1
    while reach < count:
        same = (indices[..., reach:] == indices[..., :-reach])[..., None]
        earlier, later = updates[..., :-reach, :], updates[..., reach:, :]
        updates = concat([updates[..., :reach, :], where(same, combine(earlier, later), later)], axis=-2)
        reach *= 2
    return scatter(base, indices, combine(gather(base, indices), updates))
