"""The peers' fused kernels. Importing this needs Triton, which comes with PyTorch for CUDA."""

import torch
import triton
import triton.language as tl


@triton.jit
def _add_layer_norm(x, residual, weight, bias, out, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside, places = columns < WIDTH, tl.program_id(0) * WIDTH + columns
    row = tl.load(x + places, inside, 0.0).to(tl.float32) + tl.load(residual + places, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    normal = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + epsilon)
    tl.store(out + places, normal * tl.load(weight + columns, inside) + tl.load(bias + columns, inside), inside)


def add_layer_norm(x: torch.Tensor, residual: torch.Tensor, norm: torch.nn.LayerNorm) -> torch.Tensor:
    """`norm(x + residual)` for contiguous matrices, with one program for each row."""
    (rows, width), out = x.shape, torch.empty_like(x)
    _add_layer_norm[(rows,)](
        x, residual, norm.weight, norm.bias, out, norm.eps, width, triton.next_power_of_2(width)
    )
    return out


@triton.jit
def _add_rms_norm(x, residual, weight, out, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside, places = columns < WIDTH, tl.program_id(0) * WIDTH + columns
    row = tl.load(x + places, inside, 0.0).to(tl.float32) + tl.load(residual + places, inside, 0.0).to(tl.float32)
    tl.store(residual + places, row, inside)
    normal = row * tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon)
    tl.store(out + places, normal * tl.load(weight + columns, inside), inside)


def add_rms_norm(x: torch.Tensor, residual: torch.Tensor, norm: torch.nn.Module) -> torch.Tensor:
    """Adds `x` to `residual` in place, and gives the norm of that."""
    (rows, width), out = x.shape, torch.empty_like(x)
    _add_rms_norm[(rows,)](
        x, residual, norm.weight, out, norm.variance_epsilon, width, triton.next_power_of_2(width)
    )
    return out


@triton.jit
def _gated_silu(x, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, gates = columns < WIDTH, x + row * 2 * WIDTH + columns
    gate = tl.load(gates, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * tl.load(gates + WIDTH, inside), inside)


def gated_silu(x: torch.Tensor) -> torch.Tensor:
    """The SiLU of each row's first half, times its second."""
    out, block = x.new_empty(len(x), x.shape[1] // 2), 1024
    _gated_silu[len(x), triton.cdiv(out.shape[1], block)](x, out, out.shape[1], block)
    return out


@triton.jit
def _rotate_and_store(
    qkv,
    positions,
    starts,
    frequencies,
    cache,
    PLACES: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, heads, columns = tl.program_id(0), tl.arange(0, BLOCK)[:, None], tl.arange(0, DEPTH // 2)[None, :]
    position, inside = tl.load(positions + token), heads < HEADS + 2 * KEY_HEADS
    lows = qkv + (token * (HEADS + 2 * KEY_HEADS) + heads) * DEPTH + columns
    low, high = tl.load(lows, inside).to(tl.float32), tl.load(lows + DEPTH // 2, inside).to(tl.float32)
    angles = tl.where(heads < HEADS + KEY_HEADS, position.to(tl.float32) * tl.load(frequencies + columns), 0.0)
    cos, sin = tl.cos(angles), tl.sin(angles)
    low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(lows, low, inside)
    tl.store(lows + DEPTH // 2, high, inside)
    kept = cache + ((heads - HEADS) * PLACES + tl.load(starts + token) + position) * DEPTH + columns
    tl.store(kept, low, inside & (heads >= HEADS))
    tl.store(kept + DEPTH // 2, high, inside & (heads >= HEADS))


def rotate_and_store(
    qkv: torch.Tensor, positions: torch.Tensor, starts: torch.Tensor, frequencies: torch.Tensor, cache: torch.Tensor
) -> None:
    """Rotates queries and keys in place, and stores each token's keys and values at its start plus its position.

    `qkv` is (tokens, heads of all three, depth), and `cache` is (keys and values, key heads, places, depth).
    """
    (tokens, all_heads, depth), (_, key_heads, places, _) = qkv.shape, cache.shape
    sizes = places, all_heads - 2 * key_heads, key_heads, depth, triton.next_power_of_2(all_heads)
    _rotate_and_store[(tokens,)](qkv, positions, starts, frequencies, cache, *sizes)


@triton.jit
def _attend(
    qkv,
    positions,
    starts,
    cache,
    out,
    PLACES: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    # The queries that share a key head are the rows of one product, padded to the 16 that tensor cores need.
    token, key_head, members = tl.program_id(0), tl.program_id(1), tl.arange(0, 16)[:, None]
    heads, inside = key_head * (HEADS // KEY_HEADS) + members, members < HEADS // KEY_HEADS
    columns, count = tl.arange(0, DEPTH)[None, :], tl.load(positions + token).to(tl.int32) + 1
    queries = tl.load(qkv + (token * (HEADS + 2 * KEY_HEADS) + heads) * DEPTH + columns, inside, 0.0)
    first_key = cache + (key_head * PLACES + tl.load(starts + token)) * DEPTH
    top, total = tl.full([16], -1e30, tl.float32), tl.zeros([16], tl.float32)
    mixed = tl.zeros([16, DEPTH], tl.float32)
    for first in range(0, count, BLOCK):
        seen = first + tl.arange(0, BLOCK)
        keys, stored = first_key + seen[:, None] * DEPTH + columns, seen[:, None] < count
        scores = tl.dot(queries, tl.trans(tl.load(keys, stored, 0.0))) * DEPTH**-0.5
        scores = tl.where(seen[None, :] < count, scores, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        values = tl.load(keys + KEY_HEADS * PLACES * DEPTH, stored, 0.0)
        mixed = mixed * fading[:, None] + tl.dot(weights.to(queries.dtype), values)
        top, total = new_top, total * fading + tl.sum(weights, 1)
    tl.store(out + (token * HEADS + heads) * DEPTH + columns, mixed / total[:, None], inside)


def attend(qkv: torch.Tensor, positions: torch.Tensor, starts: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
    """Attention for one token of each sequence, over what `rotate_and_store` has stored up to its position."""
    (tokens, all_heads, depth), (_, key_heads, places, _) = qkv.shape, cache.shape
    out = qkv.new_empty(tokens, all_heads - 2 * key_heads, depth)
    _attend[tokens, key_heads](qkv, positions, starts, cache, out, places, out.shape[1], key_heads, depth, 128)
    return out
