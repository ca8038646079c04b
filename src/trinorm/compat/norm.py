"""Other libraries' norm signatures."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trinorm.ops.norm import api


def layer_norm_transpose(
    x: Tensor,
    w: Tensor | None,
    b: Tensor | None,
    eps: float = 1e-5,
    elementwise_affine: bool = True,
    layout: str = "nd->nd",
) -> Tensor:
    """cuEquivariance's: normalizes over `d`, and returns `x`'s dtype even under autocast."""
    weight, bias = (w, b) if elementwise_affine else (None, None)
    return api.layer_norm_transpose(x, weight, bias, eps, layout=layout, out_dtype=x.dtype)


def skip_layer_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
) -> Tensor:
    """FlagGems': the LayerNorm of `x + residual`, without the sum."""
    return api.add_layer_norm(x, residual, normalized_shape, weight, bias, eps)[0]


def rmsnorm(input_tensor: Tensor, weight: Tensor | None, eps: float = 1e-6) -> Tensor:
    """FlagGems' experimental one: RMSNorm over the last dimension."""
    return api.rms_norm(input_tensor, input_tensor.shape[-1:], weight, eps, out_dtype=input_tensor.dtype)


def fused_add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float) -> None:
    """The one in `vllm._custom_ops`: `residual` becomes the sum, and `input` the normalized sum."""
    # vLLM's operator has no derivative, so its callers pass parameters without turning gradients off.
    weight = weight.detach() if weight is not None and weight.requires_grad and torch.is_grad_enabled() else weight
    api.add_rms_norm(input, residual, input.shape[-1:], weight, epsilon, inplace=True)


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """xformers': LayerNorm over the last dimension.

    Their kernel serves CUDA input with both weight and bias. It keeps the dtype under autocast, and raises eps to
    1.6e-5 for float16. Every other call is `torch.nn.functional`'s.
    """
    if not x.is_cuda or weight is None or bias is None:
        return api.layer_norm(x, x.shape[-1:], weight, bias, eps)
    if x.dtype == torch.float16:
        eps = max(eps, 1.6e-5)
    return api.layer_norm(x, x.shape[-1:], weight, bias, eps, out_dtype=x.dtype)


class FusedLayerNorm(torch.nn.Module):
    """xformers' module around `layer_norm`."""

    def __init__(self, normalized_shape: int | Sequence[int], affine: bool = True, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(normalized_shape)) if affine else None
        self.bias = torch.nn.Parameter(torch.zeros(normalized_shape)) if affine else None
        self.epsilon = eps

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.epsilon)
