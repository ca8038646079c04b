"""The transition as a module."""

from typing import Any

import torch
from torch import Tensor

from trinorm.nn.fused import FusedModule, check_sizes, initialize
from trinorm.ops.transition.api import TransitionWeights, check_options, transition
from trinorm.ops.transition.reference import ACTIVATIONS


class Transition(FusedModule):
    """AlphaFold's transition, from `[..., dim]` through `hidden_dim` units, four times `dim` by default, to `out_dim`.

    It returns the update alone, which starts as zero. By default "silu" is `gated`, as in AlphaFold 3, and "relu" is
    not, as in AlphaFold 2. The norm always has a bias, and the linear maps have them with `bias=True`. The other
    options are `transition`'s.
    """

    _norms = ("norm",)
    _linears = ("gate", "up", "down")
    _options = ("dim", "hidden_dim", "out_dim", "activation", "eps", "precision")

    def __init__(
        self,
        dim: int,
        hidden_dim: int | None = None,
        out_dim: int | None = None,
        *,
        activation: str = "silu",
        gated: bool | None = None,
        bias: bool = False,
        eps: float = 1e-5,
        precision: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden_dim, out_dim = 4 * dim if hidden_dim is None else hidden_dim, dim if out_dim is None else out_dim
        check_sizes(dim=dim, hidden_dim=hidden_dim, out_dim=out_dim)
        check_options(activation, eps, precision)
        self.dim, self.hidden_dim, self.out_dim = dim, hidden_dim, out_dim
        self.activation, self.eps, self.precision = activation, eps, precision

        def linear(inputs: int, outputs: int) -> torch.nn.Linear:
            return torch.nn.Linear(inputs, outputs, bias, device=device, dtype=dtype)

        self.norm = torch.nn.LayerNorm(dim, eps, device=device, dtype=dtype)
        self.gate = linear(dim, hidden_dim) if (activation == "silu" if gated is None else gated) else None
        self.up, self.down = linear(dim, hidden_dim), linear(hidden_dim, out_dim)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """AlphaFold's: truncated He normal weights before the activation, and a zero output."""
        self.norm.reset_parameters()
        if self.gate is not None:
            initialize(self.gate, variance=2)
        initialize(self.up, variance=2)
        initialize(self.down)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._run(x, mask)

    def _fused(self, weights: dict[str, Any], x: Tensor, mask: Tensor | None) -> Tensor:
        return transition(
            x, TransitionWeights(**weights), mask, activation=self.activation, eps=self.eps, precision=self.precision
        )

    def _unfused(self, x: Tensor, mask: Tensor | None) -> Tensor:
        z, activate = self.norm(x), ACTIVATIONS[self.activation]
        y: Tensor = self.down(activate(self.up(z)) if self.gate is None else activate(self.gate(z)) * self.up(z))
        return y if mask is None else y * mask.unsqueeze(-1).to(y.dtype)
