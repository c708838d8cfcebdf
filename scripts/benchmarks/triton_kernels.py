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
