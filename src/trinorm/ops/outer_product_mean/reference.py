"""The definition, in plain torch operations: the `torch` back end, and the source of second derivatives."""

from typing import NamedTuple

import torch
from torch import Tensor

from trinorm.ops.layers import layer_norm, linear, product_dtype, projected, updated, without_autocast
from trinorm.runtime.plan.record import Tensors


class Options(NamedTuple):
    eps: float
    count_offset: float
    min_count: float
    divide_bias: bool
    arithmetic: str
    out_dtype: torch.dtype
    low_memory: bool


def outer_product_mean(inputs: Tensors, options: Options) -> Tensors:
    m, mask = inputs["m"], inputs["mask"]
    dtype = product_dtype(options.arithmetic, m.device)
    wide = torch.promote_types(dtype, torch.float32)
    with without_autocast(m.device):
        normed = layer_norm(m, inputs, "norm", options.eps, dtype)
        mask = m.new_ones(m.shape[:-1], dtype=wide) if mask is None else mask.to(wide).expand(m.shape[:-1])
        left, right = (linear(normed, inputs, side) * mask.unsqueeze(-1).to(dtype) for side in ("left", "right"))
        divisor = divisor_of(mask, options.count_offset, options.min_count)
        # A sum over thousands of sequences can pass fp16's range, though their mean does not.
        sum_dtype = wide if dtype == torch.float16 else dtype
        outer = (outer_sum(left.to(sum_dtype), right.to(sum_dtype)) / divisor).to(dtype)
        if options.divide_bias and inputs["out_bias"] is not None:
            update = projected(outer, inputs["out_weight"]) + inputs["out_bias"] / divisor
        else:
            update = linear(outer, inputs, "out")
        return {"y": updated(inputs["residual"], update, None, options.out_dtype)}


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    return torch.einsum("...sic,...sjd->...ijcd", left, right).flatten(-2)


def divisor_of(mask: Tensor, count_offset: float, min_count: float) -> Tensor:
    """`[..., N, N, 1]`, from a mask in fp32 or better."""
    return (mask.mT @ mask + count_offset).clamp(min=min_count).unsqueeze(-1)
