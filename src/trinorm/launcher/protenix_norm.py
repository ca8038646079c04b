"""Answers for `fast_layer_norm_cuda_v2`, the extension that Protenix would build with nvcc at its first start.

Its forward functions take `(x, shape, *parameters, eps)`, and return the result, the means and the inverse deviations.
Its backward ones take `(upstream, means, inverse deviations, x, shape, *parameters, eps)`, and return the gradients of
x, the weight and the bias. Protenix only passes the statistics on, so here they are None, and are computed again.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trinorm.ops.layers import without_autocast
from trinorm.ops.norm.api import layer_norm


def _forward(names: Sequence[str], x: Tensor, shape: Sequence[int], *others: Any) -> tuple[Tensor, None, None]:
    *parameters, eps = others
    with without_autocast(x.device):
        return layer_norm(x, shape, **dict(zip(names, parameters, strict=True)), eps=eps), None, None


def _backward(
    names: Sequence[str], upstream: Tensor, means: None, inverses: None, x: Tensor, shape: Sequence[int], *others: Any
) -> tuple[Tensor | None, ...]:
    *parameters, eps = others
    leaves = [tensor.detach().requires_grad_() for tensor in (x, *parameters)]
    with torch.enable_grad():
        y = _forward(names, leaves[0], shape, *leaves[1:], eps)[0]
    gradients = dict(zip(("x", *names), torch.autograd.grad(y, leaves, upstream), strict=True))
    return gradients["x"], gradients.get("weight"), gradients.get("bias")


forward_none_affine, backward_none_affine = (partial(each, ()) for each in (_forward, _backward))
forward_with_weight_affine, backward_with_weight_affine = (partial(each, ["weight"]) for each in (_forward, _backward))
forward_with_bias_affine, backward_with_bias_affine = (partial(each, ["bias"]) for each in (_forward, _backward))
forward_with_both_affine, backward_with_both_affine = (
    partial(each, ["weight", "bias"]) for each in (_forward, _backward)
)
