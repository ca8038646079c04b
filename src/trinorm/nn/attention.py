"""Triangle attention as a module."""

from typing import Any

import torch
from torch import Tensor

from trinorm.nn.fused import FusedModule, check_sizes, initialize
from trinorm.ops.attention.api import biased_attention
from trinorm.ops.attention.problem import WIDEST_HEAD
from trinorm.ops.triangle_attention.api import TriangleAttentionWeights, check_options, triangle_attention
from trinorm.ops.triangle_attention.reference import split_heads


class TriangleAttention(FusedModule):
    """AlphaFold's triangle attention over a pair representation, `[..., N, N, dim]`.

    It returns the update alone, which starts as zero. The norm always has a bias, and `gate` and `out` have one with
    `bias=True`, as in AlphaFold 2. The other options are `triangle_attention`'s.
    """

    _norms = ("norm",)
    _linears = ("query", "key", "value", "pair", "gate", "out")
    _options = ("dim", "heads", "head_dim", "node", "transpose_bias", "eps", "precision", "memory")

    def __init__(
        self,
        dim: int,
        heads: int = 4,
        head_dim: int = 32,
        *,
        node: str = "starting",
        transpose_bias: bool = False,
        bias: bool = False,
        eps: float = 1e-5,
        precision: str | None = None,
        memory: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(dim=dim, heads=heads, head_dim=head_dim)
        if head_dim > WIDEST_HEAD:
            raise ValueError(f"head_dim is {head_dim}, expected at most {WIDEST_HEAD}")
        check_options(node, eps, precision, memory)
        self.dim, self.heads, self.head_dim, self.node, self.transpose_bias = dim, heads, head_dim, node, transpose_bias
        self.eps, self.precision, self.memory = eps, precision, memory

        def linear(inputs: int, outputs: int, bias: bool = False) -> torch.nn.Linear:
            return torch.nn.Linear(inputs, outputs, bias, device=device, dtype=dtype)

        hidden = heads * head_dim
        self.norm = torch.nn.LayerNorm(dim, eps, device=device, dtype=dtype)
        self.query, self.key, self.value = linear(dim, hidden), linear(dim, hidden), linear(dim, hidden)
        self.pair, self.gate, self.out = linear(dim, heads), linear(dim, hidden, bias), linear(hidden, dim, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """AlphaFold's: Glorot uniform projections, a LeCun normal `pair`, an open gate and a zero output."""
        self.norm.reset_parameters()
        for layer in (self.query, self.key, self.value):
            torch.nn.init.xavier_uniform_(layer.weight)
        initialize(self.pair, variance=1)
        initialize(self.gate, bias=1)
        initialize(self.out)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._run(x, mask)

    def _fused(self, weights: dict[str, Any], x: Tensor, mask: Tensor | None) -> Tensor:
        return triangle_attention(
            x,
            TriangleAttentionWeights(**weights),
            mask,
            node=self.node,
            transpose_bias=self.transpose_bias,
            eps=self.eps,
            precision=self.precision,
            memory=self.memory,
        )

    def _unfused(self, x: Tensor, mask: Tensor | None) -> Tensor:
        def oriented(pairs: Tensor) -> Tensor:
            return pairs.transpose(-3, -2) if self.node == "ending" else pairs

        z = self.norm(x)
        q, k, v = (split_heads(oriented(layer(z)), self.heads) for layer in (self.query, self.key, self.value))
        bias = oriented(self.pair(z)).movedim(-1, -3).unsqueeze(-4)
        kept = None if mask is None else (mask.mT if self.node == "ending" else mask)[..., None, None, :]
        attended = biased_attention(q, k, v, bias.mT if self.transpose_bias else bias, kept, precision=self.precision)
        return self.out(self.gate(z).sigmoid() * oriented(attended.transpose(-3, -2).flatten(-2)))  # type: ignore[no-any-return]
