"""Triangle attention in plain torch operations, by stage."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trinorm.ops.attention.reference import logits_of, statistics_of, weighted_values
from trinorm.ops.layers import layer_norm, linear, product_dtype, without_autocast
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.plan.record import Tensors

# Without gradients, the rows go in blocks with about this many logits.
_LOGITS_AT_ONCE = 1 << 27


class Options(NamedTuple):
    heads: int
    ending: bool
    transpose_bias: bool
    eps: float
    add_input: bool
    arithmetic: str
    out_dtype: torch.dtype
    low_memory: bool


def oriented(pairs: Any, options: Options) -> Any:
    """A tensor `[..., N, N, C]` or None, such that attention runs along its rows."""
    return pairs.transpose(-3, -2) if options.ending and pairs is not None else pairs


def split_heads(pairs: Tensor, heads: int) -> Tensor:
    return pairs.unflatten(-1, (heads, pairs.shape[-1] // heads)).transpose(-3, -2)


def normalized(inputs: Tensors, options: Options) -> Tensor:
    x = oriented(inputs["x"], options)
    return layer_norm(x, inputs, "norm", options.eps, product_dtype(options.arithmetic, x.device))


def _logits(z: Tensor, inputs: Tensors, options: Options) -> Any:
    """A function from some rows to their logits, values and mask."""
    bias, mask = inputs["bias"], inputs["mask"]
    bias = linear(z, inputs, "pair").movedim(-1, -3) if bias is None else bias.to(z.dtype)
    bias = bias.mT if options.transpose_bias else bias
    mask = mask.mT if options.ending and mask is not None else mask

    def of_rows(rows: slice) -> tuple[Tensor, Tensor, Tensor | None]:
        q, k, v = (
            split_heads(linear(z[..., rows, :, :], inputs, name), options.heads) for name in ("query", "key", "value")
        )
        kept = None if mask is None else mask[..., rows, None, None, :]
        return logits_of(q, k, bias.unsqueeze(-4), kept, 1 / math.sqrt(q.shape[-1])), v, kept

    return of_rows


def _attended(z: Tensor, inputs: Tensors, options: Options) -> Tensor:
    of_rows, blocks = _logits(z, inputs, options), [slice(None)]
    if not (torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing()) and z.numel():
        step = max(1, _LOGITS_AT_ONCE // (math.prod(z.shape[:-3]) * options.heads * z.shape[-2] ** 2))
        blocks = [slice(start, start + step) for start in range(0, z.shape[-3], step)]
    return torch.cat([weighted_values(*of_rows(rows)).to(z.dtype).transpose(-3, -2).flatten(-2) for rows in blocks], -3)


def reference(inputs: Tensors, options: Options) -> Tensors:
    x, scale = inputs["x"], inputs["update_scale"]
    with without_autocast(x.device):
        z = normalized(inputs, options)
        y = oriented(
            linear(linear(z, inputs, "gate").sigmoid() * _attended(z, inputs, options), inputs, "out"), options
        )
        y = y if scale is None else y * scale
        return {"y": (x + y if options.add_input else y).to(options.out_dtype).contiguous()}


def keep(inputs: Tensors, options: Options) -> Tensors:
    with without_autocast(inputs["x"].device):
        z, dtype = normalized(inputs, options), operand_dtype(options.arithmetic)
        return {
            "qkv": torch.cat([linear(z, inputs, name) for name in ("query", "key", "value")], -1).to(dtype),
            "pair": None
            if inputs["bias"] is not None
            else _padded(linear(z, inputs, "pair").movedim(-1, -3).to(dtype)),
            "attended": _attended(z, inputs, options).to(dtype),
            "statistics": statistics_of(_logits(z, inputs, options)(slice(None))[0]),
        }


def _padded(bias: Tensor) -> Tensor:
    return torch.nn.functional.pad(bias, (0, -bias.shape[-1] % 16)).contiguous()
