"""The triangle multiplicative update as a module."""

from typing import Any

import torch
from torch import Tensor

from trinorm.nn.fused import FusedModule, check_sizes, initialize
from trinorm.ops.triangle_multiply.api import check_options, triangle_multiply
from trinorm.ops.triangle_multiply.weights import TriangleWeights


class TriangleMultiplication(FusedModule):
    """AlphaFold's triangle multiplicative update of a pair representation, `[..., N, N, dim]`.

    It returns the update alone, which starts as zero. The norms always have biases, and the linear maps have them with
    `bias=True`. The other options are `triangle_multiply`'s.
    """

    _norms = ("norm_in", "norm_out")
    _linears = ("left", "right", "left_gate", "right_gate", "out", "out_gate")
    _options = ("dim", "hidden_dim", "direction", "gate", "eps", "precision", "memory")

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
        check_sizes(dim=dim, hidden_dim=hidden_dim)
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

    def reset_parameters(self) -> None:
        """AlphaFold's: truncated LeCun normal projections, gates of zero weight and unit bias, and a zero output."""
        self.norm_in.reset_parameters()
        self.norm_out.reset_parameters()
        initialize(self.left, variance=1)
        initialize(self.right, variance=1)
        initialize(self.out)
        for layer in (self.left_gate, self.right_gate, self.out_gate):
            initialize(layer, bias=1)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._run(x, mask)

    def _fused(self, weights: dict[str, Any], x: Tensor, mask: Tensor | None) -> Tensor:
        return triangle_multiply(
            x,
            TriangleWeights(**weights),
            mask,
            direction=self.direction,
            gate=self.gate,
            eps=self.eps,
            precision=self.precision,
            memory=self.memory,
        )

    def _unfused(self, x: Tensor, mask: Tensor | None) -> Tensor:
        z = self.norm_in(x)
        a, b = self.left_gate(z).sigmoid() * self.left(z), self.right_gate(z).sigmoid() * self.right(z)
        if mask is not None:
            kept = mask.unsqueeze(-1).to(a.dtype)
            a, b = a * kept, b * kept
        equation = "...kih,...kjh->...ijh" if self.direction == "incoming" else "...ikh,...jkh->...ijh"
        if a.dtype == torch.float16:
            # The sum can pass fp16's range. It is scaled down, but only to where epsilon counts for nothing.
            with torch.autocast(x.device.type, enabled=False):
                total = torch.einsum(equation, a.float(), b.float())
                total = (total / (total.detach().abs().amax(-1, keepdim=True) / 2**14).clamp_min(1)).half()
        else:
            total = torch.einsum(equation, a, b)
        u, gate = self.norm_out(total), self.out_gate(z).sigmoid()
        return self.out(gate * u) if self.gate == "before" else gate * self.out(u)
