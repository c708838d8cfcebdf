"""Calls of PyTorch that reach each row of the table of ATen's ops, in groups that are exported as one."""

import math
from types import SimpleNamespace

import torch
from torch.nn import functional as F

from tensorbroker.torch._ops import attention

aten = torch.ops.aten


def operands(seed):
    random = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=random)

    def whole(low, high, *shape):
        return torch.randint(low, high, shape, generator=random)

    return {
        "x": normal(4, 6),
        "y": normal(4, 6),
        "unit": torch.rand(4, 6, generator=random) * 0.9 + 0.05,
        "odd": torch.tensor([-math.inf, -2.5, -0.5, -0.0, 0.0, 0.5, 1.5, math.inf, math.nan]),
        "v": normal(6),
        "i": whole(-9, 10, 4, 6),
        "j": whole(1, 5, 4, 6) * (whole(0, 2, 4, 6) * 2 - 1),
        "bytes": whole(0, 256, 4, 6).byte(),
        "flags": whole(0, 2, 4, 6).bool(),
        "picks": whole(0, 4, 4, 3),
        "order": torch.randperm(4, generator=random),
        "one": normal().double(),
        "image": normal(2, 4, 7, 9),
        "volume": normal(1, 2, 4, 5, 6),
        "w": normal(6, 4, 3, 3) / 4,
        "heads": normal(3, 2, 4, 5, 8),
    }


def unary(t):
    names = "acos asin asinh atan atanh cos cosh erf exp exp2 expm1 log log10 log1p log2 reciprocal rsqrt sigmoid"
    results = [getattr(torch, name)(t.unit) for name in f"{names} sin sinh sqrt square tan tanh".split()]
    edges = "abs angle ceil floor isfinite isinf isnan logical_not neg relu round sigmoid sign signbit trunc"
    results += [getattr(torch, name)(x) for name in edges.split() for x in (t.odd, t.i)]
    activations = "celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 selu silu softplus"
    results += [getattr(F, name)(t.x * 4) for name in activations.split()]
    others = [F.gelu(t.x, approximate="tanh"), F.softplus(t.x, 3, 1), F.prelu(t.image, t.v[:4]), F.glu(t.x)]
    return [*results, *others, torch.acosh(t.unit + 1), ~t.i, ~t.flags, F.hardtanh(t.i, -2.5, 3.5)]


