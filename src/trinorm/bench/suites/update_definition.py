"""The triangle update as a model's author would write it: the eager contender and, in float64, the judge.

It shares no code with the operation that it judges.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

# Keyed by the fields of `TriangleWeights`.
Weights = Mapping[str, Tensor]
Index = Tensor | slice

_SAMPLED_LINES = 32
_GRADIENT_BLOCK = 512


def plain_update(x: Tensor, weights: Weights, mask: Tensor, direction: str, gate: str = "after") -> Tensor:
    z = _norm(x, weights, "norm_in")
    a, b = _project(z, mask, weights, "left"), _project(z, mask, weights, "right")
    return _finish(z, a, b, weights, direction, gate)


def sampled_lines(length: int, device: torch.device, seed: int) -> Tensor:
    """Rows or columns to check: some at random, and the first and last, where edge tiles are."""
    inner = 1 + torch.randperm(length - 2, generator=torch.Generator().manual_seed(seed))[: _SAMPLED_LINES - 2]
    return torch.cat([inner, torch.tensor([0, length - 1])]).to(device)


def exact_entries(x: Tensor, weights: Weights, mask: Tensor, direction: str, rows: Index, columns: Index) -> Tensor:
    """`y[:, rows][:, :, columns]` in float64, from only those lines of `x` that it depends on."""
    weights = {name: weight.double() for name, weight in weights.items()}

    def project(lines: Index, side: str) -> Tensor:
        where = (slice(None), lines) if direction == "outgoing" else (slice(None), slice(None), lines)
        return _project(_norm(x[where].double(), weights, "norm_in"), mask[where], weights, side)

    z = _norm(x[:, rows][:, :, columns].double(), weights, "norm_in")
    return _finish(z, project(rows, "left"), project(columns, "right"), weights, direction, "after")


def exact_gradients(x: Tensor, weights: Weights, mask: Tensor, direction: str, upstream: Tensor) -> dict[str, Tensor]:
    """Every gradient in float64, summed over blocks of the result so that it fits beside the contenders."""
    leaves = {name: tensor.detach().double().requires_grad_() for name, tensor in {"x": x, **weights}.items()}
    blocks = [slice(start, start + _GRADIENT_BLOCK) for start in range(0, x.shape[1], _GRADIENT_BLOCK)]
    for rows in blocks:
        for columns in blocks:
            y = exact_entries(leaves["x"], {name: leaves[name] for name in weights}, mask, direction, rows, columns)
            y.backward(upstream[:, rows, columns].double())
    return {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}


def _norm(x: Tensor, weights: Weights, name: str) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], weights[f"{name}_weight"], weights[f"{name}_bias"])


def _linear(x: Tensor, weights: Weights, name: str) -> Tensor:
    return functional.linear(x, weights[f"{name}_weight"])


def _project(z: Tensor, mask: Tensor, weights: Weights, side: str) -> Tensor:
    gated = _linear(z, weights, f"{side}_gate").sigmoid() * _linear(z, weights, side)
    return gated * mask[..., None].to(gated.dtype)


def _finish(z: Tensor, a: Tensor, b: Tensor, weights: Weights, direction: str, gate: str) -> Tensor:
    t = torch.einsum("bikh,bjkh->bijh" if direction == "outgoing" else "bkih,bkjh->bijh", a, b)
    u, opening = _norm(t, weights, "norm_out"), _linear(z, weights, "out_gate").sigmoid()
    return opening * _linear(u, weights, "out") if gate == "after" else _linear(opening * u, weights, "out")
