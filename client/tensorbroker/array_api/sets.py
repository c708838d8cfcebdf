"""Distinct values, in ascending order. Each NaN is distinct. The results' sizes take one read from the worker."""

from typing import NamedTuple

from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api.creation import full, ones, zeros_like
from tensorbroker.array_api.indexing import take
from tensorbroker.array_api.manipulation import concat, reshape
from tensorbroker.array_api.searching import flat_nonzero
from tensorbroker.array_api.sorting import argsort, sort
from tensorbroker.array_api.statistical import cumulative_sum


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def unique_all(x: Tensor, /) -> UniqueAll:
    x = arguments.tensor(x)
    flat = reshape(x, -1)
    order = argsort(flat)
    ordered = take(flat, order)
    is_first = _is_first(ordered)
    starts = flat_nonzero(is_first)
    inverse = zeros_like(order)
    inverse[order] = cumulative_sum(is_first) - 1
    return UniqueAll(
        take(ordered, starts), take(order, starts), reshape(inverse, x.shape), _counts(starts, flat.size)
    )


def unique_counts(x: Tensor, /) -> UniqueCounts:
    ordered = sort(reshape(x, -1))
    starts = flat_nonzero(_is_first(ordered))
    return UniqueCounts(take(ordered, starts), _counts(starts, ordered.size))


def unique_inverse(x: Tensor, /) -> UniqueInverse:
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Tensor, /) -> Tensor:
    return unique_counts(x).values


def _is_first(ordered: Tensor) -> Tensor:
    return concat([ones(min(ordered.size, 1), dtype=bool, device=ordered.device), ordered[1:] != ordered[:-1]])


def _counts(starts: Tensor, total: int) -> Tensor:
    return concat([starts, full(1, total, device=starts.device)])[1:] - starts