def binary(t):
    names = "add atan2 copysign div eq fmod ge gt hypot le logaddexp logical_and logical_or logical_xor lt maximum"
    results = [getattr(torch, name)(t.x, t.v) for name in f"{names} minimum mul ne remainder sub".split()]
    for a, b in ((t.i, t.j), (t.i, -4), (t.i.float(), t.j), (t.i.int(), 2.5)):
        results += [a // b, a % b, a / b, a.fmod(b), a.div(b, rounding_mode="trunc")]
    results += [t.i & t.j, t.i | 3, t.i ^ t.j, t.flags & (t.x > 0), t.i << 2, t.i >> t.j.abs(), 7 % t.j, 2 - t.x]
    results += [t.unit**t.x, t.x**2, t.unit**-0.5, t.odd**0.5, 2**t.x, t.j**t.j, t.i**2, t.x.add(t.i, alpha=3)]
    results += [t.x.clamp(-0.5, 0.5), t.i.clamp(min=0.5), t.x.clamp(t.y, t.v), t.odd.clamp_max(1), t.x.fmax(t.y)]
    return [*results, t.x.where(t.flags, t.i), t.x.masked_fill(t.flags, -math.inf), t.i.masked_fill(t.flags, 2.7)]


def promotion(t):
    half, small = t.i.half(), t.i.to(torch.int8)
    results = [
        t.bytes + 300,
        t.bytes.add(t.bytes, alpha=-3),
        t.i.sub(2, alpha=3),
        t.bytes * -1,
        t.bytes + small,
        t.bytes < 300,
        t.bytes == t.i,
        small * 100,
        t.i * 0.5,
    ]
    results += [t.x + t.one, t.i + t.one, half * t.one, t.x * t.one[None], small + t.i[0, 0], half + t.x, t.i > 0.5]
    results += [
        t.flags + t.flags,
        t.flags * 2,
        t.flags + True,
        t.flags / 2,
        t.flags.sum(),
        t.bytes.sum(0),
        t.i + 0.0,
    ]
    results += [torch.cat([t.i, t.x]), torch.where(t.flags, 1, 2.5), torch.where(t.flags, small, 3), t.flags + 0]
    results += [
        (t.x * 9).long(),
        (t.x * 9).to(torch.uint8),
        t.x.bool(),
        t.i.type_as(t.x),
        t.x.sum(dtype=torch.int32),
    ]
    return [
        *results,
        t.flags.cumsum(1),
        small.prod(0),
        t.x.double().mean(),
        t.x.new_full((2,), 1.7, dtype=torch.int8),
    ]


def halves(t):
    """What rounding decides."""
    results = []
    for dtype in (torch.float16, torch.bfloat16):
        x, tenth = t.x.to(dtype), torch.full((3,), 0.1, dtype=dtype)
        results += [(x.float() - t.x) * 1e3, (t.x - x.t().t()) * 1e3, x == t.x, tenth == 0.1, x * 2, x.double()]
        results.append((torch.empty_like(x).copy_(t.y) - t.y) * 1e3)
        results += [(x + 4096).floor(), (x + 4096).long(), (x / 8 + 512).argmax(1), (t.x * 1e6).to(dtype).isinf()]
    return results


def complex_numbers(t):
    z, turn = torch.view_as_complex(t.x.reshape(4, 3, 2)), torch.polar(t.unit[:, :3], t.y[:, :3])
    results = [torch.view_as_real(z * turn), z.abs(), z.angle(), z.conj() + 1j, z.real, z.imag, z.exp(), z @ z.T]
    results += [
        torch.complex(t.x, t.v),
        torch.fft.rfft(t.x),
        torch.fft.irfft(z, 5),
        torch.fft.ifft2(z, norm="ortho"),
    ]
    return [*results, torch.stft(t.image.flatten(1), 16, 8, window=torch.arange(16.0).sin(), return_complex=True)]


def creation(t):
    results = [torch.zeros(2, 0), torch.ones(3, dtype=torch.int32), torch.full((2,), 7), torch.eye(2, 3), t.x * 1]
    results += [torch.zeros_like(t.i), torch.ones_like(t.flags), torch.full_like(t.x, 2), t.i.new_ones(2)]
    results += [
        t.x.new_zeros(2),
        torch.arange(5),
        torch.arange(7, -2, -3),
        torch.arange(0, 1, 0.15),
        torch.arange(0),
    ]
    results += [torch.tensor([1.5, 2]), torch.scalar_tensor(3), torch.linspace(-1, 2, 7), torch.empty(0)]
    return [*results, t.x.new_empty(0, 2), torch.empty_like(t.x[:0]), torch.empty_strided((0,), (1,))]


def shapes(t):
    x, image = t.x, t.image
    results = [x.view(-1, 8), x.reshape_as(x.T), x[:1].expand(3, -1, -1), t.v.expand_as(x), x.unsqueeze(-2), x.mT]
    results += [
        image.permute(3, 0, -2, 1),
        image.movedim(1, -1),
        image.transpose(-1, 1),
        x.flip(0, -1),
        x.squeeze(0),
    ]
    results += [
        x.repeat(2, 1, 2),
        *x.unbind(-2),
        x[-1],
        x[1:, -5:-1:2],
        x[3:1],
        x.narrow(1, -3, 2),
        x[None].squeeze(),
    ]
    results += [
        torch.stack([x, t.y], -1),
        torch.cat([x, torch.empty(0), t.y], -1),
        x.tril(1),
        x.triu(-1),
        x.clone(),
    ]
    results += [image.flatten(1, -2), t.one.flatten(), x.unflatten(1, (-1, 2)), *x.split(4, 1), *x.split([1, 0, 3])]
    results += [*x.chunk(4, 1), x.roll(2), x.roll((1, -2), (0, 1)), x.repeat_interleave(2, 0), x.diagonal(1)]
    results += [x.slice_scatter(t.y[:, :2], 1, 1, 5, 2), x.select_scatter(t.v, 0, -1), x.unfold(1, 3, 2)]
    results += [F.pad(image, (2, -1, 0, 3), mode) for mode in ("constant", "reflect", "replicate", "circular")]
    results += [F.pad(t.i, (1, 1), value=2.5), aten.constant_pad_nd(x, (-1, 2), 1), F.dropout(x, training=False)]
    results += [
        aten.reflection_pad1d(x, (2, 1)),
        aten.replication_pad1d(x, (2, 1)),
        *aten.native_dropout(x, 0.5, False),
    ]
    return [
        *results,
        F.pixel_shuffle(image, 2),
        F.unfold(image, 3, padding=1, stride=2),
        x[:0].reshape(3, 0),
        x.t(),
    ]


def writes(t):
    a, b, c = t.x.clone(), t.x * 2, torch.zeros(4, 6, dtype=torch.int64)
    view = a.T[1:4]
    view.mul_(2).relu_()
    a[0] += 1
    b[t.flags] = 0.5
    b[:, ::2].fill_(3)
    c[t.order[:2]] = t.i[:2]
    c[1].copy_(t.v * 3)
    return [
        a,
        view,
        b,
        c,
        t.y.clone().masked_fill_(t.flags, 1).t_(),
        t.y.clone().zero_(),
        F.batch_norm(t.x, t.v, t.v**2),
    ]


def indexing(t):
    x, picks, source = t.x, t.picks, t.y[:, :3]
    results = [F.embedding(picks, x), x.index_select(-1, picks[0]), x.gather(0, picks), x[picks - 2], x[:, picks]]
    results += [
        t.image[:, picks, :, picks],
        x[t.order[:, None], picks],
        x.index_put((picks,), t.v, accumulate=True),
    ]
    results += [x.scatter(1, t.order[None], t.y), x.scatter(0, picks, 2.0), x.scatter_add(0, picks, t.y)]
    for how, own in (("amax", False), ("amin", True), ("mean", False), ("prod", True)):
        results.append(x.scatter_reduce(1, picks, source, how, include_self=own))
    results += [x.index_add(1, picks[0], source, alpha=2), x.index_copy(0, t.order, t.y), F.one_hot(picks, 5)]
    results += [x.masked_scatter(t.flags, t.y), *t.i.sort(stable=True, descending=True), x.argsort(0), *x.topk(2)]
    results += [torch.bucketize(x, t.v.sort()[0]), torch.searchsorted(x.sort()[0], t.y, right=True)]
    rows, columns = torch.arange(4), torch.arange(6)
    results += [x[rows[:, None, None], columns[None, None]], x[rows[None], columns[:, None]], x[:, :4][rows, rows]]
    results += [x[rows.flip(0)[:, None], columns[None]], x[rows[:2, None], columns[None]]]
    offsets, counts = torch.tensor([0, 2, 2, 7]), t.order
    results += [F.embedding_bag(picks.flatten(), x, offsets, mode=mode) for mode in ("sum", "mean", "max")]
    return [*results, x.repeat_interleave(counts, 0, output_size=6), x.take_along_dim(picks, 1)]


def reductions(t):
    x, empty = t.x, t.x[:0]
    results = [x.sum(), x.sum((0, -1), True), x.mean(-1), x.prod(1), x.amax(0), x.min(), *x.max(1), *x.min(0, True)]
    results += [x.logsumexp(1), t.flags.all(1), t.i.any(), t.bytes.any(0), x.argmax(), t.i.argmin(1, True), x.var()]
    results += [x.var(1, False), x.std(0), x.std(), x.std(1, correction=2), x.var(correction=0), x.cumsum(-1)]
    results += [
        x.cumprod(0),
        x.softmax(0),
        x.log_softmax(-1),
        x.norm(dim=1),
        x.norm(1),
        F.normalize(x),
        t.odd.max(),
    ]
    results += [
        empty.sum(0),
        empty.mean(0),
        empty.prod(),
        empty.amax(1),
        empty.softmax(1),
        t.one.sum(0),
        *t.one.max(0),
    ]
    return [*results, aten._safe_softmax(x.masked_fill(t.order[:, None] > 1, -math.inf), 1), *torch.var_mean(x, 1)]


def layers(t):
    x, image, w, gain = t.x, t.image, t.w, t.v[:4]
    results = [
        x @ t.y.T,
        x @ t.v,
        F.linear(x, t.y, gain),
        torch.outer(t.v, gain),
        torch.einsum("ij,kj->ki", x, t.y),
    ]
    results += [torch.addmm(gain, x, t.y.T, beta=0.5, alpha=2), F.conv2d(image, w, t.v, 2, (1, 2), (2, 1))]
    results += [F.conv1d(image[0], w[..., 0, :].repeat(1, 2, 1)[:, :7], padding="same"), torch.cdist(x, t.y, 1)]
    results += [F.conv_transpose2d(image, w[:4], None, 2, 1, 1, 2), F.conv3d(t.volume, w[None, :2])]
    results += [
        aten.convolution(image, w[:, :2], None, [1], [0], [1], False, [0], 2),
        F.layer_norm(x, [6], t.v, t.v),
    ]
    results += [
        *aten.native_layer_norm(x, [4, 6], None, None, 1e-3),
        F.rms_norm(x, [6]),
        F.group_norm(image, 2, gain),
    ]
    results += [F.batch_norm(image, gain, gain**2 + 1, gain, gain), F.batch_norm(image, None, None, training=True)]
    square = x[:, :4] / 4 + torch.eye(4) * 2
    return [*results, F.instance_norm(image, weight=gain), square.det(), square.inverse()]


def pools(t):
    results = []
    for rank, x in enumerate((t.image[0], t.image, t.volume), 1):
        maximum, mean, adaptive_maximum, adaptive_mean = (
            getattr(F, f"{name}_pool{rank}d") for name in ("max", "avg", "adaptive_max", "adaptive_avg")
        )
        results += [
            maximum(x, 3, 2, 1, ceil_mode=True),
            *maximum(x, 2, return_indices=True),
            mean(x, 3, 2, 1, True),
        ]
        results += [
            mean(x, 2, 1, 1, False, False),
            adaptive_mean(x, 3),
            adaptive_mean(x, 1),
            *adaptive_maximum(x, 3, True),
        ]
    return [*results, F.avg_pool2d(t.image, 2, divisor_override=3), F.adaptive_avg_pool2d(t.image, (10, None))]


def resampling(t):
    results = []
    for x, smooth in ((t.image[0], "linear"), (t.image, "bilinear"), (t.volume, "trilinear")):
        for mode in ("nearest", "nearest-exact", smooth):
            results += [F.interpolate(x, 5, mode=mode), F.interpolate(x, scale_factor=1.7, mode=mode)]
    for mode in ("bilinear", "bicubic"):
        results.append(F.interpolate(t.image, (3, 12), mode=mode, align_corners=True))
        results.append(F.interpolate(t.image, (3, 12), mode=mode, antialias=True))
    grid = t.heads[0, ..., :2] / 2
    return [*results, F.grid_sample(t.image, grid, align_corners=False), F.interpolate(t.image, 4, mode="area")]


def attentions(t):
    (q, k, v), attend = t.heads, F.scaled_dot_product_attention
    seen, keys = t.flags[:1, :5] & (torch.arange(5) > 1)[:, None], t.flags[:2, :5]
    results = [attend(q, k, v), attend(q[:, :, :3], k, v, is_causal=True), attend(q, k, v, seen, scale=0.3)]
    results += [attend(q, k, v, torch.where(seen, t.v[:5], hidden)) for hidden in (-math.inf, -3e38)]
    results += [attend(q, k[:, :2], v[:, :2], enable_gqa=True), attention(q, k, v, None, 0.4, True, 0, 0.0)]
    results += [
        attention(q, k[:, :2], v[:, :2], keys, 0.4, True, 3, 0.0),
        attention(q, k, v, None, 1.0, False, 2, 0.0),
    ]
    return [
        *results,
        attention(q[:, :, 3:], k, v, None, 0.4, True, 0, 0.0),
        attention(q, k, v, keys, 1.0, True, 2, 2.0),
    ]


def rarely_met(t):
    """Ops that a decomposition leaves, or that only an export with other settings keeps."""
    x, square = t.x, t.x[:, :4]
    results = [t.odd.fmin(t.odd.flip(0)), x.round(decimals=1), x.isclose(x + t.y * 1e-5), aten.var.default(x)]
    results += [
        aten.std.default(x, False),
        *torch.std_mean(x),
        x.diagonal_scatter(t.v[:4], 2),
        F.cosine_similarity(x, t.y),
    ]
    results += [F.bilinear(square, x[:, :3], t.w[..., 0], t.v), torch.einsum("...i,i->i", x, t.v)]
    results += [torch.ops.prims.iota(3, start=2, step=-3, dtype=torch.int64, device=x.device, requires_grad=False)]
    for rank, (image, smooth) in enumerate(
        ((t.image[0], "linear"), (t.image, "bilinear"), (t.volume, "trilinear")), 1
    ):
        for name in (f"upsample_nearest{rank}d", f"_upsample_nearest_exact{rank}d"):
            results.append(getattr(aten, name).default(image, [11] * rank))
        results.append(getattr(aten, f"upsample_{smooth}{rank}d").default(image, [3] * rank, False))
    for name in ("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
        results.append(getattr(aten, name).default(t.image, [4, 10], False))
    for name, gates in (("gru", 3), ("lstm", 4), ("rnn_relu", 1), ("rnn_tanh", 1)):
        state, weights = (
            square[None, :2, :2],
            [t.w.flatten()[n:][: gates * 2 * k].view(-1, k) for n, k in ((0, 9), (7, 2))],
        )
        arguments = [state, state] if name == "lstm" else state, weights, False, 1, 0.0, False, False, True
        results += [
            *getattr(aten, name).input(t.image[:, 0], *arguments),
            *getattr(torch, name)(t.image[:, 1], *arguments),
        ]
    return [*results, x * torch.tensor([n / 4 for n in range(24)]).view(4, 6) * 0.5]


def by_data(t):
    """Their shapes and branches depend on values."""
    chosen = torch.cond(t.x.sum() > 0, lambda a: a.sin() + t.v, lambda a: a * 2, [t.y])
    doubled = torch.while_loop(lambda a: a.sum() < 100, lambda a: (a * 2,), (t.unit,))[0]
    return [t.flags.nonzero(), t.x[t.flags], t.x.masked_select(t.flags), t.x * t.i.max().item(), chosen, doubled]


GROUPS = [
    *(unary, binary, promotion, halves, complex_numbers, creation, shapes, writes, indexing, reductions),
    *(layers, pools, resampling, attentions, rarely_met, by_data),
]


class Group(torch.nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, **tensors):
        return self.calls(SimpleNamespace(**tensors))
