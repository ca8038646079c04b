"""The gradients of weights and biases. They are sums over all rows, so each block of rows leaves a share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trinorm.blocks.product import is_process_tf32
from trinorm.blocks.rows.rows import Rows
from trinorm.blocks.rows.weight_gradient import weight_gradient
from trinorm.blocks.triton.sums import add_shares
from trinorm.runtime.arithmetic import cublas_keeps_to
from trinorm.runtime.plan.record import Plan, Tensors

# A product with this many columns of ones sums a bias's gradient faster than `torch.sum` does.
_ONES = 16
_HAS_OUT_DTYPE = torch.__version__ >= "2.8"


class Sums:
    """`totals` has a tensor for each LAYER_weight and LAYER_bias that is wanted."""

    def __init__(self, plan: Plan, totals: Tensors) -> None:
        self._plan, self._totals = plan, totals
        self._shares: dict[tuple[str, ...], Tensor] = {}
        self._ones: Tensor | None = None

    def wants(self, layer: str) -> bool:
        return any(self._totals.get(f"{layer}_{kind}") is not None for kind in ("weight", "bias"))

    def add(self, block: Rows, layers: Sequence[str], gradient: Tensor, inputs: Tensor) -> None:
        """From operands. `gradient` holds those of the layers' results, side by side."""
        weight = self._share(block, [f"{layer}_weight" for layer in layers], gradient.shape[1], inputs.shape[1])
        bias = self._share(block, [f"{layer}_bias" for layer in layers], _ONES, gradient.shape[1])
        if multiply := self._library_product(block.arithmetic):
            if weight is not None:
                self._plan.call(multiply, gradient.T, inputs, weight)
            if bias is not None:
                self._plan.call(multiply, self._ones_for(block).T, gradient, bias)
        elif weight is not None or bias is not None:
            weights, biases = weight_gradient(self._plan, gradient, inputs, block.arithmetic, bias is not None)
            parts = [] if biases is None or bias is None else [(biases, bias[0])]
            add_shares(self._plan, [(weights, weight), *parts])

    def of_norm(self, block: Rows, layer: str, width: int) -> list[Tensor | None]:
        """The block's totals for `norm_backward`."""
        shares = (self._share(block, [f"{layer}_{kind}"], 1, width) for kind in ("weight", "bias"))
        return [None if each is None else each[0] for each in shares]

    def write(self) -> None:
        parts: list[tuple[Tensor, Tensor | None]] = []
        for names, shares in self._shares.items():
            totals = [self._totals.get(name) for name in names]
            is_vector = any(total is not None and total.dim() == 1 for total in totals)
            parts += zip((shares[:, 0] if is_vector else shares).chunk(len(names), 1), totals, strict=True)
        add_shares(self._plan, parts)

    def _library_product(self, arithmetic: str) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        """cuBLAS's, where that keeps to the arithmetic and gives fp32."""
        if is_process_tf32(self._plan, arithmetic):
            return lambda left, right, out: torch.mm(left, right, out=out)
        if cublas_keeps_to(arithmetic) and self._plan.facts.capability and _HAS_OUT_DTYPE:
            return lambda left, right, out: torch.mm(left, right, out_dtype=out.dtype, out=out)
        return None

    def _ones_for(self, block: Rows) -> Tensor:
        if self._ones is None:
            self._ones = self._plan.new((block.length, _ONES), block.dtype)
            self._plan.call(lambda ones: ones.fill_(1), self._ones)
        return self._ones[: block.length]

    def _share(self, block: Rows, names: Sequence[str], *shape: int) -> Tensor | None:
        if all(self._totals.get(name) is None for name in names):
            return None
        if (key := tuple(names)) not in self._shares:
            self._shares[key] = self._plan.new((block.turns, *shape), torch.float32)
        return self._shares[key][block.turn]
