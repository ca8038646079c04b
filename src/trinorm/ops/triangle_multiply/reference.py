"""The definition, in plain torch operations: the `torch` back end, and the source of second derivatives."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trinorm.ops.triangle_multiply.spec import OPERAND_DTYPES, Options, tf32_is_allowed
from trinorm.ops.triangle_multiply.weights import FlatWeights, TriangleWeights, unflatten


def triangle_multiply(x: Tensor, mask: Tensor | None, weights: FlatWeights, options: Options) -> Tensor:
    named = unflatten(weights)
    with without_autocast(x.device):
        z = normalize_input(x, named, options)
        a = project(z, mask, named, "left")
        b = project(z, mask, named, "right")
        return finish(x, output_gate(z, named), contract(a, b, options), named, options)


def gradients(
    dy: Tensor, x: Tensor, mask: Tensor | None, weights: FlatWeights, options: Options, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Of x and then of each weight, where wanted. In grad mode they can be differentiated again."""
    differentiable = torch.is_grad_enabled()
    with recording_gradients():
        # Each place gets a tensor of its own, or one that is passed twice would get both gradients twice.
        inputs: list[Any] = [
            tensor if tensor is None else tensor.view_as(tensor) if differentiable else tensor.detach()
            for tensor in (x, *weights)
        ]
        leaves = [tensor.requires_grad_() for tensor, want in zip(inputs, wanted, strict=True) if want]
        y = triangle_multiply(inputs[0], mask, inputs[1:], options)
        results = iter(torch.autograd.grad(y, leaves, dy, create_graph=differentiable))
    return [next(results) if want else None for want in wanted]


@contextlib.contextmanager
def recording_gradients() -> Iterator[None]:
    """Turn autograd on, even inside a custom operator, which runs below it."""
    with (
        torch.inference_mode(False),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def normalize_input(x: Tensor, weights: TriangleWeights, options: Options) -> Tensor:
    dtype = _operand_dtype(options.arithmetic, x.device)
    return _layer_norm(x, weights.norm_in_weight, weights.norm_in_bias, options.eps, dtype)


def project(z: Tensor, mask: Tensor | None, weights: TriangleWeights, side: str) -> Tensor:
    gated = _linear(z, weights, f"{side}_gate").sigmoid() * _linear(z, weights, side)
    return gated if mask is None else gated * mask.unsqueeze(-1).to(z.dtype)


def contract(a: Tensor, b: Tensor, options: Options) -> Tensor:
    equation = "...kih,...kjh->...ijh" if options.incoming else "...ikh,...jkh->...ijh"
    if a.dtype == torch.float16:
        # The sum can pass fp16's range.
        a, b = a.float(), b.float()
    return torch.einsum(equation, a, b)


def output_gate(z: Tensor, weights: TriangleWeights) -> Tensor:
    return _linear(z, weights, "out_gate").sigmoid()


def finish(x: Tensor, gate: Tensor, t: Tensor, weights: TriangleWeights, options: Options) -> Tensor:
    u = _layer_norm(t, weights.norm_out_weight, weights.norm_out_bias, options.eps, gate.dtype)
    y = _linear(gate * u, weights, "out") if options.gate_before else gate * _linear(u, weights, "out")
    return (x + y if options.add_input else y).to(options.out_dtype).contiguous()


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    # The options already hold what autocast asked for, and an explicit precision overrides it.
    return contextlib.nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def _operand_dtype(arithmetic: str, device: torch.device) -> torch.dtype:
    # Torch has no way to turn TF32 off for one call, and a graph that is being compiled cannot read the setting.
    if arithmetic == "ieee" and device.type == "cuda" and (torch.compiler.is_compiling() or tf32_is_allowed(device)):
        return torch.float64
    return OPERAND_DTYPES.get(arithmetic, torch.float32)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    wide = torch.float64 if torch.float64 in (x.dtype, dtype) else torch.float32
    return F.layer_norm(x.to(wide), x.shape[-1:], weight.to(wide), _cast(bias, wide), eps).to(dtype)


def _linear(x: Tensor, weights: TriangleWeights, layer: str) -> Tensor:
    return F.linear(
        x, getattr(weights, f"{layer}_weight").to(x.dtype), _cast(getattr(weights, f"{layer}_bias"), x.dtype)
    )


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)
