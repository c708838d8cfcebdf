"""Ops for one step of a decoder. Only a worker's compiler makes them, so kernels may trust their tables.

`paged_attention` and `store` change an input of their graph in place. That input is *state*: it lasts from run to
run, stays its owner's, and no other op of the same graph reads it. Running either op twice does no harm.
"""

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.segments import PackedAttention, packed_attention

PAGE_TOKENS = 16


def page_of(key: Spec, value: Spec) -> Spec:
    """What stands for a KV cache in a graph. The cache itself has any number of pages, in its engine's layout."""
    return Spec(key.dtype, (PAGE_TOKENS, key.shape[1], key.shape[2] + value.shape[2]))


def paged_attention(
    attrs: PackedAttention,
    query: Spec,
    key: Spec,
    value: Spec,
    cache: Spec,
    starts: Spec,
    pasts: Spec,
    firsts: Spec,
    pages: Spec,
) -> Spec:
    """Causal `packed_attention` in which sequence `s` has `pasts[s]` earlier keys and values in the cache.

    Query, key and value have a row for each new token, and `starts` has the sequences' boundaries among those. The
    op also stores the new keys and values. Position `p` of sequence `s` lies in place `p % PAGE_TOKENS` of page
    `pages[firsts[s] + p // PAGE_TOKENS]`. Sequences may share the pages that none of them writes to in this run.

    An empty sequence's `pasts` and `firsts` are 0. Rows of padding are not stored. Places that were never written,
    or that lie past a sequence's end, may hold anything, NaN too. `attrs.longest` is only a typical count of keys,
    for estimates of time: any count must work.
    """
    result = packed_attention(attrs, query, key, value, starts, starts)
    sequences = Spec("int32", (starts.shape[0] - 1,))
    if attrs.after or key.shape[0] != query.shape[0] or cache != page_of(key, value):
        raise ValueError(f"paged_attention is not defined for {query}, {key} and {cache}")
    if pasts != sequences or firsts != sequences or pages.dtype != "int32" or len(pages.shape) != 1:
        raise ValueError(f"{pasts}, {firsts} and {pages} are no page table")
    return result


def store(attrs: object, state: Spec, value: Spec) -> Spec:
    """Gives `value`, and writes it to the first rows of `state`, where a later run of another graph reads it."""
    if (state.dtype, state.shape[1:]) != (value.dtype, value.shape[1:]) or state.size < value.size:
        raise ValueError(f"cannot store {value} in {state}")
    return value


def sample(attrs: object, logits: Spec, filters: Spec, keys: Spec) -> Spec:
    """A token for each row of logits (n, vocabulary). `tensorbroker_protocol.sampling.draw` defines it."""
    rows, _ = logits.shape
    if logits.dtype != "float32" or filters != Spec("float32", (rows, 4)) or keys != Spec("uint32", (rows, 2)):
        raise ValueError(f"cannot sample from {logits} with {filters} and {keys}")
    return Spec("int32", (rows,))
