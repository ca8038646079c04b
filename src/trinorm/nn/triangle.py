"""The triangle multiplicative update as a module."""

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply.api import triangle_multiply
from trinorm.ops.triangle_multiply.checks import check_options
from trinorm.ops.triangle_multiply.weights import NAMES, TriangleWeights

_LAYERS = [name.removesuffix("_weight") for name in NAMES if name.endswith("_weight")]
# The standard deviation of a unit normal distribution that is cut off at ±2.
_TRUNCATED_STD = 0.87962566103423978


class TriangleMultiplication(torch.nn.Module):
    """AlphaFold's triangle multiplicative update of a pair representation, `[..., N, N, dim]`.

    It returns the update alone, which starts as zero. The norms always have biases, and the linear maps have them with
    `bias=True`. The other options are `triangle_multiply`'s. The submodules hold the parameters, and are not called.
    """

    def __init__(
        self,
        dim: int,
        hidden_dim: int | None = None,
        *,
        direction: str = "outgoing",
        gate: str = "after",
        bias: bool = False,
        eps: float = 1e-5,
        precision: str | None = None,
        memory: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden_dim = dim if hidden_dim is None else hidden_dim
        for name, size in (("dim", dim), ("hidden_dim", hidden_dim)):
            if not size >= 1:
                raise ValueError(f"{name} is {size!r}, expected at least 1")
        check_options(direction, gate, eps, precision, memory)
        self.dim, self.hidden_dim = dim, hidden_dim
        self.direction, self.gate, self.eps, self.precision, self.memory = direction, gate, eps, precision, memory

        def linear(inputs: int, outputs: int) -> torch.nn.Linear:
            return torch.nn.Linear(inputs, outputs, bias, device=device, dtype=dtype)

        self.norm_in = torch.nn.LayerNorm(dim, eps, device=device, dtype=dtype)
        self.left, self.right = linear(dim, hidden_dim), linear(dim, hidden_dim)
        self.left_gate, self.right_gate = linear(dim, hidden_dim), linear(dim, hidden_dim)
        self.norm_out = torch.nn.LayerNorm(hidden_dim, eps, device=device, dtype=dtype)
        self.out = linear(hidden_dim, dim)
        self.out_gate = linear(dim, hidden_dim if gate == "before" else dim)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """AlphaFold's: truncated LeCun normal projections, gates of zero weight and unit bias, and a zero output."""
        self.norm_in.reset_parameters()
        self.norm_out.reset_parameters()
        std = self.dim**-0.5 / _TRUNCATED_STD
        for layer in (self.left, self.right):
            # Drawn in 16 bits, the tails would hold only a few distinct values.
            values = torch.empty_like(layer.weight, dtype=torch.float32)
            layer.weight.copy_(torch.nn.init.trunc_normal_(values, std=std, a=-2 * std, b=2 * std))
        gates = (self.left_gate, self.right_gate, self.out_gate)
        for layer in (*gates, self.out):
            layer.weight.zero_()
        for layer in (self.left, self.right, self.out, *gates):
            if layer.bias is not None:
                layer.bias.fill_(float(layer in gates))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        named = {}
        for name in _LAYERS:
            layer = getattr(self, name)
            named[f"{name}_weight"], named[f"{name}_bias"] = layer.weight, layer.bias
        return triangle_multiply(
            x,
            TriangleWeights(**named),
            mask,
            direction=self.direction,
            gate=self.gate,
            eps=self.eps,
            precision=self.precision,
            memory=self.memory,
        )

    def extra_repr(self) -> str:
        names = ("dim", "hidden_dim", "direction", "gate", "eps", "precision", "memory")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
