"""The weights' gradients, which cuBLAS sums. Whole, the operands would take five pair tensors, so blocks take turns."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from trinorm.blocks.product import weight_gradient
from trinorm.ops.triangle_multiply.sums import add_up
from trinorm.ops.triangle_multiply.triton.streamed.slots import Block
from trinorm.runtime.plan.record import Tensors

# The order of the maps' gradients in an operand.
SIDE_MAPS = ("left", "left_gate", "right", "right_gate")
# A product with this many columns of ones sums a bias's gradient faster than `torch.sum` does.
_ONES = 16


class Sums:
    """Gives each block its operands, and keeps its shares of the weights' gradients."""

    def __init__(self, whole: Block, totals: Tensors, widths: Sequence[int], dtype: torch.dtype) -> None:
        self._plan, self._totals = whole.plan, totals
        self._blocks = whole.split(sum(widths) * dtype.itemsize)
        self._operands = [whole.plan.new((self._blocks[0].length, width), dtype) for width in widths]
        self._shares: dict[tuple[str, ...], Tensor] = {}

    def blocks(self) -> Iterator[tuple[Block, list[Tensor]]]:
        return ((block, [operand[: block.length] for operand in self._operands]) for block in self._blocks)

    def add(self, block: Block, layers: Sequence[str], gradient: Tensor, inputs: Tensor) -> None:
        """`gradient` holds those of the layers' results, side by side."""
        if (share := self._share(block, layers, "weight", gradient.shape[1], inputs.shape[1])) is not None:
            weight_gradient(self._plan, gradient, inputs, share, block.arithmetic)
        if (share := self._share(block, layers, "bias", _ONES, gradient.shape[1])) is not None:
            weight_gradient(self._plan, self._ones[: block.length], gradient, share, block.arithmetic)

    def write(self) -> None:
        named: dict[str, Tensor] = {}
        for names, shares in self._shares.items():
            rows = shares[:, 0] if names[0].endswith("bias") else shares
            named |= zip(names, rows.chunk(len(names), 1), strict=True)
        add_up(self._plan, named, self._totals)

    @cached_property
    def _ones(self) -> Tensor:
        ones = self._plan.new((self._blocks[0].length, _ONES), self._operands[0].dtype)
        self._plan.call(lambda ones: ones.fill_(1), ones)
        return ones

    def _share(self, block: Block, layers: Sequence[str], kind: str, *shape: int) -> Tensor | None:
        names = tuple(f"{layer}_{kind}" for layer in layers)
        if not any(name in self._totals for name in names):
            return None
        if names not in self._shares:
            self._shares[names] = self._plan.new((len(self._blocks), *shape), torch.float32)
        return self._shares[names][block.first // self._blocks[0].length]
