"""The two layers that pass information between an alignment and the pairs, as modules."""

from typing import Any

import torch
from torch import Tensor

from trinorm.nn.fused import FusedModule, check_sizes, initialize
from trinorm.ops.layers import without_autocast
from trinorm.ops.outer_product_mean import api as outer
from trinorm.ops.outer_product_mean.reference import divisor_of, outer_sum
from trinorm.ops.pair_weighted_average import api as averaging
from trinorm.ops.pair_weighted_average.reference import average


class OuterProductMean(FusedModule):
    """AlphaFold's outer product mean, from an alignment `[..., S, N, dim]` to pairs `[..., N, N, out_dim]`.

    It returns the update alone, which starts as zero. The norm and `out` always have a bias, and `left` and `right`
    have them with `bias=True`. The other options are `outer_product_mean`'s.
    """

    _norms = ("norm",)
    _linears = ("left", "right", "out")
    _keywords = ("eps", "count_offset", "min_count", "divide_bias", "precision", "memory")
    _options = ("dim", "hidden_dim", "out_dim", *_keywords)

    def __init__(
        self,
        dim: int,
        hidden_dim: int,
        out_dim: int,
        *,
        bias: bool = False,
        eps: float = 1e-5,
        count_offset: float = 0.0,
        min_count: float = 1.0,
        divide_bias: bool = False,
        precision: str | None = None,
        memory: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(dim=dim, hidden_dim=hidden_dim, out_dim=out_dim)
        outer.check_options(eps, count_offset, min_count, precision, memory)
        self.dim, self.hidden_dim, self.out_dim = dim, hidden_dim, out_dim
        self.count_offset, self.min_count, self.divide_bias = count_offset, min_count, divide_bias
        self.eps, self.precision, self.memory = eps, precision, memory
        self.norm = torch.nn.LayerNorm(dim, eps, device=device, dtype=dtype)
        self.left = torch.nn.Linear(dim, hidden_dim, bias, device=device, dtype=dtype)
        self.right = torch.nn.Linear(dim, hidden_dim, bias, device=device, dtype=dtype)
        self.out = torch.nn.Linear(hidden_dim**2, out_dim, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """AlphaFold's: truncated LeCun normal weights, and a zero output."""
        self.norm.reset_parameters()
        initialize(self.left, variance=1)
        initialize(self.right, variance=1)
        initialize(self.out)

    def forward(self, m: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._run(m, mask)

    def _fused(self, weights: dict[str, Any], m: Tensor, mask: Tensor | None) -> Tensor:
        options = {name: getattr(self, name) for name in self._keywords}
        return outer.outer_product_mean(m, outer.OuterProductMeanWeights(**weights), mask, **options)

    def _unfused(self, m: Tensor, mask: Tensor | None) -> Tensor:
        normed, wide = self.norm(m), torch.promote_types(m.dtype, torch.float32)
        mask = m.new_ones(m.shape[:-1], dtype=wide) if mask is None else mask.to(wide).expand(m.shape[:-1])
        left, right = (side(normed) for side in (self.left, self.right))
        total = outer_sum(*(each * mask.unsqueeze(-1).to(each.dtype) for each in (left, right)))
        with without_autocast(m.device):
            divisor = divisor_of(mask, self.count_offset, self.min_count)
        y: Tensor = self.out(total) / divisor if self.divide_bias else self.out((total / divisor).to(total.dtype))
        return y


class PairWeightedAverage(FusedModule):
    """AlphaFold 3's pair-weighted averaging of an alignment `[..., S, N, dim]`, by pairs `[..., N, N, pair_dim]`.

    It returns the update alone, which starts as zero. The norms always have a bias, and the linear maps have them with
    `bias=True`. The other options are `pair_weighted_average`'s.
    """

    _norms = ("norm", "pair_norm")
    _linears = ("value", "gate", "pair", "out")
    _keywords = ("eps", "mask_penalty", "precision", "memory")
    _options = ("dim", "pair_dim", "heads", "head_dim", *_keywords)

    def __init__(
        self,
        dim: int,
        pair_dim: int,
        heads: int = 8,
        head_dim: int = 32,
        *,
        bias: bool = False,
        eps: float = 1e-5,
        mask_penalty: float | None = None,
        precision: str | None = None,
        memory: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(dim=dim, pair_dim=pair_dim, heads=heads, head_dim=head_dim)
        averaging.check_options(eps, mask_penalty, precision, memory)
        self.dim, self.pair_dim, self.heads, self.head_dim = dim, pair_dim, heads, head_dim
        self.eps, self.mask_penalty, self.precision, self.memory = eps, mask_penalty, precision, memory

        def linear(inputs: int, outputs: int) -> torch.nn.Linear:
            return torch.nn.Linear(inputs, outputs, bias, device=device, dtype=dtype)

        self.norm = torch.nn.LayerNorm(dim, eps, device=device, dtype=dtype)
        self.value, self.gate = linear(dim, heads * head_dim), linear(dim, heads * head_dim)
        self.pair_norm = torch.nn.LayerNorm(pair_dim, eps, device=device, dtype=dtype)
        self.pair, self.out = linear(pair_dim, heads), linear(heads * head_dim, dim)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """AlphaFold 3's: truncated LeCun normal weights, and a zero gate and output."""
        self.norm.reset_parameters()
        self.pair_norm.reset_parameters()
        initialize(self.value, variance=1)
        initialize(self.pair, variance=1)
        initialize(self.gate)
        initialize(self.out)

    def forward(self, m: Tensor, z: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._run(m, z, mask)

    def _fused(self, weights: dict[str, Any], m: Tensor, z: Tensor, mask: Tensor | None) -> Tensor:
        options = {name: getattr(self, name) for name in self._keywords}
        return averaging.pair_weighted_average(m, z, averaging.PairWeightedAverageWeights(**weights), mask, **options)

    def _unfused(self, m: Tensor, z: Tensor, mask: Tensor | None) -> Tensor:
        normed = self.norm(m)
        mixed = average(self.pair(self.pair_norm(z)), self.value(normed), mask, self.mask_penalty)
        y: Tensor = self.out(self.gate(normed).sigmoid() * mixed)
        return y
